"""The product of each row with its own expert."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fx_quant._base.torch_api import operators
from fx_quant.numerics import references, stacks
from fx_quant.numerics.quantization import Quantized
from fx_quant.ops import arguments
from fx_quant.ops.arguments import Operand, check_shape, checked_operands, is_shape_only
from fx_quant.ops.grouped_backward import BY_EXPERT
from fx_quant.ops.table import define


def _as_grouped_mm(
    x_data: Tensor, weight_data: Tensor, experts: Tensor, outputs: int, out_dtype: torch.dtype, **others: Any
) -> tuple[Any, ...]:
    count, width = len(weight_data), max(x_data.shape[-1], weight_data.shape[-1])
    shapes = (experts.shape[0], width), (count, width, outputs)
    operands = (x_data.new_empty(shape, dtype=out_dtype) for shape in shapes)
    return operators.GROUPED_MM, *operands, experts.new_empty(count, dtype=torch.int32)


@define(
    BY_EXPERT,
    f"grouped_mm({arguments.OPERANDS}, Tensor experts, SymInt repeats, SymInt outputs, ScalarType out_dtype, "
    f"bool? fast_accum=None, {arguments.FORMATS_OF_OPERANDS}, Tensor? x=None, Tensor? weight=None, "
    'SymInt rotation=0, Tensor? balance=None, str backward="{}") -> Tensor',
    weights=("weight_data", "weight_scale", "bias"),
    gradient_edges=("x", "weight"),
    stands_for=_as_grouped_mm,
)
def grouped_mm(
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    experts: Tensor,
    repeats: int,
    outputs: int,
    out_dtype: torch.dtype,
    fast_accum: bool | None,
) -> Tensor:
    stack, rows = weight.data, x.data
    if stack.dim() != 3 or rows.dim() < 2 or not 0 < outputs <= stack.shape[1]:
        raise ValueError(
            f"grouped_mm takes [..., K] and [E, N, K], with 1 to N outputs; got {rows.shape}, "
            f"{stack.shape} and {outputs}."
        )
    if experts.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"experts must be int32 or int64; got {experts.dtype}.")
    if weight.spec and (not weight.spec.tile[0] or stack.shape[1] % weight.spec.tile[0]):
        raise ValueError(f"A tile of {weight.spec.tile} would span two experts of {stack.shape[1]} rows.")
    if x.spec and (x.spec.tile[0] or 0) > 1:
        raise ValueError(f"A tile of the input spans one row or all of them; got {x.spec.tile}.")
    left, right = checked_operands(x, weight, out_dtype)
    check_shape("experts", experts, (rows.flatten(0, -2).shape[0] * repeats,))
    check_shape("bias", bias, (len(stack), outputs))
    if is_shape_only(rows):
        return rows.new_empty((experts.shape[0], outputs), dtype=out_dtype)

    def product(expert: int, chosen: Tensor) -> Tensor:
        wide = references.scaled_mm(
            _some_rows(left, chosen // repeats), stacks.expert_of(right, expert), None, torch.float32
        )[:, :outputs]
        return (wide if bias is None else wide + bias[expert].float()).to(out_dtype)

    zeros = rows.new_zeros((len(experts), outputs), dtype=out_dtype)
    return stacks.by_expert(zeros, experts, len(stack), product)


def _some_rows(x: Quantized | Tensor, rows: Tensor) -> Quantized | Tensor:
    if isinstance(x, Tensor):
        return x.flatten(0, -2)[rows]
    data, scale = x.data.flatten(0, -2), x.scale.flatten(0, -2)
    chosen = data.view(torch.uint8)[rows].view(data.dtype)
    return replace(x, data=chosen, scale=scale[rows] if len(scale) == len(data) > 1 else scale)
