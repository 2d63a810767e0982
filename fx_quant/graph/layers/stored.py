"""Let a GEMM read a compressed weight directly, bypassing the `dequantize` in the traced graph."""

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph.builder import Builder
from fx_quant.graph.edits import erase_unused
from fx_quant.graph.effects import Effects, are_aliases
from fx_quant.graph.nodes import (
    CASTS,
    VIEWS,
    before_casts,
    is_contiguous,
    named_arguments,
    op_name,
    operand,
    value,
)
from fx_quant.graph.weights import STORED, is_parameter
from fx_quant.model.read_only import REFUSAL
from fx_quant.numerics.spec import Spec, scale_dtype
from fx_quant.ops.arguments import stored_as


def stored_operands(weight: Node, spec: Spec, use: Node) -> list[Node] | None:
    """The data and scales that `weight` was dequantized from, if they are what `spec` asks for."""
    source = rows = before_casts(weight)
    while op_name(source) in VIEWS | CASTS:
        source = operand(source)
    if source.target is not ops.dequantize or not are_aliases(source, rows) or not is_contiguous(rows):
        return None
    given = named_arguments(source)
    data, scale, width = given["data"], given["scale"], given["width"]
    found = {"format": given["format"], "tile": given["tile"] and tuple(given["tile"])}
    is_as_asked = found == stored_as(spec) and value(scale).dtype == scale_dtype(spec)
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
    """Raise if the graph writes to a compressed weight, since only a temporary copy would change."""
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
