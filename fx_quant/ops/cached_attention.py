"""Attention on a KV cache that is in 8 bits, in pages, or both."""

from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from fx_quant.numerics import kv_cache
from fx_quant.ops.arguments import check_shape, is_shape_only
from fx_quant.ops.gradients import refuse_gradient
from fx_quant.ops.masked_attention import attention, mask_extents
from fx_quant.ops.table import define, define_composite

LONGEST_CHUNK = 128
MOST_SPLITS = 16  # Of one query's keys.
MOST_SHARES = 128  # Of all the queries whose keys are split.
_SHORTEST_SHARE = 128
_NO_GRADIENT = refuse_gradient("attention on a cache")


class Run(NamedTuple):
    """A row of `singles` or `chunks`: consecutive queries of one request. A row of zeros does nothing."""

    token: int  # The first query's place in the step.
    queries: int
    keys: int  # The request's, up to the last query's own. With none, the result is zero.
    request: int
    split: int  # A long request's single query has a row for each share of its keys.
    splits: int


def runs_of(counts: numpy.ndarray, lengths: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The `singles` and `chunks` of requests that have `counts` new tokens, and `lengths` with those."""
    tokens, is_single = counts.cumsum() - counts, (counts == 1) & (lengths > 0)
    share = max(-(-lengths[is_single].sum() // MOST_SHARES), _SHORTEST_SHARE)
    splits = (lengths // share).clip(1, MOST_SPLITS) * is_single
    # Those that are split come first, so that few rows need memory for their partial sums.
    request, split = _numbered((-splits).argsort(kind="stable"), splits)
    singles = tokens[request], counts[request], lengths[request], request, split, splits[request]
    request, chunk = _numbered(numpy.arange(len(counts)), -(-counts // LONGEST_CHUNK) * ~is_single)
    left = counts[request] - chunk * LONGEST_CHUNK
    queries = left.clip(max=LONGEST_CHUNK)
    keys = (lengths[request] - left + queries).clip(0)
    chunks = tokens[request] + chunk * LONGEST_CHUNK, queries, keys, request, 0 * chunk, 0 * chunk + 1
    # The longest start first.
    return numpy.stack(singles, 1), numpy.stack(chunks, 1)[(-keys).argsort()]


def _numbered(requests: numpy.ndarray, repeats: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Each request `repeats` times, and the number of each repeat."""
    times = repeats[requests]
    return requests.repeat(times), numpy.arange(times.sum()) - (times.cumsum() - times).repeat(times)


@define_composite
def from_cache(codes: Tensor, scales: Tensor, centre: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The keys or values that an 8-bit cache stands for."""
    return kv_cache.decode(codes, scales, centre).to(dtype)


@define(_NO_GRADIENT)
def attention_on_codes(
    query: Tensor,
    key: Tensor,
    key_scale: Tensor,
    centre: Tensor,
    value: Tensor,
    value_scale: Tensor,
    mask: Tensor | None,
    first: Tensor | None,
    end: Tensor | None,
    unchanged: Tensor | None,
    scale: float,
    is_causal: bool = False,
    sinks: Tensor | None = None,
    cap: float = 0.0,
) -> Tensor:
    """`attention` on keys and values `from_cache`."""
    _check_codes(key, key_scale, centre, value, value_scale)
    key, value = kv_cache.decode(key, key_scale, centre), kv_cache.decode(value, value_scale)
    return attention(query, key, value, mask, first, end, unchanged, scale, is_causal, sinks, cap)


@define(_NO_GRADIENT)
def paged_attention(
    query: Tensor,
    key: Tensor,
    key_scale: Tensor | None,
    centre: Tensor | None,
    value: Tensor,
    value_scale: Tensor | None,
    singles: Tensor,
    chunks: Tensor,
    starts: Tensor,
    pages: Tensor,
    window: int,
    scale: float,
    sinks: Tensor | None = None,
    cap: float = 0.0,
) -> Tensor:
    """Causal `attention` of one row of tokens from many requests, on a cache of [pages, heads, slots, width].

    `singles` and `chunks` come from `runs_of`, and cover every token. A request's n-th page is
    ``pages[starts[request] + n]``. With a `window`, a query attends to that many keys at most.
    """
    check_shape("query", query, (1, *query.shape[1:3], key.shape[3]))
    if key.dtype != query.dtype:
        _check_codes(key, key_scale, centre, value, value_scale)
    result = query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])
    for run in () if is_shape_only(query) else map(Run._make, torch.cat([singles, chunks]).tolist()):
        if run.keys and not run.split:
            oldest = max(run.keys - run.queries + 1 - (window or run.keys), 0)
            places = torch.arange(oldest, run.keys, device=key.device)
            index = pages[starts[run.request] + places // key.shape[2]], slice(None), places % key.shape[2]
            keys, values = (
                (each[index] if scales is None else each[index] * scales[index]).transpose(0, 1)[None]
                for each, scales in ((key, key_scale), (value, value_scale))
            )
            keys = keys if centre is None else keys + centre
            ages = places[-run.queries :, None] - places
            mask = ((ages >= 0) & (ages < (window or run.keys)))[None, None]
            rows, options = slice(run.token, run.token + run.queries), (scale, False, sinks, cap)
            result[:, rows] = attention(query[:, :, rows], keys, values, mask, *mask_extents(mask), *options)
    return result


def _check_codes(key: Tensor, *others: Tensor | None) -> None:
    key_scale, centre, value, value_scale = others
    if value is None or any(each is None for each in others) or {key.dtype, value.dtype} != {torch.int8}:
        raise ValueError("An 8-bit cache has int8 keys and values, the scales of both, and a centre.")
    check_shape("key_scale", key_scale, (*key.shape[:3], 1))
    check_shape("value_scale", value_scale, (*key.shape[:3], 1))
    assert centre is not None
    check_shape("centre", centre, (centre.shape[0], key.shape[1], 1, key.shape[3]))
