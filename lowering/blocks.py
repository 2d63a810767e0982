"""Lowerings of the ops that give a tensor's transpose, quantized: one program per square block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from fx_quant._base.torch_api.inductor import TensorBox, V, ir, lowering
from fx_quant.lowering import encoders, inlining, template
from fx_quant.lowering.operands import Side, ceil_div
from fx_quant.numerics import quantization
from fx_quant.ops.arguments import Encoding

# Measured on sm90: where whole rows share a scale, smaller programs overlap their loads better.
_BLOCK, _BLOCK_OF_WHOLE_ROWS = 128, 64


@dataclass(frozen=True)
class _Copy:
    """One quantized copy of the input."""

    is_transposed: bool
    side: Side
    seed: TensorBox | None
    leading: Sequence[Any]
    blocks_along: Any
    is_local: bool  # Whether each of its tiles lies within a block.

    @property
    def name(self) -> str:
        """The prefix of its pointers' names."""
        return _prefix(self.is_transposed)

    @property
    def groups(self) -> Any:
        """The peaks per row that the first launch stores."""
        return self.side.count(self.side.group(_BLOCK)) if self.side.along else self.blocks_along


@dataclass(frozen=True)
class _Grid:
    """The input as `sequences` matrices of `length` x `width`, each padded and cut into blocks."""

    leading: Sequence[Any]
    sequences: sympy.Expr
    length: sympy.Expr
    padded: sympy.Expr
    width: int
    is_stack: bool = False  # Each sequence's transpose is a matrix of its own, and not part of a wider one.
    rows: TensorBox | None = None  # Those of the input, if it is not read in order.
    block: int = _BLOCK

    @property
    def bands(self) -> Any:
        return ceil_div(self.padded, self.block)

    @property
    def stripes(self) -> int:
        return ceil_div(self.width, self.block)

    @property
    def settings(self) -> dict[str, Any]:
        fills = (
            V.graph.sizevars.statically_known_multiple_of(self.length, self.block)
            and self.width % self.block == 0
        )
        sizes = {
            name: getattr(self, name)
            for name in ("width", "length", "padded", "bands", "stripes", "is_stack")
        }
        return sizes | {"block": self.block, "is_ragged": not fills or self.padded != self.length}

    def copy(self, encoding: Encoding, *, is_transposed: bool) -> _Copy:
        beside = 1 if self.is_stack else self.sequences
        width, seed = beside * self.padded if is_transposed else self.width, encoding.seed
        pointer = None if seed is None else f"{_prefix(is_transposed)}SEED"
        side = Side("x", encoding.spec, width, pointer)
        is_local = all(each and _BLOCK % each == 0 for each in (side.across, side.along))
        if is_transposed:
            leading = [*(self.leading[:-1] if self.is_stack else ()), self.width]
            return _Copy(True, side, seed, leading, beside * self.bands, is_local)
        is_local &= side.across == 1 or self.sequences == 1
        return _Copy(False, side, seed, self.leading, self.stripes, is_local)


def quantize_transposed(x: TensorBox, hadamard: bool, encoding: Encoding, **padding: Any) -> Any:
    grid = _grid(x, **padding)
    return _lower("quantize_transposed", x, grid, hadamard, [grid.copy(encoding, is_transposed=True)])


def is_turned_stack(x: TensorBox, encoding: Encoding) -> bool:
    """Whether `x` is a stack of matrices that lie column by column, which a row kernel would read slowly."""
    size, spec = x.get_size(), encoding.spec
    if len(size) != 3 or not all(each.is_number for each in size) or not ir.is_storage_and_layout(x):
        return False
    is_plain = encoding.mean is encoding.balance is spec.rotation is None
    is_turned = x.get_stride()[1] == 1 != x.get_stride()[2]
    return is_plain and is_turned and size[1] % (spec.tile[0] or 1) == 0


def quantize_turned_stack(x: TensorBox, encoding: Encoding) -> Any:
    stored = lowering.permute(x, [0, 2, 1])
    grid = replace(_grid(stored, 1, per_sequence=True), is_stack=True)
    return _lower("quantize", stored, grid, False, [grid.copy(encoding, is_transposed=True)])


def quantize_both(
    x: TensorBox, hadamard: bool, transposed_encoding: Encoding, encoding: Encoding, **padding: Any
) -> Any:
    grid = _grid(x, **padding)
    copies = [grid.copy(transposed_encoding, is_transposed=True), grid.copy(encoding, is_transposed=False)]
    return _lower("quantize_both", x, grid, hadamard, copies)


def _lower(
    kind: str, x: TensorBox, grid: _Grid, hadamard: bool, copies: list[_Copy]
) -> tuple[TensorBox, ...]:
    device = x.get_device_or_error()
    spread = [copy for copy in copies if not copy.is_local]
    if spread and len(inlining.Input(x).buffer_names) > 1:
        x.realize()  # It is read twice, which costs more than storing it.
    operand = inlining.Input(x)
    order = {} if grid.rows is None else {"ROWS": template.contiguous(grid.rows)}
    settings = {"kind": kind, "x": operand, "hadamard": hadamard, "signs": quantization.HADAMARD_SIGNS}
    settings |= encoders.SETTINGS | {"column_rank": 2}
    is_by_row = not hadamard and not any(copy.side.along for copy in copies)

    def launch(these: list[_Copy], given: dict[str, Any], layouts: dict[str, Any]) -> list[TensorBox]:
        (_, first), *others = layouts.items()
        written = {name: template.allocate(layout) for name, layout in others}
        blocks = replace(grid, block=_BLOCK_OF_WHOLE_ROWS) if is_by_row and these is not spread else grid
        own = blocks.settings | {"copies": these, "finds_peaks": these is spread}
        inputs = inlining.buffers_of([operand]) | order | given
        programs = blocks.sequences * blocks.bands * blocks.stripes
        options: dict[str, Any] = {
            "programs": programs,
            "warps": 4 if is_by_row else 8,
            "also_writes": written,
        }
        return [template.run("blocks", settings | own, inputs, first, **options), *written.values()]

    given = {f"{copy.name}SEED": template.contiguous(copy.seed) for copy in copies if copy.seed is not None}
    layouts = {f"{copy.name}PEAKS": _peaks_layout(copy, device) for copy in spread}
    found = launch(spread, {}, layouts) if spread else []
    for name, copy, peaks in zip(layouts, spread, found, strict=True):
        side = copy.side
        given[name] = encoders.tile_peaks(peaks, side.across, side.along and side.along // side.group(_BLOCK))
    names = [f"{copy.name}{part}" for copy in copies for part in ("DATA", "SCALE")]
    outputs = [layout for copy in copies for layout in encoders.layouts(copy.side, copy.leading, device)]
    return tuple(launch(copies, given, dict(zip(names, outputs, strict=True))))


def _grid(x: TensorBox, multiple: int, per_sequence: bool, rows: TensorBox | None = None) -> _Grid:
    *leading, width = x.get_size()
    leading = leading if rows is None else list(rows.get_size())
    split = max(len(leading) - 1, 0) if per_sequence else 0
    sequences, length = (math.prod(sizes, start=sympy.S.One) for sizes in (leading[:split], leading[split:]))
    padded = ceil_div(length, multiple) * multiple
    return _Grid(leading, sequences, length, padded, V.graph.sizevars.guard_int(width), rows=rows)


def _peaks_layout(copy: _Copy, device: torch.device) -> ir.FixedLayout:
    return ir.FixedLayout(device, torch.float32, sympy.sympify([math.prod(copy.leading), copy.groups]))


def _prefix(is_transposed: bool) -> str:
    return "T_" if is_transposed else ""
