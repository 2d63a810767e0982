"""The generated GEMMs against the dequantized product."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx_quant
from fx_quant import Config, Spec
from fx_quant._base.gpus import GPUS
from fx_quant.lowering import tiles
from fx_quant.lowering.template import DEPENDENT_LAUNCH
from fx_quant.numerics.methods import method_for
from fx_quant.runtime import inductor
from fx_quant.testing import generated_code
from tests.support import by_reference, error, everywhere, interpreted, one_linear, rewrite

ops = torch.ops.fx_quant
TEMPLATES = Config(select="all", gemm="triton")


def table(gpu, aligned=True):
    return tiles.gemm_tiles(GPUS[gpu], method_for(Spec("e4m3"), Spec("e4m3")), tiles.Needs(aligned=aligned))


def operands(*shape, n, formats=("e4m3", "e4m3")):
    x = torch.randn(shape) * torch.logspace(-3, 3, torch.Size(shape[:-1]).numel()).view(*shape[:-1], 1)
    weight = torch.randn(n, shape[-1]) * torch.rand(n, 1)
    return *fx_quant.quantize(x, Spec(formats[0])), *fx_quant.quantize(weight, Spec(formats[1]))


def product(x, x_scale, weight, weight_scale, bias=None):
    return F.linear(
        x.double() * x_scale, weight.double() * weight_scale, None if bias is None else bias.double()
    )


def check(kernels, inputs, dtype=torch.bfloat16, fast_accum=None, config=TEMPLATES):
    def function(x, x_scale, weight, weight_scale, bias=None):
        return ops.scaled_mm(x, x_scale, weight, weight_scale, bias, dtype, fast_accum)

    result = kernels(function, *inputs, config=config)(*inputs)
    assert result.dtype == dtype
    assert error(result, product(*inputs), dim=-1) < 4e-3


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("recipe", "shape", "after"),
    [
        ("fp8_rowwise", (64,), nn.Identity),
        ("fp8_rowwise", (1, 64), nn.Sigmoid),
        ("int8", (1, 1, 64), nn.Sigmoid),
        ("int4", (1, 1, 64), nn.Identity),
        ("nf4", (1, 64), nn.Identity),
        ("nf4", (64,), nn.Sigmoid),
    ],
)
def test_a_result_of_one_element(kernels, recipe, shape, after):
    model = nn.Sequential(nn.Linear(64, 1), after()).bfloat16()
    x, config = torch.randn(shape).bfloat16(), everywhere(recipe)
    expected, _ = rewrite(model, x, config=config)
    assert error(kernels(model, x, config=config)(x), expected) < 0.02


@pytest.fixture
def force(monkeypatch):
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield lambda tile: monkeypatch.setattr(tiles, "pick", lambda *args: tile)


# But for its last, the other table's tiles are these with shorter steps or fewer stages.
@pytest.mark.parametrize("tile", [*table("sm90"), *table("sm90", aligned=False), table("sm120")[-1]], ids=str)
def test_each_tile_on_ragged_edges(kernels, force, tile):
    force(tile)
    check(kernels, (*operands(48, 144, n=80), torch.randn(80) * 1e-3))


@pytest.mark.version_dependent
@pytest.mark.parametrize(("dtype", "n"), [(torch.float32, 264), (torch.bfloat16, 264), (torch.float16, 257)])
def test_tma_with_each_way_of_storing(kernels, force, dtype, n):
    force(table("sm90")[-1])
    check(kernels, (*operands(3, 400, 48, n=n), torch.randn(n).to(dtype)), dtype)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(5, 10, 24), (3, 1, 32), (257, 33, 77), (1, 50257, 16), (70, 20, 1)]
)
def test_odd_shapes(kernels, m, n, k):
    n = min(n, 57) if kernels is interpreted else n  # One row takes a program for every 4 columns.
    check(kernels, operands(m, k, n=n), torch.float32)


@pytest.mark.usefixtures("few_processors")
@pytest.mark.parametrize("config", [TEMPLATES, Config(select="all")], ids=["template", "library"])
def test_more_tiles_than_processors(kernels, config):
    m, n = (600, 528) if kernels is interpreted else (2200, 2064)
    check(kernels, (*operands(m, 32, n=n), torch.randn(n).bfloat16()), config=config)


@pytest.mark.parametrize("formats", [("e5m2", "e4m3"), ("e5m2", "e5m2")])
def test_other_formats(kernels, formats):
    check(kernels, operands(70, 64, n=32, formats=formats))


@pytest.mark.parametrize("m", [4, 300])
def test_exact_accumulation(kernels, m):
    check(kernels, operands(m, 528, n=64), fast_accum=False)


def test_operands_that_are_not_aligned_or_contiguous(kernels):
    x, x_scale, weight, weight_scale = operands(70, 64, n=32)
    shifted = torch.cat([x.view(torch.uint8).flatten()[:1], x.view(torch.uint8).flatten()])[1:]
    check(kernels, (shifted.view(x.dtype).view(70, 64), x_scale, weight.T.contiguous().T, weight_scale))


@pytest.mark.parametrize("shape", [(32,), (70, 32), (2, 3, 5, 32), (3, 1500, 32)])
def test_fused_epilogue(kernels, shape, request):
    def function(x, x_scale, weight, weight_scale, residual, gain):
        return F.relu(ops.scaled_mm(x, x_scale, weight, weight_scale, None, torch.float32)) * gain + residual

    if kernels is interpreted and 1500 in shape:  # The same tile, from a tenth of the rows.
        request.getfixturevalue("few_processors")
        shape = 3, 150, 32
    inputs = operands(*shape, n=520)
    extras = (
        1e-3 * torch.randn(*shape[:-1], 520),
        torch.rand(*shape[:1][: len(shape) - 1], *[1] * max(len(shape) - 1, 1)),
    )
    result = kernels(function, *inputs, *extras)(*inputs, *extras)
    assert error(result, F.relu(product(*inputs)) * extras[1] + extras[0], dim=-1) < 2e-3


def test_each_schedule_works_out_its_epilogues_indices(kernels):
    def function(x, x_scale, weight, weight_scale, merged):
        return merged[..., 56:72] + 8 * ops.scaled_mm(x, x_scale, weight, weight_scale, None, torch.float32)

    cases = [(*operands(*shape, 32, n=16), torch.randn(*shape, 80)) for shape in ((2, 9), (2, 3), (5, 7))]
    run = kernels(function, *cases[0], dynamic=True)
    for *inputs, merged in cases:
        assert error(run(*inputs, merged), merged[..., 56:72] + 8 * product(*inputs)) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(("first", "epilogue"), [(3, True), (2000, False)])
def test_one_kernel_serves_every_batch_size(kernels, first, epilogue):
    def function(x, x_scale, weight, weight_scale):
        result = ops.scaled_mm(x, x_scale, weight, weight_scale, None, torch.bfloat16)
        return -result if epilogue else result

    run = kernels(function, *operands(first, 32, n=2056), dynamic=True)
    run(*operands(first, 32, n=2056))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (15, 16, 17, 33, 960, 961, 1000):
            inputs = operands(m, 32, n=2056)
            assert error(run(*inputs), product(*inputs) * (-1 if epilogue else 1), dim=-1) < 4e-3


def test_a_step_of_any_size_leaves_many_rows_to_the_library(monkeypatch):
    settings = inductor.settings
    monkeypatch.setattr(
        inductor, "settings", lambda *given: settings(*given[:2], given[2] | {DEPENDENT_LAUNCH: True})
    )
    model, x = one_linear(512, 256).bfloat16(), torch.randn(200, 512).bfloat16()
    code, expected = generated_code(model, x, dynamic=True), by_reference(model, dynamic=True)
    assert [each.variant for each in code.launches if each.kind == "scaled_mm"] == [
        "cublaslt",
        "small_m+small_m+plain",
    ]
    for rows in (3, 17, 128, 129, 200):
        assert error(code.run(x[:rows]), expected(x[:rows])) < 0.004
