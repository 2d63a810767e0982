"""The attention kernels against torch's own attention in fp64, and the pass that puts them in its place."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from fx_quant import Config, FallbackWarning, ops
from fx_quant._base.gpus import GPUS
from fx_quant.testing import generated_code
from tests.support import EagerBackend, allowing_bare_ops, binaries_of, error, tiny_lm

LOWEST = torch.finfo(torch.bfloat16).min


def attend(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(1, 2).flatten(2)


def operands(queries, keys, heads=4, kv_heads=2, width=32, value_width=None, dtype=torch.bfloat16):
    shapes = (heads, queries, width), (kv_heads, keys, width), (kv_heads, keys, value_width or width)
    return [torch.randn(2, length, count, size).to(dtype).transpose(1, 2) for count, length, size in shapes]


def causal(queries, keys, window=10**6):
    behind = torch.arange(queries)[:, None] + max(keys - queries - 20, 0) - torch.arange(keys)
    return ((behind >= 0) & (behind < window))[None, None]


def padded(queries, keys):
    """The first rows of the second sequence have nothing to attend to."""
    return causal(queries, keys) & (
        torch.arange(keys) >= torch.tensor([0, keys // 2 + 3])[:, None, None, None]
    )


def additive(mask, barred):
    return torch.zeros(mask.shape, dtype=torch.bfloat16).masked_fill(~mask, barred)


MASKS = {
    "causal": causal,
    "window": lambda q, k: causal(q, k, 70),
    "left padding": padded,
    "keys only": lambda q, k: torch.arange(k) < torch.tensor([k, 5])[:, None, None, None],
    "holes for each head": lambda q, k: torch.rand(2, 4, q, k) < 0.3,
    "two axes": lambda q, k: torch.rand(q, k) < 0.7,
    "nothing": lambda q, k: torch.zeros(2, 1, q, k, dtype=torch.bool),
    "-inf": lambda q, k: additive(padded(q, k), -torch.inf),
    "the lowest value": lambda q, k: additive(
        padded(q, k) & (torch.arange(2) < 1)[:, None, None, None], LOWEST
    ),
    "a bias": lambda q, k: (
        (3 * torch.randn(1, 4 if q == 1 else 1, q, k)).bfloat16() + additive(causal(q, k), -torch.inf)
    ),
}


def assert_is_sdpa(actual, query, key, value, mask):
    wide = [each.double() for each in (query, key, value)]
    expected = attend(*wide, mask if mask.dtype == torch.bool else mask.double())
    assert actual.dtype == query.dtype and torch.equal(actual == 0, expected == 0)
    assert not expected.any() or error(actual, expected) < 0.004


def launches(function, *inputs, **options):
    with allowing_bare_ops(function):
        return [str(launch) for launch in generated_code(function, *inputs, **options).launches]


@pytest.mark.usefixtures("few_processors")
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "masks"),
    [
        (1, 300, 2, ["causal", "window"]),
        (1, 300, 2, ["left padding", "nothing"]),
        (1, 300, 2, ["-inf", "the lowest value"]),
        (1, 300, 4, ["a bias"]),
        (150, 200, 2, ["causal", "window"]),
        (150, 200, 2, ["left padding", "nothing"]),
        (150, 200, 1, ["-inf", "the lowest value"]),
        (150, 200, 1, ["keys only"]),
        (150, 200, 1, ["two axes"]),
        (150, 200, 4, ["holes for each head"]),
    ],
    ids=str,
)
def test_masks(kernels, queries, keys, heads, masks):
    """The masks of one case have the same shape and type, so they share their kernels."""
    inputs = operands(queries, keys, heads, max(heads // 2, 1))
    masks = [MASKS[name](queries, keys) for name in masks]
    run = kernels(attend, *inputs, masks[0])
    for mask in masks:
        assert_is_sdpa(run(*inputs, mask), *inputs, mask)


@pytest.mark.usefixtures("few_processors")
@pytest.mark.parametrize(
    ("queries", "sizes"),
    [
        (70, {"heads": 3, "kv_heads": 3, "width": 80, "dtype": torch.float16}),
        (3, {"heads": 7, "kv_heads": 1, "width": 128}),
        (3, {"heads": 2, "kv_heads": 1, "width": 192, "value_width": 128}),
        (70, {"heads": 2, "kv_heads": 1, "width": 192, "value_width": 128}),
        (3, {"heads": 2, "kv_heads": 1, "width": 8}),
        (19, {"heads": 7, "kv_heads": 1}),
    ],
    ids=str,
)
def test_heads(kernels, queries, sizes):
    inputs = *operands(queries, 130, **sizes), padded(queries, 130)
    assert_is_sdpa(kernels(attend, *inputs)(*inputs), *inputs)


@pytest.mark.version_dependent
@pytest.mark.usefixtures("few_processors")
@pytest.mark.parametrize("queries", [1, 70])
def test_one_kernel_serves_every_length(kernels, queries):
    def inputs(queries, keys):
        found = [*operands(queries, keys, 2, 1), padded(queries, keys)]
        for tensor, axes in zip(found, ([0, 2], [0, 2], [0, 2], [0, 2, 3]), strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        return found

    run = kernels(attend, *inputs(queries, 100))
    for each in (inputs(queries, 100), inputs(1 if queries == 1 else 9, 257)):
        assert_is_sdpa(run(*each), *each)


@pytest.mark.version_dependent
@pytest.mark.usefixtures("few_processors")
def test_a_step_of_several_tokens(kernels):
    def step(query, key, value, mask):
        torch._check(query.shape[2] <= 32)
        return attend(query, key, value, mask)

    def inputs(queries):
        found = [*operands(queries, 150, 6, 2), causal(queries, 150, 70)]
        for tensor in (found[0], found[3]):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        return found

    assert launches(step, *inputs(5))[-2:] == ["attention (decode)", "attention (join)"]
    run = kernels(step, *inputs(5))
    for each in map(inputs, (5, 11, 32)):
        assert_is_sdpa(run(*each), *each)


@pytest.mark.parametrize("queries", [1, 130])
def test_keys_in_skipped_tiles_are_never_read(kernels, queries):
    (query, key, value), mask = (
        operands(queries, 512, 2, 1),
        (torch.arange(512) // 128 == 1)[None, None, None],
    )
    poisoned = [each.masked_fill(~mask.mT, torch.nan) for each in (key, value)]
    assert_is_sdpa(kernels(attend, query, *poisoned, mask)(query, *poisoned, mask), query, key, value, mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "queries", "width"),
    [
        ("sm90", 1, 128),
        ("sm90", 300, 64),
        ("sm90", 300, 128),
        ("sm90", 300, 256),
        ("sm89", 1, 128),
        ("sm89", 300, 256),
    ],
)
def test_the_kernels_fit(target, queries, width):
    with allowing_bare_ops(attend):
        code = generated_code(
            attend, *operands(queries, 512, width=width), padded(queries, 512), target=target
        )
    binaries = binaries_of(code, "attention")
    assert binaries and all(
        each.shared_memory <= {"sm89": 99, "sm90": 227}[target] * 1024 for each in binaries
    )
    # The tile for narrow heads spills a few registers, and measures faster than any that spills none.
    assert target == "sm89" or all(each.spilled <= (32 if width == 64 else 0) for each in binaries)


@pytest.mark.version_dependent
def test_the_extents_of_a_few_long_rows_of_varying_length():
    """As in a step whose first context is long. Inductor then splits each row in parts."""

    def extents(mask):
        return ops.mask_extents(mask)

    mask = torch.zeros(8, 1, 1, 16384, dtype=torch.bool)
    mask[..., 9000:12000:2] = True
    with allowing_bare_ops(extents):
        code = generated_code(extents, mask, dynamic=True)
    assert len(code.compile()) > 1
    assert [each.unique().tolist() for each in code.run()] == [[9000], [11999], [1500]]


@pytest.mark.usefixtures("few_processors")
def test_heads_that_are_reordered_before_they_are_repeated_keep_that_order():
    def forward(query, key, value, mask, order):
        repeated = (each[:, order].expand(2, 2, 2, 64, 32).reshape(2, 4, 64, 32) for each in (key, value))
        return F.scaled_dot_product_attention(query, *repeated, mask).transpose(1, 2).flatten(2)

    (query, key, value), mask = operands(3, 64), causal(3, 64)
    with allowing_bare_ops(forward):
        code = generated_code(forward, query, key, value, mask, torch.tensor([[1], [0]]))
        assert_is_sdpa(code.run(), query, key.flip(1), value.flip(1), mask)
    assert "attention" in [launch.kind for launch in code.launches]


def test_layers_share_the_extents_and_read_keys_that_are_not_repeated():
    def two_layers(query, key, value, mask):
        repeated = (
            key[:, :, None].expand(2, 2, 2, 64, 32).reshape(2, 4, 64, 32),
            value.repeat_interleave(2, 1),
        )
        return F.scaled_dot_product_attention(
            F.scaled_dot_product_attention(query, *repeated, mask), *repeated, mask
        )

    inputs = *operands(1, 64), padded(1, 64)
    assert launches(two_layers, *inputs) == ["reduction", *["attention (decode)", "attention (join)"] * 2]
    with allowing_bare_ops(two_layers):
        assert error(generated_code(two_layers, *inputs).run(), two_layers(*inputs)) < 0.008


@pytest.mark.usefixtures("few_processors")
def test_a_mask_that_is_written_between_two_layers(kernels):
    def two_layers(query, key, value, mask):
        mask = mask.clone()
        first = attend(query, key, value, mask)
        mask[..., 100:] = True
        return first, attend(query, key, value, mask)

    inputs = *operands(1, 300), causal(1, 300, 30)
    for actual, expected in zip(kernels(two_layers, *inputs)(*inputs), two_layers(*inputs), strict=True):
        assert error(actual, expected) < 0.008


def positions(x):
    return torch.arange(x.shape[2])


def ones(*shape):
    return torch.ones(shape, dtype=torch.bool)


KNOWN = {
    "all true": (lambda q: (positions(q)[:, None] >= 0).expand(-1, q.shape[2]), True),
    "causal": (lambda q: positions(q)[:, None] >= positions(q)[None], True),
    "tril": (lambda q: ones(q.shape[2], q.shape[2]).tril(), True),
    "strictly causal": (lambda q: positions(q)[:, None] > positions(q)[None], False),
    "a window beyond the trial size": (lambda q: (positions(q)[:, None] - positions(q)[None]) < 80, False),
    "half of the keys": (lambda q: (positions(q) <= q.shape[2] // 2 + 40).expand(q.shape[2], -1), False),
}


@pytest.mark.parametrize(
    ("name", "dynamic"), [(name, True) for name in KNOWN] + [("causal", False), ("strictly causal", False)]
)
def test_a_known_mask_is_dropped(name, dynamic):
    make, is_dropped = KNOWN[name]

    def masked(query, key, value):
        return attend(query, key, value, make(query))

    inputs = operands(100, 100, 2, 1)
    for each in inputs if dynamic else ():
        torch._dynamo.mark_dynamic(each, 2)
    with allowing_bare_ops(masked):
        code = generated_code(masked, *inputs)
        assert error(code.run(), masked(*inputs)) < 0.008
    kinds = [str(launch) for launch in code.launches]
    assert kinds == ["extern (attention)"] if is_dropped else "attention (prefill)" in kinds


def through_the_passes(function, *inputs):
    """The result by the references, and the count of masked attentions that were kept."""
    backend = EagerBackend(simulated=GPUS["sm90"])
    with allowing_bare_ops(function):
        return torch.compile(function, backend=backend)(*inputs), backend.ops["attention"]


@pytest.mark.parametrize(
    "shorten",
    [lambda x: x[:, :, ::128], lambda x: x[:, :, 1200:], lambda x: x.unfold(2, 400, 160)[..., 0]],
    ids=["every 128th", "the tail", "frames"],
)
def test_a_mask_whose_size_is_derived_from_a_dynamic_one(shorten):
    def masked(x):
        short = shorten(x).contiguous()
        n = short.shape[2]
        masks = ones(n, n).tril(), ones(n, n).triu(), ones(n + 1, n).tril()[1:] & ones(n, n)
        return [F.scaled_dot_product_attention(short, short, short, mask) for mask in masks]

    x = torch.randn(1, 2, 1280, 16).bfloat16() / 2
    torch._dynamo.maybe_mark_dynamic(x, 2)
    results, kept = through_the_passes(masked, x)
    assert kept and max(map(error, results, masked(x))) < 0.008


OF_TWO_SIZES = {
    "top left": (lambda q, k: ones(q, k).tril(), True),
    "bottom right": (lambda q, k: torch.arange(k, 0, -1) >= torch.arange(q, 0, -1)[:, None], False),
    "up to the last query": (
        lambda q, k: torch.arange(k) <= torch.arange(q)[torch.zeros(q, dtype=torch.long) - 1][:, None],
        False,
    ),
    "broadcast when it runs": (lambda q, k: ones(q // 64, k).tril(), False),
    "gathered from a longer one": (lambda q, k: ones(k + 1)[torch.arange(k) + 1] & ones(q, k).tril(), False),
}


@pytest.mark.version_dependent
@pytest.mark.parametrize("name", OF_TWO_SIZES)
def test_a_mask_of_two_dynamic_sizes(name):
    make, must_be_dropped = OF_TWO_SIZES[name]

    def masked(query, key, value):
        return attend(query, key, value, make(query.shape[2], key.shape[2]))

    inputs = operands(70, 110, 2, 1)
    for each in inputs:
        torch._dynamo.maybe_mark_dynamic(each, 2)
    result, kept = through_the_passes(masked, *inputs)
    assert error(result, masked(*inputs)) < 0.008 and not (must_be_dropped and kept)


@pytest.mark.parametrize("why", ["fp32", "dropout", "a trained mask", "a wide head"])
def test_what_is_not_supported_stays(why):
    def call(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, 0.1 * (why == "dropout"))

    sizes = {
        "width": 512 if why == "a wide head" else 32,
        "dtype": torch.float if why == "fp32" else torch.bfloat16,
    }
    is_trained = why == "a trained mask"
    mask = additive(padded(20, 20), -9).requires_grad_() if is_trained else padded(20, 20)
    found = launches(call, *operands(20, 20, 2, 2, **sizes), mask, grad=is_trained)
    assert found and not any(kind.startswith("attention") for kind in found)


@pytest.mark.version_dependent
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_stock_models_with_padding(family):
    """Without padding the mask is dropped, which the snapshots of their blocks show."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    is_bert, tokens = family == "bert", torch.randint(96, (2, 40))
    model = (
        transformers.BertModel(transformers.BertConfig(**sizes))
        if is_bert
        else tiny_lm(**sizes, num_key_value_heads=1)
    )
    kwargs = {"attention_mask": (torch.arange(40) < torch.tensor([[40], [25]])).long()}
    code = generated_code(model.eval().bfloat16(), tokens, kwargs=kwargs)
    attentions = [str(launch) for launch in code.launches if "attention" in str(launch)]
    assert attentions == ["attention (prefill)"]
    assert error(code.run()[0], model(tokens, **kwargs)[0]) < 0.08


def spelled_out(query, key, value, mask, sinks=None, cap=None):
    key, value = (each.repeat_interleave(2, 1) for each in (key, value))
    scores = query @ key.transpose(2, 3) * 0.5
    scores = torch.tanh(scores / cap) * cap if cap else scores
    scores = scores + mask
    if sinks is None:
        return F.softmax(scores, dim=-1, dtype=torch.float32).to(query.dtype) @ value
    column = sinks.reshape(1, -1, 1, 1).expand(query.shape[0], -1, query.shape[2], -1)
    scores = torch.cat([scores, column], dim=-1)
    return (scores - scores.max(dim=-1, keepdim=True).values).softmax(-1)[..., :-1] @ value


@pytest.mark.usefixtures("few_processors")
@pytest.mark.parametrize("queries", [1, 70])
def test_sinks_and_a_cap_reach_the_kernels(kernels, queries):
    def both(query, key, value, mask, sinks):
        return spelled_out(query, key, value, mask, sinks), spelled_out(query, key, value, mask, cap=2.0)

    sinks = torch.tensor([-torch.inf, 0, 4, 9]).bfloat16()
    inputs = *operands(queries, 150), additive(causal(queries, 150, 40), LOWEST), sinks
    found = launches(both, *inputs)
    assert sum(each.startswith("attention") for each in found) == (4 if queries == 1 else 2)
    assert not any("extern" in each for each in found)
    expected = both(*(each.double() for each in inputs))
    assert max(map(error, kernels(both, *inputs)(*inputs), expected)) < 0.004


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, mask: (weights := (q @ k.mT + mask).softmax(-1), weights @ v),
        lambda q, k, v, mask: (q @ k.mT + mask).softmax(-2) @ v,
        lambda q, k, v, mask: (q @ k.mT * -1 + mask).softmax(-1) @ v,
        lambda q, k, v, mask: (q @ k.mT + mask).softmax(-1).mul_(2) @ v,
        lambda q, k, v, mask: ((q @ k.mT + mask) * 2).softmax(-1) @ v,
    ],
)
def test_what_only_looks_like_attention_is_left_alone(function):
    backend = EagerBackend(simulated=GPUS["sm90"])
    with allowing_bare_ops(function):
        torch.compile(function, backend=backend)(*operands(9, 9, kv_heads=4), additive(causal(9, 9), LOWEST))
    assert backend.graphs and not backend.ops


@pytest.mark.parametrize(("family", "settings"), [("gemma2", {}), ("gpt_oss", {"num_local_experts": 4})])
@pytest.mark.version_dependent
@torch.no_grad()
def test_the_eager_attention_of_stock_models(family, settings):
    sizes = {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 64, "sliding_window": 4}
    model, x = tiny_lm(family, **sizes, **settings).bfloat16(), torch.randint(96, (2, 9))
    model.set_attn_implementation("eager")
    backend = EagerBackend(Config(recipe=None), simulated=GPUS["sm90"])
    with pytest.warns(FallbackWarning, match="nothing was rewritten"):
        actual = torch.compile(model, backend=backend)(x).logits
    assert backend.ops["attention"] == 2 and error(actual, model(x).logits) < 0.02


@pytest.mark.usefixtures("few_processors")
@pytest.mark.parametrize("queries", [1, 70])
def test_a_decoder_of_varying_length_needs_no_mask(kernels, queries):
    def function(*tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=queries > 1, enable_gqa=True)

    inputs = operands(queries, 70, heads=6, kv_heads=3)
    for each in inputs[queries == 1 :]:
        torch._dynamo.mark_dynamic(each, 2)
    backend = EagerBackend(simulated=GPUS["sm90"])
    with allowing_bare_ops(function):
        torch.compile(function, backend=backend)(*inputs)
    assert backend.ops == {"attention": 1}

    def direct(*tensors):
        return ops.attention(*tensors, None, None, None, None, 32**-0.5, queries > 1).transpose(1, 2)

    inputs = [each.clone() for each in inputs]
    assert error(kernels(direct, *inputs)(*inputs), function(*(each.double() for each in inputs))) < 0.004
