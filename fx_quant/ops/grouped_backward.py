"""The gradient of `grouped_mm`: the experts' two backward products, in the precision of their recipe."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant._base.torch_api import operators
from fx_quant.numerics import stacks
from fx_quant.ops.arguments import FORMATS_OF_OPERANDS, Operand, checked_operands, is_shape_only
from fx_quant.ops.backward import Backward, encoding_for, formats_of, weight_stored_as
from fx_quant.ops.encoding import dequantize, quantize, quantize_transposed
from fx_quant.ops.gradients import Gradient, Gradients, refuse_gradient
from fx_quant.ops.table import define
from fx_quant.recipes import Product

_ALIGNMENT = 8  # torch's grouped product needs rows of a multiple of 16 bytes.
RUN = 128  # Each expert's rows are padded to a multiple of this, so that no step of a sum spans two experts.


@define(refuse_gradient("sort_by_expert"))
def sort_by_expert(experts: Tensor, count: int, multiple: int) -> tuple[Tensor, Tensor]:
    """The rows of each expert in turn, padded with -1 to a `multiple`, and where each expert's end."""
    order = experts.new_full((((experts.shape[0] + multiple - 1) // multiple + count) * multiple,), -1)
    ends = experts.new_zeros(count)
    end = 0
    for expert in () if is_shape_only(experts) else range(count):
        rows = (experts == expert).nonzero()[:, 0]
        order[end : end + len(rows)] = rows
        ends[expert] = end = end + math.ceil(len(rows) / multiple) * multiple
    return order.int(), ends.int()


@define(
    refuse_gradient("grouped_sums"),
    "grouped_sums(Tensor x_data, Tensor x_scale, Tensor weight_data, Tensor weight_scale, Tensor ends, "
    f"ScalarType out_dtype, bool? fast_accum=None, {FORMATS_OF_OPERANDS}) -> Tensor",
)
def grouped_sums(
    x: Operand, weight: Operand, ends: Tensor, out_dtype: torch.dtype, fast_accum: Any
) -> Tensor:
    """A stack of ``x @ weight.T``, each summed over the columns from one of `ends` to the next."""
    left, right = checked_operands(x, weight, out_dtype)
    if is_shape_only(ends):
        return ends.new_empty((len(ends), len(x.data), len(weight.data)), dtype=out_dtype)
    if (ends % RUN).any():
        raise ValueError(f"grouped_sums takes ends that are multiples of {RUN}.")
    rows, columns, ranges = left.dequantize(), right.dequantize(), itertools.pairwise([0, *ends.tolist()])
    with torch.autocast(ends.device.type, enabled=False):
        return torch.stack([(rows[:, a:b] @ columns[:, a:b].T).to(out_dtype) for a, b in ranges])


def _forward(
    ctx: Any, run: Callable[..., Tensor], *, x: Any, weight: Tensor | None, backward: str, **given: Any
) -> Tensor:
    unquantized = {"x_data"} if given["x_scale"] is None and x is not None else set()
    if ctx.needs - {"x", "weight", "bias"} - unquantized or (x is None and weight is not None):
        raise ValueError("No gradient flows along quantized data or scales: pass x and weight to grouped_mm.")
    ctx.repeats, ctx.count, ctx.products = (
        given["repeats"],
        len(given["weight_data"]),
        Backward.parse(backward),
    )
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
    products, found = ctx.products if grad.numel() else Backward(), {}
    if weight_scale is not None:
        weight = dequantize(weight, weight_scale, dtype=grad.dtype, balance=balance, **ctx.stored_as)
    with torch.autocast(grad.device.type, enabled=False):
        if weight is not None:
            d_rows = _dgrad(grad, weight[:, : grad.shape[1]], experts, products.dgrad)
            found["x"] = d_rows.unflatten(0, (-1, ctx.repeats)).sum(1).view(ctx.x_shape)
        if x is not None:
            found["weight"] = _wgrad(grad, x.flatten(0, -2), experts, ctx.count, ctx.repeats, products)
        if "bias" in ctx.needs:
            found["bias"] = (torch.arange(ctx.count, device=grad.device)[:, None] == experts).to(
                grad.dtype
            ) @ grad
    return dict(found)


def _dgrad(grad: Tensor, weight: Tensor, experts: Tensor, product: Product | None) -> Tensor:
    count, outputs, width = weight.shape
    if product is None:
        keys, order, ends = _sorted(experts, count)
        d_rows = _ragged_mm(grad[order], weight.to(grad.dtype), ends)
        return torch.empty_like(d_rows).index_copy(0, order, d_rows.where(keys[:, None] < count, 0))
    product = replace(product, right=stacks.fit_stack(product.right, width, outputs)[0])
    pairs = (grad, product.left), (stacks.padded(weight.mT, product.right), product.right)
    left, right = (quantize(tensor, **encoding_for(spec, tensor)) for tensor, spec in pairs)
    options = experts, 1, width, grad.dtype, product.fast_accum
    return torch.ops.fx_quant.grouped_mm(*left, *right, None, *options, **formats_of(product))


def _wgrad(grad: Tensor, x: Tensor, experts: Tensor, count: int, repeats: int, products: Backward) -> Tensor:
    if (product := products.wgrad) is None:
        _, order, ends = _sorted(experts, count)
        sums = _ragged_mm(grad[order], x[order // repeats].to(grad.dtype), ends)
        return sums.where((ends.diff(prepend=ends.new_zeros(1)) > 0)[:, None, None], 0)
    multiple = math.lcm(RUN, products.layout()["multiple"])
    order, ends = sort_by_expert(experts, count, multiple)
    transposed = functools.partial(
        quantize_transposed, multiple=multiple, per_sequence=False, hadamard=product.hadamard
    )
    left = transposed(grad, rows=order, **encoding_for(product.left, grad))
    right = transposed(x, rows=order // repeats, **encoding_for(product.right, x))
    return grouped_sums(*left, *right, ends, grad.dtype, product.fast_accum, **formats_of(product))


def _sorted(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows with no expert go last, where the products do not reach."""
    keys, order = experts.where(experts >= 0, count).sort(stable=True)
    numbers = torch.arange(count, device=keys.device, dtype=keys.dtype)
    return keys, order, torch.searchsorted(keys, numbers, right=True, out_int32=True)


@torch.library.custom_op("fx_quant::_ragged_mm", mutates_args=())
def _ragged_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """For each group of rows: ``left @ right[group]`` if `right` is a stack, and else ``left.T @ right``.

    It is an op because torch can trace its grouped product only in bf16. An empty group's sum is undefined.
    """
    shape = _ragged_shape(left, right, ends)
    if len(left) == 0:
        return left.new_zeros(shape)
    extra = [-each.shape[-1] % _ALIGNMENT for each in (left, right)]
    if any(extra):
        left, right = (
            F.pad(left, (0, extra[0])),
            F.pad(right, (0, extra[1], 0, extra[0] * (right.dim() == 3))),
        )
    left = left.contiguous() if right.dim() == 3 else left.contiguous().T
    return operators.grouped_mm(left, right.contiguous(), ends)[tuple(map(slice, shape))].contiguous()


def _ragged_shape(left: Tensor, right: Tensor, ends: Tensor) -> tuple[int, ...]:
    leading = left.shape[:1] if right.dim() == 3 else (len(ends), left.shape[1])
    return *leading, right.shape[-1]


_ragged_mm.register_fake(lambda left, right, ends: left.new_empty(_ragged_shape(left, right, ends)))

BY_EXPERT = Gradient(_forward, _backward)
