"""The plain-torch meaning of quantization and of each fused op. Every kernel is tested against it.

One convention holds throughout: real value = stored value x scale.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant import checks
from fx_quant.spec import FORMATS, Spec

# Keeps the scale of an all-zero row, and its reciprocal, finite and normal.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


class Quantized(NamedTuple):
    data: Tensor
    scale: Tensor

    def dequantize(self) -> Tensor:
        """The values that `data` stands for, in fp32."""
        return self.data.float() * self.scale


def check_quantizable(x: Tensor) -> None:
    if not x.is_floating_point() or x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(
            f"Only floating-point rows can be quantized; got {x.dtype} of shape {tuple(x.shape)}."
        )


def quantize(x: Tensor, spec: Spec) -> Quantized:
    """Quantize `x`, taking its last axis as the summed one. The result carries no gradient."""
    checks.instance("x", x, Tensor, "a tensor")
    checks.instance("spec", spec, Spec, "a Spec, such as Spec('e4m3')")
    check_quantizable(x)
    format = FORMATS[spec.format]
    values = x.detach().float().contiguous()
    amax = values.abs().amax(-1, keepdim=True)
    # CUDA divides by a Python number through its reciprocal, which rounds differently from a CPU.
    scale = (amax / torch.full_like(amax, format.largest)).clamp_min(SMALLEST_SCALE)
    data = (values / scale).clamp_(-format.largest, format.largest).to(format.dtype)
    return Quantized(data, scale)


def scaled_mm(x: Quantized, weight: Quantized, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.data.device.type, enabled=False):
        product = F.linear(_decode(x.data), _decode(weight.data))
    # The weight's scale goes first: it is small, so a huge row overflows no sooner than in eager.
    product = product * weight.scale.view(-1) * x.scale
    return (product if bias is None else product + bias.float()).to(out_dtype)


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, centred: bool) -> Tensor:
    """LayerNorm if `centred`, else RMSNorm, over the last axis and in fp32."""
    x = x.float()
    if centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        x = x * weight.float()
    return x if bias is None else x + bias.float()


def activation(x: Tensor, kind: str, multiplier: Tensor | None) -> Tensor:
    """An activation in fp32. A `multiplier` makes it a gated one."""
    activated = ACTIVATIONS[kind](x.float())
    return activated if multiplier is None else activated * multiplier.float()


def _decode(data: Tensor) -> Tensor:
    if not data.is_cpu:
        return data.float()
    # A table look-up is several times faster than a CPU's FP8 cast.
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(data.dtype).float()
    return table.index_select(0, data.reshape(-1).view(torch.uint8).int()).view(data.shape)
