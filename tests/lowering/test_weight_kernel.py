import contextlib
import math
import types

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import fx_quant
from fx_quant import Spec
from fx_quant._base.gpus import GPUS
from fx_quant.lowering import quantizing
from fx_quant.numerics import quantization
from fx_quant.testing import interpreter

SPECS = [
    Spec("e4m3"),
    Spec("e5m2", (1, 128), "pow2", "partial"),
    Spec("e4m3", (128, 128), remainder="partial"),
    Spec("e4m3", (1, 32), "e8m0", "partial"),
    Spec("e2m1", (1, 32), "e8m0_even", "partial"),
    Spec("nf4", (1, 64), remainder="partial"),
    Spec("int8", rotation=256),
    Spec("int4", (1, 128)),
    Spec("int4"),
    Spec("e2m1", (1, 16), "e4m3"),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """On a CPU the kernel runs in the interpreter."""

    class Interpreted:
        def __init__(self, spec, dtype, device):
            self.function = load(spec, dtype, "sm90").fn

        def __getitem__(self, grid):
            def launch(*args, num_warps):
                kernel = interpreter._interpreted(self.function)
                with interpreter._mended(self.function.__globals__, []), np.errstate(all="ignore"):
                    kernel.run(*args, grid=grid, warmup=False)

            return launch

    if request.param == "cpu":
        monkeypatch.setattr(quantizing, "_kernel", Interpreted)
        monkeypatch.setattr(interpreter, "_checked", unchecked(interpreter._checked))
        monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    return request.param


def unchecked(checked):
    """The kernel takes addresses, so the interpreter cannot know their bounds."""
    storage = types.SimpleNamespace(data_ptr=lambda: 0, nbytes=lambda: 2**63)
    return lambda *args: checked(*args[:-1], [types.SimpleNamespace(untyped_storage=lambda: storage)])


def load(spec, dtype, target):
    return quantizing.PyCodeCache.load(quantizing.source(spec, dtype, GPUS[target])).quantize


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_gives_the_bits_of_the_reference(spec, device):
    tall = spec.tile[0] or 1
    shapes = [[(2 * tall, 2048 + 320), (tall + 2, 2048 + 320)], [(2, tall, 77)]]
    for sizes in shapes:
        parts = [(torch.randn(size) * torch.randn(*size[:-1], 1).mul(5).exp()).bfloat16() for size in sizes]
        parts[0][0] = 0
        expected = quantization.encode(torch.cat(parts), spec, None)
        found = quantizing.quantize_joined([each.to(device) for each in parts], spec)
        for ours, theirs in zip(found, expected, strict=True):
            assert torch.equal(ours.cpu().view(torch.uint8), theirs.view(torch.uint8))
        assert quantizing.quantize_joined([each.to(device) for each in parts], spec, found) is found

    broken = torch.randn(3, 256).bfloat16()
    broken[0, 5], broken[1, 9] = math.nan, math.inf
    data, scale = (each.cpu() for each in quantizing.quantize_joined([broken.to(device)], spec))
    expected = quantization.encode(broken, spec, None).dequantize()
    assert torch.equal(
        quantization.Quantized(data, scale, spec, 256).dequantize().isfinite(), expected.isfinite()
    )


@pytest.mark.parametrize(
    ("spec", "target"), [(SPECS[0], "sm80"), (SPECS[0], "sm90"), (SPECS[-1], "sm80")], ids=str
)
def test_reads_sixteen_bytes_at_a_time(spec, target):
    signature = dict.fromkeys(["source", "data", "scales"], "i64") | {
        "rows": "i32",
        "width": "i32",
        "ALIGNMENT": "constexpr",
    }
    aligned = {(4,): [["tt.divisibility", 16]]}
    source = ASTSource(load(spec, torch.bfloat16, target), signature, {"ALIGNMENT": 16}, aligned)
    assert "ld.global.v4.b32" in triton.compile(source, GPUTarget("cuda", int(target[2:]), 32)).asm["ptx"]


@pytest.mark.gpu
def test_serves_the_weight_cache_and_compress(monkeypatch):
    layer = torch.nn.Linear(256, 256).cuda().bfloat16()
    model, x = torch.nn.Sequential(layer), torch.randn(8, 256).cuda().bfloat16()
    fx_quant.compile(model, fx_quant.Config(select="all"))
    monkeypatch.setattr(quantization, "encode", None)
    with torch.no_grad():
        first = model(x) - layer.bias
        layer.weight.neg_()
        torch.testing.assert_close(model(x) - layer.bias, -first, atol=0.02, rtol=0)
    fx_quant.compress(model, fx_quant.Config(select="all"))
