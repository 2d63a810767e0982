"""The generated row kernels against the ops' plain-torch references."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fx_quant._base.gpus import GPUS
from fx_quant.numerics.references import ACTIVATIONS
from tests.support import error, interpreted

ops = torch.ops.fx_quant


def assert_same_rows(actual, expected):
    (data, scale, *rest), (expected_data, expected_scale, *expected_rest) = actual, expected
    assert data.dtype == expected_data.dtype
    torch.testing.assert_close(scale, expected_scale, rtol=1e-4, atol=0)
    steps = (rank(data) - rank(expected_data)).abs()
    assert steps.max() <= 1
    assert steps.sum(-1).max() <= max(2, 0.02 * data.shape[-1])
    for result, expected_result in zip(rest, expected_rest, strict=True):
        assert result.dtype == expected_result.dtype
        assert error(result, expected_result, dim=-1) < 2e-3


def rank(data):
    """Consecutive FP8 values get consecutive numbers."""
    codes = data.view(torch.uint8).int()
    return torch.where(codes >= 128, 128 - codes, codes)


def check(kernels, function, *inputs, **options):
    assert_same_rows(kernels(function, *inputs, **options)(*inputs), function(*inputs))


def spread_rows(*shape, dtype=torch.float32):
    rows = torch.logspace(-3, 3, torch.Size(shape[:-1]).numel()).view(*shape[:-1], 1)
    return (torch.randn(shape) * rows).to(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 24), torch.float16),
        ((2, 3, 777), torch.float32),
        ((133, 1280), torch.bfloat16),
        ((1,), torch.float32),
    ],
)
def test_quantize(kernels, shape, dtype):
    check(kernels, lambda x: ops.quantize(x), spread_rows(*shape, dtype=dtype))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_program_takes_several_narrow_rows(kernels, dynamic, monkeypatch):
    if kernels is interpreted:  # A smaller GPU, which fewer rows fill.
        monkeypatch.setitem(GPUS, "sm90", replace(GPUS["sm90"], sms=2))
    x = spread_rows(3, 45 if kernels is interpreted else 4001, 200)
    check(kernels, lambda x: ops.layernorm_fp8(x, None, None, 1e-5), x, dynamic=dynamic)


def test_quantize_to_e5m2(kernels):
    check(kernels, lambda x: ops.quantize(x, "e5m2"), spread_rows(5, 100))


@pytest.mark.parametrize(
    ("name", "rows", "width"),
    [
        ("layernorm_fp8", 7, 48),
        ("layernorm_fp8", 133, 768),
        ("layernorm_fp8", 3, 5001),
        ("layernorm_fp8", 2, 40_001),
        ("rmsnorm_fp8", 7, 768),
        ("rmsnorm_fp8", 2, 40_001),
    ],
)
def test_norm_keeps_padding_out_of_its_statistics(kernels, name, rows, width):
    op = getattr(ops, name)
    inputs = 10 + torch.randn(rows, width), torch.randn(width), torch.randn(width), torch.randn(rows, width)
    check(kernels, lambda x, w, b, r: op(x, w, b, 1e-5, r), *inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_norm_with_no_affine_part_in_16_bits(kernels, dtype):
    inputs = torch.randn(2, 3, 200).to(dtype), torch.randn(2, 3, 200).to(dtype)
    check(kernels, lambda x, r: ops.layernorm_fp8(x, None, None, 0.5, r), *inputs)


def test_norm_of_mixed_types(kernels):
    inputs = torch.randn(6, 64).bfloat16(), torch.randn(64), torch.randn(6, 64)
    check(kernels, lambda x, w, r: ops.rmsnorm_fp8(x, w, None, 1e-6, r, torch.float16), *inputs)


@pytest.mark.parametrize(("kind", "gated"), [(kind, True) for kind in ACTIVATIONS] + [("gelu", False)])
def test_activation(kernels, kind, gated):
    def function(both):
        x, multiplier = both.chunk(2, -1)
        return ops.activation_fp8(x, kind, multiplier if gated else None)

    both = torch.randn(2, 3, 600).bfloat16()
    (data, scale, _), (expected_data, expected_scale, _) = kernels(function, both)(both), function(both)
    assert error(data.float() * scale, expected_data.float() * expected_scale, dim=-1) < 0.01


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activation_is_approximated_far_below_fp8_rounding(kernels, kind):
    magnitudes = torch.cat([torch.linspace(0, 10, 4000), torch.logspace(-6, 30, 96)])
    x = torch.stack([magnitudes, -magnitudes])
    activated = kernels(lambda x: ops.activation_fp8(x, kind)[2], x)(x)
    # e4m3 rounds by up to 1/16 of a value.
    assert ((activated - ACTIVATIONS[kind](x.double())).abs() <= x.abs() / 16 / 200).all()


@pytest.mark.parametrize(
    "producer",
    [
        lambda x, y: x * y.sigmoid() + 1,
        lambda x, y: F.relu(x).square() + y[0, 0],
        lambda x, y: x.transpose(0, 1) * y[0, :, :1, None],
        lambda x, y: torch.cat([x, y], -1),
        lambda x, y: torch.where(x > y, x, 2.0) + torch.arange(72, device=x.device),
        lambda x, y: x.view(3, 4, 8, 9).transpose(1, 2).flatten(2),
        lambda x, y: y[..., :1].expand(3, 4, 72),
    ],
)
def test_quantize_reads_any_pointwise_producer(kernels, producer):
    check(kernels, lambda x, y: ops.quantize(producer(x, y)), torch.randn(3, 4, 72), torch.randn(3, 4, 72))


def test_symbolic_rows(kernels):
    def function(x, weight):
        return ops.layernorm_fp8(x.transpose(0, 1), weight, None, 1e-5)

    weight = torch.randn(40)
    run = kernels(function, torch.randn(2, 3, 40), weight, dynamic=True)
    for shape in [(2, 3, 40), (5, 4, 40)]:
        x = torch.randn(shape)
        assert_same_rows(run(x, weight), function(x, weight))
