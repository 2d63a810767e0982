"""The product of quantized operands, plain or with a gated activation after it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx_quant.numerics import references
from fx_quant.numerics.quantization import Quantized
from fx_quant.ops.arguments import check_activation, check_shape, checked_operands, is_shape_only
from fx_quant.ops.backward import STRAIGHT_THROUGH
from fx_quant.ops.gradients import refuse_gradient
from fx_quant.ops.table import define


def _as_mm(x_data: Tensor, weight_data: Tensor, bias: Tensor | None, **others: Any) -> tuple[Any, ...]:
    width = max(x_data.shape[-1], weight_data.shape[-1])
    shapes = (math.prod(x_data.shape[:-1]), width), (width, len(weight_data))
    x, weight = (x_data.new_empty(shape, dtype=others["out_dtype"]) for shape in shapes)
    return (
        (torch.ops.aten.mm.default, x, weight)
        if bias is None
        else (torch.ops.aten.addmm.default, bias, x, weight)
    )


@define(
    "gemm:scaled_mm",
    STRAIGHT_THROUGH,
    weights=("weight_data", "weight_scale", "bias", "transposed_data", "transposed_scale"),
    gradient_edges=("x", "weight"),
    stands_for=_as_mm,
)
def scaled_mm(
    x_data: Tensor,
    x_scale: Tensor | None,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool | None = None,
    x_format: str | None = None,
    x_tile: Sequence[int] | None = None,
    weight_format: str | None = None,
    weight_tile: Sequence[int] | None = None,
    x: Tensor | None = None,
    weight: Tensor | None = None,
    backward: str = "{}",
    transposed_data: Tensor | None = None,
    transposed_scale: Tensor | None = None,
    rotation: int = 0,
    balance: Tensor | None = None,
) -> Tensor:
    storage = x_format, x_tile, weight_format, weight_tile
    left, right = _checked("scaled_mm", x_data, x_scale, weight_data, weight_scale, bias, out_dtype, *storage)
    if is_shape_only(x_data):
        return x_data.new_empty((*x_data.shape[:-1], len(weight_data)), dtype=out_dtype)
    return references.scaled_mm(left, right, bias, out_dtype).contiguous()


@define(
    "gemm:gated_mm",
    refuse_gradient("gated_mm"),
    weights=("weight_data", "weight_scale", "bias"),
    stands_for=_as_mm,
)
def gated_mm(
    x_data: Tensor,
    x_scale: Tensor | None,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    kind: str,
    gate_first: bool = True,
    fast_accum: bool | None = None,
    x_format: str | None = None,
    x_tile: Sequence[int] | None = None,
    weight_format: str | None = None,
    weight_tile: Sequence[int] | None = None,
) -> Tensor:
    """The activation `kind` of one half of `scaled_mm`'s columns, times the other half."""
    check_activation(kind)
    storage = x_format, x_tile, weight_format, weight_tile
    left, right = _checked("gated_mm", x_data, x_scale, weight_data, weight_scale, bias, out_dtype, *storage)
    if len(weight_data) % 2:
        raise ValueError(f"gated_mm takes a weight with an even number of rows; got {weight_data.shape}.")
    if is_shape_only(x_data):
        return x_data.new_empty((*x_data.shape[:-1], len(weight_data) // 2), dtype=out_dtype)
    product = references.scaled_mm(left, right, bias, torch.float32)
    gate, multiplier = product.chunk(2, -1)[:: 1 if gate_first else -1]
    return references.activation(gate, kind, multiplier).to(out_dtype).contiguous()


def _checked(
    op: str,
    x_data: Tensor,
    x_scale: Tensor | None,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    *how: Any,
) -> tuple[Quantized | Tensor, Quantized]:
    if weight_data.dim() != 2 or x_data.dim() == 0:
        raise ValueError(f"{op} takes [..., K] and [N, K]; got {x_data.shape} and {weight_data.shape}.")
    operands = checked_operands(x_data, x_scale, weight_data, weight_scale, *how)
    check_shape("bias", bias, weight_data.shape[:1])
    return operands
