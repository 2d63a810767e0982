"""Stacks of matrices, [E, N, K]. Each matrix is an expert, and is quantized as a linear's weight would be."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant.numerics.quantization import Quantized
from fx_quant.numerics.spec import Spec, fit


def fit_stack(spec: Spec, outputs: int, width: int) -> tuple[Spec, list[str]]:
    """`fit`, for a stack. No tile reaches from one expert into the next."""
    spec, notes = fit(spec, outputs, width)
    return replace(spec, tile=(min(spec.tile[0] or outputs, outputs), spec.tile[1])), notes


def padding_for(spec: Spec, outputs: int) -> int:
    """The rows of zeros that follow each stored expert, to complete its last tile."""
    return -outputs % (spec.tile[0] or 1)


def padded(stack: Tensor, spec: Spec) -> Tensor:
    padding = padding_for(spec, stack.shape[1])
    return F.pad(stack, (0, 0, 0, padding)) if padding else stack


def scales_by_expert(scale: Tensor, count: int) -> Tensor:
    """Tiles that span rows take all leading axes as one, which this splits again."""
    return scale.reshape(count, -1, scale.shape[-1])


def expert_of(stack: Quantized, expert: int) -> Quantized:
    scales = scales_by_expert(stack.scale, len(stack.data))
    return replace(stack, data=stack.data[expert], scale=scales[expert])


def by_expert(
    result: Tensor, experts: Tensor, count: int, product: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """`result` with ``product(expert, rows)`` in the rows of each expert that has any."""
    for expert in experts.unique().tolist():
        if 0 <= expert < count:
            rows = (experts == expert).nonzero()[:, 0]
            result = result.index_put_((rows,), product(expert, rows))
    return result


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, experts: Tensor, repeats: int) -> Tensor:
    """Row i is ``F.linear`` of row ``i // repeats`` of `x` with the expert ``experts[i]``.

    It is zero if there is no such expert.
    """

    def product(expert: int, rows: Tensor) -> Tensor:
        return F.linear(
            x[rows // repeats], weight[expert], None if bias is None else bias[expert].to(x.dtype)
        )

    with torch.autocast(x.device.type, enabled=False):
        return by_expert(x.new_zeros(len(experts), weight.shape[1]), experts, len(weight), product)
