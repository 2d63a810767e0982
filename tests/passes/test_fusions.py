"""Merging and fusing: each happens where it may, and changes no more than rounding."""

import pytest
import torch
import torch.nn.functional as F
import transformers.activations
from torch import nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import fx_quant
from fx_quant import Config, Rule, passes, recipes
from tests.support import Module, assert_is_fp8, error, reference, rewrite


def without(dropped):
    return [each for each in fx_quant.default_passes() if each is not dropped]


def linears(*names, k=32, n=16):
    return {name: nn.Linear(k, n) for name in names}


def written_out(m, x):
    return x / torch.sqrt(1e-3 + (x * x).mean(dim=[2], keepdim=True))


NORMS = {
    "LayerNorm": (lambda: nn.LayerNorm(32, eps=0.3), "layernorm_fp8"),
    "no affine": (lambda: nn.LayerNorm(32, elementwise_affine=False), "layernorm_fp8"),
    "no bias": (lambda: nn.LayerNorm(32, bias=False), "layernorm_fp8"),
    "keywords": (
        lambda: Module(lambda m, x: F.layer_norm(eps=2.0, normalized_shape=[32], input=x)),
        "layernorm_fp8",
    ),
    "torch.layer_norm": (lambda: Module(lambda m, x: torch.layer_norm(x, x.shape[-1:])), "layernorm_fp8"),
    "RMSNorm": (lambda: nn.RMSNorm(32), "rmsnorm_fp8"),
    "Llama": (lambda: LlamaRMSNorm(32, 0.1), "rmsnorm_fp8"),
    "T5": (lambda: T5LayerNorm(32), "rmsnorm_fp8"),
    "Gemma": (lambda: Gemma2RMSNorm(32), "rmsnorm_fp8"),
    "written out": (lambda: Module(written_out), "rmsnorm_fp8"),
}


@pytest.mark.parametrize(
    ("name", "dtype", "dynamic"),
    [(name, torch.float32, True) for name in NORMS] + [(name, torch.bfloat16, False) for name in NORMS],
)
def test_norm_and_residual_fuse(name, dtype, dynamic):
    def forward(m, x, y):
        total = x + y
        before = total * 2
        normed = m.norm(total)
        return m.fc(F.dropout(normed, training=False).view(-1, 32)), normed, before

    make, op = NORMS[name]
    model = Module(forward, norm=make(), **linears("fc")).to(dtype)
    for parameter in model.norm.parameters():
        nn.init.normal_(parameter)
    inputs = [(0.02 * torch.randn(2, 5, 32)).to(dtype) for _ in range(2)]
    results, backend = rewrite(model, *inputs, dynamic=dynamic)
    assert backend.ops == {op: 1, "scaled_mm": 1}
    (fused,) = (node for node in backend.graphs[0].graph.nodes if op in str(node.target))
    assert fused.args[4] is not None, "the residual was not taken in"
    limits = (1e-5, 1e-5, 0) if dtype == torch.float32 else (0.03, 0.006, 0)
    for result, expected, limit in zip(results, reference(model, *inputs), limits, strict=True):
        assert result.dtype == expected.dtype and error(result, expected) <= limit


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, (32, 32)),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-5),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-5),
        lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-5),
        lambda x: x * torch.rsqrt((x + 1).pow(2).mean(-1, keepdim=True) + 1e-5),
        lambda x: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 1.0, alpha=3)),
        lambda x: F.layer_norm(x, (32,)).view(16, 64).T.reshape(32, 32),
    ],
)
def test_lookalikes_of_a_norm_are_not_fused(norm):
    model, x = Module(lambda m, x: m.fc(norm(x)), **linears("fc")), torch.randn(32, 32)
    result, backend = rewrite(model, x)
    assert backend.ops == {"quantize": 1, "scaled_mm": 1}
    assert_is_fp8(result, model, x)


ACTIVATIONS = {
    **{name: (name, "gelu") for name in ("gelu", "gelu_python")},
    **{name: (name, "gelu_tanh") for name in ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh")},
    "relu": ("relu", "relu"),
    "silu": ("silu", "silu"),
    "x * sigmoid": (lambda x: x * torch.sigmoid(x), "silu"),
    "upcast": (lambda x: F.silu(x.float()).type_as(x), "silu"),
    "quick_gelu": ("quick_gelu", None),
    "clipped": ("gelu_10", None),
    "relu2": ("relu2", None),
    "almost": (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.045 * x**3))), None),
}


@pytest.mark.version_dependent
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_activation(name, gated):
    function, kind = ACTIVATIONS[name]
    act = transformers.activations.get_activation(function) if isinstance(function, str) else function
    model = Module(lambda m, x, y: m.fc(y * act(x) if gated else act(x)), **linears("fc"))
    inputs = torch.randn(5, 32), torch.randn(5, 32)
    result, backend = rewrite(model, *inputs)
    assert backend.ops == {"activation_fp8" if kind else "quantize": 1, "scaled_mm": 1}
    assert kind is None or f"'{kind}'" in backend.graphs[0].code
    assert_is_fp8(result, model, *inputs)


def test_an_activation_with_another_user_stays_exact():
    model, x = Module(lambda m, x: (m.fc(h := F.gelu(x)), h), **linears("fc")), torch.randn(5, 32)
    (_, activated), backend = rewrite(model, x)
    assert backend.ops == {"quantize": 1, "scaled_mm": 1} and torch.equal(activated, F.gelu(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_siblings_merge_and_keep_their_results(dynamic):
    def forward(m, x):
        q, k, v = m.q(x), m.k(x), m.v(x)
        return q.view(-1) * 2, k, v.mul_(3).view(-1, 4)

    model = Module(forward, q=nn.Linear(32, 32), k=nn.Linear(32, 8, False), v=nn.Linear(32, 16))
    x = torch.randn(2, 5, 32)
    merged, backend = rewrite(model, x, dynamic=dynamic)
    separate, other = rewrite(model, x, passes=without(passes.merge_siblings), dynamic=dynamic)
    assert (backend.ops, other.ops) == ({"quantize": 1, "scaled_mm": 1}, {"quantize": 1, "scaled_mm": 3})
    for actual, expected in zip(merged, separate, strict=True):
        assert error(actual, expected) < 1e-6 and actual.stride() == expected.stride()


def test_only_equal_recipes_merge():
    model = Module(lambda m, x: m.q(x) * m.k(x) * m.v(x), **linears("q", "k", "v"))
    config = Config(select="all", rules=[Rule("k", recipes.fp8_rowwise(fast_accum=False))])
    assert rewrite(model, torch.randn(5, 32), config=config)[1].ops == {"quantize": 1, "scaled_mm": 2}


def write_between_siblings(m, x):
    x = x.clone()
    first = m.a(x)
    x[:, :8] = 5
    return first + m.b(x)


def write_to_the_norm(m, x):
    normed = m.norm(x)
    normed.view(-1).add_(1)
    return m.a(normed)


def write_to_the_sum(m, x):
    total = x + x.flip(0)
    F.relu(total, True)
    return m.a(m.norm(total))


def write_to_a_term_after_the_sum(m, x):
    term = x.flip(0)
    total = x + term
    term += 1
    return m.a(m.norm(total)) + m.b(term)


def write_inside_an_activation(m, x):
    x = x.clone()
    gate = x.sigmoid()
    torch.neg(x, out=x)
    return m.a(x * gate)


def write_after_dropout(m, x):
    dropped = F.dropout(m.norm(x), training=False)
    dropped.view(-1).mul_(-2)
    return m.a(dropped)


def write_to_the_weight(m, x):
    first = m.a(x)
    m.a.weight.neg_()
    second = m.a(x)
    m.a.weight.neg_()
    return first - second


@pytest.mark.parametrize("forward", [value for name, value in globals().items() if name.startswith("write_")])
def test_in_place_writes_are_respected(forward):
    model, x = Module(forward, norm=nn.LayerNorm(32), **linears("a", "b")), torch.randn(5, 32)
    assert_is_fp8(rewrite(model, x)[0], model, x)
