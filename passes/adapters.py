"""Spare low-rank adapters, such as LoRA's, most of their passes over the wide tensors on either side."""

from collections import defaultdict

import torch
from torch.fx import GraphModule, Node

from fx_quant.graph import Builder, PassContext
from fx_quant.graph.context import LEFT_ALONE
from fx_quant.graph.edits import erase_unused, move_before, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers.linears import Linear
from fx_quant.graph.nodes import either_order, is_float_cast, operand, value
from fx_quant.graph.weights import ORIGIN, Weights

_NARROWING = 4  # An adapter's rank is at most its input's width over this.


def speed_up_adapters(gm: GraphModule, ctx: PassContext) -> None:
    """In training, for two unquantized linears in a row, with few values between them."""
    weights = Weights(gm.graph)
    effects, siblings = weights.effects, defaultdict[object, list[Linear]](list)
    layers = {node: Linear.at(node, weights) for node in gm.graph.nodes if node.meta.get(LEFT_ALONE)}
    for down in filter(None, layers.values()):
        up = layers.get(next(iter(down.node.users))) if len(down.node.users) == 1 else None
        if up and up.input is down.node and _is_adapter(down, up):
            _skip_widening(down, effects)
            _scale_the_weight(up, effects)
            family = siblings[down.input, value(down.weight).dtype, value(down.node).dtype]
            if not family or effects.can_move([down.input, down.weight], family[0].node, down.node):
                family.append(down)
    for family in siblings.values():
        if len(family) > 1:
            _merge(family)


def _is_adapter(down: Linear, up: Linear) -> bool:
    are_plain = not any(each.obstacle() or each.bias or ORIGIN not in each.weight.meta for each in (down, up))
    return are_plain and down.needs_gradient and down.out_features * _NARROWING <= down.in_features


def _skip_widening(down: Linear, effects: Effects) -> None:
    """PEFT casts the input to its weights' fp32, and autocast casts it back."""
    cast = down.input
    is_undone = is_float_cast(cast) and value(operand(cast)).dtype == value(down.node).dtype
    if (
        is_undone
        and value(cast).dtype == torch.float32
        and effects.can_move([operand(cast), cast], cast, down.node)
    ):
        down.node.replace_input_with(cast, operand(cast))
        erase_unused([cast])


def _scale_the_weight(up: Linear, effects: Effects) -> None:
    """Scaled after the adapter, the whole gradient would be copied."""
    scaled = next(iter(up.node.users)) if len(up.node.users) == 1 else None
    factor = next((other for first, other in either_order(scaled, "mul") if first is up.node), None)
    if scaled and type(factor) in (int, float) and effects.can_move([up.node], up.node, scaled):
        up.node.replace_input_with(up.weight, Builder(up.node).call(torch.mul, up.weight, factor))
        replace(scaled, up.node)


def _merge(family: list[Linear]) -> None:
    """So that their input is read once, and its gradient written once."""
    first, build = family[0], Builder(family[0].node)
    for each in family:
        move_before(each.weight, first.node)
    merged = build.linear(first.input, build.call(torch.cat, [each.weight for each in family]), None)
    merged.meta[LEFT_ALONE] = True
    parts: list[Node] = build.unpack(torch.split, merged, [each.out_features for each in family], -1)
    for each, part in zip(family, parts, strict=True):
        replace(each.node, part)  # Its one user is a linear, which takes any strides.
