"""Fuse ``activation -> quantize`` into one op."""

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph.context import PassContext
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers.activations import match_activation
from fx_quant.graph.nodes import is_float_cast, named_arguments
from fx_quant.ops.table import OPS
from fx_quant.passes.fusion import sites


def fuse_activations(gm: GraphModule, ctx: PassContext) -> None:
    """Fuse GELU, ReLU and SiLU, plain or gated, however they are spelled."""
    effects = Effects(gm.graph)
    for site in sites(gm):
        activation = match_activation(site.producer)
        if activation is None or not _feeds_only_fp8(site.producer):
            continue
        inputs = [activation.x, activation.multiplier]
        if site.can_fuse(inputs, effects):
            operands = {"x": activation.x, "kind": activation.kind, "multiplier": activation.multiplier}
            site.replace_with(site.call(site.producer, ops.activation_fp8, **operands), inputs)


def _feeds_only_fp8(node: Node) -> bool:
    # The kernel approximates the activation, which is harmless only if the result is quantized.
    return all(
        user.target is ops.quantize
        or _is_gradient_edge(node, user)
        or (is_float_cast(user) and _feeds_only_fp8(user))
        for user in node.users
    )


def _is_gradient_edge(node: Node, user: Node) -> bool:
    if user.target not in OPS:
        return False
    edges = OPS[user.target].gradient_edges
    return all(name in edges for name, given in named_arguments(user).items() if given is node)
