"""Attention under a mask, which reads only the keys that the mask leaves."""

import math

import torch
from torch import Tensor

from fx_quant.ops.arguments import check_shape, is_shape_only
from fx_quant.ops.gradients import refuse_gradient
from fx_quant.ops.table import define, define_composite

# A key whose additive mask is this far below its row's largest gets no weight, whatever its score.
_BEYOND_ANY_SCORE = 1e30


@define_composite
def mask_extents(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: the first key that counts, the end of those keys, and how many are left unchanged."""
    counts = unchanged = mask
    if mask.dtype != torch.bool:
        values = mask.float()
        is_far_below = values < values.amax(-1, keepdim=True) - _BEYOND_ANY_SCORE
        counts = ~(is_far_below | (values == -math.inf))
        unchanged = counts & (values == 0)
    keys = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device)
    first = torch.where(counts, keys, torch.iinfo(torch.int32).max).amin(-1)
    return first, torch.where(counts, keys + 1, 0).amax(-1), unchanged.sum(-1, dtype=torch.int32)


NO_GRADIENT = refuse_gradient("attention", "Use scaled_dot_product_attention to train.")


@define(NO_GRADIENT)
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
    if is_causal:
        mask = query.new_ones(queries, key.shape[2], dtype=torch.bool).tril()
    key, value = (each.float().repeat_interleave(heads // key.shape[1], 1) for each in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = query.float() @ key.mT * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(batch, -1, queries, 1)], -1)
        weights = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
        result = weights[..., : key.shape[2]] @ value
    return result.to(query.dtype).transpose(1, 2).contiguous()
