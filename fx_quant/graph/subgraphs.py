"""The bodies of checkpointed regions, branches and loops."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.operators import HigherOrderOperator
from fx_quant.graph.weights import ORIGIN

# Each takes its bodies, then the operands that become the bodies' placeholders, in order.
_REWRITABLE = {"cond", "while_loop", "tag_activation_checkpoint", "wrap"}


def bodies(gm: GraphModule, call: Node) -> list[GraphModule]:
    if not isinstance(call.target, HigherOrderOperator):
        return []
    found = [getattr(gm, str(n.target), None) for n in call.all_input_nodes if n.op == "get_attr"]
    return [body for body in found if isinstance(body, GraphModule)]


def is_rewritable(call: Node) -> bool:
    return isinstance(call.target, HigherOrderOperator) and call.target.name() in _REWRITABLE


def operands(call: Node) -> list[Any]:
    last_body = max(i for i, arg in enumerate(call.args) if isinstance(arg, Node) and arg.op == "get_attr")
    groups = [arg if isinstance(arg, Sequence) else [arg] for arg in call.args[last_body + 1 :]]
    return [operand for group in groups for operand in group]


def add_operand(call: Node, operand: Node) -> None:
    *others, last = call.args
    call.args = (*others, (*last, operand)) if isinstance(last, Sequence) else (*call.args, operand)


def walk(gm: GraphModule) -> Iterator[GraphModule]:
    """`gm`, then each body that passes may rewrite, with its weights marked as such."""
    yield gm
    for call in filter(is_rewritable, list(gm.graph.nodes)):
        # A loop's first operands change from one iteration to the next.
        carried = len(call.args[2]) if call.target.name() == "while_loop" else 0
        for body in bodies(gm, call):
            pairs = list(zip(body.graph.find_nodes(op="placeholder"), operands(call), strict=True))
            for placeholder, operand in pairs[carried:]:
                if isinstance(operand, Node) and ORIGIN in operand.meta:
                    placeholder.meta[ORIGIN] = operand.meta[ORIGIN]
            yield from walk(body)


def copy_graph(gm: GraphModule) -> GraphModule:
    """A copy that can be edited. It shares example values, and refers to no real input."""
    graph = type(gm.graph)()
    copies: dict[Node, Node] = {}
    for node in gm.graph.nodes:
        copies[node] = copy = graph.node_copy(node, copies.__getitem__)
        copy.meta.pop("grapharg", None)
    duplicate = GraphModule(gm, graph)
    for name, child in list(duplicate.named_children()):
        if isinstance(child, GraphModule):
            setattr(duplicate, name, copy_graph(child))
    dynamo.copy_dynamo_metadata(gm, duplicate)
    return duplicate
