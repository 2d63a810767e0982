"""Scale rules: how the largest magnitude in a tile, its peak, becomes the tile's scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant.numerics.formats import Format

# Keeps the scale of an all-zero tile, and its reciprocal, finite and normal.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny

ZERO_POINT = 0xF  # The bits of a stored scale that hold it.

# Two-level scales are rows of words: a multiplier and a divisor in fp32, two spare words, and then an e4m3
# byte for each tile. Libraries store one or the other, and a reciprocal would not give their exact weights.
TWO_LEVELS, HEADER_WORDS = torch.int32, 4
SMALLEST_INNER, LARGEST_INNER, ROUNDS_TO_LARGEST = 2.0**-9, 448.0, 464.0

_BELOW_BF16 = 0xFFFF
_INFINITY = 0x7F800000
_MANTISSA = 0x7FFFFF
_BYTE_ZERO = 0x400000  # 2 ** -127, which is subnormal.


@dataclass(frozen=True)
class ScaleRule:
    """A row of `SCALE_RULES`. encode.py.jinja has a macro for each."""

    find: Callable[[Tensor, Format], Tensor]
    dtype: torch.dtype = torch.float32  # Bytes hold a biased exponent.
    needs_mantissa: bool = False


def real_scale(stored: Tensor) -> Tensor:
    """The fp32 values of stored scales."""
    if stored.dtype == TWO_LEVELS:
        inner, multiplier, divisor = split_levels(stored)
        return inner.float() * multiplier / divisor
    if stored.dtype != torch.uint8:
        return stored
    return (stored.int() << 23).clamp_min(_BYTE_ZERO).view(torch.float32).masked_fill(stored == 255, math.nan)


def with_zero_point(above: Tensor, below: Tensor, format: Format) -> Tensor:
    """The stored scales of tiles that reach this far above and below zero.

    Each is a bf16 held in an fp32, whose lowest bits are then free for the zero point.
    """
    step = (_ratio(above, format) + _ratio(below, format)).clamp_min(SMALLEST_SCALE)
    step = (_bits(step) + _BELOW_BF16 & ~_BELOW_BF16).view(torch.float32)
    return join_zero_point(step, (below / step).nan_to_num(0).round())


def join_zero_point(scale: Tensor, zero: Tensor) -> Tensor:
    return (scale.float().view(torch.int32) & ~ZERO_POINT | zero.int()).view(torch.float32)


def split_zero_point(stored: Tensor) -> tuple[Tensor, Tensor]:
    """The real scales and the zero points, both in fp32."""
    bits = stored.view(torch.int32)
    return (bits & ~ZERO_POINT).view(torch.float32), (bits & ZERO_POINT).float()


def words_for(tiles: int) -> int:
    """The length of a row of two-level scales. Each row starts at a multiple of 16 bytes."""
    return HEADER_WORDS + (tiles + 15) // 16 * 4


def join_levels(inner: Tensor, multiplier: Tensor, divisor: Tensor) -> Tensor:
    """From the tiles' scales in e4m3, and two fp32 factors that broadcast to one for each row."""
    factors = [each.expand(*inner.shape[:-1], 1).view(torch.int32) for each in (multiplier, divisor)]
    tiles = F.pad(inner.view(torch.uint8), (0, -inner.shape[-1] % 16)).contiguous().view(torch.int32)
    return torch.cat([F.pad(torch.cat(factors, -1), (0, HEADER_WORDS - 2)), tiles], -1)


def split_levels(stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inverse of `join_levels`, with the padding left on."""
    header = stored[..., :2].view(torch.float32)
    return stored[..., HEADER_WORDS:].view(torch.float8_e4m3fn), header[..., :1], header[..., 1:]


def in_two_levels(exact: Tensor) -> Tensor:
    """The nearest to these real scales. Those that it gave are stored in the same way again.

    The outer scale is a power of two, so rows can later share one without being rounded again.
    """
    ratio = exact.amax(-1, keepdim=True) / torch.full_like(exact[..., :1], ROUNDS_TO_LARGEST)
    outer = (
        (_bits(ratio) + _MANTISSA & _INFINITY).view(torch.float32).clamp_min(SMALLEST_SCALE / SMALLEST_INNER)
    )
    inner = (exact / outer).nan_to_num(0).clamp(SMALLEST_INNER, LARGEST_INNER)
    return join_levels(inner.to(torch.float8_e4m3fn), outer, torch.ones_like(outer))


def _exact(peaks: Tensor, format: Format) -> Tensor:
    return _ratio(peaks, format).clamp_min(SMALLEST_SCALE)


def _power_of_two(peaks: Tensor, format: Format) -> Tensor:
    return (_exponent_above(peaks, format).int().clamp_min(1) << 23).view(torch.float32)


def _exponent_above(peaks: Tensor, format: Format) -> Tensor:
    bits = _bits(_ratio(peaks, format))
    return ((bits + _MANTISSA) >> 23).masked_fill(bits <= _BYTE_ZERO, 0).to(torch.uint8)


def _exponent_below(peaks: Tensor, format: Format, *, rounds_peak: bool = False) -> Tensor:
    bits, carry = _bits(peaks), 1 << 22 - format.mantissa_bits if rounds_peak else 0
    exponent = (((bits + carry) >> 23) - int(math.log2(format.largest))).clamp_min(0)
    return exponent.masked_fill(bits == _INFINITY, 255).to(torch.uint8)


def _ratio(peaks: Tensor, format: Format) -> Tensor:
    # CUDA divides by a Python number through its reciprocal, which rounds differently from a CPU.
    return peaks / torch.full_like(peaks, format.largest)


def _bits(magnitudes: Tensor) -> Tensor:
    return magnitudes.nan_to_num(math.inf, math.inf).view(torch.int32)


SCALE_RULES = {
    "fp32": ScaleRule(_exact),
    "pow2": ScaleRule(_power_of_two),
    "e8m0": ScaleRule(_exponent_above, torch.uint8),
    "e8m0_floor": ScaleRule(_exponent_below, torch.uint8),
    "e8m0_even": ScaleRule(partial(_exponent_below, rounds_peak=True), torch.uint8, needs_mantissa=True),
    "e4m3": ScaleRule(lambda peaks, format: in_two_levels(_ratio(peaks, format)), TWO_LEVELS),
}
