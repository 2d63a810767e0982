"""Fuse ``[residual add] -> norm -> [scale and shift] -> quantize`` into one op."""

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph.behaviour import behaviour_of
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_unused, move_before, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers.norms import Modulated, match_modulated
from fx_quant.graph.nodes import (
    before_casts,
    binary_operands,
    has_shape,
    is_contiguous,
    is_float_cast,
    op_name,
    operand,
    steps_to,
    value,
)
from fx_quant.graph.weights import Weights
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.passes.fusion import Site, sites


def fuse_norms(gm: GraphModule, ctx: PassContext) -> None:
    """Other users of the sum or of the norm get them from the same op, unquantized."""
    weights, effects = Weights(gm.graph), Effects(gm.graph)
    for site in sites(gm):
        found = match_modulated(site.producer)
        if found is None or not _can_fuse(found, site, effects):
            continue
        norm, total = found.norm, _before_widening(found.norm.x)
        terms = _residual_terms(total)
        if terms and not _can_take_the_place_of(total, found, site, weights, effects):
            terms = None
        # With a residual, the op takes the add's place, since the sum may have users before the norm.
        anchor = total if terms else site.producer
        for parameter in found.parameters:
            move_before(parameter, anchor)
        x, residual = _as_operands(total, terms, Builder(anchor)) if terms else (norm.x, None)
        weight, bias = found.folded(Builder(anchor), x)
        op = ops.layernorm_fp8 if norm.centred else ops.rmsnorm_fp8
        outputs = site.call(anchor, op, x=x, weight=weight, bias=bias, eps=norm.eps, residual=residual)
        site.replace_with(outputs, found.inputs)
        if terms:
            erase_unused([norm.x] if norm.x is not total else [])
            replace(total, outputs[3])
        erase_unused(outputs[3:])


def _can_fuse(found: Modulated, site: Site, effects: Effects) -> bool:
    # In ``n * sigmoid(n)``, the factor needs the very norm that the op would replace.
    steps = set(steps_to(site.producer, found.inputs))
    is_circular = any(steps & _later_sources(each, min(steps).prev) for each in found.parameters)
    return not is_circular and site.can_fuse(found.inputs, effects)


def _before_widening(x: Node) -> Node:
    """A model that norms in fp32 keeps its residual stream in 16 bits."""
    return operand(x) if is_float_cast(x) and value(x).dtype == torch.float32 else x


def _residual_terms(total: Node) -> tuple[Node, Node] | None:
    """The two terms, if `total` is a sum that the op can compute, or a cast of one."""
    add = before_casts(total)
    terms = binary_operands(add, "add")
    if not terms or not all(has_shape(t, value(add).shape) and value(t).dtype in FLOAT_DTYPES for t in terms):
        return None
    return terms if torch.promote_types(*(value(term).dtype for term in terms)) == value(add).dtype else None


def _as_operands(total: Node, terms: tuple[Node, Node], build: Builder) -> tuple[Node, Node | None]:
    """A sum that is cast is given whole. The kernel still computes it, as it does any pointwise input."""
    return (build.call("to", operand(total), value(total).dtype), None) if is_float_cast(total) else terms


def _can_take_the_place_of(
    total: Node, found: Modulated, site: Site, weights: Weights, effects: Effects
) -> bool:
    def can_come_first(parameter: Node) -> bool:
        if weights.is_constant(parameter) or _is_setting(parameter):
            return True
        later = _later_sources(parameter, total)
        reads = [source for node in later for source in node.all_input_nodes]
        return (
            total not in (parameter, *reads)
            and all(node.op.startswith("call") and behaviour_of(node).is_pure for node in later)
            and effects.can_move([*reads, *later], total, site.producer)
        )

    return (
        is_contiguous(total)
        and all(map(can_come_first, found.parameters))
        and effects.can_move([total, *found.parameters], total, site.producer)
        and not effects.is_written(total)  # The backward pass reads it.
    )


def _later_sources(node: Node, anchor: Node) -> set[Node]:
    """`node` and what it is computed from, as far as they come after `anchor`."""
    found, pending = set(), [node]
    while pending:
        if (each := pending.pop()) not in found and each > anchor:
            found.add(each)
            pending += each.all_input_nodes
    return found


def _is_setting(node: Node) -> bool:
    """With dynamic shapes, a float such as eps comes in as a tensor, which is read just before its use."""
    return op_name(node) == "item" and operand(node).op == "placeholder"
