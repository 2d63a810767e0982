"""Apply a gated activation in the epilogue of the product that gives both its operands."""

import math

from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_quant import ops
from fx_quant._base.gpus import Gpu
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_dead, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers.activations import Activation, match_activation
from fx_quant.graph.nodes import (
    arguments,
    before_casts,
    binary_operands,
    has_shape,
    is_contiguous,
    is_tensor,
    named_arguments,
    op_name,
    same,
    steps_to,
    value,
)
from fx_quant.graph.weights import needs_gradients
from fx_quant.numerics.methods import method_for
from fx_quant.ops.arguments import Operand, by_name

_FEW_ROWS = 256  # With more, operands that must be decoded may go to the library's 16-bit product.


def fuse_gates(gm: GraphModule, ctx: PassContext) -> None:
    """On a GPU, for the products that no library kernel would run faster."""
    effects = Effects(gm.graph)
    for node in [node for node in gm.graph.nodes if op_name(node) == "mul"]:
        activation = match_activation(node)
        if activation is None or activation.multiplier is None or not is_contiguous(node):
            continue
        (product, gate), (other, multiplier) = _half(activation.x), _half(activation.multiplier)
        if product is None or product is not other or gate == multiplier or needs_gradients(product):
            continue
        steps, gpu = steps_to(node, [product]), ctx.gpu(value(node).device)
        is_only_use = all(user in steps for step in (product, *steps[:-1]) for user in step.users)
        is_alike = value(node).dtype == value(product).dtype
        reads = [product, *product.all_input_nodes, *steps]
        if (
            gpu
            and is_only_use
            and is_alike
            and _pays(product, gpu)
            and effects.can_move(reads, product, node)
        ):
            _fuse(node, product, activation, gate_first=gate == 0)


def _half(part: Node) -> tuple[Node | None, int | None]:
    """The product that `part` is half of, and which half it is."""
    part = before_casts(part)
    pieces, index = binary_operands(part, "getitem") or (None, None)
    if op_name(part) == "narrow":
        whole, _, start = arguments(part, "input", "dim", "start")
        index = (
            0 if start == 0 else 1 if type(start) is int and same([start], value(part).shape[-1:]) else None
        )
    elif pieces and op_name(pieces) in ("chunk", "split") and len(value(pieces)) == 2:
        whole = arguments(pieces, "input")[0]
    else:
        return None, None
    is_product = is_tensor(whole) and whole.target is ops.scaled_mm and index in (0, 1)
    fits = is_product and has_shape(whole, (*value(part).shape[:-1], 2 * value(part).shape[-1]))
    return (whole, index) if fits else (None, None)


def _pays(product: Node, gpu: Gpu) -> bool:
    given = map_arg(named_arguments(product), value)
    x, weight = (Operand.read(name, given) for name in ("x", "weight"))
    assert weight.spec is not None
    method, rows = method_for(x.spec, weight.spec), math.prod(value(product).shape[:-1])
    if method.decodes_on(gpu):
        return given["prefill"] == "int8" or statically_known_true(rows <= _FEW_ROWS)
    if method.has_one_row_schedule and statically_known_true(rows == 1):
        return True
    return method.is_for_speed and not method.needs_fp8_units


def _fuse(node: Node, product: Node, activation: Activation, *, gate_first: bool) -> None:
    gating = {"kind": activation.kind, "gate_first": gate_first}
    given = by_name(ops.gated_mm, (), named_arguments(product) | gating)
    operands = node.all_input_nodes
    replace(node, Builder(node).call(ops.gated_mm, **given))
    erase_dead(operands)
