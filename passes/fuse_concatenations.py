"""Fuse ``cat -> quantize`` into one op, so that neither the parts nor the whole are stored."""

from typing import Any

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_dead
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers.activations import match_activation
from fx_quant.graph.nodes import (
    arguments,
    before_casts,
    calls_to,
    has_shape,
    named_arguments,
    op_name,
    same,
    steps_to,
    value,
)
from fx_quant.graph.weights import Weights

_MOST_PARTS = 4


def fuse_concatenations(gm: GraphModule, ctx: PassContext) -> None:
    """For tensors that are joined along the quantized axis, such as an attention's result and an MLP's."""
    weights, effects = Weights(gm.graph), Effects(gm.graph)
    for node in calls_to(gm, ops.quantize):
        encoding = named_arguments(node)
        whole = encoding.pop("x")
        if op_name(whole) not in ("cat", "concatenate") or weights.sources(whole) or "out" in whole.kwargs:
            continue
        parts, like = arguments(whole, "tensors")[0], value(whole)
        is_by_column = (
            isinstance(parts, list | tuple)
            and 1 < len(parts) <= _MOST_PARTS
            and all(
                value(part).dtype == like.dtype
                and has_shape(part, (*like.shape[:-1], value(part).shape[-1]))
                and value(part).shape[-1] != 0
                for part in parts
            )
            and same([sum(value(part).shape[-1] for part in parts)], like.shape[-1:])
        )
        if is_by_column and len(whole.users) == 1 and effects.can_move([whole, *parts], whole, node):
            operands = _with_activations(list(parts), node, effects)
            node.replace_all_uses_with(Builder(node).call(ops.quantize_joined, *operands, **encoding))
            erase_dead([node])


def _with_activations(parts: list[Node], use: Node, effects: Effects) -> tuple[Any, ...]:
    """The kernel's own activations are far cheaper than the exact ones that it would inline."""
    kind, activated = None, []
    for index, part in enumerate(parts):
        found = match_activation(before_casts(part))
        if found and found.multiplier is None and kind in (None, found.kind):
            steps = steps_to(part, [found.x])
            if effects.can_move([found.x, *steps], steps[0], use):
                parts[index], kind = found.x, found.kind
                activated.append(index)
    return parts, kind, activated or None
