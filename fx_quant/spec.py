"""The record that says how one operand is quantized."""

from dataclasses import dataclass, replace

from fx_quant import checks
from fx_quant.formats import FORMATS, CodeBook

Tile = tuple[int | None, int | None]

ROWWISE = (1, None)
# What one FP8 tensor-core instruction sums over, and the block of the MX formats.
INSTRUCTION_DEPTH = 32

_CHOICES = {
    "format": FORMATS,
    "scale": ["fp32", "pow2", "e8m0", "e8m0_floor", "e8m0_even"],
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

    def __post_init__(self) -> None:
        for field, allowed in _CHOICES.items():
            object.__setattr__(self, field, checks.choice(f"Spec.{field}", getattr(self, field), allowed))
        is_pair = isinstance(self.tile, tuple | list) and len(self.tile) == 2
        if not is_pair or not all(n is None or (type(n) is int and n > 0) for n in self.tile):
            raise ValueError(f"Spec.tile must be two positive integers or Nones; got {self.tile!r}.")
        object.__setattr__(self, "tile", tuple(self.tile))
        if FORMATS[self.format].bits == 4 and (self.tile[1] or 0) % 2:
            raise ValueError(f"Spec.tile must have an even length, as {self.format} is two to a byte.")
        if self.scale == "e8m0_even" and isinstance(FORMATS[self.format], CodeBook):
            raise ValueError(f"Spec.scale 'e8m0_even' rounds a mantissa, and {self.format} has none.")

    def __str__(self) -> str:
        tile = "x".join(str(length or "all") for length in self.tile)
        details = [each for each in (self.scale, self.rounding) if each not in ("fp32", "nearest")]
        return " ".join([self.format, tile, *details])


def has_byte_scales(spec: Spec) -> bool:
    return spec.scale.startswith("e8m0")


def fit(spec: Spec, rows: int | None, width: int | None) -> tuple[Spec, list[str]]:
    """`spec` with its `remainder` rule applied, and a sentence for each tile that the rule gave up.

    A size is None if it may change from call to call. The last tile is then always the shorter one.
    """
    tile, notes = list(spec.tile), []
    for axis, (length, size) in enumerate(zip(spec.tile, (rows, width), strict=True)):
        if spec.remainder == "whole_axis" and length and size is not None and size > length and size % length:
            tile[axis] = None
            notes.append(f"a tile of {length} does not divide an axis of {size}, so that axis has one scale")
    return replace(spec, tile=(tile[0], tile[1]), remainder="partial"), notes


def method_for(left: Spec | None, right: Spec) -> str:
    """How tensor cores can multiply such operands.

    "fp8": scaled after the sum. "tiled": in FP8, scaled tile by tile. "mx": by block-scaled instructions.
    "decode": in 16 bits, after each tile is decoded.
    """
    if left is None or any(isinstance(FORMATS[spec.format], CodeBook) for spec in (left, right)):
        return "decode"
    lengths = [spec.tile[1] for spec in (left, right) if spec.tile[1]]
    if any(length % INSTRUCTION_DEPTH for length in lengths):
        return "decode"
    if len(lengths) == 2 and has_byte_scales(left) and has_byte_scales(right):
        return "mx"
    if any(FORMATS[spec.format].bits == 4 for spec in (left, right)):
        return "decode"
    return "tiled" if lengths else "fp8"
