"""A stored operand of a product, as the templates see it."""

import math
from dataclasses import dataclass
from typing import Any

import sympy

from fx_quant._base.torch_api.inductor import CeilDiv, V
from fx_quant.numerics import rotation
from fx_quant.numerics.formats import FORMATS, Format
from fx_quant.numerics.quantization import isolates_non_finite
from fx_quant.numerics.scales import HEADER_WORDS, words_for
from fx_quant.numerics.spec import Spec, has_byte_scales, has_two_levels

_LONGEST_STEP = 1024  # Of any tile, along K.


@dataclass(frozen=True)
class Side:
    name: str  # "x" or "weight". Its pointers are NAME and NAME_SCALE.
    spec: Spec | None  # None if it is not quantized.
    width: Any  # An int, except for the padded batch axis that wgrad sums over.
    seed: str | None = None  # The pointer to its seed, if it is being rounded at random.

    @property
    def index(self) -> str:
        """The kernel's variable that numbers this operand's rows."""
        return "row" if self.name == "x" else "column"

    @property
    def limit(self) -> str:
        return "M" if self.name == "x" else "N"

    @property
    def format(self) -> Format | None:
        return FORMATS[self.spec.format] if self.spec else None

    @property
    def packing(self) -> int:
        """Values per stored element."""
        return 8 // self.format.bits if self.format else 1

    @property
    def length(self) -> Any:
        """Stored elements per row."""
        return ceil_div(self.width, self.packing)

    @property
    def across(self) -> int | None:
        return self.spec.tile[0] if self.spec else None

    @property
    def along(self) -> int | None:
        if self.spec and self.has_zero_point:  # It must be subtracted before the sum, so a row is a tile.
            return self.spec.tile[1] or max(1 << (int(self.width) - 1).bit_length(), _LONGEST_STEP)
        return self.spec.tile[1] if self.spec else None

    @property
    def has_zero_point(self) -> bool:
        return bool(self.format and self.format.has_zero_point)

    @property
    def radices(self) -> list[int]:
        return rotation.radices((self.spec and self.spec.rotation) or 1)

    @property
    def headroom(self) -> int:
        return rotation.headroom(self.spec.rotation if self.spec else None)

    @property
    def in_whole_group(self) -> str | None:
        """The condition on a `column` that is rotated, unless all are."""
        left_over = self.width % ((self.spec and self.spec.rotation) or 1)
        return f"column < {self.width - left_over}" if left_over else None

    @property
    def scales_per_row(self) -> Any:
        """As they are stored."""
        tiles = ceil_div(self.width, self.along) if self.along else 1
        return words_for(tiles) if self.has_two_levels else tiles

    @property
    def has_two_levels(self) -> bool:
        return has_two_levels(self.spec)

    @property
    def header_bytes(self) -> int:
        return 4 * HEADER_WORDS * self.has_two_levels

    @property
    def has_row_scale(self) -> bool:
        """Whether a scale can wait until after the sum."""
        return self.spec is not None and (self.has_two_levels or not self.along)

    @property
    def isolates(self) -> bool:
        return self.spec is not None and isolates_non_finite(self.spec)

    @property
    def has_byte_scales(self) -> bool:
        return self.spec is not None and has_byte_scales(self.spec)

    def count(self, step: int) -> Any:
        return ceil_div(self.width, step)

    def has_tail(self, step: int) -> bool:
        return not V.graph.sizevars.statically_known_multiple_of(sympy.sympify(self.width), step)

    def group(self, step: int) -> int:
        """The longest run that is sure to share a scale, when a row is read `step` values at a time."""
        return math.gcd(self.along or step, step)


def ceil_div(size: Any, step: int) -> Any:
    return -(-size // step) if isinstance(size, int) else CeilDiv(size, step)
