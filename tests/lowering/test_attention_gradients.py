"""The gradients of the attention kernels, against those of torch's own attention in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fx_quant
from fx_quant._base.gpus import GPUS
from fx_quant.testing import generated_code
from tests.lowering.test_attention import LOWEST, MASKS, additive, attend, causal, operands, spelled_out
from tests.support import ALL, EagerBackend, allowing_bare_ops, binaries_of, error


def packed(queries, keys):
    documents = torch.stack([torch.arange(keys) // 140, (torch.arange(keys) > 5).long()])
    return (documents[:, None, :queries, None] == documents[:, None, None]) & causal(queries, keys)


def right_padded(queries, keys):
    return causal(queries, keys) & (torch.arange(keys) < torch.tensor([keys, 70])[:, None, None, None])


def global_tokens(queries, keys):
    """The queries that see all of a tile of keys are not one range."""
    return (causal(queries, keys, 9) | (torch.arange(queries)[:, None] % 100 < 66)).expand(2, -1, -1, -1)


ALL_MASKS = MASKS | {"packed": packed, "right padding": right_padded, "global tokens": global_tokens}


def as_leaves(inputs):
    """All but a mask need a gradient."""
    return [each.requires_grad_(index != 3) for index, each in enumerate(inputs)]


def with_gradients(function, inputs, upstream=None):
    leaves = as_leaves(inputs)
    result = function(*leaves)
    upstream = torch.randn(result.shape).to(result.dtype) if upstream is None else upstream
    found = torch.autograd.grad(result, [x for x in leaves if x.requires_grad], upstream.to(result))
    return upstream, [each.cpu() for each in (result, *found)]


@pytest.fixture(params=["reference", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def check(request):
    """Compiles a function, and gives one that compares its result and gradients with those in fp64."""

    def compile(function, *inputs, axis_that_varies=None):
        def placed(inputs, device):
            leaves = as_leaves([each.detach().to(device) for each in inputs])
            for each in leaves if axis_that_varies else ():
                torch._dynamo.maybe_mark_dynamic(each, axis_that_varies)
            return leaves

        leaves = placed(inputs, "cpu")
        backend, device = EagerBackend(simulated=GPUS["sm90"]), "cuda" if request.param == "gpu" else "cpu"
        run = torch.compile(function, backend=backend)
        with allowing_bare_ops(function):
            run(*leaves)
            assert backend.ops["attention"] == 1
            if request.param == "interpreted":
                run = generated_code(function, *leaves, grad=True).run
            elif request.param == "gpu":
                run = torch.compile(function, backend=fx_quant.backend(ALL))

        def compare(*inputs):
            with allowing_bare_ops(function):
                upstream, found = with_gradients(run, placed(inputs, device))
            wide = [each.detach().double() if each.is_floating_point() else each for each in inputs]
            with sdpa_kernel(
                SDPBackend.MATH
            ):  # The fused kernels miss on rows that hold only the lowest value.
                wanted = with_gradients(function, wide, upstream)[1]
            for actual, expected in zip(found, wanted, strict=True):
                assert error(actual, expected) < 0.008 if expected.any() else not actual.any()

        return compare

    return compile


@pytest.mark.parametrize(
    ("heads", "masks"),
    [
        (2, ["packed", "left padding", "right padding", "global tokens", "nothing"]),
        pytest.param(2, ["window"], marks=pytest.mark.slow),
        pytest.param(1, ["-inf", "the lowest value"], marks=pytest.mark.slow),
        pytest.param(1, ["keys only"], marks=pytest.mark.slow),
        pytest.param(4, ["holes for each head"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_graph_serves_every_mask(check, heads, masks):
    inputs, masks = (
        operands(200, 210, heads, max(heads // 2, 1)),
        [ALL_MASKS[name](200, 210) for name in masks],
    )
    compare = check(attend, *inputs, masks[0].contiguous())
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        for mask in masks:
            compare(*inputs, mask.contiguous())


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [{"width": 80, "dtype": torch.float16}, {"width": 192, "value_width": 128}, {"width": 128}],
    ids=str,
)
def test_heads(check, sizes):
    inputs = *operands(70, 140, 2, 1, **sizes), causal(70, 140)
    check(attend, *inputs)(*inputs)


@pytest.mark.version_dependent
def test_causal_attention_of_any_length(check):
    def decoder(*states):
        query, key, value = (each.unflatten(2, (-1, 32)).transpose(1, 2) for each in states)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    def states(length):
        return [torch.randn(2, length, width).bfloat16() for width in (64, 32, 32)]

    compare = check(decoder, *states(150), axis_that_varies=1)
    for length in (150, 7):
        compare(*states(length))


@pytest.mark.slow
@pytest.mark.parametrize("has_sinks", [True, False], ids=["sinks", "a cap"])
def test_sinks_and_a_cap(check, has_sinks):
    def capped(*inputs):
        return spelled_out(*inputs, cap=2.0)

    sinks = [torch.tensor([-3, 0, 4, 9]).bfloat16()] * has_sinks
    inputs = *operands(70, 150), additive(causal(70, 150, 40), LOWEST), *sinks
    check(spelled_out if has_sinks else capped, *inputs)(*inputs)


def test_under_autocast():
    """Master weights in fp32 give fp32 queries and keys."""
    query, key, value = operands(20, 20, dtype=torch.float)
    inputs, backend = (query, key, value.bfloat16(), causal(20, 20)), EagerBackend(simulated=GPUS["sm90"])
    with torch.autocast("cpu", torch.bfloat16), allowing_bare_ops(attend):
        upstream, found = with_gradients(torch.compile(attend, backend=backend), inputs)
        expected = with_gradients(attend, inputs, upstream)[1]
    assert backend.ops["attention"] == 1 and [x.dtype for x in found] == [x.dtype for x in expected]
    assert max(map(error, found, expected)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("target", "width"), [("sm90", 64), ("sm90", 128), ("sm90", 256), ("sm89", 128)])
def test_the_kernels_fit(target, width):
    inputs = *(each.requires_grad_() for each in operands(256, 256, width=width)), causal(256, 256)
    with allowing_bare_ops(attend):
        code = generated_code(attend, *inputs, target=target, grad=True)
        code.run().sum().backward()
    for binary in binaries_of(code, "attention_backward"):
        assert binary.shared_memory <= GPUS[target].shared_memory
