"""Replacing, moving and erasing nodes."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node, map_arg

from fx_quant._base.torch_api import dynamo
from fx_quant.graph.behaviour import behaviour_of
from fx_quant.graph.nodes import TRACED_BY_A_PASS, value


def replace(old: Node, new: Node) -> None:
    """Use `new` in place of `old`, which must have the same shape, type and strides."""
    # Later nodes' example values alias the old one, and that is how writes to it are found.
    new.meta["example_value"] = value(old)
    new.meta[TRACED_BY_A_PASS] = old.meta.get(TRACED_BY_A_PASS, False)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def erase_unused(nodes: Sequence[Node]) -> None:
    """Erase those of `nodes` that nothing uses.

    The graph's own dead-code pass would also drop in-place methods, which a Dynamo graph is full of.
    """
    for node in sorted(set(nodes), reverse=True):
        if not node.users and not dynamo.is_erased(node):
            node.graph.erase_node(node)


def erase_dead(nodes: Sequence[Node]) -> None:
    """Erase those of `nodes` that have no use and no effect, and then what only they used."""
    for node in sorted(set(nodes), reverse=True):
        if (
            node.op.startswith("call")
            and not (node.users or dynamo.is_erased(node))
            and behaviour_of(node).is_pure
        ):
            sources = node.all_input_nodes
            node.graph.erase_node(node)
            erase_dead(sources)


def move_before(node: Node, anchor: Node) -> None:
    """Make sure that `node`, and all it is computed from, comes before `anchor`."""
    if node > anchor:
        for source in node.all_input_nodes:
            move_before(source, anchor)
        anchor.prepend(node)


def inline(body: Graph, call: Node, operands: Sequence[Any]) -> None:
    """Replace `call` by a copy of `body`, whose placeholders become `operands`."""
    graph = call.graph
    placeholders = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        results = graph.graph_copy(body, placeholders)
    if isinstance(results, Node):
        call.replace_all_uses_with(results)
    else:
        assert isinstance(results, Sequence)
        for item in list(call.users):
            index: Any = item.args[1]
            for user in list(item.users):
                substitute = {item: results[index]}
                user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda n: substitute.get(n, n))  # noqa: B023
            graph.erase_node(item)
    graph.erase_node(call)
