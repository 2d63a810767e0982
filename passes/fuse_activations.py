"""Fuse ``activation -> quantize`` into one op."""

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.passes.activations import match_activation
from fx_quant.passes.context import PassContext
from fx_quant.passes.effects import Effects
from fx_quant.passes.fusion import sites
from fx_quant.passes.nodes import is_float_cast


def fuse_activations(gm: GraphModule, ctx: PassContext) -> None:
    """Fuse GELU, ReLU and SiLU, plain or gated, however they are spelled."""
    effects = Effects(gm.graph)
    for site in sites(gm):
        activation = match_activation(site.producer)
        if activation is None or not _feeds_only_fp8(site.producer):
            continue
        inputs = [activation.x, activation.multiplier]
        if site.can_fuse(inputs, effects):
            operands = activation.x, activation.kind, activation.multiplier
            site.replace_with(site.call(site.producer, ops.activation_fp8, *operands), inputs)


def _feeds_only_fp8(node: Node) -> bool:
    # The kernel approximates the activation, which only FP8's own rounding makes harmless.
    return all(
        user.target is ops.quantize
        or (user.target is ops.scaled_mm and user.args[0] is not node)  # A gradient's edge.
        or (is_float_cast(user) and _feeds_only_fp8(user))
        for user in node.users
    )
