"""The GEMM schedule for a single row."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import fx_quant
from fx_quant import Spec
from fx_quant._base.gpus import GPUS
from fx_quant.testing import generated_code
from tests.lowering.test_recipe_kernels import product
from tests.support import (
    Module,
    allowing_bare_ops,
    binaries_of,
    error,
    everywhere,
    in_runs_of_fp16,
    one_linear,
    rewrite,
)

ops = torch.ops.fx_quant
E4M3, INT8, INT4 = Spec("e4m3"), Spec("int8"), Spec("int4", (1, 128))


def takes_one_row_kernel(model, *inputs, **options):
    with allowing_bare_ops(model):
        return str(generated_code(model, *inputs, **options).launches[-1]) == "scaled_mm (one_row)"


@pytest.mark.parametrize(
    ("spec", "n", "k", "dtype", "is_taken"),
    [
        (INT4, 16, 4096, torch.bfloat16, True),
        (INT4, 13, 4096 + 160, torch.float16, True),
        (INT4, 1, 32, torch.bfloat16, True),
        (Spec("int4", (1, 96)), 9, 1056, torch.bfloat16, True),
        (Spec("int4"), 9, 2080, torch.float16, True),
        (Spec("int4", (1, 16)), 72, 64, torch.bfloat16, True),
        (Spec("int4", (1, 8)), 72, 64, torch.bfloat16, False),
        (INT4, 72, 80, torch.bfloat16, False),
        (INT4, 72, 128, torch.float32, False),
    ],
    ids=str,
)
def test_one_row_times_int4(kernels, spec, n, k, dtype, is_taken):
    function, inputs = product(None, spec, 1, n, k, dtype)
    assert takes_one_row_kernel(function, *inputs) == is_taken
    assert error(kernels(function, *inputs)(*inputs), function(*inputs)) < (1e-3 if is_taken else 6e-3)


def test_one_row_of_any_magnitude(kernels):
    model, config = one_linear(160, 16, bias=False).bfloat16(), everywhere("int4")
    model.fc.weight.data *= 0.01
    weight = fx_quant.quantize(model.fc.weight, INT4).dequantize().double()
    row = torch.randn(1, 160).bfloat16()
    assert takes_one_row_kernel(model, row, config=config)
    run = kernels(model, row, config=config)
    outlier = row.index_fill(1, torch.tensor(40), -3000)
    for x in (3e38 * row.sign(), 1e-30 * row, outlier, -row.abs(), torch.full_like(row, 255 / 128)):
        assert error(run(x), x.double() @ weight.T) < 4e-3
    assert not run(0 * row).any()
    for value, place in [(torch.nan, 0), (torch.nan, 139), (torch.inf, 31), (-torch.inf, 159)]:
        assert run(row.index_fill(1, torch.tensor(place), value)).isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_nan_in_one_row_survives_an_activation(kernels, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(128, 8), torch.nn.Sigmoid()).to(dtype)
    x = torch.randn(1, 128).to(dtype)
    x.view(torch.int16)[0, 5] = 0x7FFF  # The NaN that a GPU makes.
    assert kernels(model, x, config=everywhere("int4"))(x).isnan().all()


@pytest.mark.parametrize(
    ("left", "right", "n", "k", "dtype"),
    [
        (E4M3, E4M3, 64, 4096, torch.bfloat16),
        (E4M3, E4M3, 70, 48, torch.bfloat16),
        (Spec("e5m2"), E4M3, 71, 2064, torch.float32),
        (Spec("e4m3", (None, None)), Spec("e4m3", (3, None)), 70, 48, torch.bfloat16),
        (INT8, INT8, 71, 2064, torch.float32),
    ],
    ids=str,
)
def test_one_row_in_8_bits(kernels, left, right, n, k, dtype):
    function, inputs = product(left, right, 1, n, k, dtype)
    assert takes_one_row_kernel(function, *inputs)
    assert error(kernels(function, *inputs)(*inputs), function(*inputs)) < 3e-3


@pytest.mark.parametrize(("fast_accum", "tolerance"), [(True, 1e-3), (False, 1e-6)])
def test_fp8_sums_neither_overflow_nor_drift(kernels, fast_accum, tolerance):
    def function(x, x_scale, weight, weight_scale):
        return ops.scaled_mm(x, x_scale, weight, weight_scale, None, torch.float32, fast_accum)

    run = None
    for values in (torch.rand(9, 16384), torch.ones(9, 16384)):
        x, weight = fx_quant.quantize(values[:1], E4M3), fx_quant.quantize(values[1:], E4M3)
        run = run or kernels(function, *x, *weight)
        assert error(run(*x, *weight), x.dequantize().double() @ weight.dequantize().double().T) < tolerance


def test_fp8_is_summed_as_the_reference_for_gpus_says(kernels):
    model, x = one_linear(2064, 24, bias=False), torch.randn(1, 2064)
    assert error(kernels(model, x)(x), in_runs_of_fp16(x, model.fc.weight)) < 1e-5


def test_products_of_the_smallest_fp8_codes_count(kernels):
    def function(codes, scale):
        return ops.scaled_mm(codes, scale, codes.repeat(4, 1), scale.repeat(4, 1), None, torch.float32, True)

    inputs = torch.full((1, 64), 2.0**-9).to(torch.float8_e4m3fn), torch.ones(1, 1)
    assert kernels(function, *inputs)(*inputs).tolist() == [[64 * 2.0**-18] * 4]


@pytest.mark.parametrize("recipe", ["fp8_rowwise", "fp8_tensorwise", "int8"])
def test_special_rows_in_8_bits(kernels, recipe):
    model, row, config = one_linear(64, 16, bias=False), torch.randn(1, 64), everywhere(recipe)
    model.fc.weight.data *= 0.01
    assert takes_one_row_kernel(model, row, config=config)
    run = kernels(model, row, config=config)
    for x in (3e38 * row.sign(), 1e-30 * row):
        assert error(run(x).double(), rewrite(model, x, config=config)[0].double()) < 3e-3
    assert not run(0 * row).any()
    for value in (torch.nan, torch.inf):
        assert not run(row.index_fill(1, torch.tensor(35), value)).isfinite().any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "instruction", "target"),
    [
        ("int4", "dp2a", "sm80"),
        ("int4", "dp2a", "sm90"),
        ("int8", "dp4a", "sm90"),
        ("fp8_rowwise", "f16x2", "sm89"),
        ("fp8_rowwise", "f16x2", "sm90"),
        ("fp8_rowwise", "f16x2", "sm100"),
    ],
)
def test_the_kernel_stays_in_registers(recipe, instruction, target, monkeypatch):
    # The tiles of an MLP of 4096 by 14336, from a sixteenth of its outputs on a sixteenth of the GPU.
    monkeypatch.setitem(GPUS, target, replace(GPUS[target], sms=GPUS[target].sms // 16))
    model = Module(lambda m, x, y: (m.up(x), m.down(y)), up=nn.Linear(4096, 896), down=nn.Linear(14336, 256))
    inputs = (torch.empty(1, width, dtype=torch.bfloat16) for width in (4096, 14336))
    code = generated_code(model.bfloat16(), *inputs, config=everywhere(recipe), target=target)
    binaries = binaries_of(code, "scaled_mm")
    assert len(binaries) == 2
    for binary in binaries:  # A weight that changed threads would need kilobytes of shared memory.
        assert instruction in binary.ptx and binary.spilled == 0 and binary.shared_memory <= 1024, binary
