"""Error-compensated rounding (GPTQ; Frantar et al., 2022).

A weight is rounded one column at a time, and the later columns move to make up for each error, as far as
their inputs correlate with that column's. The result is stored like any other quantized weight.
"""

import torch
from torch import Tensor

from fx_quant.numerics import quantization
from fx_quant.numerics.formats import FORMATS, Format
from fx_quant.numerics.quantization import Quantized
from fx_quant.numerics.rotation import rotate
from fx_quant.numerics.spec import Spec

# Added to the diagonal, as a share of its mean. It keeps few samples from being fitted too closely.
_DAMPING = 0.05
# Columns whose errors reach the later ones in a single matrix product.
_BLOCK = 128
# With 4 bits, clipping a tile's largest values can cost less than the coarser steps that would reach them.
_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
_MOST_AT_ONCE = 2**26


def quantize(weight: Tensor, spec: Spec, gram: Tensor) -> Quantized:
    """`gram` is ``x.T @ x`` of the inputs that meet `weight`, after any rotation. Both may be stacks."""
    with torch.autocast(weight.device.type, enabled=False):
        if weight.dim() == 2:
            values, scale = _compensated(weight[None], spec, gram[None])
            return quantization.round_with(values[0], spec, scale.flatten(0, -2))
        at_once = max(_MOST_AT_ONCE // max(weight[0].numel(), gram[0].numel()), 1)
        slabs = []
        for experts, grams in zip(weight.split(at_once), gram.split(at_once), strict=True):
            values, scale = _compensated(experts, spec, grams)
            slabs.append(quantization.round_with(values, spec, scale))
        data, scale = (torch.cat(parts) for parts in zip(*slabs, strict=True))
    return Quantized(data, scale, spec, weight.shape[-1])


def _compensated(stack: Tensor, spec: Spec, gram: Tensor) -> tuple[Tensor, Tensor]:
    """Values that give the best codes when rounded to the nearest, and their scales."""
    values, gram = rotate(stack.float().contiguous(), spec.rotation), _damped(gram)
    importance = gram.diagonal(dim1=1, dim2=2)
    scale = _best_scales(values, spec, importance[:, None])
    # The largest inputs go first, while there are most columns left to make up for them.
    order = importance.argsort(dim=1, descending=True, stable=True)

    def as_rows(matrix: Tensor) -> Tensor:
        return matrix.expand(-1, -1, values.shape[2]).mT.take_along_dim(order[..., None], 1).contiguous()

    scales, zeros = quantization.spread_scales(scale, spec, values.shape)
    columns = as_rows(values)
    grid = as_rows(scales), None if zeros is None else as_rows(zeros)
    _sweep(columns, _error_factor(as_rows(as_rows(gram))), FORMATS[spec.format], *grid)
    return columns.take_along_dim(order.argsort(1)[..., None], 1).mT.contiguous(), scale


def _damped(gram: Tensor) -> Tensor:
    """With a mean diagonal of about 1. A channel or an expert that got no input is rounded to the nearest."""
    mean = gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    gram = gram / mean.where(mean > 0, 1)
    gram.diagonal(dim1=1, dim2=2).add_(_DAMPING)
    return gram


def _error_factor(gram: Tensor) -> Tensor:
    """The upper Cholesky factor of its inverse. Row i says how the later columns follow the ith."""
    lower = torch.linalg.cholesky(gram.flip(1, 2).double())
    identity = torch.eye(gram.shape[1], dtype=lower.dtype, device=gram.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False).flip(1, 2).float().contiguous()


def _sweep(columns: Tensor, factor: Tensor, format: Format, scales: Tensor, zeros: Tensor | None) -> None:
    """Move each of `columns`, in place, by what the ones before it lose in rounding."""
    table, count = columns.new_tensor(format.values), columns.shape[1]
    for start in range(0, count, _BLOCK):
        end, errors = min(start + _BLOCK, count), []
        for index in range(start, end):
            grid = scales[:, index], None if zeros is None else zeros[:, index]
            lost = columns[:, index] - _nearest(columns[:, index], format, table, *grid)
            errors.append(lost / factor[:, index, index, None])
            later = slice(index + 1, end)
            columns[:, later].addcmul_(factor[:, index, later, None], errors[-1][:, None], value=-1)
        columns[:, end:] -= factor[:, start:end, end:].mT @ torch.stack(errors, 1)


def _nearest(values: Tensor, format: Format, table: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    levels = table[format.encode(quantization.in_range(values, format, scales, zeros), None).long()]
    return (levels if zeros is None else levels - zeros) * scales


def _best_scales(values: Tensor, spec: Spec, importance: Tensor) -> Tensor:
    format = FORMATS[spec.format]
    if format.bits == 8:
        return quantization.find_scales(values, spec)
    costs = []
    for clip in _CLIPS:
        grid = quantization.spread_scales(quantization.find_scales(values * clip, spec), spec, values.shape)
        lost = values - _nearest(values, format, values.new_tensor(format.values), *grid)
        costs.append(quantization.over_tiles(lost.square() * importance, spec.tile, torch.sum))
    clips = values.new_tensor(_CLIPS)[torch.stack(costs).argmin(0)]
    return quantization.find_scales(values * quantization.spread(clips, spec.tile, values.shape), spec)
