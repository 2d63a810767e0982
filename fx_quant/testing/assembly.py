"""The few PTX instructions that the templates write inline, for the interpreter."""

import functools
import re
from typing import Any

import numpy as np
import torch

from fx_quant.numerics.formats import FORMATS


def run(asm: str, operand: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """A dot product, a cast, a tanh, the split of a word, or bit operations that decode a word."""
    if asm.startswith(("dp2a.lo.s32.u32", "dp2a.hi.s32.u32")):
        codes, total = others
        codes = codes >> 16 if asm.startswith("dp2a.hi") else codes
        return [total + (operand << 16 >> 16) * (codes & 0xFF) + (operand >> 16) * (codes >> 8 & 0xFF)]
    if dot := re.fullmatch(r"dp4a\.s32\.([su])32 \$0, \$1, \$2, (0|\$3);", asm):
        left, right = (np.ascontiguousarray(each[..., None]).view(np.int8) for each in (operand, others[0]))
        right = right if dot[1] == "s" else right.view(np.uint8)
        return [(left.astype(np.int32) * right).sum(-1, dtype=np.int32) + sum(others[1:])]
    if cast := re.fullmatch(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32 \$0, \$2, \$1;", asm):
        format = FORMATS[cast[1]]
        rounded = torch.tensor(operand).clamp(-format.largest, format.largest).to(format.dtype)
        return [rounded.view(torch.uint8).numpy()]
    if asm.startswith("tanh.approx.f32"):
        return [np.tanh(operand)]
    if asm.startswith("mov.b32 {$0, $1}"):
        return [operand.astype(np.uint16), (operand >> 16).astype(np.uint16)]
    results = 4 if "$4" in asm else 2
    registers = {f"${results}": np.ascontiguousarray(operand).reshape(-1).view(np.uint32)}
    registers |= {"%nsmid": np.array(132, np.uint32), "%laneid": np.array(31, np.uint32)}
    for line in asm.strip("{}; ").split(";")[1:]:
        name, result, *sources = line.replace(",", " ").split()
        if name not in _INSTRUCTIONS:
            raise NotImplementedError(f"The interpreter has no model of {name!r}.")
        operands = [registers[each] if each in registers else np.uint32(int(each, 0)) for each in sources]
        registers[result] = _INSTRUCTIONS[name](*operands)
    words = [registers[f"${index}"] for index in range(results)]
    words = [each.view(np.uint16) for each in words] if operand.itemsize == 2 else words
    # Bytes are taken four at a time, and each gives one word.
    return [
        each.reshape(operand.shape) for each in ([np.stack(words, -1)] if operand.itemsize == 1 else words)
    ]


def _permute(low: Any, high: Any, selector: Any) -> Any:
    source, result = high.astype(np.uint64) << np.uint64(32) | low, np.uint64(0)
    for index in range(4):
        byte = source >> 8 * (selector >> 4 * index & 7) & 0xFF
        result = result | np.where(selector >> 4 * index & 8, (byte >> 7) * 0xFF, byte) << 8 * index
    return result.astype(np.uint32)


def _by_truth_table(a: Any, b: Any, c: Any, table: Any) -> Any:
    rows = (row for row in range(8) if table >> row & 1)
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    return functools.reduce(np.bitwise_or, terms)


_INSTRUCTIONS: dict[str, Any] = {
    "mov.u32": np.asarray,
    "mul.hi.u32": lambda a, b: (a.astype(np.uint64) * b >> np.uint64(32)).astype(np.uint32),
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "lop3.b32": _by_truth_table,
    "xor.b32": np.bitwise_xor,
    "add.u32": np.add,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "prmt.b32": _permute,
}
