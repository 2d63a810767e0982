"""Turn each spelling of a product with experts into one call of `grouped_linear`."""

import operator
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from fx_quant.graph.behaviour import declare_read_only
from fx_quant.graph.builder import Builder, tracing_on
from fx_quant.graph.edits import erase_dead, replace
from fx_quant.graph.effects import Effects, are_aliases
from fx_quant.graph.matchers.experts import Experts, Spelling
from fx_quant.graph.nodes import RESHAPES, arguments, has_shape, op_name, operand, same, value
from fx_quant.graph.weights import Weights
from fx_quant.numerics.stacks import grouped_linear
from fx_quant.passes.experts.absorbing import Absorber
from fx_quant.passes.experts.unsorting import unsort


def canonicalize(graph: Graph, products: Sequence[Experts]) -> list[Node]:
    """The calls that replace `products`. They cannot be compiled, so each must be replaced in turn."""
    families: dict[Node, dict[Node, Node]] = defaultdict(dict)
    for product in products:
        if offsets := product.spelling.offsets:
            families[offsets][product.node] = product.input
    effects = Effects(graph)
    unsorted = {offsets: unsort(offsets, family, effects) for offsets, family in families.items()}
    routing = _Routing(effects)
    calls: dict[Node, Node | None] = {}  # Each with the model's own ids, if it has any.
    for product in products:
        node, spelling = product.node, product.spelling
        if node.target is grouped_linear:
            calls[node] = None
            continue
        ids = unsorted[spelling.offsets] if spelling.offsets else None
        calls[_replace(node, spelling, ids or routing.experts_of(spelling, node))] = ids or spelling.ids
    weights = Weights(graph)
    for call, ids in calls.items():
        if ids:
            Absorber(call, ids, weights).run()
    return list(calls)


class _Routing:
    """Finds each row's expert. Products that are routed alike share a node, and so their kernels one sort."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._found: dict[object, Node] = {}

    def experts_of(self, spelling: Spelling, product: Node) -> Node:
        count, source = len(value(spelling.stack)), spelling.offsets or spelling.ids
        if spelling.ids and (chosen := self._chosen_by_topk(spelling.ids, count)):
            return chosen
        key = source, count, str(value(spelling.input).shape[: 1 if source else 2])
        place = spelling.picked or product
        if key not in self._found or not self._effects.can_move([source], self._found[key], place):
            self._found[key] = _experts_of(spelling, count, Builder(place))
        return self._found[key]

    def _chosen_by_topk(self, ids: Node, count: int) -> Node | None:
        """`ids` before any clamp, if they cannot be out of range. That saves the launch that checks them."""
        is_clamped = op_name(ids) == "clamp" and arguments(ids, "input", "min", "max")[1:] == [0, count - 1]
        chosen = source = operand(ids) if is_clamped else ids
        while op_name(source) in RESHAPES and value(source).dtype == torch.int64:
            source = operand(source)
        if op_name(source) != "getitem" or source.args[1] != 1 or op_name(operand(source)) != "topk":
            return None
        scores, _, axis = arguments(operand(source), "input", "k", "dim")
        is_in_range = same([value(scores).shape[-1 if axis is None else axis]], [count])
        return (
            chosen if is_in_range and not any(map(self._effects.is_written, (ids, chosen, source))) else None
        )


def _experts_of(spelling: Spelling, count: int, build: Builder) -> Node:
    if spelling.offsets:
        rows = build.call("to", build.arange(build.size(spelling.input, 0)), value(spelling.offsets).dtype)
        return build.call(torch.searchsorted, spelling.offsets, rows, right=True)
    if spelling.ids:  # Like the model's own indexing, this wraps a negative id and refuses a wrong one.
        return build.call(operator.getitem, build.arange(count), spelling.ids)
    column = build.call("unsqueeze", build.arange(count), 1)
    return build.call("flatten", build.call("expand", column, count, build.size(spelling.input, 1)))


def _replace(node: Node, spelling: Spelling, experts: Node) -> Node:
    build, x, weight, inputs = Builder(node), spelling.input, spelling.stack, node.all_input_nodes
    if spelling.is_transposed:
        weight = build.call("transpose", weight, 1, 2)
    (rows,), (_, outputs, width) = value(experts).shape, value(weight).shape
    if op_name(x) in RESHAPES and has_shape(operand(x), (rows, width)) and are_aliases(x, operand(x)):
        x = operand(x)
    elif value(x).dim() == 3:
        x = build.call("flatten", x, *((1, 2) if spelling.ids else (0, 1)))
    call = build.untraced(grouped_linear, x, weight, None, experts, 1)
    declare_read_only(call)
    with tracing_on(value(node)):  # Writes to the old result are writes to this one.
        flat = value(node).detach().view(rows, outputs)
        call.meta["example_value"] = flat.requires_grad_(value(node).requires_grad)
    for user in list(node.users):
        if op_name(user) in RESHAPES and has_shape(user, (rows, outputs)) and value(user).dtype == flat.dtype:
            replace(user, call)
    if value(node).dim() == 2:
        replace(node, call)
    elif node.users:
        sizes = [build.size(spelling.input, 0), build.size(spelling.input, 1), outputs]
        replace(node, build.call("view", call, [sizes[0], *value(node).shape[1:]] if spelling.ids else sizes))
    erase_dead([node, *inputs])
    return call
