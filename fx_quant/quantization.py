"""The plain-torch meaning of quantization. Every kernel is tested against it.

One convention holds throughout: real value = stored value x scale.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant import checks, formats
from fx_quant.fallbacks import FallbackWarning
from fx_quant.formats import FORMATS, CodeBook, Format, SmallFloat
from fx_quant.spec import Spec, Tile, fit, has_byte_scales

# Keeps the scale of an all-zero tile, and its reciprocal, finite and normal.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny
SEEDS = 2**62
# Bit i says whether the ith value of each sixteen is negated before the Hadamard transform.
HADAMARD_SIGNS = 0x2B47
# The multipliers of MurmurHash3's last step.
NOISE_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)

_INFINITY = 0x7F800000
_MANTISSA = 0x7FFFFF
_BYTE_ZERO = 0x400000  # 2 ** -127, which is subnormal.


@dataclass(frozen=True, eq=False)
class Quantized:
    """`data` holds the codes, two to a byte for 4-bit formats. It unpacks as ``data, scale``."""

    data: Tensor
    scale: Tensor
    _spec: Spec = field(repr=False)
    _width: int = field(repr=False)

    def dequantize(self) -> Tensor:
        """The values that `data` stands for, in fp32."""
        return self._values() * self._scales()

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.data, self.scale))

    def _values(self) -> Tensor:
        return formats.load(FORMATS[self._spec.format], self.data, self._width)

    def _scales(self) -> Tensor:
        return _spread(_real_scale(self.scale), self._spec.tile, (*self.data.shape[:-1], self._width))


def quantize(x: Tensor, spec: Spec) -> Quantized:
    """Quantize `x`, taking its last axis as the summed one. The result carries no gradient."""
    checks.instance("x", x, Tensor, "a tensor")
    checks.instance("spec", spec, Spec, "a Spec, such as Spec('e4m3')")
    check_quantizable(x)
    spec, notes = fit(spec, math.prod(x.shape[:-1]), x.shape[-1])
    for note in dict.fromkeys(notes):
        warnings.warn(f"fx_quant: {note}.", FallbackWarning, stacklevel=2)
    return encode(x, spec, new_seed(x.device) if spec.rounding == "stochastic" else None)


def encode(x: Tensor, spec: Spec, seed: Tensor | None) -> Quantized:
    """Quantize with a shorter last tile wherever one is left over; at random, if given a `seed`."""
    format, values = FORMATS[spec.format], x.detach().float().contiguous()
    magnitudes = values.abs()
    if isolates_non_finite(spec):
        values, magnitudes = values.where(values.isfinite(), math.nan), magnitudes.nan_to_num(0, 0)
    scale = _scale(_peaks(magnitudes, spec.tile), format, spec.scale)
    divisor = _real_scale(scale)
    if isinstance(format, CodeBook):  # As bitsandbytes does it, so that the bytes agree.
        values = values * _spread(divisor.reciprocal(), spec.tile, x.shape)
    else:
        values = values / _spread(divisor, spec.tile, x.shape)
    noise = None if seed is None else _noise(seed, x.shape)
    data = formats.store(format, values.clamp_(-format.largest, format.largest), noise)
    return Quantized(data, scale, spec, x.shape[-1])


def transposed(x: Tensor, multiple: int, per_sequence: bool, hadamard: bool) -> Tensor:
    """[..., K] as [K, M] in fp32, with each sequence, or else all of M, padded to a `multiple` with zeros."""
    sequences = (
        x.reshape(-1, *x.shape[-2:]) if per_sequence and x.dim() > 2 else x.reshape(1, -1, x.shape[-1])
    )
    padding = -sequences.shape[1] % multiple
    columns = F.pad(sequences.float(), (0, 0, 0, padding)).flatten(0, 1).T
    if not hadamard:
        return columns
    flips = [[((i & j).bit_count() ^ HADAMARD_SIGNS >> i) & 1 for j in range(16)] for i in range(16)]
    with torch.autocast(x.device.type, enabled=False):
        return (columns.unflatten(1, (-1, 16)) @ (0.25 - 0.5 * columns.new_tensor(flips))).flatten(1)


def allocate(x: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """Empty data and scales for `x`."""
    format = FORMATS[spec.format]
    data = x.new_empty((*x.shape[:-1], formats.stored_length(format, x.shape[-1])), dtype=format.dtype)
    return data, x.new_empty(scale_shape(x.shape, spec.tile), dtype=scale_dtype(spec))


def scale_shape(shape: tuple[int, ...], tile: Tile) -> tuple[int, ...]:
    """Tiles that span rows take all leading axes as one."""
    across, along = tile
    leading = shape[:-1] if across == 1 else (_count(math.prod(shape[:-1]), across),)
    return (*leading, _count(shape[-1], along))


def scale_dtype(spec: Spec) -> torch.dtype:
    return torch.uint8 if has_byte_scales(spec) else torch.float32


def isolates_non_finite(spec: Spec) -> bool:
    """Whether NaN and inf are left out of the scale, which other rows share, and stored as NaN codes."""
    return spec.tile[0] != 1 and FORMATS[spec.format].bits == 8


def new_seed(device: torch.device) -> Tensor:
    return torch.randint(SEEDS, (1,), device=device)


def check_quantizable(x: Tensor) -> None:
    if not x.is_floating_point() or x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(
            f"Only floating-point rows can be quantized; got {x.dtype} of shape {tuple(x.shape)}."
        )


def _count(size: int, length: int | None) -> int:
    return 1 if length is None else (size + length - 1) // length


def _peaks(magnitudes: Tensor, tile: Tile) -> Tensor:
    def along_last_axis(x: Tensor, length: int | None) -> Tensor:
        count, size = _count(x.shape[-1], length), max(x.shape[-1], 1)
        length = min(length or size, size)
        padding = count * length - x.shape[-1]
        return (F.pad(x, (0, padding)) if padding else x).unflatten(-1, (count, length)).amax(-1)

    peaks = along_last_axis(magnitudes, tile[1])
    if tile[0] == 1:
        return peaks
    return along_last_axis(peaks.reshape(-1, peaks.shape[-1]).T, tile[0]).T.contiguous()


def _scale(peaks: Tensor, format: Format, kind: str) -> Tensor:
    # CUDA divides by a Python number through its reciprocal, which rounds differently from a CPU.
    ratio = peaks / torch.full_like(peaks, format.largest)
    if kind == "fp32":
        return ratio.clamp_min(SMALLEST_SCALE)
    if kind in ("pow2", "e8m0"):
        bits = _bits(ratio)
        exponent = (bits + _MANTISSA) >> 23
        if kind == "pow2":
            return (exponent.clamp_min(1) << 23).view(torch.float32)
        return exponent.masked_fill(bits <= _BYTE_ZERO, 0).to(torch.uint8)
    bits = _bits(peaks)
    carry = 1 << 22 - format.mantissa_bits if kind == "e8m0_even" and isinstance(format, SmallFloat) else 0
    exponent = (((bits + carry) >> 23) - int(math.log2(format.largest))).clamp_min(0)
    return exponent.masked_fill(bits == _INFINITY, 255).to(torch.uint8)


def _bits(magnitudes: Tensor) -> Tensor:
    return magnitudes.nan_to_num(math.inf, math.inf).view(torch.int32)


def _real_scale(scale: Tensor) -> Tensor:
    if scale.dtype != torch.uint8:
        return scale
    return (scale.int() << 23).clamp_min(_BYTE_ZERO).view(torch.float32).masked_fill(scale == 255, math.nan)


def _spread(scale: Tensor, tile: Tile, shape: tuple[int, ...]) -> Tensor:
    """Scales that broadcast to `shape`."""
    (across, along), rows = tile, math.prod(shape[:-1])
    if across != 1:
        scale = scale.repeat_interleave(min(across or rows, rows), 0)[:rows]
        scale = scale.view(*shape[:-1], scale.shape[-1])
    return scale if scale.shape[-1] == 1 else scale.repeat_interleave(along or 1, -1)[..., : shape[-1]]


def _noise(seed: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Uniform in [0, 1): a hash of each element's position, which a kernel can repeat cheaply."""
    word, seed = 0xFFFFFFFF, seed.reshape(())
    bits = (torch.arange(math.prod(shape), device=seed.device).view(shape) + seed) & word
    bits = ((bits ^ bits >> 16) * NOISE_MULTIPLIERS[0] + (seed >> 32)) & word
    bits = ((bits ^ bits >> 13) * NOISE_MULTIPLIERS[1]) & word
    bits = ((bits ^ bits >> 16) * NOISE_MULTIPLIERS[0]) & word
    return (bits >> 9).float() * 2.0**-23
