"""Modulated norms, concatenations, shared inputs and convolutions with a kernel of one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fx_quant import Config, passes
from fx_quant.testing import generated_code
from tests.passes.test_fusions import without
from tests.support import (
    Module,
    assert_is_fp8,
    error,
    everywhere,
    fp8_linear,
    reasons,
    reference,
    rewrite,
    rewritten,
)

MODULATIONS = {
    "adaLN": lambda n, a, b: n * (1 + a) + b,
    "shift first": lambda n, a, b: (b + n) * a,
    "addcmul": lambda n, a, b: torch.addcmul(b, n, 1 + a),
    "subtracted": lambda n, a, b: b - n / (2 + a.sigmoid()),
    "numbers": lambda n, a, b: (n * 0.5 - 1) * a,
    "in fp32": lambda n, a, b: (n.float() * (1 + a.float()) + b.float()).type_as(n),
}
SHAPES = {"per sample": (2, 1, 32), "per token": (2, 5, 32), "per row": (2, 5, 1), "per position": (5, 32)}


def modulated(modulate, norm=None):
    """A gated residual, a norm and a modulation whose terms are computed after the residual."""

    def forward(m, x, y, a, b):
        total = x + a * y
        return m.fc(modulate(m.norm(total), a.tanh(), b)), total

    norm = norm or nn.LayerNorm(32)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return Module(forward, norm=norm, fc=nn.Linear(32, 16))


def terms(shape, dtype=torch.float32):
    return [torch.randn(each, dtype=dtype) for each in ((2, 5, 32), (2, 5, 32), shape, shape)]


@pytest.mark.parametrize("name", MODULATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_modulated_norm_fuses(name, dtype):
    model, inputs = modulated(MODULATIONS[name]).to(dtype), terms((2, 1, 32), dtype)
    (result, total), backend = rewrite(model, *inputs)
    expected = reference(model, *inputs)
    assert backend.ops == {"layernorm_fp8": 1, "scaled_mm": 1} and torch.equal(total, expected[1])
    # Eager rounds each 16-bit step, which changes some codes.
    assert result.dtype == dtype and error(result, expected[0]) < (1e-5 if dtype == torch.float32 else 0.03)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_takes_any_shape_of_modulation(kernels, shape):
    norm = nn.RMSNorm(32) if shape == "per row" else nn.LayerNorm(32, elementwise_affine=False)
    model, inputs = modulated(MODULATIONS["adaLN"], norm), terms(SHAPES[shape])
    actual = kernels(model, *inputs, dynamic=shape == "per sample")(*inputs)
    assert all(error(*pair) < 1e-3 for pair in zip(actual, reference(model, *inputs), strict=True))


@pytest.mark.parametrize("shape", SHAPES)
def test_gradients_are_those_of_the_unfused_norm(shape):
    model, inputs = modulated(MODULATIONS["adaLN"]), [each.requires_grad_() for each in terms(SHAPES[shape])]

    def gradients(chosen):
        torch.compiler.reset()
        (result, total), backend = rewrite(model, *inputs, passes=chosen, grad=True)
        assert ("layernorm_fp8" in backend.ops) == (chosen is None)
        return torch.autograd.grad(result.sin().sum() + total.sum(), [*inputs, *model.parameters()])

    pairs = zip(gradients(None), gradients(without(passes.fuse_norms)), strict=True)
    assert all(error(*pair) < 1e-4 for pair in pairs)


@pytest.mark.parametrize(
    "modulate",
    [
        lambda n, a, b: n * n.sigmoid(),
        lambda n, a, b: a / (n + 9),
        lambda n, a, b: torch.add(n, b, alpha=2),
        lambda n, a, b: torch.div(n, 0.3, rounding_mode="floor"),
        lambda n, a, b: torch.addcmul(b, n, a, value=3),
        lambda n, a, b: n * a[None].expand(3, -1, -1, -1),
        lambda n, a, b: (n * a, a.mul_(2))[0] + a,
    ],
)
def test_lookalikes_of_a_modulation_keep_their_meaning(modulate):
    model, inputs = modulated(modulate), terms((2, 1, 32))
    (result, _), backend = rewrite(model, *inputs)
    assert backend.ops["scaled_mm"] == 1 and error(result, reference(model, *inputs)[0]) < 1e-5


def joined(dim=-1):
    return Module(lambda m, x, y: m.fc(torch.cat([x.mT, F.gelu(y)], dim)), fc=nn.Linear(112, 16))


@pytest.mark.parametrize(("recipe", "dynamic"), [("fp8_rowwise", True), ("int8", False), ("mxfp8", False)])
def test_a_concatenation_is_not_stored(recipe, dynamic):
    model, inputs, config = joined(), (torch.randn(2, 24, 5), torch.randn(2, 5, 88)), everywhere(recipe)
    code = generated_code(model, *inputs, config=config, dynamic=dynamic)
    assert [launch.kind for launch in code.launches] == ["quantize", "scaled_mm"]
    assert "tanh.approx" in code.launches[0].source
    unfused, _ = rewrite(model, *inputs, config=config, passes=without(passes.fuse_concatenations))
    assert error(code.run(), unfused) < 0.1 * error(model(*inputs), unfused)


@pytest.mark.parametrize(
    "parts",
    [
        lambda x, y: [F.silu(x), x, F.silu(y)],
        lambda x, y: [F.relu(x), F.silu(x) * x, F.gelu(y)],
        lambda x, y: [F.relu(x), x.neg_(), F.relu(y).sub_(1)],
    ],
)
def test_each_joined_part_keeps_its_own_activation(engine, parts):
    model, (x, y) = (
        Module(lambda m, x, y: m.fc(torch.cat(parts(x + 1, y), -1)), fc=nn.Linear(120, 16)),
        torch.randn(2, 6, 40),
    )
    assert_is_fp8(engine(model, x, y)(x, y), model, x, y)


def test_rows_that_are_joined_are_not_taken_for_columns():
    model, inputs = joined(dim=1), (torch.randn(2, 112, 5), torch.randn(2, 5, 112))
    result, backend = rewrite(model, *inputs)
    assert backend.ops == {"quantize": 1, "scaled_mm": 1}
    assert_is_fp8(result, model, *inputs)


@pytest.mark.parametrize(
    ("second", "products"),
    [
        (lambda x: F.leaky_relu(x, 0.1), 1),
        (lambda x: F.leaky_relu(x, 0.9), 2),
        (lambda x: F.leaky_relu(x.neg_(), 0.1), 2),
    ],
)
def test_linears_merge_only_if_each_computes_the_same_input(second, products):
    def forward(m, x):
        x = x + 1
        return m.a(F.leaky_relu(x, 0.1)) * m.b(second(x))

    model, x = Module(forward, a=nn.Linear(32, 16), b=nn.Linear(32, 16)), torch.randn(4, 32)
    result, backend = rewrite(model, x)
    assert backend.ops["scaled_mm"] == products
    assert_is_fp8(result, model, x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_with_a_kernel_of_one(engine, layout):
    conv, x = nn.Conv2d(32, 16, 1), torch.randn(2, 32, 3, 5).contiguous(memory_format=layout)
    result = engine(nn.Sequential(conv), x)(x)
    expected = fp8_linear(x.movedim(1, -1), conv.weight.flatten(1), conv.bias).movedim(-1, 1)
    assert error(result, expected) < 1e-3 and result.stride() == conv(x).stride()


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 1}, {"groups": 2}, {"kernel_size": 3}])
def test_other_convolutions_stay_and_count_in_the_models_share(options):
    other = nn.Conv1d(32, 32, **{"kernel_size": 1} | options)
    _, backend = rewrite(nn.Sequential(other, nn.Conv1d(32, 16, 1, bias=False)), torch.randn(2, 32, 8))
    assert rewritten(backend.report()) == ["1"] and backend.ops["scaled_mm"] == 1
    assert str(backend.report()).endswith(f"{512 / (512 + other.weight.numel() + 32):.1%} of the model's")


@pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten")
@pytest.mark.parametrize(("width", "pays"), [(128, False), (4096, True)])
def test_a_convolution_is_rewritten_where_that_pays(width, pays):
    model, x = nn.Sequential(nn.Conv2d(width, width, 1)).bfloat16(), torch.empty(2, width, 64, 64).bfloat16()
    report = generated_code(model, x, config=Config()).report()
    assert rewritten(report) == ["0"] if pays else "no faster" in reasons(report)["0"]
