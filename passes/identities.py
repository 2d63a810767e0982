"""Drop nodes that return their input, so that they do not stand between a producer and its linear."""

from torch.fx import GraphModule, Node

from fx_quant.graph.context import PassContext
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import CASTS, arguments, is_tensor, op_name, operand, value


def drop_identities(gm: GraphModule, ctx: PassContext) -> None:
    """Drop dropout in eval mode, and casts and `contiguous` calls that have nothing to do."""
    effects = Effects(gm.graph)
    for node in list(gm.graph.nodes):
        if is_tensor(node) and _is_identity(node, effects):
            node.replace_all_uses_with(operand(node))
            gm.graph.erase_node(node)


def _is_identity(node: Node, effects: Effects) -> bool:
    name = op_name(node)
    if name == "dropout":
        source, probability, training = arguments(node, "input", "p", "training")
        # Tracing gives this alias a storage of its own, which would hide a write to it from later passes.
        return (training is False or probability == 0) and (
            value(node) is value(source) or not effects.is_written(node)
        )
    return (name in CASTS or name == "contiguous") and value(node) is value(operand(node))
