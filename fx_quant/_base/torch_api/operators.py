"""Ops, their schemas and the dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

# The key of a checkpointed region's `context_fn`, in the metadata of its body.
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"

top_function_mode = torch.overrides._get_current_function_mode
pop_function_mode = torch.overrides._pop_mode_temporarily

# What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in eval mode.
fused_multi_head_attention = torch._native_multi_head_attention
fused_encoder_layer = torch._transformer_encoder_layer_fwd
# Without a Meta kernel, torch finds the result's shape by running the op, which takes concrete sizes.
TRACES_FUSED_ENCODER_LAYER = (
    torch.ops.aten._transformer_encoder_layer_fwd.default.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.Meta
    )
)

flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
grouped_mm = torch._grouped_mm
GROUPED_MM = torch.ops.aten._grouped_mm.default


def schema_of(target: object) -> Any:
    """The schema of an op's overload, or None for any other callable."""
    return getattr(target, "_schema", None)


def call_below_autograd(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args, **kwargs)


def scaled_mm(*args: Any, **kwargs: Any) -> torch.Tensor:
    """cuBLASLt's FP8 product."""
    return torch._scaled_mm(*args, **kwargs)


@functools.cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    """The arguments that `op` may write to. Batch norm's schema omits its statistics, but torch knows."""
    info = torch._C._SchemaInfo(op._schema)  # type: ignore[attr-defined]
    return tuple(each.name for each in op._schema.arguments if info.is_mutable(each.name))


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
