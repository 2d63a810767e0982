"""Speed up attention. The library's kernels skip no tile for a mask, and read repeated keys."""

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base import gpus
from fx_quant.graph import Builder, PassContext
from fx_quant.graph.context import LEFT_ALONE
from fx_quant.graph.matchers.attention import match_attention
from fx_quant.graph.matchers.masks import CAUSAL
from fx_quant.graph.nodes import calls_to, is_tensor, op_name, same, steps_to, value
from fx_quant.passes import sdpa

_FEW_QUERIES = 8
_NO_MASK = (None,) * 4


def speed_up_masks(gm: GraphModule, ctx: PassContext) -> None:
    """On a GPU, drop a mask that is known to be all true or causal, and run any other on our kernels.

    They also take attention that is spelled out in plain ops, and a decoder's attention of varying length.
    With dropout, a mask that is trained, fp32 or unusual shapes, the call stays as it is.
    """
    candidates = [node for node in gm.graph.nodes if sdpa.is_call(node) or op_name(node) == "matmul"]
    if not (candidates := [node for node in candidates if _has_kernels(node, ctx)]):
        return
    replacer = sdpa.Replacer(gm)
    for node in candidates:
        (_replace_call if sdpa.is_call(node) else _replace_spelled_out)(node, replacer)
    if any(each.users for each in calls_to(gm, ops.from_cache)):
        ctx.fallbacks.append(
            "a step decodes the whole 8-bit KV cache, because more than plain attention reads it."
        )


def _replace_call(call: Node, replacer: sdpa.Replacer) -> None:
    given, build = sdpa.arguments_of(call), Builder(call)
    mask, is_causal = given["attn_mask"], bool(given["is_causal"])
    if sdpa.obstacle(call) or _is_trained(mask):
        return
    query, key, values = (value(given[name]) for name in ("query", "key", "value"))
    if is_known := bool(mask and replacer.pattern(mask) and query.shape[3] == values.shape[3]):
        is_causal = replacer.pattern(mask) == CAUSAL
        mask = None
    if mask is None:
        # cuDNN, which the library would call, takes longer to plan for each new length than to run.
        is_decoder = (is_causal or same(query.shape[2:3], [1])) and (
            value(call).requires_grad or not is_known
        )
        is_ours = is_decoder and not isinstance(key.shape[2], int) and not call.meta.get(LEFT_ALONE)
    else:
        is_ours = not _is_bias_for_many_queries(mask, given["query"])
    if not (is_ours or is_known):
        return
    operands = [_autocast(each, call) for each in replacer.operands(call)]
    if is_ours:
        masking = _NO_MASK if mask is None else replacer.with_extents(_autocast(mask, call), call)
        _attend(call, replacer, *operands, *masking, sdpa.scale_of(call), is_causal)
    else:
        options = {"is_causal": is_causal, "scale": given["scale"]}
        options["enable_gqa"] = query.shape[1] != value(operands[1]).shape[1]
        replacer.substitute(call, build.call(F.scaled_dot_product_attention, *operands, **options))


def _autocast(operand: Node, call: Node) -> Node:
    """Autocast leaves no node, but shows in a result that is narrower than the query or the keys."""
    given, dtype = sdpa.arguments_of(call), value(call).dtype
    is_cast = value(operand).is_floating_point() and not _are_alike(
        call, given["query"], given["key"], given["value"]
    )
    return Builder(call).call("to", operand, dtype) if is_cast and value(operand).dtype != dtype else operand


def _is_trained(mask: Node | None) -> bool:
    return mask is not None and value(mask).requires_grad


def _replace_spelled_out(node: Node, replacer: sdpa.Replacer) -> None:
    if (found := match_attention(node)) is None:
        return
    tensors, mask = (found.query, found.key, found.value), found.mask
    inputs = [each for each in (*tensors, mask, found.sinks) if each is not None]
    steps = [each for each in steps_to(node, inputs) if not isinstance(value(each), int | torch.SymInt)]
    if (
        not _are_alike(node, *tensors)
        or sdpa.unusual(*tensors, mask)
        or _is_trained(mask)
        # Where the weights are returned, they must be computed anyway.
        or any(
            user not in steps and (user.users or user.op == "output") for s in steps[:-1] for user in s.users
        )
        or not replacer.effects.can_move([*inputs, *steps], steps[0], node)
    ):
        return
    masking = _NO_MASK if mask is None else replacer.with_extents(mask, node)
    sinks = found.sinks and Builder(node).call("reshape", found.sinks, -1)
    operands = replacer.without_repeats(*tensors, node)
    _attend(node, replacer, *operands, *masking, found.scale, False, sinks, float(found.cap))


def _attend(node: Node, replacer: sdpa.Replacer, query: Node, key: Node, values: Node, *rest: object) -> None:
    build = Builder(node)
    if (
        all(_is_from_cache(each, node, replacer) for each in (key, values))
        and key.args[2]
        and not values.args[2]
    ):
        result = build.call(ops.attention_on_codes, query, *key.args[:3], *values.args[:2], *rest)
    else:
        result = build.call(ops.attention, query, key, values, *rest)
    replacer.substitute(node, build.call("transpose", result, 1, 2))


def _is_from_cache(heads: Node, use: Node, replacer: sdpa.Replacer) -> bool:
    """Whether it is decoded from an 8-bit cache, which the kernel can read as it is."""
    return heads.target is ops.from_cache and replacer.effects.can_move(
        [*heads.all_input_nodes, heads], heads, use
    )


def _has_kernels(node: Node, ctx: PassContext) -> bool:
    if not is_tensor(node) or value(node).dtype not in (torch.half, torch.bfloat16):
        return False
    gpu = ctx.gpu(value(node).device)
    return gpu is not None and not gpus.obstacle(value(node).device, gpu)


def _are_alike(*nodes: Node) -> bool:
    return len({value(each).dtype for each in nodes}) == 1


def _is_bias_for_many_queries(mask: Node, query: Node) -> bool:
    """An additive mask that differs from head to head leaves no tile to skip, and the library is as fast."""
    queries, shape = value(query).shape[2], value(mask).shape
    is_bias = value(mask).dtype != torch.bool and len(shape) > 2 and not same(shape[-3:-2], [1])
    return is_bias and not (isinstance(queries, int) and queries <= _FEW_QUERIES)
