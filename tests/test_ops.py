import numpy
import pytest
import torch

import fx_quant
from fx_quant import Spec
from fx_quant.numerics import kv_cache
from fx_quant.ops.cached_attention import runs_of
from fx_quant.ops.table import OPS
from tests.support import error, round_rows

ops = torch.ops.fx_quant


def decibels(actual, expected):
    return -20 * torch.tensor(error(actual, expected)).log10().item()


def test_quantize_by_hand():
    x = torch.tensor([[896.0, -2.0, 34.0, 38.0], [0.0, 0.0, 0.0, 0.0]])
    quantized = fx_quant.quantize(x, Spec("e4m3"))
    assert quantized.scale.tolist() == [[2.0], [2.0**-126]]
    assert quantized.data.float().tolist() == [[448, -1, 16, 20], [0, 0, 0, 0]]  # 17 and 19 are ties.
    assert quantized.dequantize()[0].tolist() == [896, -2, 32, 40]


def test_gaussian_data_has_the_accuracy_of_three_mantissa_bits():
    x, weight = torch.randn(256, 1024), torch.randn(256, 1024)
    assert decibels(fx_quant.quantize(x, Spec("e4m3")).dequantize(), x) > 31
    assert 25 < decibels(fx_quant.quantize(x, Spec("e5m2")).dequantize(), x) < 26
    result = ops.scaled_mm(*ops.quantize(x), *ops.quantize(weight), None, torch.float32)
    assert decibels(result, x @ weight.T) > 28
    assert error(result, round_rows(x) @ round_rows(weight).T) < 1e-6


@pytest.fixture
def fp8_arithmetic(monkeypatch):
    """opcheck compares an op's inputs and sums its outputs, and torch does neither for FP8."""
    allclose, total = torch.allclose, torch.Tensor.sum

    def wide(x):
        return x.float() if x.dtype == torch.float8_e4m3fn else x

    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(wide(a), wide(b), **options))
    monkeypatch.setattr(torch.Tensor, "sum", lambda x, *args, **options: total(wide(x), *args, **options))


@pytest.mark.usefixtures("fp8_arithmetic")
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", [op.__name__.split(".")[0] for op in OPS if op.namespace == "fx_quant"])
def test_opcheck(name, grad, device):
    def random(*shape):
        return torch.randn(shape, device=device, requires_grad=grad)

    x, weight, stack = random(2, 3, 16), random(8, 16), random(3, 8, 16)
    seed = torch.tensor([7], device=device)
    transposed = 16, True, True, "e4m3", (1, 16), "fp32", seed
    heads, mask = torch.randn(3, 2, 2, 5, 16, device=device), torch.rand(2, 1, 5, 5, device=device) < 0.7
    attended = *(each.clone() for each in heads), mask, *ops.mask_extents(mask), 0.25, False, None, 0.0
    sides = [part for rows in (8, 4) for part in ops.quantize(torch.randn(rows, 256, device=device))]
    centre = kv_cache.centre_of(heads[1, :1])
    coded = *kv_cache.encode(heads[1], centre), centre, *kv_cache.encode(heads[2])
    listed = *runs_of(numpy.array([1, 4]), numpy.array([3, 5])), [0, 1], [1, 0]
    listed = [torch.tensor(each, dtype=torch.int32, device=device) for each in listed]
    arguments = {
        "attention": (*(random(2, 2, 5, 16) for _ in range(3)), *attended[3:]),
        # The next eleven have no gradient.
        "attention_on_codes": (heads[0].clone(), *coded, *attended[3:]),
        "paged_attention": (heads[0, :1].clone(), *coded, *listed, 0, 0.25),
        "side_by_side": (list(heads.unbind()),),
        "attention_forward": attended,
        "attention_backward": (heads[0].transpose(1, 2), *ops.attention_forward(*attended), *attended),
        "sort_by_expert": (torch.randint(4, (12,), device=device), 3, 128),
        "grouped_sums": (*sides, torch.tensor([128, 128, 256], device=device), torch.float32),
        "attention_8bit": (
            heads[0].clone(),
            *ops.quantize_for_attention(*heads[1:], None, 5),
            5,
            16,
            0.25,
            torch.float32,
        ),
        "quantize_for_attention": (heads[1].clone(), heads[2].clone(), ops.used_keys(mask, 2), 5),
        "rotary": (
            [each.clone() for each in heads],
            [],
            1e-6,
            16,
            *torch.randn(2, 1, 16, device=device).split(1),
            torch.float32,
        ),
        "gated_mm": (*ops.quantize(x), *ops.quantize(weight), None, torch.float32, "silu"),
        "quantize_joined": ([x, random(2, 3, 8)], "gelu", [1]),
        "quantize": (x, "e4m3"),
        "quantize_transposed": (x, *transposed),
        "quantize_both": (x, *transposed, "e4m3", None, "fp32", None),
        "grouped_mm": (
            *ops.quantize(x),
            *ops.quantize(stack),
            random(3, 8),
            torch.randint(4, (12,), device=device),
            *(2, 8, torch.float32, True, None, None, None, None),
            *(x, stack),
        ),
        "dequantize": (*ops.quantize(weight), 16, torch.bfloat16, "e4m3", None),
        "scaled_mm": (
            *ops.quantize(x),
            *ops.quantize(weight),
            random(8),
            torch.float32,
            True,
            *[None] * 4,
            x,
            weight,
        ),
        "layernorm_fp8": (x, random(16), random(16), 1e-5, random(2, 3, 16)),
        "rmsnorm_fp8": (x, random(16), None, 1e-5),
        "activation_fp8": (x, "silu", random(2, 3, 16)),
    }
    assert name in arguments, f"Add arguments for {name} above."
    results = torch.library.opcheck(getattr(ops, name).default, arguments[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, q: ops.quantize(x.int()), "floating-point rows"),
        (lambda x, q: ops.quantize(x, "e3m4"), "format must be one of"),
        (
            lambda x, q: ops.scaled_mm(*q, q[0][:, :4], q[1], None, x.dtype),
            r"weight_data must have shape \(4, 8\)",
        ),
        (lambda x, q: ops.scaled_mm(*q, *q, x[0], x.dtype), r"bias must have shape \(4,\)"),
        (lambda x, q: ops.scaled_mm(x, q[1], *q, None, x.dtype), "takes FP8 data"),
        (lambda x, q: ops.scaled_mm(q[0], q[1].requires_grad_(), *q, None, x.dtype), "No gradient flows"),
        (lambda x, q: ops.layernorm_fp8(x, None, None, 1e-5, x[0]), "residual must have shape"),
        (lambda x, q: ops.activation_fp8(x, "gelu_tan"), "Did you mean 'gelu_tanh'"),
        (
            lambda x, q: ops.rotary([x[None, None].requires_grad_()], [], 0, 0, x[0], x[0], x.dtype),
            "no gradient",
        ),
        (lambda x, q: fx_quant.quantize(x, "e4m3"), "spec must be a Spec"),
    ],
)
def test_bad_operands_are_named(call, message):
    x = torch.randn(4, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        call(x, ops.quantize(x))
