"""Attention that a model spells out in plain ops, as it must if it has sinks or caps its scores."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fx_quant.graph.nodes import (
    arguments,
    before_casts,
    binary_operands,
    either_order,
    has_shape,
    is_tensor,
    op_name,
    operand,
    same,
    value,
)

_LAST = -1, 3


@dataclass(frozen=True)
class Attention:
    """``softmax(cap * tanh(query @ key.mT * scale / cap) + mask) @ value``, with a sink for each head."""

    query: Node
    key: Node
    value: Node
    mask: Node | None
    scale: float
    cap: float
    sinks: Node | None  # Of shape [1, heads, 1, 1].


def match_attention(node: Node) -> Attention | None:
    if (product := binary_operands(node, "matmul")) is None:
        return None
    weights, values, sinks, mask, cap = before_casts(product[0]), product[1], None, None, 0.0
    has_sinks = op_name(weights) == "getitem" and weights.args[1] == (..., slice(None, -1))
    weights = before_casts(operand(weights)) if has_sinks else weights
    if op_name(weights) != "softmax" or arguments(weights, "input", "dim")[1] not in _LAST:
        return None
    scores = _before_shift(before_casts(operand(weights)))
    if has_sinks:
        parts, axis = arguments(scores, "tensors", "dim") if op_name(scores) == "cat" else [[], None]
        if len(parts) != 2 or axis not in _LAST or op_name(parts[1]) != "expand":
            return None
        scores, sinks = parts[0], operand(parts[1])
    scores, mask = binary_operands(scores, "add") or (scores, None)
    scores, scale = _before_factors(scores)
    if op_name(scores) == "tanh":
        cap, (scores, inner) = scale, _before_factors(operand(scores))
        scale *= inner
    query, turned = _operands(scores, "matmul")
    if not all(is_tensor(each) and value(each).dim() == 4 for each in (query, turned, values)):
        return None
    heads = value(query).shape[:2]
    fits = (
        _swaps_last_axes(turned)
        and scale > 0 <= cap
        and all(same(value(each).shape[:2], heads) for each in (turned, values))
        and (sinks is None or has_shape(sinks, (1, heads[1], 1, 1)))
        and (mask is None or (is_tensor(mask) and value(mask).is_floating_point()))
        and has_shape(node, (*value(query).shape[:3], value(values).shape[3]))
    )
    return Attention(query, operand(turned), values, mask, scale, cap, sinks) if fits else None


def _operands(node: Any, name: str) -> tuple[Any, Any]:
    return binary_operands(node, name) or (None, None)


def _before_shift(scores: Any) -> Any:
    """A softmax is the same without its rows' largest scores subtracted first."""
    source, peak = _operands(scores, "sub")
    if op_name(peak) == "values" or (op_name(peak) == "getitem" and peak.args[1] == 0):
        peak = operand(peak)
    if op_name(peak) in ("max", "amax"):
        reduced, axis, keeps_axis = arguments(peak, "input", "dim", "keepdim")
        return source if reduced is source and axis in _LAST and keeps_axis else scores
    return scores


def _before_factors(node: Any) -> tuple[Any, float]:
    """`node` before it was multiplied or divided by numbers, and their product."""
    node = before_casts(node)
    steps = [(*pair, 1) for pair in either_order(node, "mul")]
    steps += [(*pair, -1) for pair in [binary_operands(node, "div")] if pair]
    for source, number, power in steps:
        if type(number) in (int, float) and number:
            source, factor = _before_factors(source)
            return source, factor * number**power
    return node, 1.0


def _swaps_last_axes(node: Node) -> bool:
    axes = arguments(node, "input", "dim0", "dim1")[1:] if op_name(node) == "transpose" else []
    return op_name(node) == "mT" or {axis % 4 for axis in axes if type(axis) is int} == {2, 3}
