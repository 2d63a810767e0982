"""Gated activations in the epilogue of a product."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx_quant
from fx_quant import Spec
from fx_quant._base.gpus import GPUS
from fx_quant.numerics.references import ACTIVATIONS
from fx_quant.testing import generated_code
from tests.support import EagerBackend, Module, binaries_of, error, everywhere, rewrite


def gated_mlp(gate=lambda m, x: F.silu(m.a(x)) * m.b(x), width=32, hidden=48):
    parts = {
        "a": nn.Linear(width, hidden),
        "b": nn.Linear(width, hidden),
        "both": nn.Linear(width, 2 * hidden),
    }
    return Module(lambda m, x: m.down(gate(m, x)), down=nn.Linear(hidden, width), **parts)


def of_halves(combine, split=lambda y: y.chunk(2, -1)):
    return lambda m, x: combine(*split(m.both(x)))


@torch.no_grad()
def fused(model, x, recipe="int8"):
    config = everywhere(recipe)
    backend = EagerBackend(config, simulated=GPUS["sm90"])
    result = torch.compile(model, backend=backend)(x)
    expected, _ = rewrite(model, x, config=config)
    assert error(result, expected) < 0.1 * error(model(x), expected)
    return backend.ops["gated_mm"]


@pytest.mark.parametrize(
    "gate",
    [
        lambda m, x: F.silu(m.a(x)) * m.b(x),
        lambda m, x: m.a(x) * F.gelu(m.b(x), approximate="tanh"),
        of_halves(lambda a, b: a * F.gelu(b)),
        of_halves(lambda a, b: a * a.sigmoid() * b, lambda y: y.split(48, -1)),
    ],
)
def test_each_spelling_fuses(gate):
    assert fused(gated_mlp(gate), torch.randn(2, 5, 32)) == 1


@pytest.mark.parametrize(
    "gate",
    [
        of_halves(lambda a, b: F.silu(a) * a),
        of_halves(lambda a, b: F.silu(a) * b + b),
        of_halves(lambda a, b: F.silu(a.add_(1)) * b),
        of_halves(lambda a, b: F.silu(a) * b, lambda y: (y[..., 0::2], y[..., 1::2])),
        of_halves(lambda a, b: F.silu(a) * b, lambda y: (y.narrow(-1, 0, 48), y.narrow(-1, 8, 48))),
        of_halves(lambda a, b: (F.silu(a) * b).view(2, 5, 48), lambda y: y.chunk(2)),
    ],
)
def test_lookalikes_keep_their_meaning(gate):
    assert not fused(gated_mlp(gate), torch.randn(2, 5, 32))


def test_the_product_does_not_move_past_a_write_to_its_input():
    def gate(m, x):
        a, b = m.both(rows := x + 1).chunk(2, -1)
        rows.mul_(2)
        return F.silu(a) * b

    assert not fused(gated_mlp(gate), torch.randn(2, 5, 32), "int4")


def test_a_gate_in_a_wider_type_than_its_product_stays():
    model = gated_mlp(of_halves(lambda a, b: (F.silu(a.float()) * b.float()).bfloat16())).bfloat16()
    assert not fused(model, torch.randn(2, 5, 32).bfloat16())


@pytest.mark.parametrize(
    ("recipe", "rows", "fuses"),
    [
        ("int8", 600, 1),
        ("int4", 16, 1),
        ("int4", 600, 1),
        ("mxfp4", 600, 0),
        ("fp8_rowwise", 600, 0),
        ("fp8_rowwise", 1, 1),
    ],
)
def test_it_is_left_to_a_library_kernel_that_would_be_faster(recipe, rows, fuses):
    assert fused(gated_mlp(), torch.randn(rows, 32), recipe) == fuses


@pytest.mark.parametrize(
    ("left", "right", "kind", "m", "n", "k"),
    [
        (Spec("int8"), Spec("int8"), "silu", 3, 72, 96),
        (Spec("int8"), Spec("int8"), "gelu", 70, 256, 33),
        (Spec("int8"), Spec("int8"), "gelu_tanh", 1100, 2064, 32),
        (None, Spec("int4", (1, 128)), "silu", 2, 50, 256),
        (None, Spec("int4", (1, 128)), "silu", 1, 50, 1056),
        (Spec("e4m3"), Spec("e4m3"), "silu", 1, 50, 1056),
        (Spec("int8"), Spec("int8"), "gelu", 1, 72, 96),
        (None, Spec("int4", (1, 32)), "gelu", 1, 2, 64),
        (Spec("e4m3", (1, 128)), Spec("e4m3", (128, 128)), "relu", 20, 384, 256),
    ],
    ids=str,
)
def test_the_kernel(kernels, left, right, kind, m, n, k):
    x, bias, gate_first = torch.randn(m, k).bfloat16(), torch.randn(n).bfloat16(), kind == "silu"
    weight = fx_quant.quantize(torch.randn(n, k) * torch.rand(n, 1) / k**0.5, right)
    rows = fx_quant.quantize(x, left) if left else None
    storage = {"weight_format": right.format, "weight_tile": [each or 0 for each in right.tile]}
    storage |= {"x_format": left.format, "x_tile": [each or 0 for each in left.tile]} if left else {}

    def product(data, scale, bias, x, x_scale=None):
        return fx_quant.ops.gated_mm(
            x, x_scale, data, scale, bias, torch.bfloat16, kind, gate_first, **storage
        )

    inputs = *weight, bias, *(rows or [x])
    whole = F.linear((rows.dequantize() if left else x).double(), weight.dequantize().double(), bias.double())
    gate, multiplier = whole.chunk(2, -1)[:: 1 if gate_first else -1]
    assert error(kernels(product, *inputs)(*inputs), ACTIVATIONS[kind](gate) * multiplier, dim=-1) < 8e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "rows", "dynamic", "target"),
    [
        ("int8", 4096, True, "sm89"),
        ("int8", 4096, True, "sm90"),
        ("int4", 16, False, "sm80"),
        ("int4", 16, False, "sm90"),
        ("int4", 16, False, "sm100"),
    ],
)
def test_the_kernel_fits(target, recipe, rows, dynamic):
    model, x = gated_mlp(width=1024, hidden=4096).bfloat16(), torch.empty(rows, 1024).bfloat16()
    code = generated_code(model, x, config=everywhere(recipe), target=target, dynamic=dynamic)
    assert sum(launch.kind == "gated_mm" for launch in code.launches) == 1
    for binary in binaries_of(code, "gated_mm"):
        assert binary.spilled == 0 and binary.shared_memory <= GPUS[target].shared_memory, binary
