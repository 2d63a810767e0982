"""The product of quantized operands."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx_quant.numerics import references
from fx_quant.ops.arguments import check_shape, checked_operands, is_shape_only
from fx_quant.ops.backward import STRAIGHT_THROUGH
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
    fast_accum: bool = True,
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
    if weight_data.dim() != 2 or x_data.dim() == 0:
        raise ValueError(f"scaled_mm takes [..., K] and [N, K]; got {x_data.shape} and {weight_data.shape}.")
    left, right = checked_operands(
        x_data, x_scale, weight_data, weight_scale, out_dtype, x_format, x_tile, weight_format, weight_tile
    )
    check_shape("bias", bias, weight_data.shape[:1])
    if is_shape_only(x_data):
        return x_data.new_empty((*x_data.shape[:-1], len(weight_data)), dtype=out_dtype)
    return references.scaled_mm(left, right, bias, out_dtype).contiguous()
