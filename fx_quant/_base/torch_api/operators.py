"""Ops, their schemas and the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

# What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in eval mode.
fused_multi_head_attention = torch._native_multi_head_attention
fused_encoder_layer = torch._transformer_encoder_layer_fwd


def schema_of(target: object) -> Any:
    """The schema of an op's overload, or None for any other callable."""
    return getattr(target, "_schema", None)


def call_below_autograd(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args, **kwargs)


def scaled_mm(*args: Any, **kwargs: Any) -> torch.Tensor:
    """cuBLASLt's FP8 product."""
    return torch._scaled_mm(*args, **kwargs)
