"""Turn each selected product with stacked experts into `quantize`, then `grouped_mm`."""

import functools

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph import Builder, PassContext, Quantizer
from fx_quant.graph.edits import erase_dead, replace
from fx_quant.graph.matchers.experts import Experts
from fx_quant.graph.nodes import CASTS, RESHAPES, arguments, calls_to, is_contiguous, op_name, rows_of, value
from fx_quant.graph.stored import drop_dequantizing
from fx_quant.passes.experts.canonical import canonicalize
from fx_quant.passes.quantize import backward_of
from fx_quant.recipes import Recipe

# Inductor unrolls shorter sums itself, and longer ones fill its reduction kernels.
_UNROLLED = range(8, 17)
_WEIGHTING = CASTS | RESHAPES | {"mul", "clone", "masked_fill"}


def quantize_experts(gm: GraphModule, ctx: PassContext) -> None:
    """Rewrite the experts that the config selects, with the model's sort, gather and bias inside."""
    if selected := select_experts(gm, ctx):
        quantizer = Quantizer(gm, ctx)
        for layer, recipe in selected:
            _rewrite(layer, recipe, quantizer, ctx)
        drop_dequantizing(gm)
    for product in calls_to(gm, ops.grouped_mm):
        steps = [product]
        for step in steps:
            steps += [user for user in step.users if op_name(user) in _WEIGHTING and user not in steps]
        for total in {user for step in steps for user in step.users if op_name(user) == "sum"}:
            _unroll(total)


def select_experts(gm: GraphModule, ctx: PassContext) -> list[tuple[Experts, Recipe]]:
    """Each is now a call of `grouped_linear`."""
    selected = ctx.select(gm, Experts)
    calls = canonicalize(gm.graph, [layer for layer, _ in selected]) if selected else []
    pairs = zip(selected, calls, strict=True)
    return [(Experts(call, layer.owner, layer.source), recipe) for (layer, recipe), call in pairs]


def _rewrite(layer: Experts, recipe: Recipe, quantizer: Quantizer, ctx: PassContext) -> None:
    node, weight, flat = layer.node, layer.weight, layer.input
    given = quantizer.arguments(layer, recipe, rows_of(flat) if value(rows_of(flat)).dim() > 1 else flat)
    given |= {"experts": node.args[3], "repeats": node.args[4], "outputs": layer.out_features}
    if layer.needs_gradient:
        given["backward"] = str(backward_of(layer, recipe, None))
    ctx.rewrite_unchecked(layer, Builder(node).call(ops.grouped_mm, **given), recipe)
    erase_dead([flat, weight])


def _unroll(total: Node) -> None:
    """The sum over each token's experts. As pointwise work, it fuses with what follows."""
    terms, axis = arguments(total, "input", "dim")
    is_plain = len(total.args) + len(total.kwargs) == 2 and axis == 1 and value(terms).dim() == 3
    if not is_plain or value(total).requires_grad or not is_contiguous(terms):
        return
    count, dtype = value(terms).shape[1], value(total).dtype
    if isinstance(count, int) and count in _UNROLLED and dtype.is_floating_point:
        build = Builder(total)
        wide = build.call("to", terms, torch.promote_types(dtype, torch.float32))
        parts = (build.call("select", wide, 1, index) for index in range(count))
        replace(
            total, build.call("to", functools.reduce(functools.partial(build.call, torch.add), parts), dtype)
        )
