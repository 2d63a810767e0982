"""The kernels of int8 and int4, against the references."""

import re

import pytest
import torch
from torch.testing import FileCheck

import fx_quant
from fx_quant import Spec
from fx_quant._base.gpus import GPUS
from fx_quant.testing import generated_code
from tests.lowering.test_recipe_kernels import FEW_ROWS, UNALIGNED, assert_same, product
from tests.support import binaries_of, error, everywhere, mlp, one_linear, rewrite

ops = torch.ops.fx_quant
INT8, INT4 = Spec("int8"), Spec("int4", (1, 128))


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("rotation", "width"), [(0, 333), (16, 9), (2, 64), (32, 600), (256, 1300), (16, 33_001)]
)
def test_quantize_and_dequantize(kernels, rotation, width):
    def function(x, mean, balance):
        data, scale = ops.quantize(x, "int8", mean=mean, rotation=rotation, balance=balance)
        return data, scale, ops.dequantize(data, scale, width, x.dtype, "int8", None, rotation, 1 / balance)

    inputs = torch.randn(3, width), torch.randn(width), torch.rand(width) + 0.5
    result = kernels(function, *inputs)(*inputs)
    assert_same(result[:2], function(*inputs)[:2], INT8, width)
    assert error(result[2], inputs[0] - inputs[1]) < 0.02


@pytest.mark.parametrize(
    ("left", "right", "sizes"),
    [
        (INT8, INT8, FEW_ROWS),
        (INT8, INT8, (70, 136, 96, torch.float16)),
        (INT8, INT8, UNALIGNED),
        (Spec("int8", (1, 32)), INT8, (70, 136, 96, torch.float16)),
        (None, INT8, FEW_ROWS),
        (None, INT4, FEW_ROWS),
        (None, INT4, UNALIGNED),
        (None, Spec("int4"), (70, 136, 96, torch.float16)),
    ],
    ids=str,
)
def test_product(kernels, left, right, sizes):
    function, inputs = product(left, right, *sizes)
    assert error(kernels(function, *inputs)(*inputs), function(*inputs), dim=-1) < 6e-3


def test_a_sum_that_int32_cannot_hold(kernels):
    def function(codes, scale):
        return ops.scaled_mm(codes, scale, codes, scale, None, torch.bfloat16, False)

    inputs = torch.full((2, 140_000), 127, dtype=torch.int8), torch.ones(2, 1)
    assert error(kernels(function, *inputs)(*inputs), torch.full((2, 2), 140_000 * 127.0**2)) < 6e-3


@pytest.mark.parametrize(("recipe", "dynamic"), [("int8", False), ("int8", True), ("int4", True)])
def test_a_block_with_its_fusions(kernels, recipe, dynamic):
    model, x, config = mlp(48, 200), torch.randn(2, 5, 48), everywhere(recipe)
    expected, backend = rewrite(model, x, config=config)
    assert backend.ops["layernorm_fp8"] == backend.ops["activation_fp8"] == (recipe == "int8")
    result = kernels(model, x, config=config, dynamic=dynamic)(x)
    assert error(result, expected) < 0.25 * error(model(x), expected)


@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_special_rows_stay_in_their_row(engine, recipe):
    model, x = one_linear(40, 16, bias=False), torch.randn(7, 40)
    model.fc.weight.data *= 0.01
    x[0], x[1, 3], x[2, 35], x[3], x[4] = 0, torch.nan, torch.inf, 3e38 * x[3].sign(), 1e-30 * x[4]
    result = engine(model, x, config=everywhere(recipe))(x)
    assert not result[0].any() and not result[1:3].isfinite().any()
    assert error(result[3:], x[3:].double() @ model.fc.weight.double().T, dim=-1) < (
        0.03 if recipe == "int8" else 0.2
    )


def test_an_int4_weight_that_is_trained_is_quantized_in_the_graph():
    model, x = one_linear(160, 16), torch.randn(4, 160)
    code = generated_code(model, x, config=everywhere("int4"), grad=True)
    weight = fx_quant.quantize(model.fc.weight, Spec("int4", (1, 128))).dequantize()
    assert error(code.run(), x @ weight.T + model.fc.bias) < 1e-5


@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_the_bias_is_added_inside_the_gemm(recipe):
    code = generated_code(one_linear(256, 128), torch.randn(4, 256), config=everywhere(recipe))
    assert code.launches[-1].kind == "scaled_mm"
    FileCheck().check("tl.dot(").check("+ bias[None, :]").check_not("triton_poi").run(
        code.launches[-1].source
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "target"),
    [("int8", "sm80"), ("int8", "sm90"), ("int8", "sm100"), ("int4", "sm89"), ("int4", "sm90")],
)
def test_kernels_fit_and_use_tensor_cores(recipe, target):
    x = torch.empty(2, 8, 1024, dtype=torch.bfloat16)
    # In a square MLP, both products are one kernel.
    code = generated_code(
        mlp(1024, 1024).bfloat16(), x, config=everywhere(recipe), target=target, dynamic=True
    )
    binaries = binaries_of(code, "layernorm_fp8", "activation_fp8", "scaled_mm")
    for binary in binaries:
        assert binary.spilled == 0 and binary.shared_memory <= GPUS[target].shared_memory, binary
    assert re.search(
        r"mma\S*\.(s8|kind::i8)" if recipe == "int8" else r"mma\S*\.(bf16|kind::f16)", binaries[-1].ptx
    )
