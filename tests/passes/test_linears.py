"""Every spelling of a linear is found, and nothing else is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import fx_quant
from tests.support import Module, assert_is_fp8, error, fp8_linear, reasons, rewrite, rewritten

# Each computes x @ w.T, with w as [N, K] and v as [K, N].
SPELLINGS = {
    "F.linear": lambda m, x: F.linear(x, m.w),
    "keywords": lambda m, x: F.linear(weight=m.w, input=x),
    "T": lambda m, x: x @ m.w.T,
    "mT": lambda m, x: x.matmul(m.w.mT),
    "t": lambda m, x: torch.matmul(x, other=m.w.t()),
    "transpose": lambda m, x: x @ m.w.transpose(0, 1),
    "permute": lambda m, x: x @ m.w.permute(1, 0).contiguous(),
    "stored transposed": lambda m, x: x @ m.v,
    "mm": lambda m, x: torch.mm(x.flatten(0, 1), mat2=m.v).unflatten(0, x.shape[:2]),
    "weight first": lambda m, x: (m.w @ x.flatten(0, 1).T).T.unflatten(0, x.shape[:2]),
    "einsum": lambda m, x: torch.einsum("btk,nk->btn", x, m.w),
    "einsum, weight first": lambda m, x: torch.einsum("kn, ...k -> ...n", m.v, x),
    "einsum, implicit": lambda m, x: torch.einsum("abk,kn", [x, m.v]),
    "slice": lambda m, x: F.linear(x, m.twice[16:]),
    "chunk": lambda m, x: F.linear(x, m.twice.chunk(2)[1]),
    "cast": lambda m, x: F.linear(x, m.wide.to(x.dtype)),
    "cast like x": lambda m, x: x @ m.wide.type_as(x).T,
}


@pytest.mark.version_dependent
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(spelling, dynamic):
    w, x = torch.randn(16, 32), torch.randn(2, 5, 32)
    model = Module(SPELLINGS[spelling], w=w, v=w.T.contiguous(), twice=torch.cat([-w, w]), wide=w.double())
    result, backend = rewrite(model, x, dynamic=dynamic)
    assert backend.ops == {"quantize": 1, "scaled_mm": 1}
    assert error(result, fp8_linear(x, w)) < 1e-6


def test_a_bias_added_afterwards_goes_inside():
    model = Module(lambda m, x: m.b + x @ m.w, w=torch.randn(32, 16), b=torch.randn(16))
    x = torch.randn(5, 32)
    result, backend = rewrite(model, x)
    assert "add" not in backend.graphs[0].code and " + " not in backend.graphs[0].code
    assert error(result, fp8_linear(x, model.w.T, model.b)) < 1e-6


@pytest.mark.parametrize(
    ("shape", "beta", "alpha"),
    [
        ((16,), 1, 1),
        ((16,), 0.5, 3),
        ((16,), 0, 2),
        ((5, 16), 1, 1),
        ((5, 1), 0.5, 3),
        ((1,), 1, 1),
        ((), 0, 2),
    ],
)
def test_addmm_keeps_its_meaning(engine, shape, beta, alpha):
    model = Module(lambda m, x, c: torch.addmm(c, x, m.w, beta=beta, alpha=alpha), w=torch.randn(32, 16))
    x, addend = torch.randn(5, 32), torch.randn(shape) if beta else torch.full(shape, torch.nan)
    expected = alpha * fp8_linear(x, model.w.T) + (beta * addend if beta else 0)
    assert error(engine(model, x, addend)(x, addend), expected) < 1e-3


def test_a_parametrized_weight():
    model, x = Module(lambda m, x: m.fc(x), fc=weight_norm(nn.Linear(32, 16))), torch.randn(5, 32)
    result, backend = rewrite(model, x)
    assert rewritten(backend.report()) == ["fc"] and backend.ops["quantize"] == 1
    assert_is_fp8(result, model, x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: x @ x.mT, None),
        (lambda m, x: F.linear(x, x[0]), "its weight is not a parameter"),
        (lambda m, x: x[0] @ m.stack, "a stack of matrices"),
        (lambda m, x: torch.einsum("btk,tk->bt", x, m.w), "this einsum is not a linear"),
        (lambda m, x: F.linear(x.double(), m.w.double()), "it computes in torch.float64"),
        (lambda m, x: F.linear(x, m.w, x[0, :, :5]), "its bias is not one value per output"),
    ],
)
def test_what_is_left_alone_is_exact_and_explained(function, reason):
    model = Module(function, w=torch.randn(5, 32), stack=torch.randn(2, 32, 8))
    x = torch.randn(2, 5, 32)
    with pytest.warns(fx_quant.FallbackWarning, match=f"nothing was rewritten.*{reason or 'No linear ran'}"):
        result, backend = rewrite(model, x)
    assert torch.equal(result, model(x))
    assert len(reasons(backend.report())) == (reason is not None)
