"""The record that says how one operand is quantized."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from fx_quant._base import checks
from fx_quant.numerics.formats import FORMATS, Integer
from fx_quant.numerics.rotation import LENGTHS
from fx_quant.numerics.scales import SCALE_RULES, TWO_LEVELS

Tile = tuple[int | None, int | None]

ROWWISE = (1, None)
# What one FP8 tensor-core instruction sums over, and the block of the MX formats.
INSTRUCTION_DEPTH = 32

_CHOICES: dict[str, Collection[str]] = {
    "format": FORMATS,
    "scale": SCALE_RULES,
    "remainder": ["whole_axis", "partial"],
    "rounding": ["nearest", "stochastic"],
}


@dataclass(frozen=True)
class Spec:
    """How one operand of a product is quantized. docs/recipes.md describes each field.

    `tile` is the block that shares a scale, as (across, along) the summed axis. None is the whole axis.
    """

    format: str
    tile: Tile = ROWWISE
    scale: str = "fp32"
    remainder: str = "whole_axis"
    rounding: str = "nearest"
    rotation: int | None = None

    def __post_init__(self) -> None:
        for field, allowed in _CHOICES.items():
            object.__setattr__(self, field, checks.choice(f"Spec.{field}", getattr(self, field), allowed))
        is_pair = isinstance(self.tile, tuple | list) and len(self.tile) == 2
        if not is_pair or not all(n is None or (type(n) is int and 0 < n < 2**63) for n in self.tile):
            raise ValueError(f"Spec.tile must be two positive integers or Nones; got {self.tile!r}.")
        object.__setattr__(self, "tile", tuple(self.tile))
        if FORMATS[self.format].bits == 4 and (self.tile[1] or 0) % 2:
            raise ValueError(f"Spec.tile must have an even length, as {self.format} is two to a byte.")
        if SCALE_RULES[self.scale].needs_mantissa and not FORMATS[self.format].mantissa_bits:
            raise ValueError(f"Spec.scale {self.scale!r} rounds a mantissa, and {self.format} has none.")
        if is_integer(self) and self.scale != "fp32":
            raise ValueError(f"{self.format} takes no other Spec.scale than 'fp32'; got {self.scale!r}.")
        if has_two_levels(self) and (self.format, self.tile) != ("e2m1", (1, 16)):
            raise ValueError(f"Spec.scale 'e4m3' is NVFP4's, for e2m1 in tiles of (1, 16); got {self}.")
        if FORMATS[self.format].has_zero_point or has_two_levels(self):  # Their last group may be shorter.
            object.__setattr__(self, "remainder", "partial")
        if self.rotation is not None and (type(self.rotation) is not int or self.rotation not in LENGTHS):
            raise ValueError(f"rotation must be None or a power of two from 2 to 256; got {self.rotation!r}.")
        if self.rotation and (self.format, self.tile) != ("int8", ROWWISE):
            raise ValueError(f"Spec.rotation is for int8 with one scale per row; got {self}.")

    def __str__(self) -> str:
        tile = "x".join(str(length or "all") for length in self.tile)
        details = [each for each in (self.scale, self.rounding) if each not in ("fp32", "nearest")]
        details += [f"rotated in {self.rotation}s"] if self.rotation else []
        return " ".join([self.format, tile, *details])


def is_integer(spec: Spec | None) -> bool:
    return spec is not None and isinstance(FORMATS[spec.format], Integer)


def scale_dtype(spec: Spec) -> torch.dtype:
    return SCALE_RULES[spec.scale].dtype


def has_byte_scales(spec: Spec) -> bool:
    return scale_dtype(spec) == torch.uint8


def has_two_levels(spec: Spec | None) -> bool:
    return spec is not None and scale_dtype(spec) == TWO_LEVELS


NVFP4 = Spec("e2m1", (1, 16), "e4m3")


def fit(spec: Spec, rows: int | None, width: int | None) -> tuple[Spec, list[str]]:
    """`spec` with its `remainder` rule applied, and a note for each axis that fell back to one scale.

    A size is None if it may change from call to call. The last tile is then always the shorter one.
    """
    tile, notes = list(spec.tile), []
    for axis, (length, size) in enumerate(zip(spec.tile, (rows, width), strict=True)):
        if spec.remainder == "whole_axis" and length and size is not None and size > length and size % length:
            tile[axis] = None
            notes.append(f"a tile of {length} does not divide an axis of {size}, so that axis has one scale")
    return replace(spec, tile=(tile[0], tile[1]), remainder="partial"), notes
