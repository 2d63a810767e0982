"""The product of each row with its own expert, and its gradient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant._base.torch_api import operators
from fx_quant.numerics import references, stacks
from fx_quant.numerics.quantization import Quantized
from fx_quant.ops import arguments
from fx_quant.ops.arguments import Operand, check_shape, checked_operands, is_shape_only
from fx_quant.ops.backward import weight_stored_as
from fx_quant.ops.encoding import dequantize
from fx_quant.ops.gradients import Gradient, Gradients
from fx_quant.ops.table import define

_ALIGNMENT = 8  # torch's grouped product needs rows of a multiple of 16 bytes.


def _forward(ctx: Any, run: Callable[..., Tensor], *, x: Any, weight: Tensor | None, **given: Any) -> Tensor:
    unquantized = {"x_data"} if given["x_scale"] is None and x is not None else set()
    if ctx.needs - {"x", "weight", "bias"} - unquantized or (x is None and weight is not None):
        raise ValueError("No gradient flows along quantized data or scales: pass x and weight to grouped_mm.")
    ctx.repeats, ctx.count = given["repeats"], len(given["weight_data"])
    if x is not None:
        ctx.x_shape, ctx.stored_as = x.shape, weight_stored_as(x, given)
    stored = given["weight_data"], given["weight_scale"], given["balance"]
    kept = stored if weight is None else (weight, None, None)
    ctx.save_for_backward(
        given["experts"], x if "weight" in ctx.needs else None, *(kept if "x" in ctx.needs else [None] * 3)
    )
    return run(**given)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    experts, x, weight, weight_scale, balance = ctx.saved_tensors
    if torch.is_grad_enabled():
        raise RuntimeError("fx_quant does not support double backward through quantized experts.")
    # Rows with no expert go last, where the products do not reach.
    keys, order = experts.where(experts >= 0, ctx.count).sort(stable=True)
    numbers = torch.arange(ctx.count, device=keys.device, dtype=keys.dtype)
    ends = torch.searchsorted(keys, numbers, right=True, out_int32=True)
    rows, found = grad[order], {}
    if weight_scale is not None:
        weight = dequantize(weight, weight_scale, dtype=grad.dtype, balance=balance, **ctx.stored_as)
    if weight is not None:
        d_rows = _ragged_mm(rows, weight[:, : grad.shape[1]].to(grad.dtype), ends)
        d_rows = torch.empty_like(d_rows).index_copy(0, order, d_rows.where(keys[:, None] < ctx.count, 0))
        found["x"] = d_rows.unflatten(0, (-1, ctx.repeats)).sum(1).view(ctx.x_shape)
    if x is not None:
        found["weight"] = _ragged_mm(rows, x.flatten(0, -2)[order // ctx.repeats].to(grad.dtype), ends)
    if "bias" in ctx.needs:
        found["bias"] = _ragged_mm(rows, rows.new_ones(len(rows), 1), ends)[..., 0]
    return dict(found)


@torch.library.custom_op("fx_quant::_ragged_mm", mutates_args=())
def _ragged_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """For each group of rows: ``left @ right[group]`` if `right` is a stack, and else ``left.T @ right``.

    It is an op because torch can trace its grouped product only in bf16.
    """
    shape = _ragged_shape(left, right, ends)
    if len(left) == 0:
        return left.new_zeros(shape)
    extra = [-each.shape[-1] % _ALIGNMENT for each in (left, right)]
    left = F.pad(left, (0, extra[0])).contiguous()
    if right.dim() == 3:
        right = F.pad(right, (0, extra[1], 0, extra[0])) if any(extra) else right
        return operators.grouped_mm(left, right.contiguous(), ends)[:, : shape[1]].contiguous()
    sums = operators.grouped_mm(left.T, F.pad(right, (0, extra[1])).contiguous(), ends)
    has_rows = ends.diff(prepend=ends.new_zeros(1)) > 0
    return sums[:, : shape[1], : shape[2]].where(has_rows[:, None, None], 0).contiguous()


def _ragged_shape(left: Tensor, right: Tensor, ends: Tensor) -> tuple[int, ...]:
    leading = left.shape[:1] if right.dim() == 3 else (len(ends), left.shape[1])
    return *leading, right.shape[-1]


_ragged_mm.register_fake(lambda left, right, ends: left.new_empty(_ragged_shape(left, right, ends)))


def _as_grouped_mm(
    x_data: Tensor, weight_data: Tensor, experts: Tensor, outputs: int, out_dtype: torch.dtype, **others: Any
) -> tuple[Any, ...]:
    count, width = len(weight_data), max(x_data.shape[-1], weight_data.shape[-1])
    shapes = (experts.shape[0], width), (count, width, outputs)
    operands = (x_data.new_empty(shape, dtype=out_dtype) for shape in shapes)
    return operators.GROUPED_MM, *operands, experts.new_empty(count, dtype=torch.int32)


@define(
    Gradient(_forward, _backward),
    f"grouped_mm({arguments.OPERANDS}, Tensor experts, SymInt repeats, SymInt outputs, ScalarType out_dtype, "
    f"bool? fast_accum=None, {arguments.FORMATS_OF_OPERANDS}, Tensor? x=None, Tensor? weight=None, "
    "SymInt rotation=0, Tensor? balance=None) -> Tensor",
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
