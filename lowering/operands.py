"""A stored operand of a product, as the templates see it."""

import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from fx_quant._base.torch_api.inductor import CeilDiv, V
from fx_quant._base.torch_api.tensors import unset_fake_temporarily
from fx_quant.numerics import rotation
from fx_quant.numerics.formats import FORMATS, Format
from fx_quant.numerics.quantization import isolates_non_finite
from fx_quant.numerics.spec import Spec, has_byte_scales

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
        return ceil_div(self.width, self.along) if self.along else 1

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


def spread_codes(dtype: torch.dtype) -> str:
    """Like `look_up` for 4-bit integers, at a third of its instructions, but each has `code_offset` added.

    A code is simply put in the lowest bits of a number that is so large that they count ones.
    """
    offset = {torch.bfloat16: 0x4300, torch.float16: 0x6400}[dtype] * 0x10001
    lines = ["shr.b32 later, $4, 4"]
    for byte in range(4):
        lines.append(f"prmt.b32 pair, $4, later, {0x4400 + 0x1111 * byte:#x}")
        lines.append(f"lop3.b32 ${byte}, pair, 0xf000f, {offset:#x}, 0xea")
    return f"{{ .reg .b32 later, pair; {'; '.join(lines)}; }}"


def code_offset(dtype: torch.dtype) -> float:
    return 1 / torch.finfo(dtype).eps if dtype.itemsize == 2 else 0.0


def look_up(format: Format, dtype: torch.dtype, half: int = 0) -> str:
    """PTX that decodes four bytes of 4-bit codes to four words, each a pair of 16-bit values in order.

    `prmt` picks among eight bytes, so it serves as a table in registers, at under three instructions a
    value. An fp32 table is read in two halves.
    """
    with unset_fake_temporarily():
        table = torch.tensor(format.values, dtype=dtype, device="cpu").view(torch.uint8).view(16, -1).T
        planes = table[2 * half : 2 * half + 2].contiguous().view(torch.uint32).tolist()
    orders = (0x4051, 0x6273) if format.earlier_in_high_nibble else (0x5140, 0x7362)
    lines = ["and.b32 within, $4, 0x77777777", "shr.b32 side, $4, 1", "and.b32 side, side, 0x44444444"]
    lines.append("or.b32 side, side, 0x32103210")
    # `prmt` takes one constant. With a zero that it cannot foresee, the assembler keeps the other in a
    # register, instead of loading it anew for each use.
    lines += ["mov.u32 zero, %nsmid", "mov.u32 other, %laneid", "mul.hi.u32 zero, zero, other"]
    held = {
        f"{name}{i}": words[i] for name, words in zip(("low", "high"), planes, strict=True) for i in (0, 2)
    }
    lines += [f"or.b32 {register}, zero, {word:#x}" for register, word in held.items()]
    for first in (0, 2):
        for name, words in zip(("low", "high"), planes, strict=True):
            lines.append(f"prmt.b32 {name}, {name}0, {words[1]:#x}, within")
            lines.append(f"prmt.b32 other, {name}2, {words[3]:#x}, within")
            lines.append(f"prmt.b32 {name}, {name}, other, side")
        lines += [f"prmt.b32 ${first + i}, low, high, {order:#x}" for i, order in enumerate(orders)]
        lines += [] if first else ["shr.b32 within, within, 16", "shr.b32 side, side, 16"]
    return f"{{ .reg .b32 within, side, low, high, other, zero, {', '.join(held)}; {'; '.join(lines)}; }}"
