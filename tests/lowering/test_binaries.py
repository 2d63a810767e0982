"""The generated kernels, compiled for real GPUs."""

import re

import pytest
import torch

from fx_quant import Config, Spec, recipes
from fx_quant._base.gpus import GPUS
from fx_quant.lowering import tiles
from fx_quant.numerics.methods import method_for
from fx_quant.testing import generated_code
from tests.support import Module, mlp, one_linear

TARGETS = ["sm89", "sm90"]


def table():
    """Fast accumulation only frees registers, so it is tried on the largest tile alone."""
    method, cases = method_for(Spec("e4m3"), Spec("e4m3")), []
    for target in TARGETS:
        for aligned, fast_accum in [(True, None), (True, True), (False, None)]:
            found = tiles.gemm_tiles(GPUS[target], method, tiles.Needs(aligned, fast_accum))
            cases += [(target, tile, aligned, fast_accum) for tile in (found[-1:] if fast_accum else found)]
    return cases


def assert_fits(binaries, target):
    for binary in binaries:
        assert binary.spilled == 0, binary
        assert binary.shared_memory <= GPUS[target].shared_memory, binary


def assert_shares_a_processor(binary, residents):
    assert residents * (binary.shared_memory + 1024) <= 228 * 1024, binary


@pytest.mark.parametrize(("target", "tile", "aligned", "fast_accum"), table(), ids=str)
def test_tile_fits_and_uses_fp8_tensor_cores(target, tile, aligned, fast_accum, monkeypatch):
    monkeypatch.setattr(tiles, "pick", lambda *args: tile)
    k = 2048 if aligned else 2047
    config = Config(recipe=recipes.fp8_rowwise(fast_accum=fast_accum), select="all", gemm="triton")
    x = torch.empty(1000, k, dtype=torch.bfloat16)
    binaries = generated_code(one_linear(k, 1024).bfloat16(), x, config=config, target=target).compile()
    assert_fits(binaries, target)
    instruction = r"wgmma\.mma_async\S*e4m3\.e4m3" if target == "sm90" else r"mma\.sync\S*e4m3\.e4m3"
    assert re.search(instruction, binaries[1].ptx)
    assert_shares_a_processor(binaries[1], tile.residents)


@pytest.mark.parametrize("target", ["sm100", "sm120"])
@pytest.mark.slow
def test_later_cards_compile(target):
    x = torch.empty(2, 8, 1024, dtype=torch.bfloat16)
    binaries = generated_code(mlp(1024, 1024).bfloat16(), x, target=target, dynamic=True).compile()
    assert {binary.kind for binary in binaries} == {"layernorm_fp8", "activation_fp8", "scaled_mm"}
    assert max(binary.shared_memory for binary in binaries) <= GPUS[target].shared_memory


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_largest_tile_has_room_for_an_epilogue(dtype):
    model = Module(lambda m, x: m.fc(x).float().relu() + x, fc=torch.nn.Linear(1024, 1024)).to(dtype)
    code = generated_code(model, torch.empty(8, 1024, 1024, dtype=dtype))
    assert code.snapshot(bodies=False) == "quantize\nscaled_mm (tma)\n"
    binaries = code.compile()
    assert_fits(binaries, "sm90")
    assert_shares_a_processor(binaries[1], 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype"), [("sm90", torch.bfloat16), ("sm90", torch.float32), ("sm89", torch.bfloat16)]
)
def test_kernels_for_any_batch_size_fit(target, dtype):
    code = generated_code(
        mlp(1024, 4096).to(dtype), torch.empty(2, 8, 1024, dtype=dtype), target=target, dynamic=True
    )
    assert [launch.kind for launch in code.launches] == [
        "layernorm_fp8",
        "scaled_mm",
        "activation_fp8",
        "scaled_mm",
    ]
    binaries = code.compile()
    assert_fits(binaries, target)
    assert_shares_a_processor(binaries[1], 2 if dtype == torch.bfloat16 else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "width"), [(1, 768), (4096, 1280), (4096, 5120), (1, 14336), (4096, 28672), (1, 53248)]
)
def test_row_kernels_fit(width, rows):
    def forward(m, x, y):
        total = x + y
        return m.first(m.norm(total)), m.second(torch.nn.functional.silu(x) * y), total

    linears = {name: torch.nn.Linear(width, 16) for name in ("first", "second")}
    model = Module(forward, norm=torch.nn.LayerNorm(width), **linears).bfloat16()
    x = torch.empty(rows, width, dtype=torch.bfloat16)
    binaries = generated_code(model, x, torch.empty_like(x)).compile()
    assert {binary.kind for binary in binaries} == {"layernorm_fp8", "activation_fp8", "scaled_mm"}
    assert_fits(binaries, "sm90")
