"""Single kernels, beside the library's or Inductor's own, and beside a plain copy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fx_quant
from benchmarks import timing, variants
from benchmarks.output import Row
from fx_quant import Spec

ops = torch.ops.fx_quant

GEMMS = [
    (4096, 4096, 4096),
    (4096, 14336, 4096),
    (16384, 4096, 1024),
    (16384, 768, 768),
    (512, 4096, 4096),
    (16, 14336, 4096),
    (1, 4096, 4096),
]
WIDTHS = [768, 1024, 1280, 2048, 3072, 4096, 5120, 8192]
_ROW_ELEMENTS = 2**27
_BYTES_PAST_L2 = 200e6

# Each producer as plain torch ops, and as our fused op.
_PRODUCERS: dict[str, tuple[Callable[..., Tensor], Callable[..., Any]]] = {
    "layernorm": (lambda x, w: F.layer_norm(x, w.shape, w, w), lambda x, w: ops.layernorm_fp8(x, w, w, 1e-5)),
    "rmsnorm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), lambda x, w: ops.rmsnorm_fp8(x, w, None, 1e-5)),
    "gelu": (lambda x, w: F.gelu(x), lambda x, w: ops.activation_fp8(x, "gelu")),
    "silu": (lambda x, w: F.silu(x), lambda x, w: ops.activation_fp8(x, "silu")),
}
ROW_KERNELS = [(producer, width) for producer in _PRODUCERS for width in WIDTHS]


def gemm(m: int, n: int, k: int) -> Iterator[Row]:
    times = timing.race(_gemm_variants(m, n, k))
    yield {
        "M x N x K": f"{m} x {n} x {k}",
        **{f"{name} µs": time for name, time in times.items()},
        "template over _scaled_mm": times["_scaled_mm"] / times["template"],
    }


def _gemm_variants(m: int, n: int, k: int) -> dict[str, list[timing.Call]]:
    random = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    # In a model, a weight has left the L2 cache before it is used again.
    weights = [random(n, k) for _ in range(min(16, 1 + int(_BYTES_PAST_L2 // (n * k))))]
    x, bias = random(m, k), random(n)
    x8, weights8 = fx_quant.quantize(x, Spec("e4m3")), [fx_quant.quantize(w, Spec("e4m3")) for w in weights]

    def library(data: Tensor, scale: Tensor, fast_accum: bool = True) -> Tensor:
        return torch._scaled_mm(x8.data, data.T, x8.scale, scale.T, bias, None, torch.bfloat16, fast_accum)

    def template(data: Tensor, scale: Tensor) -> Tensor:
        return ops.scaled_mm(x8.data, x8.scale, data, scale, bias, torch.bfloat16)

    static = variants.ours(template, gemm="triton")
    rows = x8.data.clone(), x8.scale.clone()

    def any_batch(x_data: Tensor, x_scale: Tensor, data: Tensor, scale: Tensor) -> Tensor:
        return ops.scaled_mm(x_data, x_scale, data, scale, bias, torch.bfloat16)

    dynamic = variants.ours(any_batch)
    for tensor in rows:
        torch._dynamo.decorators.mark_unbacked(tensor, 0, shape_id="rows")
    expected = library(*weights8[0]).float()
    for result in (static(*weights8[0]), dynamic(*rows, *weights8[0])):
        assert (result - expected).norm() < 0.01 * expected.norm()
    return {
        "bf16": [functools.partial(F.linear, x, weight, bias) for weight in weights],
        "_scaled_mm": [functools.partial(library, *weight) for weight in weights8],
        "_scaled_mm, exact": [functools.partial(library, *weight, False) for weight in weights8],
        "template": [functools.partial(static, *weight) for weight in weights8],
        "dynamic M": [functools.partial(dynamic, *rows, *weight) for weight in weights8],
    }


def row_kernel(producer: str, width: int) -> Iterator[Row]:
    times = timing.race(_row_variants(producer, width))
    elements = _ROW_ELEMENTS // width * width
    # A copy of bf16 moves four bytes per element, and quantizing moves three.
    moved = {"copy": 4 * _ROW_ELEMENTS, "Inductor": 3 * elements, "fx_quant": 3 * elements}
    rates = {name: moved[name] / time / 1e6 for name, time in times.items()}
    yield {
        "producer": producer,
        "width": width,
        **{f"{name} TB/s": rate for name, rate in rates.items()},
        "share of copy": rates["fx_quant"] / rates["copy"],
    }


def _row_variants(producer: str, width: int) -> dict[str, list[timing.Call]]:
    plain, fused = _PRODUCERS[producer]
    x = torch.randn(_ROW_ELEMENTS // width, width, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn_like(x[0])
    # Always this size: at some others, the driver's copy falls well short of the GPU's bandwidth.
    source, copy = torch.randn(2, _ROW_ELEMENTS, device="cuda", dtype=torch.bfloat16)

    def from_plain_ops(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        y = plain(x.float(), weight.float())
        scale = y.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448
        return (y / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    return {
        "copy": [functools.partial(copy.copy_, source)] * 4,
        "Inductor": [functools.partial(variants.bf16(from_plain_ops), x, weight)] * 4,
        "fx_quant": [functools.partial(variants.ours(lambda x, w: fused(x, w)[:2]), x, weight)] * 4,
    }
