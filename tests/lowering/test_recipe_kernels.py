"""Every kind of Spec, through the generated kernels, against the plain-torch meaning."""

import pytest
import torch

from fx_quant import Config, Spec
from fx_quant.numerics.quantization import Quantized
from fx_quant.ops.arguments import stored_as
from fx_quant.testing import generated_code
from tests.support import allowing_bare_ops, error

ops = torch.ops.fx_quant
MX8, MX4 = (Spec(format, (1, 32), "e8m0") for format in ("e4m3", "e2m1"))
SPECS = [
    Spec("e4m3", (None, None)),
    Spec("e4m3", (1, 128)),
    Spec("e5m2", (4, 128), "pow2"),
    Spec("e4m3", (1, 48)),
    Spec("e4m3", (None, 7)),
    Spec("e4m3", (1, 32), "e8m0_floor"),
    Spec("e2m1", (1, 32), "e8m0_even"),
    Spec("e2m1", (32, 32), "e8m0"),
    Spec("e2m1"),
    Spec("nf4", (1, 64)),
    Spec("fp4", (3, None)),
    MX8,
]


def arguments(spec, seed=None):
    return *stored_as(spec).values(), spec.scale, seed


def assert_same(actual, expected, spec, width):
    assert [(each.shape, each.dtype) for each in actual] == [(each.shape, each.dtype) for each in expected]
    torch.testing.assert_close(actual[1].float(), expected[1].float(), rtol=1e-4, atol=0)
    # A GPU divides approximately, so a rare code is the next one.
    assert (actual[0].view(torch.uint8) != expected[0].view(torch.uint8)).float().mean() < 0.005
    values = [Quantized(*each[:2], spec, width).dequantize() for each in (actual, expected)]
    assert error(*values) < 0.01


# Rows too wide for registers have their own template, which shares the encoding of a chunk.
@pytest.mark.parametrize(
    ("spec", "shape"),
    [(spec, (2, 3, 333)) for spec in SPECS] + [(SPECS[index], (2, 33_001)) for index in (0, 3, 6, 9)],
    ids=str,
)
def test_quantize(kernels, spec, shape):
    def function(x):
        return ops.quantize(x, *arguments(spec))

    x = torch.randn(shape) * torch.logspace(-2, 2, shape[-1])
    assert_same(kernels(function, x)(x), function(x), spec, shape[-1])


@pytest.mark.parametrize(
    ("spec", "dynamic"), [(SPECS[0], True), (SPECS[1], False), (SPECS[3], False), (MX4, True)], ids=str
)
def test_fused_producers_emit_tiled_scales(kernels, spec, dynamic):
    def function(x, y, weight):
        normed = ops.layernorm_fp8(x, weight, weight, 1e-5, y, None, *arguments(spec))
        return normed, ops.activation_fp8(x, "relu", y, None, *arguments(spec))

    inputs = torch.randn(2, 3, 640), torch.randn(2, 3, 640), torch.randn(640)
    results = kernels(function, *inputs, dynamic=dynamic)(*inputs)
    for actual, expected in zip(results, function(*inputs), strict=True):
        assert_same(actual, expected, spec, 640)
        assert error(actual[-1], expected[-1]) < 1e-6


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1", "nf4", "fp4"])
def test_stochastic_rounding_repeats_the_meaning(kernels, format):
    spec = Spec(format, (1, 64))

    def function(x, seed):
        return ops.quantize(x, *arguments(spec, seed))

    inputs = torch.randn(5, 201), torch.randint(2**62, (1,))
    assert_same(kernels(function, *inputs)(*inputs), function(*inputs), spec, 201)


PRODUCTS = [
    (SPECS[0], SPECS[0]),
    (SPECS[1], Spec("e4m3", (128, 128))),
    (Spec("e4m3", (1, 64)), Spec("e4m3", (3, 256))),
    (Spec("e5m2", (4, 32), "e8m0"), Spec("e4m3")),
    (Spec("e4m3", (1, 48)), Spec("e4m3", (None, 7))),
    (MX8, MX8),
    (MX4, Spec("e2m1", (32, 64), "e8m0")),
    (MX8, MX4),
    (None, Spec("e4m3")),
    (None, Spec("e5m2", (128, 128))),
    (None, Spec("nf4", (1, 64))),
    (None, Spec("fp4", (1, 1024))),
    (None, MX4),
]
FEW_ROWS = 3, 72, 1056, torch.bfloat16
MANY_ROWS = 70, 136, 288, torch.float16
UNALIGNED = 18, 33, 301, torch.float32


def product(left, right, m, n, k, dtype):
    x, weight = (torch.randn(rows, k) * torch.logspace(-1, 1, k) for rows in (m, n))
    stored = (x.to(dtype),) if left is None else ops.quantize(x, *arguments(left))

    def function(bias, weight_data, weight_scale, x_data, x_scale=None):
        options = dtype, True, *stored_as(left).values(), *stored_as(right).values()
        return ops.scaled_mm(x_data, x_scale, weight_data, weight_scale, bias, *options)

    return function, (torch.randn(n).to(dtype), *ops.quantize(weight, *arguments(right)), *stored)


# Each pair once, and each method of multiplying with each family of tiles.
@pytest.mark.parametrize(
    ("left", "right", "sizes"),
    [(*PRODUCTS[index], FEW_ROWS) for index in (1, 3, 4, 5, 8, 10, 12)]
    + [(*PRODUCTS[index], MANY_ROWS) for index in (0, 1, 2, 6, 9, 10)]
    + [(*PRODUCTS[index], UNALIGNED) for index in (1, 7, 11)],
    ids=str,
)
def test_product(kernels, left, right, sizes):
    function, inputs = product(left, right, *sizes)
    assert error(kernels(function, *inputs)(*inputs), function(*inputs), dim=-1) < 6e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left", "right", "gemm"),
    [(*PRODUCTS[index], "auto") for index in (0, 1, 6, 10)]
    + [(*PRODUCTS[index], "triton") for index in (1, 10)],
    ids=str,
)
def test_large_product(kernels, left, right, gemm):
    function, inputs = product(left, right, 1028, 2048, 512, torch.bfloat16)
    config = Config(select="all", gemm=gemm)
    if gemm == "triton":  # The interpreter is slow.
        function, inputs = product(left, right, 530, 3600 if left is SPECS[1] else 40, 160, torch.bfloat16)
    assert error(kernels(function, *inputs, config=config)(*inputs), function(*inputs), dim=-1) < 6e-3


@pytest.mark.parametrize(
    ("left", "right", "target"),
    [(*pair, "sm100") for pair in PRODUCTS[5:8]] + [(*pair, "sm80") for pair in PRODUCTS[8:10]],
    ids=str,
)
def test_product_on_other_cards(left, right, target):
    function, inputs = product(left, right, 5, 40, 160, torch.bfloat16)
    with allowing_bare_ops(function):
        result = generated_code(function, *inputs, target=target).run()
    assert error(result, function(*inputs), dim=-1) < 6e-3


def test_the_scales_of_short_tiles_fit_in_shared_memory():
    function, inputs = product(*PRODUCTS[4], *FEW_ROWS)
    with allowing_bare_ops(function):
        (binary,) = generated_code(function, *inputs, target="sm89").compile()
    assert binary.shared_memory <= 99 * 1024


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_a_card_without_fp8_encodes_it_by_hand(format):
    x = torch.randn(4, 100) * torch.logspace(-9, 0, 100)
    x[3, 5] = torch.nan
    with allowing_bare_ops(None):
        data, _ = generated_code(lambda x: ops.quantize(x, format), x, target="sm80").run()
    assert (
        torch.equal(data[:3].float(), ops.quantize(x, format)[0][:3].float()) and data[3, 5].float().isnan()
    )


@pytest.mark.version_dependent
@pytest.mark.parametrize("spec", [SPECS[0], SPECS[2], MX4, Spec("nf4", (1, 64))], ids=str)
def test_dequantize(kernels, spec):
    def function(data, scale):
        return ops.dequantize(data, scale, 601, torch.float32, *stored_as(spec).values())

    inputs = ops.quantize(torch.randn(3, 3, 601), *arguments(spec))
    assert torch.equal(kernels(function, *inputs)(*inputs), function(*inputs))
