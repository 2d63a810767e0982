"""`fx_quant.quantize`, against other libraries and against arithmetic."""

import pytest
import torch

import fx_quant
from fx_quant import Spec
from fx_quant.numerics.formats import FORMATS
from fx_quant.ops.arguments import stored_as
from tests.support import error

ops = torch.ops.fx_quant


def varied(rows, width):
    return torch.randn(rows, width) * torch.logspace(-4, 4, rows)[:, None]


@pytest.mark.parametrize("block", [32, 64, 128, 256, 512, 1024, 2048, 4096])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_code_books_equal_bitsandbytes(block, dtype):
    import bitsandbytes.functional as bnb

    x = varied(16, 8192).to(dtype)
    ours = fx_quant.quantize(x, Spec("nf4", (1, block)))
    data, state = bnb.quantize_4bit(x, blocksize=block, quant_type="nf4")
    assert torch.equal(ours.data.flatten(), data.flatten()) and torch.equal(
        ours.scale.flatten(), state.absmax
    )

    ours = fx_quant.quantize(x, Spec("fp4", (1, block)))
    data, state = bnb.quantize_4bit(x, blocksize=block, quant_type="fp4")
    codes = torch.stack([data >> 4, data & 15], -1).view(-1, block).long()
    torch.testing.assert_close(ours.dequantize().view(-1, block), state.code[codes] * state.absmax[:, None])


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1"])
@pytest.mark.parametrize(
    ("scale", "mode"), [("e8m0", "RCEIL"), ("e8m0_floor", "FLOOR"), ("e8m0_even", "EVEN")]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mx_equals_torchao(format, scale, mode, dtype):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = varied(256, 512).to(dtype)
    x[0, :32] = 0
    element = torch.float4_e2m1fn_x2 if format == "e2m1" else FORMATS[format].dtype
    scales, data = to_mx(x, element, 32, ScaleCalculationMode[mode])
    ours = fx_quant.quantize(x, Spec(format, (1, 32), scale))
    assert torch.equal(ours.scale, scales.view(torch.uint8))
    assert torch.equal(ours.data.view(torch.uint8), data.view(torch.uint8))


@pytest.mark.parametrize(
    ("format", "block", "decibels"),
    [("nf4", 64, 20.7), ("nf4", 1024, 19.5), ("nf4", 4096, 19.0), ("fp4", 64, 18.3)],
)
def test_accuracy_on_gaussian_data(format, block, decibels):
    x = torch.randn(256, 4096)
    assert error(fx_quant.quantize(x, Spec(format, (1, block))).dequantize(), x) == pytest.approx(
        10 ** (-decibels / 20), rel=0.02
    )


def test_packing_by_hand():
    assert fx_quant.quantize(torch.tensor([6, -0.5, 2.5]), Spec("e2m1")).data.tolist() == [0x97, 0x04]
    quantized = fx_quant.quantize(torch.tensor([2.0, -2.0, 2.0]), Spec("nf4"))
    assert quantized.data.tolist() == [0xF0, 0xF7] and quantized.dequantize().tolist() == [2, -2, 2]


def test_scale_kinds_by_hand():
    x = torch.tensor([[448.0], [449.0], [500.0], [0.0]])
    kinds = ["pow2", "e8m0", "e8m0_floor", "e8m0_even"]
    assert [fx_quant.quantize(x, Spec("e4m3", scale=kind)).scale.flatten().tolist() for kind in kinds] == [
        [1, 2, 2, 2**-126],
        [127, 128, 128, 0],
        [127, 127, 127, 0],
        [127, 127, 128, 0],
    ]


@pytest.mark.parametrize(
    ("shape", "tile", "remainder", "scales"),
    [
        ((3, 16), (1, 256), "whole_axis", (3, 1)),
        ((3, 512), (1, 256), "whole_axis", (3, 2)),
        ((2, 3, 576), (1, 256), "partial", (2, 3, 3)),
        ((2, 100, 576), (128, 128), "partial", (2, 5)),
        ((2, 3, 16), (None, None), "whole_axis", (1, 1)),
        ((6, 16), (None, 1), "whole_axis", (1, 16)),
        ((0, 16), (None, None), "whole_axis", (1, 1)),
        ((0, 16), (4, 4), "partial", (0, 4)),
    ],
)
def test_each_tile_is_scaled_by_its_own_peak(shape, tile, remainder, scales):
    x = torch.randn(shape)
    quantized = fx_quant.quantize(x, Spec("e4m3", tile, remainder=remainder))
    assert quantized.scale.shape == scales and quantized.dequantize().shape == shape
    if x.numel():
        rows = x.flatten(0, -2)
        bands = rows.split(tile[0] or len(rows))
        peaks = [part.abs().max() for band in bands for part in band.split(tile[1] or shape[-1], 1)]
        assert torch.equal(quantized.scale.flatten(), torch.stack(peaks) / 448)
        assert error(quantized.dequantize(), x) < 0.035


def test_a_tile_that_does_not_divide_becomes_the_whole_axis():
    with pytest.warns(fx_quant.FallbackWarning, match="tile of 256 does not divide an axis of 576") as caught:
        assert fx_quant.quantize(torch.randn(3, 576), Spec("e4m3", (1, 256))).scale.shape == (3, 1)
    assert len(caught) == 1


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_stochastic_rounding(engine, format):
    levels = torch.tensor(FORMATS[format].values)
    levels = levels[levels.abs() <= FORMATS[format].largest].unique()  # Not NaN, nor int8's -128.
    # Each row has every value of the format, and a point at a random share of each gap.
    shares = torch.rand(len(levels) - 1)
    rows = 400
    x = torch.cat([levels, levels[:-1] + shares * levels.diff()]).repeat(rows, 1)

    def function(x, seed):
        stored = ops.quantize(x, format, None, "fp32", seed)
        return ops.dequantize(*stored, x.shape[-1], torch.float32, *stored_as(Spec(format)).values())

    seed = torch.randint(2**62, (1,))
    joined = x.view(20, -1)  # The interpreter's time goes by the row.
    result = engine(function, joined, seed)(joined, seed).view_as(x)
    fixed, rounded = result.split([len(levels), len(shares)], 1)
    assert torch.equal(fixed, x[:, : len(levels)])
    went_up = rounded == levels[1:]
    assert (went_up | (rounded == levels[:-1])).all()
    deviations = (went_up.double() - shares).sum(0)
    scores = deviations / (rows * shares * (1 - shares) + 1).sqrt()
    assert scores.abs().max() < 4.5 and scores.sum().abs() < 4 * len(scores) ** 0.5


@pytest.mark.parametrize("format", [name for name, each in FORMATS.items() if each.family != "integer"])
def test_stochastic_rounding_never_passes_the_largest_value(format):
    x = torch.full((4, 4096), 1.99)  # With the floor rule, this is beyond every format's range.
    values = fx_quant.quantize(x, Spec(format, scale="e8m0_floor", rounding="stochastic")).dequantize()
    assert values.isfinite().all() and len(values.unique()) == 1


def test_noise_is_fresh_repeatable_and_independent():
    x = torch.full((512, 513), 0.25)
    x[:, 0] = 6

    def signs(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return 4 * fx_quant.quantize(x, Spec("e2m1", rounding="stochastic")).dequantize()[:, 1:] - 1

    first, second = signs(1), signs()
    assert torch.equal(first, signs(1))
    for products in (first, first * second, first[1:] * first[:-1], first[:, 1:] * first[:, :-1]):
        assert products.mean().abs() < 4 / 511
    for axis in (0, 1):  # Shared noise would make this grow with the square of the length.
        assert first.sum(axis).var() / 512 == pytest.approx(1, abs=0.25)
