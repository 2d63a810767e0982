"""Number formats: how values in their range become codes, and back."""

import itertools
import math
from array import array
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class SmallFloat:
    """A sign, an exponent and a mantissa, with subnormals. Codes beyond `largest` mean NaN."""

    exponent_bits: int
    mantissa_bits: int
    largest: float
    dtype: torch.dtype
    family = "small_float"  # Names its macro in encode.py.jinja.
    has_tensor_cores = True
    multiplies_by_reciprocal = False
    earlier_in_high_nibble = False
    has_zero_point = False

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def has_nan(self) -> bool:
        return self.bits == 8

    @property
    def least_exponent(self) -> int:
        return 2 - 2 ** (self.exponent_bits - 1)

    @cached_property
    def values(self) -> tuple[float, ...]:
        """The value of each code."""
        steps, magnitudes = 2**self.mantissa_bits, []
        for code in range(2 ** (self.bits - 1)):
            binade = max(code // steps - 1, 0)
            magnitude = math.ldexp(code / steps - binade, binade + self.least_exponent)
            magnitudes.append(magnitude if magnitude <= self.largest else math.nan)
        return (*magnitudes, *(-magnitude for magnitude in magnitudes))

    def encode(self, x: Tensor, noise: Tensor | None) -> Tensor:
        if self.bits == 8 and noise is None:
            return x.to(self.dtype).view(torch.uint8)
        magnitude = x.abs().nan_to_num(0)
        binade = ((magnitude.view(torch.int32) >> 23) - 127 - self.least_exponent).clamp_min(0)
        steps = torch.ldexp(magnitude, self.mantissa_bits - self.least_exponent - binade)
        steps = steps.round() if noise is None else steps.floor() + (noise < steps.frac())
        code = ((binade << self.mantissa_bits) + steps.int()) | (x.signbit().int() << self.bits - 1)
        return code.masked_fill(x.isnan(), 2 ** (self.bits - 1) - 1).to(torch.uint8)


@dataclass(frozen=True)
class CodeBook:
    """Sixteen values from -1 to 1, by code."""

    values: tuple[float, ...]
    bits = 4
    largest = 1.0
    dtype = torch.uint8
    mantissa_bits = 0
    family = "code_book"
    has_tensor_cores = False
    multiplies_by_reciprocal = True  # As bitsandbytes does, so that the bytes agree.
    earlier_in_high_nibble = True
    has_zero_point = False
    has_nan = False

    @cached_property
    def levels(self) -> tuple[float, ...]:
        return tuple(sorted(set(self.values)))

    @cached_property
    def codes(self) -> tuple[int, ...]:
        """The code of each level."""
        return tuple(map(self.values.index, self.levels))

    @cached_property
    def intervals(self) -> list[tuple[float, float, float]]:
        """Between each two levels: the lower, the gap and the middle, as fp32 has them."""
        pairs = itertools.pairwise(array("f", self.levels))
        return [(low, *array("f", [high - low, (low + high) / 2])) for low, high in pairs]  # type: ignore[misc]

    def encode(self, x: Tensor, noise: Tensor | None) -> Tensor:
        levels = x.new_tensor(self.levels)
        if noise is None:
            rank = torch.bucketize(x, (levels[:-1] + levels[1:]) / 2)
        else:
            below = torch.bucketize(x, levels[1:-1])
            rank = below + (x - levels[below] > noise * levels.diff()[below])
        return x.new_tensor(self.codes, dtype=torch.uint8)[rank]


@dataclass(frozen=True)
class Integer:
    """Whole numbers up to `largest`: from its negative, or else from 0 and less their tile's zero point."""

    bits: int
    largest: float
    dtype: torch.dtype
    has_zero_point: bool
    mantissa_bits = 0
    family = "integer"
    has_tensor_cores = False  # It takes a GEMM method of its own.
    multiplies_by_reciprocal = False
    earlier_in_high_nibble = False
    has_nan = False

    @cached_property
    def values(self) -> tuple[float, ...]:
        count = 2**self.bits
        return tuple(float(code if code <= self.largest else code - count) for code in range(count))

    def encode(self, x: Tensor, noise: Tensor | None) -> Tensor:
        whole = x.round() if noise is None else x.floor() + (noise < x - x.floor())
        return whole.nan_to_num(0).to(self.dtype).view(torch.uint8)


Format = SmallFloat | CodeBook | Integer

# fmt: off
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on
_FP4 = tuple(sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3))

FORMATS: dict[str, Format] = {
    "e4m3": SmallFloat(4, 3, 448.0, torch.float8_e4m3fn),
    "e5m2": SmallFloat(5, 2, 57344.0, torch.float8_e5m2),
    "e2m1": SmallFloat(2, 1, 6.0, torch.uint8),
    "nf4": CodeBook(_NF4),
    "fp4": CodeBook(_FP4),
    "int8": Integer(8, 127.0, torch.int8, has_zero_point=False),
    "int4": Integer(4, 15.0, torch.uint8, has_zero_point=True),
}


def stored_length(format: Format, length: int) -> int:
    return length if format.bits == 8 else (length + 1) // 2


def store(format: Format, x: Tensor, noise: Tensor | None) -> Tensor:
    """Round fp32 values within the format's range: to the nearest, or at random by `noise` in [0, 1)."""
    if format.bits == 8:
        return format.encode(x, noise).view(format.dtype)
    padding = (0, x.shape[-1] % 2)
    codes = format.encode(F.pad(x, padding), None if noise is None else F.pad(noise, padding))
    earlier, later = codes[..., ::2], codes[..., 1::2]
    return earlier << 4 | later if format.earlier_in_high_nibble else later << 4 | earlier


def load(format: Format, data: Tensor, length: int) -> Tensor:
    """The fp32 values of rows of `length` stored codes."""
    if format.bits == 8 and not (data.is_cpu and data.is_floating_point()):
        return data.float()
    # A table with a row for each byte. On a CPU it is several times faster than an FP8 cast.
    table = data.new_tensor(format.values, dtype=torch.float32)
    if format.bits == 4:
        high, low = table.repeat_interleave(16), table.repeat(16)
        table = torch.stack([high, low] if format.earlier_in_high_nibble else [low, high], 1)
    values = table.index_select(0, data.reshape(-1).view(torch.uint8).int())
    return values.view(*data.shape[:-1], data.shape[-1] * 8 // format.bits)[..., :length]
