"""With no backward recipe, gradients are those of the unquantized layers, at the FP8 activations."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fx_quant
from fx_quant.testing import generated_code
from tests.support import Module, TracingBackend, error, fp8_linear, mlp, rewrite, rewritten

exact_linear = F.linear


def forward_only(fast_accum=True):
    product = fx_quant.recipes.fp8_rowwise(fast_accum=fast_accum).forward
    return fx_quant.Config(recipe=fx_quant.Recipe(forward=product), select="all")


ALL = forward_only()


def straight_through(x, weight, bias=None):
    exact = exact_linear(x, weight, bias)
    return exact + (fp8_linear(x, weight, bias) - exact).detach()


def block(norm):
    def forward(m, x, y):
        x = x + y
        h = m.norm(x)
        return x + m.down(F.silu(m.gate(h)) * m.up(h)) * h

    linears = {"gate": nn.Linear(32, 64), "up": nn.Linear(32, 64, False), "down": nn.Linear(64, 32)}
    nn.init.normal_(norm.weight)
    return Module(forward, norm=norm, **linears)


def assert_right_gradients(run, model, *inputs, size=1.0):
    leaves = [leaf for leaf in (*inputs, *model.parameters()) if leaf.requires_grad]
    result = run(*inputs)
    upstream = size * torch.randn_like(result)
    with mock.patch.object(F, "linear", straight_through):
        expected = torch.autograd.grad(model(*inputs), leaves, upstream)
    for actual, wanted in zip(torch.autograd.grad(result, leaves, upstream), expected, strict=True):
        assert error(actual, wanted) < 2e-3


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_through_fused_ops(device, norm):
    model = block(norm(32)).to(device)
    inputs = [torch.randn(2, 9, 32, device=device, requires_grad=True) for _ in range(2)]
    backend = (fx_quant.backend if device == "cuda" else TracingBackend)(forward_only(fast_accum=False))
    compiled = torch.compile(model, backend=backend)
    for size in (1.0, 1e-5):
        assert_right_gradients(compiled, model, *inputs, size=size)
    assert rewritten(backend.report()) == ["gate", "up", "down"]


@pytest.mark.version_dependent
def test_the_generated_forward_stays_fused():
    model, inputs = block(nn.LayerNorm(32)), [torch.randn(17, 32, requires_grad=True) for _ in range(2)]
    code = generated_code(model, *inputs, config=ALL, grad=True)
    assert {"layernorm_fp8", "activation_fp8"} < {launch.kind for launch in code.launches}
    assert_right_gradients(code.run, model, *inputs, size=1e-5)


@pytest.mark.parametrize("trainable", ["norm.weight", "up.weight", "up.bias", "down.bias"])
@pytest.mark.parametrize("rows", [1, 17])
def test_one_trainable_tensor_among_frozen_ones(trainable, rows):
    model = mlp().requires_grad_(False)
    model.get_parameter(trainable).requires_grad_()
    backends = []

    def run(x):
        result, backend = rewrite(model, x, config=ALL, grad=True)
        backends.append(backend)
        return result

    assert_right_gradients(run, model, torch.randn(rows, 32))
    # Only a trainable weight is quantized on every call.
    assert backends[0].ops["quantize"] == (trainable == "up.weight")
    assert backends[0].ops["scaled_mm"] == 2


@pytest.mark.parametrize("frozen", [False, True])
def test_checkpointed_region(frozen):
    model = Module(lambda m, x: checkpoint(m.inner, x, use_reentrant=False) * 2, inner=mlp())
    model.requires_grad_(not frozen)
    backend = TracingBackend(ALL)
    plain = Module(lambda m, x: m.inner(x) * 2, inner=model.inner)
    assert_right_gradients(
        torch.compile(model, backend=backend), plain, torch.randn(8, 32, requires_grad=True)
    )
    assert rewritten(backend.report()) == ["inner.up", "inner.down"]


def test_under_autocast():
    model, x = mlp(), torch.randn(8, 32)
    gradients = []
    for run in (torch.compile(model, backend=TracingBackend(ALL)), model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = run(x).float().square().sum()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    for actual, expected in zip(*gradients, strict=True):
        assert actual.dtype == torch.float32 and 0 < error(actual, expected) < 0.1
