"""The product of quantized operands, plain or with a gated activation after it."""

import math
from typing import Any

import torch
from torch import Tensor

from fx_quant._base import checks
from fx_quant.numerics import references
from fx_quant.numerics.prefill import PREFILLS
from fx_quant.ops import arguments
from fx_quant.ops.arguments import Operand, check_activation, check_shape, checked_operands, is_shape_only
from fx_quant.ops.backward import FOR_GRADIENTS, STRAIGHT_THROUGH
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


def _product(
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    prefill: str | None,
) -> Tensor:
    """In `dtype`, for an op whose result is in `out_dtype`."""
    if weight.data.dim() != 2 or x.data.dim() == 0:
        raise ValueError(f"A product takes [..., K] and [N, K]; got {x.data.shape} and {weight.data.shape}.")
    left, right = checked_operands(x, weight, out_dtype)
    check_shape("bias", bias, weight.data.shape[:1])
    large = prefill and PREFILLS[checks.choice("prefill", prefill, PREFILLS)]
    if is_shape_only(x.data):
        return x.data.new_empty((*x.data.shape[:-1], len(weight.data)), dtype=dtype)
    if large and math.prod(x.data.shape[:-1]) >= large.least_rows:
        left, right = large.converted(left, x.spec), large.converted(right, weight.spec)
    return references.scaled_mm(left, right, bias, dtype).contiguous()


@define(
    STRAIGHT_THROUGH,
    f"scaled_mm({arguments.OPERANDS}, ScalarType out_dtype, bool? fast_accum=None, "
    f"{arguments.FORMATS_OF_OPERANDS}, {FOR_GRADIENTS}, str? prefill=None) -> Tensor",
    weights=("weight_data", "weight_scale", "bias", "transposed_data", "transposed_scale"),
    gradient_edges=("x", "weight"),
    stands_for=_as_mm,
)
def scaled_mm(
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool | None,
    prefill: str | None,
) -> Tensor:
    return _product(x, weight, bias, out_dtype, out_dtype, prefill)


@define(
    refuse_gradient("gated_mm"),
    f"gated_mm({arguments.OPERANDS}, ScalarType out_dtype, str kind, bool gate_first=True, "
    f"bool? fast_accum=None, {arguments.FORMATS_OF_OPERANDS}, str? prefill=None) -> Tensor",
    weights=("weight_data", "weight_scale", "bias"),
    stands_for=_as_mm,
)
def gated_mm(
    x: Operand,
    weight: Operand,
    bias: Any,
    out_dtype: Any,
    kind: str,
    gate_first: bool,
    fast_accum: Any,
    prefill: Any,
) -> Tensor:
    """The activation `kind` of one half of `scaled_mm`'s columns, times the other half."""
    check_activation(kind)
    product = _product(x, weight, bias, torch.float32, out_dtype, prefill)
    if len(weight.data) % 2:
        raise ValueError(f"gated_mm takes a weight with an even number of rows; got {weight.data.shape}.")
    gate, multiplier = product.chunk(2, -1)[:: 1 if gate_first else -1]
    return references.activation(gate, kind, multiplier).to(out_dtype).contiguous()
