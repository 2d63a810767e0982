"""Turn each selected product with stacked experts into `quantize`, then `grouped_mm`."""

import functools

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph import Builder, PassContext
from fx_quant.graph.edits import replace
from fx_quant.graph.layers import Experts, selection
from fx_quant.graph.nodes import CASTS, RESHAPES, arguments, calls_to, is_contiguous, op_name, value

# Inductor unrolls shorter sums itself, and longer ones fill its reduction kernels.
_UNROLLED = range(8, 17)
_WEIGHTING = CASTS | RESHAPES | {"mul", "clone", "masked_fill"}


def quantize_experts(gm: GraphModule, ctx: PassContext) -> None:
    """Rewrite the experts that the config selects, with the model's sort, gather and bias inside."""
    Experts.rewrite(gm, selection.select(ctx.find(gm, Experts), ctx), ctx)
    for product in calls_to(gm, ops.grouped_mm):
        steps = [product]
        for step in steps:
            steps += [user for user in step.users if op_name(user) in _WEIGHTING and user not in steps]
        for total in {user for step in steps for user in step.users if op_name(user) == "sum"}:
            _unroll(total)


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
