"""PTX that decodes a word of eight 4-bit codes, or of four 8-bit ones.

`prmt` picks among eight bytes, so it serves as a table in registers. If a selector's highest bit is set, it
gives that byte's sign instead, as 0 or 255.
"""

import itertools
from dataclasses import dataclass

import torch

from fx_quant._base.torch_api.tensors import unset_fake_temporarily
from fx_quant.numerics.formats import Format

_DIGIT_BITS = 7
# Of a code book, whose largest value is 1. Two digits hold this, and it is a whole number of FP4's steps.
_UNITS = 8064
_ONES_COUNT = {torch.bfloat16: 0x4300, torch.float16: 0x6400}  # Their lowest bit stands for 1.


def spread_codes(dtype: torch.dtype) -> str:
    """Like `look_up` for 4-bit integers, at a third of its instructions, but each has `code_offset` added.

    A code is simply put in the lowest bits of a number that is so large that they count ones.
    """
    offset = _ONES_COUNT[dtype] * 0x10001
    lines = ["shr.b32 later, $4, 4"]
    for byte in range(4):
        lines.append(f"prmt.b32 pair, $4, later, {0x4400 + 0x1111 * byte:#x}")
        lines.append(f"lop3.b32 ${byte}, pair, 0xf000f, {offset:#x}, 0xea")
    return _block(["later", "pair"], {}, lines)


def spread_bytes(dtype: torch.dtype) -> str:
    """For INT8 codes: the pair of even ones and its offsets, then the same for the odd ones.

    Seven bits of a code go where `spread_codes` puts four. Its sign adds 128 to the offset to take off.
    """
    offset = _ONES_COUNT[dtype] * 0x10001
    lines = ["shr.b32 odd, $4, 8"]
    for index, (word, bits) in enumerate(itertools.product(("$4", "odd"), (0x7F007F, 0x800080))):
        lines.append(f"lop3.b32 ${index}, {word}, {bits:#x}, {offset:#x}, 0xea")
    return _block(["odd"], {}, lines)


def code_offset(dtype: torch.dtype) -> float:
    return 1 / torch.finfo(dtype).eps if dtype.itemsize == 2 else 0.0


def look_up(format: Format, dtype: torch.dtype, half: int = 0) -> str:
    """To four words, each a pair of 16-bit values in order. An fp32 table is read in two halves."""
    with unset_fake_temporarily():
        table = torch.tensor(format.values, dtype=dtype, device="cpu").view(torch.uint8).view(16, -1).T
        planes = dict(zip(("low", "high"), table[2 * half : 2 * half + 2].tolist(), strict=True))
    orders = (0x4051, 0x6273) if format.earlier_in_high_nibble else (0x5140, 0x7362)
    held: dict[str, int] = {}
    lines = ["and.b32 within, $4, 0x77777777", "shl.b32 raised, $4, 4"]
    for first, highest_bits in ((0, 0x9D8C), (2, 0xBFAE)):
        lines.append(f"prmt.b32 upper, $4, raised, {highest_bits:#x}")
        for name, plane in planes.items():
            lines.append(_pick(name, plane[:8], "within", held))
            changes = {ours ^ theirs for ours, theirs in zip(plane[:8], plane[8:], strict=True)}
            if len(changes) > 1:
                lines += [
                    _pick("other", plane[8:], "within", held),
                    f"lop3.b32 {name}, upper, other, {name}, 0xca",
                ]
            elif change := changes.pop():  # The table's halves differ only in their sign.
                lines.append(f"lop3.b32 {name}, upper, {change * 0x01010101:#x}, {name}, 0x6a")
        lines += [f"prmt.b32 ${first + i}, low, high, {order:#x}" for i, order in enumerate(orders)]
        lines += [] if first else ["shr.b32 within, within, 16"]
    return _block(["within", "raised", "upper", "low", "high", "other"], held, lines)


@dataclass(frozen=True)
class Digits:
    """A format's values as whole numbers: value = (the digits, in base 128, less `offset`) x `unit`."""

    planes: list[list[int]]  # Each code's digit, the highest first.
    offset: int  # In the highest digit.
    unit: float

    @classmethod
    def of(cls, format: Format) -> "Digits":
        if all((2 * value).is_integer() for value in format.values):
            offset = int(2 * format.largest)
            return cls([[int(2 * value) + offset for value in format.values]], offset, 0.5)
        offset = 2 ** (_DIGIT_BITS - 1)
        pairs = (
            divmod(round(value * _UNITS) + (offset << _DIGIT_BITS), 2**_DIGIT_BITS) for value in format.values
        )
        return cls([list(plane) for plane in zip(*pairs, strict=True)], offset, 1 / _UNITS)

    def look_up(self, plane: int) -> str:
        """To two words of four digits each, from the lowest nibble on.

        No digit has a sign, so each half of the table gives 0 for the codes of the other.
        """
        held: dict[str, int] = {}
        lines = ["mov.u32 codes, $2", "xor.b32 flipped, $2, 0x88888888"]
        for word in range(2):
            lines.append(_pick("lower", self.planes[plane][:8], "codes", held))
            lines.append(_pick("upper", self.planes[plane][8:], "flipped", held))
            lines.append(f"add.u32 ${word}, lower, upper")
            lines += [] if word else ["shr.b32 codes, codes, 16", "shr.b32 flipped, flipped, 16"]
        return _block(["codes", "flipped", "lower", "upper"], held, lines)


def _pick(result: str, table: list[int], selectors: str, held: dict[str, int]) -> str:
    """`prmt` takes one constant, so the other half of the table is added to `held`."""
    first, second = (int.from_bytes(table[start : start + 4], "little") for start in (0, 4))
    held[f"held_{first:x}"] = first
    return f"prmt.b32 {result}, held_{first:x}, {second:#x}, {selectors}"


def _block(registers: list[str], held: dict[str, int], lines: list[str]) -> str:
    if held:
        # With a zero that it cannot foresee, the assembler keeps these in registers, and does not load them
        # anew for each use.
        zero = ["mov.u32 zero, %nsmid", "mov.u32 lane, %laneid", "mul.hi.u32 zero, zero, lane"]
        lines = [*zero, *(f"or.b32 {name}, zero, {word:#x}" for name, word in held.items()), *lines]
        registers = [*registers, "zero", "lane", *held]
    return f"{{ .reg .b32 {', '.join(registers)}; {'; '.join(lines)}; }}"
