"""Attention with both its products in 8 bits. docs/diffusion.md gives the recipe."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant.numerics.scales import SMALLEST_SCALE
from fx_quant.ops.arguments import check_broadcast, check_shape, is_shape_only
from fx_quant.ops.gradients import refuse_gradient
from fx_quant.ops.table import define, define_composite

KEYS_PER_SCALE, FEWEST_TILES = 128, 2
LARGEST_WEIGHT = 448.0  # Of e4m3. A row's largest weight is lifted to it.
LARGEST_CODE = 127.0

_BARRED = -9e3  # Models mask a key out with -1e4 or less, which bf16 rounds to -9984.
_MOST_SCORES_AT_ONCE = 2**24
_NO_GRADIENT = refuse_gradient("8-bit attention", "Use scaled_dot_product_attention to train.")


@define_composite
def used_keys(mask: Tensor, kv_heads: int) -> Tensor:
    """For each sequence and group of heads of a 4-D mask, the keys that any query attends to, else all."""
    # Softmax ignores what a row's scores have in common, so a query that is barred from all keys uses all.
    used = (mask if mask.dtype == torch.bool else mask - mask.amax(-1, keepdim=True) > _BARRED).any(2)
    used = used | ~used.any(-1, keepdim=True)
    return used.unflatten(1, (kv_heads, -1)).any(2) if used.shape[1] > 1 else used


@define(_NO_GRADIENT)
def quantize_for_attention(
    key: Tensor, value: Tensor, used: Tensor | None, reach: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes and the scales of both, padded to whole tiles.

    Only the first `reach` keys count, and of those only the `used` ones, as [batch, heads, keys].
    """
    if key.dim() != 4 or value.dim() != 4 or (used is not None and used.dtype != torch.bool):
        raise ValueError("quantize_for_attention takes [batch, heads, keys, width], and a boolean `used`.")
    batch, heads, keys, _ = key.shape
    check_shape("value", value, (batch, heads, keys, value.shape[3]))
    check_broadcast("used", used, (batch, heads, keys))
    # torch would assume of an axis that may have length 1 that it always or never has.
    blocks = torch.sym_max((keys + KEYS_PER_SCALE - 1) // KEYS_PER_SCALE, FEWEST_TILES)
    if is_shape_only(key):
        width, value_width = padded_width(key.shape[3]), padded_width(value.shape[3])
        return (
            key.new_empty((batch, heads, blocks * KEYS_PER_SCALE, width), dtype=torch.int8),
            key.new_empty((batch, heads, blocks), dtype=torch.float32),
            key.new_empty((batch, heads, value_width, blocks * KEYS_PER_SCALE), dtype=torch.float8_e4m3fn),
            key.new_empty((batch, heads, value_width), dtype=torch.float32),
        )
    counts = torch.arange(keys, device=key.device) < reach
    counts = (counts if used is None else counts & used).expand(batch, heads, keys)[..., None]
    key, value = (torch.where(counts, each.float(), 0) for each in (key, value))
    # Softmax ignores what all keys have in common, and that is often most of their size.
    key = torch.where(counts, key - key.sum(2, keepdim=True) / counts.sum(2, keepdim=True), 0)

    key, value = (_padded(each, blocks * KEYS_PER_SCALE - keys) for each in (key, value))
    key = key.unflatten(2, (blocks, KEYS_PER_SCALE))
    key_scale = _scale(key.abs().amax((3, 4)), LARGEST_CODE)
    value_scale = _scale(value.abs().amax(2), LARGEST_WEIGHT)
    value = (value / value_scale[:, :, None]).clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT)
    # FP8 tensor cores cannot transpose, and hold their weights in this order of keys.
    value = _reordered(value.mT, (2, 4)).to(torch.float8_e4m3fn).contiguous()
    return _codes(key / key_scale[..., None, None]).flatten(2, 3), key_scale, value, value_scale


def padded_width(width: int) -> int:
    return max(1 << (int(width) - 1).bit_length(), 32)


def _padded(heads: Tensor, more_rows: Any) -> Tensor:
    return F.pad(heads, (0, padded_width(heads.shape[3]) - heads.shape[3], 0, more_rows))


def _scale(peaks: Tensor, largest: float) -> Tensor:
    return (peaks / largest).clamp_min(SMALLEST_SCALE).contiguous()


def _codes(scaled: Tensor) -> Tensor:
    return scaled.round().to(torch.int8).contiguous()


def _reordered(rows: Tensor, axes: tuple[int, int]) -> Tensor:
    """Each sixteen values as `axes` by 2, with the first two axes swapped."""
    return rows.unflatten(-1, (rows.shape[-1] // 16, *axes, 2)).transpose(-3, -2).flatten(-4)


@define(_NO_GRADIENT)
def attention_8bit(
    query: Tensor,
    key: Tensor,
    key_scale: Tensor,
    value: Tensor,
    value_scale: Tensor,
    keys: int,
    value_width: int,
    scale: float,
    out_dtype: torch.dtype,
    is_causal: bool = False,
    mask: Tensor | None = None,
    first: Tensor | None = None,
    end: Tensor | None = None,
    unchanged: Tensor | None = None,
) -> Tensor:
    """Attention of `query` to the results of `quantize_for_attention`, as [batch, queries, heads, width].

    `keys` and `value_width` are the sizes before padding. A `mask` comes with its `mask_extents`.
    """
    if (key.dtype, value.dtype) != (torch.int8, torch.float8_e4m3fn):
        raise ValueError("attention_8bit takes the results of quantize_for_attention.")
    if mask is not None and (is_causal or first is None or end is None or unchanged is None):
        raise ValueError("A mask needs its mask_extents, and cannot go with is_causal.")
    (batch, heads, queries, _), (_, kv_heads, padded_keys, _) = query.shape, key.shape
    check_shape("key", key, (batch, kv_heads, padded_keys, padded_width(query.shape[3])))
    check_shape("value", value, (batch, kv_heads, value.shape[2], padded_keys))
    check_shape("value_scale", value_scale, value.shape[:3])
    result = query.new_empty((batch, queries, heads, value_width), dtype=out_dtype)
    if is_shape_only(query):
        return result
    query = _padded(query.float(), 0)
    query_scale = _scale(query.abs().amax(3), LARGEST_CODE)
    query, query_scale = _codes(query / query_scale[..., None]), query_scale * scale
    key = (key.float() * key_scale.repeat_interleave(KEYS_PER_SCALE, 2)[..., None])[:, :, :keys]
    value = (_reordered(value.float(), (4, 2)) * value_scale[..., None])[:, :, :value_width, :keys]
    key, value = (each.repeat_interleave(heads // kv_heads, 1) for each in (key, value))
    positions = torch.arange(max(queries, keys), device=query.device)
    for rows in positions[:queries].split(max(_MOST_SCORES_AT_ONCE // (batch * heads * keys), 1)):
        allowed = positions[:keys] <= rows[:, None] if is_causal else None
        allowed = allowed if mask is None else mask.expand(-1, -1, queries, -1)[:, :, rows]
        with torch.autocast(query.device.type, enabled=False):
            scores = (query[:, :, rows].float() @ key.mT) * query_scale[:, :, rows, None]
            result[:, rows] = _weighted(scores, allowed, value.mT).transpose(1, 2).to(out_dtype)
    return result


def _weighted(scores: Tensor, mask: Tensor | None, value: Tensor) -> Tensor:
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.float()
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak.masked_fill(peak == -math.inf, 0)).exp() * LARGEST_WEIGHT
    total = weights.sum(-1, keepdim=True)
    return weights.to(torch.float8_e4m3fn).float() @ value / total.masked_fill(total == 0, 1)
