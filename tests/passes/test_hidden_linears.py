"""Linears inside opaque ops and subgraphs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fx_quant
from fx_quant import Config, Rule
from tests.support import ALL, Module, assert_is_fp8, error, mlp, reasons, reference, rewrite, rewritten

PADDING = torch.arange(6) >= torch.tensor([[6], [4]])
CAUSAL = torch.ones(6, 6, dtype=torch.bool).triu(1)
MASKS = {
    "none": (None, None),
    "padding": (None, PADDING),
    "causal": (CAUSAL, None),
    "both": (CAUSAL, PADDING),
}


@pytest.mark.parametrize(
    ("masks", "need_weights", "batch_first"),
    [
        ("none", False, True),
        ("none", True, False),
        ("padding", False, False),
        ("padding", True, True),
        ("causal", False, True),
        ("both", True, False),
        ("both", False, True),
    ],
)
def test_multihead_attention(masks, need_weights, batch_first):
    def forward(m, x):
        mask, padding = MASKS[masks]
        return m.attention(x, x, x, padding, need_weights, mask)

    model = Module(forward, attention=nn.MultiheadAttention(32, 4, batch_first=batch_first)).eval()
    x = torch.randn(2, 6, 32) if batch_first else torch.randn(6, 2, 32)
    (result, weights), backend = rewrite(model, x)
    expected, expected_weights = reference(model, x)
    assert rewritten(backend.report()) == ["attention", "attention.out_proj"]
    assert error(result, expected) < 1e-4
    assert error(weights, expected_weights) < 1e-4 if need_weights else weights is None


@pytest.mark.parametrize("key_width", [32, 48])
def test_cross_attention(key_width):
    attention = nn.MultiheadAttention(32, 4, kdim=key_width, vdim=key_width, add_bias_kv=True)
    model = Module(lambda m, x, memory: m.attention(x, memory, memory)[0], attention=attention)
    inputs = torch.randn(6, 2, 32), torch.randn(9, 2, key_width)
    result, backend = rewrite(model, *inputs, dynamic=True)
    assert backend.report().coverage == 1
    assert_is_fp8(result, model, *inputs)


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("masks", "norm_first", "activation"),
    [("none", False, "relu"), ("padding", True, "gelu"), ("causal", False, "relu"), ("both", True, "gelu")],
)
def test_encoder_layer_on_its_fast_path(masks, norm_first, activation):
    layer = nn.TransformerEncoderLayer(
        32, 4, 64, activation=activation, batch_first=True, norm_first=norm_first
    )
    model, x = Module(lambda m, x: m.layer(x, *MASKS[masks]), layer=layer).eval(), torch.randn(2, 6, 32)
    result, backend = rewrite(model, x)
    assert rewritten(backend.report()) == [
        f"layer.{n}" for n in ("self_attn", "self_attn.out_proj", "linear1", "linear2")
    ]
    assert backend.ops["activation_fp8"] == 1
    assert error(result, reference(model, x)) < 1e-4


@pytest.mark.parametrize("in_place", [False, True])
@torch.no_grad()
def test_encoder_layer_as_its_batch_changes(in_place, references_on_a_cpu):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    batches = [torch.randn(size, 6, 32) for size in (2, 3, 4)]
    expected = [reference(layer, x) for x in batches]
    if in_place:
        fx_quant.compile(layer, ALL)
    compiled = layer if in_place else torch.compile(layer, backend=fx_quant.backend(ALL))
    assert max(map(error, map(compiled, batches), expected)) < 1e-4


# Under a CPU's autocast, torch's own fast path raises.
@pytest.mark.parametrize(("training", "autocast"), [(False, False), (True, True)])
@pytest.mark.slow
def test_encoder_with_padding_through_inductor(training, autocast):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True), 1).train(
        training
    )
    x = torch.randn(2, 6, 32)
    with torch.set_grad_enabled(training), torch.autocast("cpu", enabled=autocast):
        exact = encoder(x, src_key_padding_mask=PADDING)
        fx_quant.compile(encoder, ALL)
        result = encoder(x, src_key_padding_mask=PADDING)
    assert fx_quant.report(encoder).coverage == 1
    assert result.dtype == exact.dtype and 0.003 < error(result[~PADDING], exact[~PADDING]) < 0.05
    if training:
        (result * torch.randn_like(result)).sum().backward()
        assert all(parameter.grad.abs().sum() > 0 for parameter in encoder.parameters())


def branches(m, x):
    return torch.cond(x.sum() > 0, m.first, lambda x: m.second(x), (x,))


def loop(m, x):
    body = lambda i, x: (i + 1, m.second(m.first(x)))  # noqa: E731
    return torch._higher_order_ops.while_loop(
        lambda i, x: i < 2, body, (torch.zeros((), dtype=torch.int64), x)
    )[1]


def checkpointed(m, x):
    return checkpoint(lambda x: m.second(checkpoint(m.first, x, use_reentrant=False)), x, use_reentrant=False)


@pytest.mark.parametrize(
    ("forward", "eager"),
    [
        (branches, lambda m, x: m.first(x) if x.sum() > 0 else m.second(x)),
        (loop, lambda m, x: m.second(m.first(m.second(m.first(x))))),
        (checkpointed, lambda m, x: m.second(m.first(x))),
    ],
    ids=["cond", "while_loop", "checkpoint"],
)
@pytest.mark.slow
def test_subgraphs_are_rewritten_and_their_weights_cached(forward, eager):
    model, x = Module(forward, first=mlp(), second=mlp()), torch.randn(5, 32)
    assert rewrite(model, x)[1].ops == {"layernorm_fp8": 2, "activation_fp8": 2, "scaled_mm": 4}
    compiled = torch.compile(model, backend=fx_quant.backend(ALL))
    for x in (torch.rand(5, 32), -torch.rand(5, 32)):
        with torch.no_grad():
            assert_is_fp8(compiled(x), lambda x: eager(model, x), x)
    assert rewritten(fx_quant.report(model)) == ["first.up", "first.down", "second.up", "second.down"]


@pytest.mark.version_dependent
def test_each_use_of_a_nested_compile_region_has_its_own_rule():
    region = torch.compiler.nested_compile_region(lambda block, x: block(x))
    model = Module(lambda m, x: region(m.second, region(m.first, x)), first=mlp(), second=mlp())
    x = torch.randn(5, 32)
    result, backend = rewrite(model, x, config=Config(select="all", rules=[Rule("second.*", None)]))
    assert rewritten(backend.report()) == ["first.up", "first.down"]
    assert error(result, model.second(reference(model.first, x))) < 1e-5


class OwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@pytest.mark.version_dependent
def test_a_linear_with_its_own_backward_is_reported():
    model = Module(lambda m, x: OwnGradient.apply(m.a(x), m.b.weight), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    report = rewrite(model, torch.randn(5, 8), grad=True)[1].report()
    assert reasons(report) == {"b": "it is inside autograd_function_apply, which is not rewritten"}
