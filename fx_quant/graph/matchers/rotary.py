"""Recognize a rotary embedding that turns each pair of neighbouring channels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fx_quant.graph.builder import Builder
from fx_quant.graph.nodes import (
    arguments,
    before_casts,
    binary_operands,
    either_order,
    has_shape,
    is_tensor,
    op_name,
    operand,
    value,
)

_REGROUPINGS = "view", "reshape", "flatten", "unflatten"
_EVERY_OTHER = [(..., slice(start, None, 2)) for start in (0, 1)]


@dataclass(frozen=True)
class Rotary:
    """``x * cos + turned * sin``, where `turned` has ``(-b, a)`` for each pair ``(a, b)`` of `x`."""

    x: Node
    # The cosines and sines, for each channel or for each pair. One complex table holds both.
    tables: tuple[Node, ...]
    is_per_pair: bool
    # The assignments that fill the result, if it starts empty.
    writes: tuple[Node, ...] = ()

    def cos_and_sin(self, build: Builder) -> list[Node]:
        """For each channel."""
        tables = list(self.tables)
        if len(tables) == 1:
            parts = build.call(torch.view_as_real, tables[0])
            tables = [build.call("select", parts, -1, index) for index in (0, 1)]
        return (
            [build.call("repeat_interleave", each, 2, -1) for each in tables] if self.is_per_pair else tables
        )


def match_rotary(node: Node) -> Rotary | None:
    """The embedding whose result is `node`."""
    if not is_tensor(node):
        return None
    found = _by_channel(node) or _by_pair(*_interleaved(node)) or _complex(node) or _assigned(node)
    return found if found and has_shape(found.x, value(node).shape) else None


def _by_channel(node: Node) -> Rotary | None:
    for straight, crossed in either_order(node, "add"):
        x, sin = _factors(crossed, _before_turning)
        for own, cos in either_order(straight, "mul"):
            if x and before_casts(own) is x:
                return Rotary(x, (cos, sin), is_per_pair=False)
    return None


def _before_turning(node: Any) -> Node | None:
    negated, even = _interleaved(before_casts(node))
    x = _source_of(even, 0)
    return x if op_name(negated) == "neg" and _source_of(operand(negated), 1) is x else None


def _by_pair(first: Any, second: Any, writes: tuple[Node, ...] = ()) -> Rotary | None:
    """From ``a * cos - b * sin`` and ``a * sin + b * cos``."""
    left, right = binary_operands(before_casts(first), "sub") or (None, None)
    (x, cos), (same_x, sin) = _term(left, 0), _term(right, 1)
    for with_even, with_odd in either_order(before_casts(second), "add"):
        if x and x is same_x and (_term(with_even, 0), _term(with_odd, 1)) == ((x, sin), (x, cos)):
            return Rotary(x, (cos, sin), is_per_pair=True, writes=writes)
    return None


def _complex(node: Node) -> Rotary | None:
    real = _flattened(node)
    for pairs, table in either_order(operand(real), "mul") if op_name(real) == "view_as_real" else ():
        x = _paired(operand(pairs)) if op_name(pairs) == "view_as_complex" else None
        if x and is_tensor(table) and value(table).dtype == torch.complex64 and not value(table).is_conj():
            return Rotary(x, (table,), is_per_pair=True)
    return None


def _assigned(node: Node) -> Rotary | None:
    writes = tuple(sorted(node.users)[:2]) if op_name(node) == "empty_like" else ()
    if [(op_name(write), *write.args[:2]) for write in writes] != [
        ("setitem", node, i) for i in _EVERY_OTHER
    ]:
        return None
    return _by_pair(writes[0].args[2], writes[1].args[2], writes)


def _term(product: Any, member: int) -> tuple[Any, Any]:
    """The tensor and the table, if `product` multiplies that member of each of its pairs by the table."""
    return _factors(product, lambda values: _source_of(values, member))


def _factors(product: Any, source: Callable[[Any], Node | None]) -> tuple[Any, Any]:
    """What `source` finds behind one operand of `product`, and the other operand."""
    found = ((source(values), table) for values, table in either_order(product, "mul"))
    return next((each for each in found if each[0]), (None, None))


def _source_of(node: Any, member: int) -> Node | None:
    """The tensor of which `node` holds the first (0) or the second (1) member of each pair."""
    source, index = binary_operands(before_casts(node), "getitem") or (None, None)
    if index == _EVERY_OTHER[member]:
        return before_casts(source)
    if source and index == member and op_name(source) == "unbind":
        pairs, axis = arguments(source, "input", "dim")
        return _paired(pairs) if axis in (-1, value(pairs).dim() - 1) else None
    return _paired(source) if index == (..., member) and type(index[1]) is int else None


def _paired(node: Any) -> Node | None:
    """The tensor whose last axis `node` splits into pairs."""
    node = before_casts(node)
    return before_casts(operand(node)) if _is_regrouping(node) and _splits(node, operand(node)) else None


def _flattened(node: Any) -> Any:
    """The tensor whose pairs `node` puts side by side."""
    return operand(node) if _is_regrouping(node) and _splits(operand(node), node) else None


def _interleaved(node: Any) -> tuple[Any, Any]:
    stack = _flattened(node)
    if op_name(stack) == "stack":
        members, axis = arguments(stack, "tensors", "dim")
        if axis in (-1, value(stack).dim() - 1) and isinstance(members, list | tuple):
            return members[0], members[1]
    return None, None


def _is_regrouping(node: Any) -> bool:
    return op_name(node) in _REGROUPINGS and value(node).dtype == value(operand(node)).dtype


def _splits(pairs: Node, whole: Node) -> bool:
    shape = value(whole).shape
    return len(shape) > 0 and has_shape(pairs, (*shape[:-1], shape[-1] // 2, 2))
