"""Attention under a mask, which reads only the keys that the mask leaves."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fx_quant.ops.arguments import check_shape, is_shape_only
from fx_quant.ops.gradients import Gradient, Gradients, refuse_gradient
from fx_quant.ops.table import define, define_composite

# A key whose additive mask is this far below its row's largest gets no weight, whatever its score.
_BEYOND_ANY_SCORE = 1e30
_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? first, Tensor? end, Tensor? unchanged"
)
_OPTIONS = "float scale, bool is_causal, Tensor? sinks, float cap"


@define_composite
def mask_extents(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: the first key that counts, the end of those keys, and how many are left unchanged."""
    counts = unchanged = mask
    if mask.dtype != torch.bool:
        values = mask.float()
        is_far_below = values < values.amax(-1, keepdim=True) - _BEYOND_ANY_SCORE
        counts = ~(is_far_below | (values == -math.inf))
        unchanged = counts & (values == 0)
    # In 64 bits, since torch 2.11 cannot compile a split reduction of int32 places along a symbolic length.
    keys = torch.arange(mask.shape[-1], device=mask.device)
    first = torch.where(counts, keys, torch.iinfo(torch.int32).max).amin(-1)
    return first.int(), torch.where(counts, keys + 1, 0).amax(-1).int(), unchanged.sum(-1, dtype=torch.int32)


def _forward(ctx: Any, run: Callable[..., Tensor], **given: Any) -> Tensor:
    if "mask" in ctx.needs:
        raise ValueError("fx_quant's attention gives its mask no gradient. Use scaled_dot_product_attention.")
    result, totals = attention_forward(**given)
    ctx.options = {name: given.pop(name) for name in ("scale", "is_causal", "cap")}
    tensors = given | {"result": result, "totals": totals}
    ctx.saved_names = list(tensors)
    ctx.save_for_backward(*tensors.values())
    return result


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    if torch.is_grad_enabled():
        raise RuntimeError("fx_quant does not support double backward through attention.")
    saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
    *d_operands, d_sinks = attention_backward(grad=grad, **saved, **ctx.options)
    found = zip(("query", "key", "value"), (each.transpose(1, 2) for each in d_operands), strict=True)
    return dict(found, sinks=d_sinks.sum((0, 2)) if "sinks" in ctx.needs else None)


@define(Gradient(_forward, _backward))
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    first: Tensor | None,
    end: Tensor | None,
    unchanged: Tensor | None,
    scale: float,
    is_causal: bool = False,
    sinks: Tensor | None = None,
    cap: float = 0.0,
) -> Tensor:
    """`scaled_dot_product_attention` with grouped heads, as [batch, queries, heads, width].

    `first`, `end` and `unchanged` are the `mask_extents` of `mask`. Each head's sink is one more score in its
    softmax, with no value. With a `cap`, a scaled score x becomes ``cap * tanh(x / cap)`` before the mask.
    """
    if {query.dim(), key.dim(), value.dim(), 4 if mask is None else mask.dim()} != {4}:
        raise ValueError("attention takes 4-D tensors.")
    if query.shape[1] % key.shape[1] or scale <= 0 or cap < 0:
        raise ValueError("attention takes whole groups of query heads, and a positive scale and cap.")
    if any((each is None) != (mask is None) for each in (first, end, unchanged)) or (
        is_causal and mask is not None
    ):
        raise ValueError("A mask needs its mask_extents, and cannot go with is_causal.")
    batch, heads, queries, width = query.shape
    check_shape("key", key, (batch, *key.shape[1:3], width))
    check_shape("value", value, (*key.shape[:3], value.shape[-1]))
    check_shape("sinks", sinks, (heads,))
    if mask is not None:
        check_shape("mask", mask, (*mask.shape[:3], key.shape[2]))
        for name, extent in (("first", first), ("end", end), ("unchanged", unchanged)):
            check_shape(name, extent, mask.shape[:3])
    if is_shape_only(query):
        return query.new_empty(batch, queries, heads, value.shape[-1])
    with torch.autocast(query.device.type, enabled=False):
        weights = _weights(_scores(query, key, scale, cap), mask, is_causal, sinks)[0]
        return _by_token(weights[..., : key.shape[2]] @ _for_each_head(value, heads), query.dtype)


@define(
    refuse_gradient("attention_forward", "Call attention instead."),
    f"attention_forward({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)",
)
def attention_forward(**given: Any) -> tuple[Tensor, Tensor]:
    """`attention`, and in base 2 each row's largest score and the logarithm of its sum of weights."""
    result, query = attention(**given), given["query"]
    if is_shape_only(query):
        return result, query.new_empty(*query.shape[:3], 2, dtype=torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, given["key"], given["scale"], given["cap"])
        return result, _weights(scores, given["mask"], given["is_causal"], given["sinks"])[1]


@define(
    refuse_gradient("attention_backward"),
    f"attention_backward(Tensor grad, Tensor result, Tensor totals, {_OPERANDS}, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
def attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, **given: Any
) -> tuple[Tensor, ...]:
    """The three operands' gradients, each with its heads second to last, and each row's for its sink."""
    if is_shape_only(query):
        blanks = (each.new_empty(each.transpose(1, 2).shape) for each in (query, key, value))
        return *blanks, query.new_empty(query.shape[:3], dtype=torch.float32)
    heads, keys, grad = query.shape[1], key.shape[2], grad.float().transpose(1, 2)
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, scale, cap)
        weights = _weights(scores, given["mask"], given["is_causal"], given["sinks"])[0]
        weights, sunk = weights[..., :keys], weights[..., keys:].sum(-1)
        d_weights = grad @ _for_each_head(value, heads).mT
        mean = (weights * d_weights).sum(-1, keepdim=True)
        d_scores = weights * (d_weights - mean) * scale * (1 - (scores / cap).square() if cap else 1)
        shared = d_scores.mT @ query.float(), weights.mT @ grad
        d_operands = (
            d_scores @ _for_each_head(key, heads),
            *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in shared),
        )
    return *(_by_token(each, query.dtype) for each in d_operands), (-sunk * mean[..., 0]).contiguous()


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    return shared.float().repeat_interleave(heads // shared.shape[1], 1)


def _by_token(by_head: Tensor, dtype: torch.dtype) -> Tensor:
    return by_head.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format, copy=True)


def _scores(query: Tensor, key: Tensor, scale: float, cap: float) -> Tensor:
    scores = query.float() @ _for_each_head(key, query.shape[1]).mT * scale
    return cap * (scores / cap).tanh() if cap else scores


def _weights(
    scores: Tensor, mask: Tensor | None, is_causal: bool, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The softmax, with any sink's weight last, and the totals that `attention_forward` gives."""
    if is_causal:
        mask = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    peak = scores.amax(-1, keepdim=True)
    totals = torch.cat([peak, (scores - peak).logsumexp(-1, keepdim=True)], -1) / math.log(2)
    return scores.softmax(-1).masked_fill(peak == -math.inf, 0), totals.masked_fill(peak == -math.inf, 0)
