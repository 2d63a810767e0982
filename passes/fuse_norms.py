"""Fuse ``[residual add] -> norm -> quantize`` into one op."""

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_unused, move_before, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.fusion import Site, sites
from fx_quant.graph.nodes import binary_operands, has_shape, is_contiguous, op_name, operand, value
from fx_quant.graph.norms import Norm, match_norm
from fx_quant.graph.weights import Weights
from fx_quant.numerics.references import FLOAT_DTYPES


def fuse_norms(gm: GraphModule, ctx: PassContext) -> None:
    """Other users of the sum or of the norm get them from the same op, unquantized."""
    weights, effects = Weights(gm.graph), Effects(gm.graph)
    for site in sites(gm):
        norm = match_norm(site.producer)
        if norm is None:
            continue
        inputs = [norm.x, norm.weight, norm.bias, norm.eps]
        if not site.can_fuse(inputs, effects):
            continue
        terms = _residual_terms(norm, site, weights, effects)
        # With a residual, the op takes the add's place, since the sum may have users before the norm.
        anchor = norm.x if terms else site.producer
        x, residual = terms or (norm.x, None)
        for parameter in _parameters(norm):
            move_before(parameter, anchor)
        op = ops.layernorm_fp8 if norm.centred else ops.rmsnorm_fp8
        outputs = site.call(
            anchor, op, x=x, weight=norm.weight, bias=norm.bias, eps=norm.eps, residual=residual
        )
        site.replace_with(outputs, inputs)
        if terms:
            replace(norm.x, outputs[3])
        erase_unused(outputs[3:])


def _residual_terms(norm: Norm, site: Site, weights: Weights, effects: Effects) -> tuple[Node, Node] | None:
    """The two terms, if the norm's input is a sum that the op can compute."""
    total = norm.x
    terms = binary_operands(total, "add")
    if not terms or not all(
        has_shape(t, value(total).shape) and value(t).dtype in FLOAT_DTYPES for t in terms
    ):
        return None
    others = _parameters(norm)
    fits = (
        is_contiguous(total)
        and torch.promote_types(*(value(term).dtype for term in terms)) == value(total).dtype
        and all(other < total or weights.is_constant(other) or _is_setting(other) for other in others)
        and effects.can_move([total, *others], total, site.producer)
        and not effects.is_written(total)  # The backward pass reads it.
    )
    return terms if fits else None


def _parameters(norm: Norm) -> list[Node]:
    return [each for each in (norm.weight, norm.bias, norm.eps) if isinstance(each, Node)]


def _is_setting(node: Node) -> bool:
    """With dynamic shapes, a float such as eps comes in as a tensor, which is read just before its use."""
    return op_name(node) == "item" and operand(node).op == "placeholder"
