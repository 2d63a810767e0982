"""The attention template on a cache in pages, in 8 bits, or both."""

import numpy
import pytest
import torch
import torch.nn.functional as F

from fx_quant import ops
from fx_quant._base.gpus import GPUS
from fx_quant.numerics import kv_cache
from fx_quant.ops.cached_attention import MOST_SHARES, Run, runs_of
from fx_quant.testing import generated_code
from tests.support import allowing_bare_ops, binaries_of, error, interpreted

# New tokens and all tokens of each request. The last is padding.
MIXED = (1, 700), (140, 150), (1, 1), (0, 5), (3, 70), (1, 90), (4, 0)


def paged(
    requests=MIXED, page=64, heads=4, kv_heads=2, widths=(32, 32), window=0, dtype=torch.bfloat16, **more
):
    """The op, its inputs and the exact result. Each slot that no query may read holds NaNs."""
    has_codes, cap, sinks = more.get("has_codes"), more.get("cap", 0.0), more.get("sinks")
    counts, lengths = numpy.array(requests).T
    sizes = -(-lengths // page)
    starts, pages = torch.tensor(sizes.cumsum() - sizes), torch.randperm(sizes.sum() + 2)
    query = torch.randn(1, counts.sum(), heads, widths[0]).to(dtype).transpose(1, 2)
    centre = 3 * torch.randn(1, kv_heads, 1, widths[0]) if has_codes else None
    caches = [torch.full((len(pages), kv_heads, page, width), torch.nan, dtype=dtype) for width in widths]
    expected, token = torch.zeros(1, counts.sum(), heads, widths[1]), 0
    for start, (count, length) in zip(starts, requests, strict=True):
        key, value = (torch.randn(1, kv_heads, length, width).to(dtype) for width in widths)
        key = (key + centre).to(dtype) if has_codes else key
        places = torch.arange(length)
        ages = places[max(length - count, 0) :, None] - places
        mask = ((ages >= 0) & (ages < (window or length)))[None, None]
        kept = places[mask.any(2)[0, 0]]
        for cache, each in zip(caches, (key, value), strict=True):
            cache[pages[start + kept // page], :, kept % page] = each[0, :, kept].transpose(0, 1)
        if length and count:
            rows, masking = slice(token, token + count), (mask, *ops.mask_extents(mask))
            expected[:, rows] = ops.attention(
                query[:, :, rows].float(), key, value, *masking, 0.2, False, sinks, cap
            )
        token += count
    key, value = caches
    stored = (
        (*kv_cache.encode(key, centre), centre, *kv_cache.encode(value))
        if has_codes
        else (key, None, None, value, None)
    )
    runs = (F.pad(torch.tensor(each), (0, 0, 0, 2)) for each in runs_of(counts, lengths))

    def function(*inputs):
        return ops.paged_attention(*inputs[:-1], window, 0.2, inputs[-1], cap)

    return function, (query, *stored, *runs, starts, pages, sinks), expected


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"page": 128, "window": 300, "sinks": torch.arange(3.0), "heads": 3, "kv_heads": 1},
        {"page": 12, "window": 20, "widths": (24, 16), "dtype": torch.half, "cap": 2.0, "heads": 2},
        {"has_codes": True, "widths": (64, 64)},
        {"has_codes": True, "page": 4, "window": 9, "widths": (24, 16), "dtype": torch.half, "cap": 5.0},
        {"has_codes": True, "sinks": torch.arange(4.0), "window": 400},
    ],
    ids=lambda case: "-".join(case),
)
def test_a_step_mixes_single_tokens_with_chunks(kernels, case):
    function, inputs, expected = paged(**case)
    found, reference = kernels(function, *inputs)(*inputs), function(*inputs)
    assert error(reference, expected) < (0.012 if case.get("has_codes") else 0.003)
    assert error(found, reference) < 0.005 and not found[:, -4:].any()


def test_runs_cover_each_token_once_and_split_few():
    generator = numpy.random.default_rng(0)
    for size in (1, 3, 40, 500):
        counts = generator.choice([0, 1, 1, 1, 2, 128, 300], size)
        lengths = counts + generator.choice([1, 100, 5000, 100_000], size)
        singles, chunks = runs_of(counts, lengths)
        runs = sorted(Run._make(each) for each in (*singles, *chunks))
        ends = [run.keys - run.queries + i for run in runs if not run.split for i in range(run.queries)]
        assert ends == [
            i for count, length in zip(counts, lengths, strict=True) for i in range(length - count, length)
        ]
        assert (singles[MOST_SHARES:, -1] == 1).all()


def on_codes(queries, batch=2, width=64):
    def function(query, key, key_scale, centre, value, value_scale, mask):
        key, value = (
            ops.from_cache(key, key_scale, centre, query.dtype),
            ops.from_cache(value, value_scale, None, query.dtype),
        )
        key, value = (each.repeat_interleave(2, 1) for each in (key, value))
        return F.scaled_dot_product_attention(query, key, value, mask)

    query, (key, value) = (
        torch.randn(batch, 4, queries, width).bfloat16(),
        torch.randn(2, batch, 2, 200, width),
    )
    centre, lengths = torch.randn(batch, 2, 1, width), torch.tensor([70, 199])[:batch]
    mask = torch.arange(200) < lengths[:, None, None, None]
    mask[0, ..., 5] = False
    return function, (query, *kv_cache.encode(key, centre), centre, *kv_cache.encode(value), mask)


@pytest.mark.parametrize("queries", [1, 5, 40])
def test_attention_reads_an_8_bit_cache_as_it_is(kernels, queries):
    function, inputs = on_codes(queries)
    with allowing_bare_ops(function):
        assert "+codes" in generated_code(function, *inputs).snapshot(bodies=False)
    assert error(kernels(function, *inputs)(*inputs), function(*inputs)) < 0.007


def turned(x, table):
    return x * table + torch.cat([-x[..., 12:], x[..., :12]], -1) * (1 - table)


QUERIES = {
    "rotary": lambda x, table: turned(x[..., :24], table).repeat(1, 1, 1, 2),
    "partly rotary": lambda x, table: torch.cat([turned(x[..., :24], table), x[..., 24:]], -1),
    "a number for each token": lambda x, table: torch.cat(
        [table[:, :1].expand(*x.shape[:3], 8).exp(), x[..., 8:] + 1], -1
    ),
    "joined heads": lambda x, table: torch.cat([x[:, 1:].sin(), 2 * x[:, :1]], 1),
    "places": lambda x, table: x * (torch.arange(48, device=x.device) % 3),
}


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("name", "batch", "queries"), [("rotary", 1, 1), *((name, 2, 3) for name in list(QUERIES)[1:])]
)
def test_decoding_on_codes_computes_its_own_query(kernels, name, batch, queries):
    attend, (query, *cache) = on_codes(queries, batch, width=48)
    inputs = query.transpose(1, 2).contiguous(), torch.rand(queries, 24).bfloat16(), *cache

    def function(x, table, *cache):
        return attend(QUERIES[name](x.transpose(1, 2), table), *cache)

    with allowing_bare_ops(function):
        kinds = [each.kind for each in generated_code(function, *inputs).launches]
    # Inductor writes one concatenation out itself, and a remainder cannot be inlined.
    assert ("pointwise" in kinds[: kinds.index("attention")]) == (name in ("partly rotary", "places"))
    assert error(kernels(function, *inputs)(*inputs), function(*inputs)) < 0.007


def test_parts_of_the_query_may_be_one_number_or_a_ramp():
    attend, (query, *cache) = on_codes(1)

    def function(x, number, *cache):
        ramp = (torch.arange(56) / 56).to(x.dtype)
        return attend(torch.cat([number.expand(2, 4, 1, 8).sin(), x[..., 8:] + ramp], -1), *cache)

    inputs = query, torch.ones(1).bfloat16(), *cache
    assert error(interpreted(function, *inputs)(*inputs), function(*inputs)) < 0.007


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "has_codes"), [("sm90", False), ("sm90", True), ("sm89", True), ("sm80", False)]
)
def test_paged_kernels_fit(target, has_codes):
    function, inputs, _ = paged(page=256, heads=8, widths=(128, 128), has_codes=has_codes)
    with allowing_bare_ops(function):
        binaries = binaries_of(generated_code(function, *inputs, target=target), "attention")
    assert len(binaries) == 3 and all(each.shared_memory <= GPUS[target].shared_memory for each in binaries)
