"""Lowerings of the ops that give a tensor's transpose, quantized: one program per square block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.ir import TensorBox
from torch._inductor.virtualized import V

from fx_quant import quantization
from fx_quant.lowering import encoding, template
from fx_quant.lowering.operands import Side, ceil_div
from fx_quant.op_arguments import spec_of

_BLOCK = 128
_WARPS = 8


@dataclass(frozen=True)
class _Copy:
    """One quantized copy of the input."""

    name: str  # In front of its pointers' names.
    side: Side
    leading: Sequence[Any]
    blocks_along: Any
    is_transposed: bool
    is_local: bool  # Whether each of its tiles lies within a block.

    @property
    def groups(self) -> Any:
        """The peaks per row that the first launch stores."""
        return ceil_div(self.side.width, self.side.group(_BLOCK)) if self.side.along else self.blocks_along


def quantize_transposed(
    kind: str, x: TensorBox, multiple: int, per_sequence: bool, hadamard: bool, *encodings: Any
) -> tuple[TensorBox, ...]:
    """`encodings` is a format, tile, scale and seed for the transpose, and maybe four more for `x` itself."""
    device, (*leading, last) = x.get_device_or_error(), x.get_size()
    width, split = V.graph.sizevars.guard_int(last), max(len(leading) - 1, 0) if per_sequence else 0
    sequences, length = (math.prod(sizes, start=sympy.S.One) for sizes in (leading[:split], leading[split:]))
    padded = ceil_div(length, multiple) * multiple
    bands, stripes = ceil_div(padded, _BLOCK), ceil_div(width, _BLOCK)

    copies: list[_Copy] = []
    seeds: dict[str, Any] = {}
    for name, start in [("T_", 0), ("", 4)][: len(encodings) // 4]:
        *fields, seed = encodings[start : start + 4]
        side = Side(
            "x",
            spec_of(*fields),
            sequences * padded if name else width,
            None if seed is None else f"{name}SEED",
        )
        is_local = all(each and _BLOCK % each == 0 for each in (side.across, side.along))
        is_local &= bool(name) or side.across == 1 or sequences == 1
        rows, blocks_along = ([width], sequences * bands) if name else (leading, stripes)
        copies.append(_Copy(name, side, rows, blocks_along, is_transposed=bool(name), is_local=is_local))
        seeds |= {} if seed is None else {f"{name}SEED": template.contiguous(seed)}

    spread = [copy for copy in copies if not copy.is_local]
    if spread and len(template.Operand(x).buffer_names) > 1:
        x.realize()  # It is read twice, which costs more than storing it.
    operand = template.Operand(x)
    is_whole = V.graph.sizevars.statically_known_multiple_of(length, _BLOCK) and width % _BLOCK == 0
    settings = {
        "kind": kind,
        "x": operand,
        "width": width,
        "block": _BLOCK,
        "is_ragged": not is_whole or padded != length,
    }
    settings |= {"length": length, "padded": padded, "bands": bands, "stripes": stripes}
    settings |= {"hadamard": hadamard, "signs": quantization.HADAMARD_SIGNS, **encoding.SETTINGS}

    def launch(these: list[_Copy], given: dict[str, Any], layouts: dict[str, Any]) -> list[TensorBox]:
        (_, first), *others = layouts.items()
        written = {name: template.allocate(layout) for name, layout in others}
        own = {"copies": these, "finds_peaks": these is spread}
        inputs, programs = template.buffers_of([operand]) | given, sequences * bands * stripes
        options: dict[str, Any] = {"programs": programs, "warps": _WARPS, "also_writes": written}
        return [template.run("blocks", settings | own, inputs, first, **options), *written.values()]

    given = dict(seeds)
    if spread:
        layouts = {
            f"{copy.name}PEAKS": ir.FixedLayout(
                device, torch.float32, sympy.sympify([math.prod(copy.leading), copy.groups])
            )
            for copy in spread
        }
        for name, copy, peaks in zip(layouts, spread, launch(spread, {}, layouts), strict=True):
            side = copy.side
            given[name] = encoding.tile_peaks(
                peaks, side.across, side.along and side.along // side.group(_BLOCK)
            )
    layouts = {}
    for copy in copies:
        layouts[f"{copy.name}DATA"], layouts[f"{copy.name}SCALE"] = encoding.layouts(
            copy.side, copy.leading, device
        )
    return tuple(launch(copies, given, layouts))
