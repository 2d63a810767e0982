"""The plain-torch references for the product and the fused producers. Kernels are tested against them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant.numerics.quantization import Quantized

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def scaled_mm(
    x: Quantized | Tensor, weight: Quantized, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    def split(operand: Quantized | Tensor) -> tuple[Tensor, Tensor | None]:
        """The values to multiply, and any scales that can be applied after the product."""
        if isinstance(operand, Tensor):
            return operand.float(), None
        values, scales = operand.factors()
        return (values, scales) if scales.shape[-1] == 1 else (values * scales, None)

    (left, left_scale), (right, right_scale) = split(x), split(weight)
    with torch.autocast(left.device.type, enabled=False):
        product = F.linear(left, right)
    # The weight's scale goes first: it is small, so a huge row overflows no sooner than in eager.
    if right_scale is not None:
        product = product * right_scale.view(-1)
    if left_scale is not None:
        product = product * left_scale
    return (product if bias is None else product + bias.float()).to(out_dtype)


def response_to(mean: Tensor, weight: Tensor) -> Tensor:
    """The weight times `mean`, in fp32 whatever autocast and TF32 say. No gradient flows through it."""
    if weight.dim() == 3:  # One expert at a time, to save memory.
        return torch.stack([response_to(mean, expert) for expert in weight])
    return (weight.detach().float() * mean.float()).sum(-1)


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
