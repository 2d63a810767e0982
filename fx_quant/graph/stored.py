"""Let a GEMM read a compressed weight directly, bypassing the `dequantize` in the traced graph."""

from torch import Tensor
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


def stored_operands(weight: Node, spec: Spec, use: Node, *, is_balanced: bool) -> list[Node] | None:
    """The data and scales that `weight` was dequantized from, if they are what is asked for."""
    rows, source = before_casts(weight), _dequantizing(weight)
    if source is None:
        return None
    given = named_arguments(source)
    data, scale, width = given["data"], given["scale"], given["width"]
    found = {"format": given["format"], "tile": given["tile"] and tuple(given["tile"])}
    is_as_asked = found == stored_as(spec) and value(scale).dtype == scale_dtype(spec)
    is_as_asked &= (given["rotation"], given["balance"] is not None) == (spec.rotation or 0, is_balanced)
    if not is_as_asked or value(rows).shape[-1] != width or value(rows).dim() != value(data).dim():
        return None
    if value(rows).dim() == 3:
        operands = [data, scale] if _is_whole_stack(value(rows), value(source)) else None
    else:
        operands = _stored_rows(rows, data, scale, spec, Builder(use))
    for node in operands or ():
        node.meta[STORED] = True
    return operands


def stored_order(weight: Node) -> Node | None:
    """The input that each of the stored columns of `weight` takes, unless they are in order."""
    source = _dequantizing(weight)
    return source and named_arguments(source)["order"]


def _dequantizing(weight: Node) -> Node | None:
    source = rows = before_casts(weight)
    while op_name(source) in VIEWS | CASTS:
        source = operand(source)
    return source if source.target is ops.dequantize and are_aliases(source, rows) else None


def _is_whole_stack(view: Tensor, stored: Tensor) -> bool:
    """It may leave out the last rows of each expert, which pad it."""
    steps = zip(view.shape, view.stride(), stored.stride(), strict=True)
    is_in_order = all(size == 1 or ours == theirs for size, ours, theirs in steps)
    return is_in_order and not view.storage_offset() and len(view) == len(stored)


def _stored_rows(rows: Node, data: Node, scale: Node, spec: Spec, build: Builder) -> list[Node] | None:
    (count, width), across = value(rows).shape, spec.tile[0]
    first, misplaced = divmod(value(rows).storage_offset(), width)
    if misplaced or not is_contiguous(rows) or (across and first % across):
        return None
    if count == len(value(data)):
        return [data, scale]
    # Cross-attention takes a packed projection apart.
    data = build.call("narrow", data, 0, first, count)
    return [data, build.call("narrow", scale, 0, first // across, -(-count // across)) if across else scale]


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
