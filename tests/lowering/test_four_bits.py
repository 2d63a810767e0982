"""Products with 4-bit floats and tables, at every batch size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx_quant
from fx_quant import Spec
from fx_quant._base.gpus import GPUS
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.scales import join_levels
from fx_quant.numerics.spec import NVFP4
from fx_quant.ops.arguments import stored_as
from fx_quant.testing import generated_code
from tests.lowering.test_one_row import takes_one_row_kernel
from tests.lowering.test_recipe_kernels import MX4, arguments, product
from tests.support import (
    Module,
    allowing_bare_ops,
    binaries_of,
    by_reference,
    error,
    everywhere,
    one_linear,
    rewrite,
)

ops = torch.ops.fx_quant
NF4, FP4, INT4 = Spec("nf4", (1, 64), remainder="partial"), Spec("fp4", (1, 64)), Spec("int4", (1, 128))


@pytest.mark.parametrize(
    ("left", "right", "n", "k", "dtype"),
    [
        (None, NVFP4, 13, 4096 + 160, torch.bfloat16),
        (None, MX4, 16, 2880, torch.float16),
        (MX4, MX4, 9, 1056, torch.bfloat16),
        (None, NF4, 9, 1056, torch.bfloat16),
        (None, FP4, 8, 128, torch.float16),
        (None, Spec("nf4", (4, 48), remainder="partial"), 9, 160, torch.float16),
    ],
    ids=str,
)
def test_one_row(kernels, left, right, n, k, dtype):
    function, inputs = product(left, right, 1, n, k, dtype)
    assert takes_one_row_kernel(function, *inputs)
    assert error(kernels(function, *inputs)(*inputs), function(*inputs)) < 2e-3


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("format", ["e2m1", "nf4", "fp4"])
def test_each_code_has_its_value_in_each_place(kernels, format, dtype, rows):
    def function(x, data, scale):
        return ops.scaled_mm(x, None, data, scale, None, dtype, weight_format=format, weight_tile=(1, 32))

    data = (torch.arange(256)[:, None] + 37 * torch.arange(32)).to(torch.uint8)
    scale = torch.ones(256, 2)
    expected = ops.dequantize(data, scale, 64, torch.float32, format, (1, 32)).T
    units = torch.eye(64, dtype=dtype).split(rows)[:: 9 if rows == 1 else 1]
    assert takes_one_row_kernel(function, units[0], data, scale) == (rows == 1 and dtype.itemsize == 2)
    run = kernels(function, units[0], data, scale)
    for x in units:
        found, wanted = run(x, data, scale).float(), x.float() @ expected
        torch.testing.assert_close(found, wanted, rtol=torch.finfo(dtype).eps, atol=7e-5)
        assert torch.equal(found == 0, wanted == 0)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_both_outer_factors_and_subnormal_inner_scales_count(kernels, rows):
    def function(x, data, scale):
        return ops.scaled_mm(x, None, data, scale, None, x.dtype, **stored_as(NVFP4, "weight_"))

    codes, x = torch.randint(16, (127, 64)), torch.randn(rows, 64).bfloat16()
    inner = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None].expand(-1, 4)
    multiplier, divisor = torch.rand(2, 127, 1) + 0.5
    inputs = x, (codes[:, 1::2] << 4 | codes[:, ::2]).to(torch.uint8), join_levels(inner, multiplier, divisor)
    weight = torch.tensor(FORMATS["e2m1"].values)[codes] * inner[:, :1].float() * multiplier / divisor
    found = kernels(function, *inputs)(*inputs)
    torch.testing.assert_close(found.float(), x.float() @ weight.T, rtol=0.01, atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 3, 333), (2, 33_001), (3, 16)], ids=str)
def test_quantizing_to_nvfp4(kernels, shape):
    def function(x):
        return ops.quantize(x, *arguments(NVFP4))

    x = torch.randn(shape) * torch.logspace(-5, 2, shape[-1])
    x[0] = 0
    (data, scale), expected = kernels(function, x)(x), fx_quant.quantize(x, NVFP4)
    assert torch.equal(scale, expected.scale) and (data != expected.data).float().mean() < 0.005


@pytest.mark.parametrize("recipe", ["int4", "nf4", "nvfp4", "mxfp4", "fp8_weight_only"])
def test_one_compile_serves_few_rows_and_many(kernels, recipe):
    model = Module(lambda m, x: m.fc(x) + 0.1 * x[:, :48], fc=nn.Linear(256, 48)).bfloat16()
    config, x = everywhere(recipe), torch.randn(520, 256).bfloat16()
    run = kernels(model, x[:100], config=config, dynamic=True)
    expected = by_reference(model, config=config, dynamic=True)
    for rows in (100, 3, 8, 9, 16, 17, 32, 33, 128, 129, 511, 512):
        assert error(run(x[:rows]), expected(x[:rows])) < 0.007


@pytest.mark.parametrize(
    ("recipe", "dtype", "rows"),
    [("int4", torch.half, 17), ("nvfp4", torch.bfloat16, None), ("mxfp4", torch.half, 33)],
    ids=str,
)
def test_programs_share_a_long_sum(kernels, recipe, dtype, rows):
    parts = {"gate": nn.Linear(2208, 40), "up": nn.Linear(2208, 40), "other": nn.Linear(2208, 24)}
    model = Module(lambda m, x, y: (F.silu(m.gate(x)) * m.up(x), m.other(y).relu()), **parts).to(dtype)
    x, options = torch.randn(2, 70, 2208).to(dtype), {"config": everywhere(recipe), "dynamic": not rows}
    first = [each[:rows].clone() for each in x]
    assert generated_code(model, *first, **options).snapshot(bodies=False).count("join") == 2
    run, expected = kernels(model, *first, **options), by_reference(model, **options)
    for count in [rows] if rows else [70, 10, 32, 33]:
        inputs = [each[:count].clone() for each in x]
        assert max(map(error, run(*inputs), expected(*inputs))) < 0.007


@pytest.mark.parametrize(
    ("recipe", "prefill", "rows", "expected"),
    [
        ("int4", "auto", 128, ["interleave", "scaled_mm"]),
        ("int4", "auto", 129, ["quantize", "quantize", "scaled_mm"]),
        ("int4", "exact", 512, ["dequantize", "scaled_mm"]),
        ("mxfp4", "auto", 129, ["quantize", "quantize", "quantize", "scaled_mm"]),
    ],
)
def test_large_batches_run_in_8_bits_unless_told_not_to(recipe, prefill, rows, expected):
    model, x = one_linear(128, 64).bfloat16(), torch.randn(rows, 128).bfloat16()
    code = generated_code(model, x, config=everywhere(recipe, prefill=prefill))
    assert [each.kind for each in code.launches] == expected
    assert bool(code.report().layers[0].notes) == (expected[0] == "quantize")
    stored = fx_quant.quantize(model.fc.weight, getattr(fx_quant.recipes, recipe)().forward.right)
    rounded = fx_quant.quantize(x, MX4).dequantize() if recipe == "mxfp4" else x.float()
    exact = F.linear(rounded, stored.dequantize(), model.fc.bias.float())
    is_rounded_again = expected[0] == "quantize" and recipe == "int4"
    assert (
        (0.005 if is_rounded_again else 0)
        < error(code.run(x), exact)
        < (0.011 if is_rounded_again else 0.005)
    )


def test_a_gate_is_fused_for_any_batch(kernels):
    parts = {name: nn.Linear(128, 64) for name in ("gate", "up")}
    model, config = Module(lambda m, x: F.silu(m.gate(x)) * m.up(x), **parts).bfloat16(), everywhere("nvfp4")
    x = torch.randn(2, 256, 128).bfloat16()
    kinds = [each.kind for each in generated_code(model, x, config=config, dynamic=True).launches]
    assert kinds == ["quantize", "quantize", "gated_mm", "interleave", "gated_mm", "gated_mm"]
    run = kernels(model, x, config=config, dynamic=True)
    for rows in (x, x[:, :9].contiguous()):
        assert error(run(rows), rewrite(model, rows, config=config)[0]) < 0.01


@pytest.mark.parametrize("recipe", ["int4", "nvfp4", "mxfp4"])
def test_a_large_batch_keeps_its_special_rows_apart(kernels, recipe):
    model, x, config = one_linear(128, 16, bias=False), torch.randn(512, 128), everywhere(recipe)
    x[1, 5], x[2, 70], x[3] = torch.nan, torch.inf, 0
    found = kernels(model, x, config=config)(x)
    assert not found[1:3].isfinite().any() and not found[3].any()
    assert error(found[4:], rewrite(model, x, config=config)[0][4:]) < 0.01


def test_blackwell_multiplies_nvfp4_in_its_block_scaled_units():
    model, x = one_linear(272, 130).bfloat16(), torch.randn(130, 272).bfloat16()
    code = generated_code(model, x, config=everywhere("nvfp4"), target="sm100")
    assert [each.kind for each in code.launches] == ["quantize", "scaled_mm"]
    left, right = (fx_quant.quantize(each, NVFP4).dequantize() for each in (x, model.fc.weight))
    assert error(code.run(x), F.linear(left, right, model.fc.bias.float())) < 0.004


@pytest.mark.slow
def test_wide_rows_compile_to_nvfp4():
    def function(x):
        return ops.quantize(x, *arguments(NVFP4))

    with allowing_bare_ops(function):
        assert binaries_of(generated_code(function, torch.empty(2, 33_001)), "quantize")[0].spilled == 0


@pytest.mark.slow
def test_blackwell_compiles_them():
    model, x = one_linear(512, 256).bfloat16(), torch.randn(256, 512).bfloat16()
    [binary] = binaries_of(generated_code(model, x, config=everywhere("nvfp4"), target="sm100"), "scaled_mm")
    assert "mxf4nvf4.block_scale" in binary.ptx


@pytest.mark.parametrize("spec", [NVFP4, MX4, NF4, INT4], ids=str)
def test_one_token_of_experts(kernels, spec):
    def function(x, data, scale, bias, experts):
        return ops.grouped_mm(
            x, None, data, scale, bias, experts, 2, 13, x.dtype, **stored_as(spec, "weight_")
        )

    x, bias, experts = torch.randn(2, 160).half(), torch.randn(3, 13).half(), torch.tensor([2, 0, 2, 3])
    inputs = x, *fx_quant.quantize(torch.randn(3, 13, 160), spec), bias, experts
    assert error(kernels(function, *inputs)(*inputs), function(*inputs)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "target"), [("nvfp4", "sm80"), ("nvfp4", "sm90"), ("mxfp4", "sm89"), ("mxfp4", "sm90")]
)
def test_the_kernels_for_any_batch_fit(recipe, target):
    model, x = one_linear(1024, 8192).bfloat16(), torch.randn(40, 1024).bfloat16()
    code = generated_code(model, x, config=everywhere(recipe), target=target, dynamic=True)
    regimes = (1, 4) if (recipe, target) == ("mxfp4", "sm90") else (2, 3)
    for binary in binaries_of(code, *("+".join(["small_m"] * count) for count in regimes)):
        assert binary.shared_memory <= GPUS[target].shared_memory
        assert binary.spilled == 0 or target != "sm90"
