"""The plain-torch reference for quantization. Every kernel is tested against it.

One convention holds throughout: real value = stored value x scale.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant._base import checks
from fx_quant._base.fallbacks import FallbackWarning
from fx_quant.numerics import formats
from fx_quant.numerics.formats import FORMATS, Format
from fx_quant.numerics.rotation import headroom, rotate
from fx_quant.numerics.scales import SCALE_RULES, real_scale, split_zero_point, with_zero_point, words_for
from fx_quant.numerics.spec import Spec, Tile, fit, has_two_levels, scale_dtype

SEEDS = 2**62
# A stack of experts is quantized in parts, as its fp32 temporaries would take tens of gigabytes.
_MOST_AT_ONCE = 2**26
# Bit i says whether the ith value of each sixteen is negated before the Hadamard transform.
HADAMARD_SIGNS = 0x2B47
# The multipliers of MurmurHash3's last step.
NOISE_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


@dataclass(frozen=True, eq=False)
class Quantized:
    """`data` holds the codes, two to a byte for 4-bit formats. It unpacks as ``data, scale``."""

    data: Tensor
    scale: Tensor
    _spec: Spec = field(repr=False)
    _width: int = field(repr=False)

    def dequantize(self) -> Tensor:
        """The values that `data` stands for, in fp32."""
        values, scales = self.factors()
        return rotate(values, self._spec.rotation) * scales

    def factors(self) -> tuple[Tensor, Tensor]:
        """The values of the codes, still rotated, and scales that broadcast to them."""
        values = formats.load(FORMATS[self._spec.format], self.data, self._width)
        scales, zeros = spread_scales(self.scale, self._spec, values.shape)
        return (values, scales) if zeros is None else (values - zeros, scales.expand_as(values))

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.data, self.scale))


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
    if (
        x.dim() == 3
        and len(x) > 1
        and x.numel() > _MOST_AT_ONCE
        and seed is None
        and _tiles_fit(spec, x.shape[1])
    ):
        slabs = [encode(slab, spec, None) for slab in x.split(max(_MOST_AT_ONCE // x[0].numel(), 1))]
        with torch.autocast(x.device.type, enabled=False):
            data, scale = (torch.cat(parts) for parts in zip(*slabs, strict=True))
        return Quantized(data, scale, spec, x.shape[-1])
    # Rotated at its full size, a huge row would overflow.
    room = headroom(spec.rotation)
    values = rotate(x.detach().float().contiguous(), spec.rotation, 1 / room)
    rounded = round_with(values, spec, find_scales(values, spec), seed)
    return replace(rounded, scale=rounded.scale * room) if spec.rotation else rounded


def calibrated(x: Tensor, mean: Tensor | None = None, balance: Tensor | None = None) -> Tensor:
    """What is quantized in the place of `x`."""
    x = x if mean is None else x.float() - mean.float()
    return x if balance is None else x.float() * balance.float()


def for_the_weight(balance: Tensor) -> Tensor:
    """The balance that cancels an input's."""
    return balance.float().reciprocal()


def find_scales(values: Tensor, spec: Spec) -> Tensor:
    """The stored scale of each tile of fp32 `values`."""
    if FORMATS[spec.format].has_zero_point:
        above, below = (over_tiles(side.clamp_min(0).abs(), spec.tile) for side in (values, -values))
        return with_zero_point(above, below, FORMATS[spec.format])
    magnitudes = values.abs().nan_to_num(0, 0) if isolates_non_finite(spec) else values.abs()
    return SCALE_RULES[spec.scale].find(over_tiles(magnitudes, spec.tile), FORMATS[spec.format])


def round_with(values: Tensor, spec: Spec, scale: Tensor, seed: Tensor | None = None) -> Quantized:
    """The codes of fp32 `values` under the given scales. What lies beyond the format's range is clamped."""
    format, shape = FORMATS[spec.format], values.shape
    if isolates_non_finite(spec):
        values = values.where(values.isfinite(), math.nan)
    values = in_range(values, format, *spread_scales(scale, spec, shape))
    data = formats.store(format, values, None if seed is None else _noise(seed, shape))
    return Quantized(data, scale, spec, shape[-1])


def in_range(values: Tensor, format: Format, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """`values` in the units of the format, ready to be rounded."""
    values = values * scales.reciprocal() if format.multiplies_by_reciprocal else values / scales
    if zeros is None:
        return values.clamp_(-format.largest, format.largest)
    return values.add_(zeros).clamp_(0, format.largest)


def spread_scales(stored: Tensor, spec: Spec, shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
    """Real scales that broadcast to `shape`, and likewise any zero points."""
    if not FORMATS[spec.format].has_zero_point:
        return spread(real_scale(stored), spec.tile, shape), None
    return split_zero_point(spread(stored, spec.tile, shape))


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
    return data, x.new_empty(scale_shape(x.shape, spec), dtype=scale_dtype(spec))


def scale_shape(shape: tuple[int, ...], spec: Spec) -> tuple[int, ...]:
    """Tiles that span rows take all leading axes as one."""
    across, along = spec.tile
    leading = shape[:-1] if across == 1 else (_count(math.prod(shape[:-1]), across),)
    tiles = _count(shape[-1], along)
    return (*leading, words_for(tiles) if has_two_levels(spec) else tiles)


def isolates_non_finite(spec: Spec) -> bool:
    """Whether NaN and inf are left out of the scale, which other rows share, and stored as NaN codes."""
    return spec.tile[0] != 1 and FORMATS[spec.format].has_nan


def new_seed(device: torch.device) -> Tensor:
    return torch.randint(SEEDS, (1,), device=device)


def check_quantizable(x: Tensor) -> None:
    if not x.is_floating_point() or x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(
            f"Only floating-point rows can be quantized; got {x.dtype} of shape {tuple(x.shape)}."
        )


def _tiles_fit(spec: Spec, rows: int) -> bool:
    return spec.tile[0] is not None and rows % spec.tile[0] == 0


def _count(size: int, length: int | None) -> int:
    return 1 if length is None else (size + length - 1) // length


def over_tiles(
    magnitudes: Tensor, tile: Tile, reduce: Callable[[Tensor, int], Tensor] = torch.amax
) -> Tensor:
    """One number for each tile, in the shape of its scales."""

    def along_last_axis(x: Tensor, length: int | None) -> Tensor:
        count, size = _count(x.shape[-1], length), max(x.shape[-1], 1)
        length = min(length or size, size)
        padding = count * length - x.shape[-1]
        return reduce((F.pad(x, (0, padding)) if padding else x).unflatten(-1, (count, length)), -1)

    peaks = along_last_axis(magnitudes, tile[1])
    if tile[0] == 1:
        return peaks
    return along_last_axis(peaks.reshape(-1, peaks.shape[-1]).T, tile[0]).T.contiguous()


def spread(scale: Tensor, tile: Tile, shape: tuple[int, ...]) -> Tensor:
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
