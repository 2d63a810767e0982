"""Linears whose weight is compressed: the graph dequantizes it, and the product need not."""

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.op_arguments import stored_as
from fx_quant.passes.edits import Builder, erase_unused
from fx_quant.passes.effects import Effects, storage
from fx_quant.passes.nodes import (
    CASTS,
    VIEWS,
    arguments,
    before_casts,
    is_contiguous,
    op_name,
    operand,
    value,
)
from fx_quant.passes.weights import STORED, is_parameter
from fx_quant.quantization import scale_dtype
from fx_quant.read_only import REFUSAL
from fx_quant.spec import Spec


def stored_operands(weight: Node, spec: Spec, use: Node) -> list[Node] | None:
    """The data and scales that `weight` was dequantized from, if they are what `spec` asks for."""
    source = rows = before_casts(weight)
    while op_name(source) in VIEWS | CASTS:
        source = operand(source)
    if source.target is not ops.dequantize or storage(source) != storage(rows) or not is_contiguous(rows):
        return None
    data, scale, width, _, format, tile = arguments(
        source, "data", "scale", "width", "dtype", "format", "tile"
    )
    is_as_asked = (format, tile and tuple(tile)) == stored_as(spec) and value(scale).dtype == scale_dtype(
        spec
    )
    (first, misplaced), count = divmod(value(rows).storage_offset(), width), len(value(rows))
    if not is_as_asked or misplaced or value(rows).shape[1] != width:
        return None
    operands = [data, scale]
    if count != len(value(data)):  # Cross-attention takes a packed projection apart.
        across = spec.tile[0]
        if across and first % across:
            return None
        operands[0] = Builder(use).call("narrow", data, 0, first, count)
        if across:
            operands[1] = Builder(use).call("narrow", scale, 0, first // across, -(-count // across))
    for node in operands:
        node.meta[STORED] = True
    return operands


def refuse_writes(gm: GraphModule, effects: Effects) -> None:
    """A write would reach only the dequantized copy."""
    for node in gm.graph.find_nodes(op="call_function", target=ops.dequantize):
        if is_parameter(operand(node)) and effects.is_written(node):
            raise RuntimeError(REFUSAL)


def drop_dequantizing(gm: GraphModule) -> None:
    """Erase the dequantized weights that nothing reads any more."""
    for node in gm.graph.find_nodes(op="call_function", target=ops.dequantize):
        views = [node]
        for view in views:
            views += [user for user in view.users if op_name(user) in VIEWS | CASTS]
        erase_unused(views)
