"""Speed up attention under a mask. The library's kernels skip no tile for one, and read repeated keys."""

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base import gpus
from fx_quant.graph import Builder, PassContext
from fx_quant.graph.matchers.masks import CAUSAL
from fx_quant.graph.nodes import is_tensor, same, value
from fx_quant.passes import sdpa

_FEW_QUERIES = 8


def speed_up_masks(gm: GraphModule, ctx: PassContext) -> None:
    """On a GPU, drop a mask that is known to be all true or causal, and run any other on our kernels.

    With gradients, dropout, fp32 or unusual shapes, the call stays as it is.
    """
    if not (calls := [call for call in sdpa.calls_in(gm) if _is_supported(call, ctx)]):
        return
    replacer = sdpa.Replacer(gm)
    for call in calls:
        given, operands, build = sdpa.arguments_of(call), replacer.operands(call), Builder(call)
        mask, (query, key, values) = given["attn_mask"], map(value, operands)
        if replacer.pattern(mask) and query.shape[3] == values.shape[3]:
            options = {"is_causal": replacer.pattern(mask) == CAUSAL, "scale": given["scale"]}
            options["enable_gqa"] = query.shape[1] != key.shape[1]
            replacer.substitute(call, build.call(F.scaled_dot_product_attention, *operands, **options))
        elif not _is_bias_for_many_queries(mask, operands[0]):
            result = build.call(
                ops.attention, *operands, *replacer.with_extents(mask, call), sdpa.scale_of(call)
            )
            replacer.substitute(call, build.call("transpose", result, 1, 2))


def _is_supported(call: Node, ctx: PassContext) -> bool:
    given = sdpa.arguments_of(call)
    if given["attn_mask"] is None or not is_tensor(call) or value(call).requires_grad or sdpa.obstacle(call):
        return False
    device = value(call).device
    dtypes = {value(each).dtype for each in (call, given["query"], given["key"], given["value"])}
    gpu = ctx.gpu(device)
    return (
        gpu is not None and not gpus.obstacle(device, gpu) and dtypes in ({torch.float16}, {torch.bfloat16})
    )


def _is_bias_for_many_queries(mask: Node, query: Node) -> bool:
    """An additive mask that differs from head to head leaves no tile to skip, and the library is as fast."""
    queries, shape = value(query).shape[2], value(mask).shape
    is_bias = value(mask).dtype != torch.bool and len(shape) > 2 and not same(shape[-3:-2], [1])
    return is_bias and not (isinstance(queries, int) and queries <= _FEW_QUERIES)
