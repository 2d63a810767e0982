"""Compute a rotary embedding's sines and cosines once. Left alone, Inductor redoes them for every head."""

from torch.fx import GraphModule, Node

from fx_quant._base.torch_api.inductor import inductor_prims
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import PassContext
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import CASTS, RESHAPES, has_shape, is_tensor, op_name, value


def store_rotary_tables(gm: GraphModule, ctx: PassContext) -> None:
    """On a GPU, give a buffer of its own to each sine or cosine that is broadcast."""
    effects = Effects(gm.graph)
    for node in [node for node in gm.graph.nodes if op_name(node) in ("sin", "cos") and is_tensor(node)]:
        table = _after_scaling(node)
        is_plain = not (value(table).requires_grad or effects.is_written(table))
        if is_plain and ctx.gpu(value(table).device) and _is_broadcast(table):
            users, build = list(table.users), Builder(table.next)
            stored = build.call(inductor_prims.force_stride_order, table, build.call("stride", table))
            for user in users:
                user.replace_input_with(table, stored)


def _after_scaling(node: Node) -> Node:
    while len(node.users) == 1:
        (user,) = node.users
        if op_name(user) not in {"mul", *CASTS} or not has_shape(user, value(node).shape):
            break
        node = user
    return node


def _is_broadcast(node: Node) -> bool:
    return any(
        _is_broadcast(user)
        if op_name(user) in RESHAPES
        else op_name(user) == "mul" and not has_shape(user, value(node).shape)
        for user in node.users
    )
