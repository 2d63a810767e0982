"""FP8 tensor cores sum in few bits. By default that must cost less than the operands' own rounding."""

import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.torch_version import TorchVersion
from triton.backends.nvidia.compiler import CUDABackend

import fx_quant
from fx_quant import Config, ops, recipes
from fx_quant.lowering import library, tiles
from fx_quant.testing import generated_code
from tests.support import (
    ALL,
    allowing_bare_ops,
    binaries_of,
    error,
    everywhere,
    mlp,
    one_linear,
    rewrite,
    round_rows,
)

WIDTH = 512


def operands(rows, k):
    """Inputs and weights, each pair with the most that accumulation may add."""
    gaussian, positive = torch.randn(WIDTH, k, device="cuda"), torch.rand(WIDTH, k, device="cuda")
    noise, own = torch.randn(rows, k, device="cuda"), gaussian[torch.arange(rows) % WIDTH]
    yield torch.rand_like(noise), positive, 0.01
    yield noise.abs(), 0.8 - positive, 0.01
    for x in (own, 0.3 * own + 0.95 * noise, noise.relu()):
        yield x, gaussian, 0.0625
    # After one large product, each of the others falls just below the last bit that the sum keeps.
    for ratio in (2**-12, 2**-13, 2**-14):
        x = own.sign() * ratio * 0.9
        x[:, 0] = 1
        yield x, torch.cat([torch.ones(WIDTH, 1, device="cuda"), gaussian[:, 1:].sign()], 1), 0.1


def worst_error(actual, exact):
    return ((actual - exact).abs().amax(-1) / exact.abs().amax(-1)).max().item()


def linear_or_experts(kind, **options):
    def product(x, weight, ids):
        x, weight = (ops.quantize(each, "e4m3") for each in (x, weight))
        if kind == "dense":
            return ops.scaled_mm(*x, *weight, None, torch.bfloat16)
        experts = (each.expand(2, -1, -1).contiguous() for each in weight)
        return ops.grouped_mm(*x, *experts, None, ids, 1, WIDTH, torch.bfloat16)

    return torch.compile(product, backend=fx_quant.backend(), dynamic=False, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "k"), [("dense", 1024), ("dense", 65536), ("experts", 4096), ("experts", 65536)]
)
def test_the_bounds_hold(kind, k):
    product = linear_or_experts(kind)
    for rows in (1, 16, 512):
        ids = torch.arange(rows, device="cuda") % 2
        for x, weight, bound in operands(rows, k):
            with allowing_bare_ops(product):
                actual = product(x, weight, ids)
            found = worst_error(actual, round_rows(x) @ round_rows(weight).T)
            print(f"{kind}, {rows} x {k}: {found:.4f} of at most {bound}")
            assert found < bound


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "gemm"), [(8, "auto"), (8192, "triton"), (8192, "auto")])
def test_a_plain_linear_on_positive_values(rows, gemm):
    model, x = (
        one_linear(14336, WIDTH, bias=False).cuda().bfloat16(),
        torch.rand(rows, 14336).cuda().bfloat16(),
    )
    exact, errors = round_rows(x) @ round_rows(nn.init.uniform_(model.fc.weight)).T, {}
    for fast_accum in (None, True, False):
        config = everywhere(recipes.fp8_rowwise(fast_accum=fast_accum), gemm=gemm)
        with torch.no_grad():
            errors[fast_accum] = worst_error(torch.compile(model, backend=fx_quant.backend(config))(x), exact)
    assert max(errors[None], errors[False]) < 0.01 < 0.1 < errors[True]


@pytest.mark.gpu
def test_scales_that_the_next_kernel_applies():
    model, x = mlp(1024, 4096).cuda().bfloat16(), torch.randn(4096, 1024).cuda().bfloat16()
    with torch.no_grad():
        auto, ours = (
            torch.compile(model, backend=fx_quant.backend(Config(gemm=gemm)))(x)
            for gemm in ("auto", "triton")
        )
        assert worst_error(auto, ours) < 0.5 * worst_error(ours, model(x))


def experts(x, weight, ids):
    return ops.grouped_mm(*ops.quantize(x), *ops.quantize(weight), None, ids, 1, 256, torch.bfloat16)


@pytest.mark.version_dependent
@pytest.mark.parametrize("target", ["sm89", "sm90"])
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_each_step_of_a_template_is_summed_from_zero(kind, target, monkeypatch):
    """The addition after a dot must survive Triton, which folds it into the dot where it may."""

    def stop(module, *args):
        raise StopIteration(str(module))

    # The folding is done by then, and the later stages take far longer.
    monkeypatch.setattr(CUDABackend, "make_ttgir", staticmethod(stop))
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    model, inputs = one_linear(1024, 256).bfloat16(), [torch.empty(40, 1024).bfloat16()]
    if kind == "experts":
        model, inputs = experts, [*inputs, torch.empty(2, 256, 1024), torch.zeros(40).long()]
    with allowing_bare_ops(model):
        code = generated_code(model, *inputs, config=ALL, target=target, dynamic=True)
    with pytest.raises(StopIteration) as stopped:
        binaries_of(code, code.launches[-1].variant)
    ir = stopped.value.value
    starts = re.findall(r"tt\.dot \S+, \S+, (%\w+).*f8E4M3FN", ir)
    assert len(starts) >= 3 and all(f"{each} = arith.constant dense<0.000000e+00>" in ir for each in starts)


@pytest.mark.version_dependent
def test_the_library_sums_exactly_and_leaves_scales_to_a_kernel_that_reads_them(monkeypatch):
    monkeypatch.setattr(tiles, "pick", lambda table, *args: table[-1])
    model, x = mlp(272, 64).bfloat16(), torch.randn(8, 272).bfloat16()
    code = generated_code(model, x, config=ALL)
    _, _, up, activation, _ = code.launches
    assert "fast_accum=False" in up.source and activation.source.count("tl.load") > 3
    assert error(code.run(), rewrite(model, x)[0]) < 0.02


def test_a_tile_that_covers_the_row_is_bounded_too():
    config = everywhere(recipes.fp8_blockwise(tile_size=1024))
    code = generated_code(one_linear(1024, 64), torch.empty(8, 1024), config=config)
    assert "acc += tl.dot(" in code.launches[-1].source


@pytest.mark.parametrize(("version", "variant"), [("2.11.0", "plain"), ("2.12.0", "cublaslt")])
def test_sm89_avoids_the_library_where_it_can_hang(version, variant, monkeypatch):
    is_safe_on = library.is_safe_on

    def on_that_version(gpu):
        with mock.patch.object(torch, "__version__", TorchVersion(version)):
            return is_safe_on(gpu)

    monkeypatch.setattr(library, "is_safe_on", on_that_version)
    code = generated_code(
        one_linear(1024, 4096).bfloat16(), torch.empty(8192, 1024).bfloat16(), target="sm89"
    )
    assert code.launches[-1].variant == variant
