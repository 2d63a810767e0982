"""What the kernels that quantize have in common."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fx_quant._base.torch_api.inductor import CeilDiv, TensorBox, ir, lowering
from fx_quant.lowering import template
from fx_quant.lowering.operands import Side, ceil_div
from fx_quant.numerics import quantization
from fx_quant.numerics.scales import LARGEST_INNER, ROUNDS_TO_LARGEST, SMALLEST_INNER, SMALLEST_SCALE
from fx_quant.numerics.spec import scale_dtype

# For encode.py.jinja.
SETTINGS: dict[str, Any] = {"smallest_scale": SMALLEST_SCALE, "multipliers": quantization.NOISE_MULTIPLIERS}
SETTINGS |= {
    "smallest_inner": SMALLEST_INNER,
    "largest_inner": LARGEST_INNER,
    "rounds_to_largest": ROUNDS_TO_LARGEST,
}


def layouts(side: Side, leading: Sequence[Any], device: torch.device) -> list[ir.FixedLayout]:
    """The layouts of the data and of the scales."""
    assert side.spec and side.format
    if side.has_zero_point:
        raise ValueError(f"{side.spec.format} is for weights, so only the op quantize has a kernel for it.")
    rows = math.prod(leading)
    scale_rows = leading if side.across == 1 else [ceil_div(rows, side.across) if side.across else 1]
    shapes = [*leading, side.length], [*scale_rows, side.scales_per_row]
    dtypes = side.format.dtype, scale_dtype(side.spec)
    return [ir.FixedLayout(device, t, sympy.sympify(shape)) for t, shape in zip(dtypes, shapes, strict=True)]


def tile_peaks(peaks: TensorBox, across: int | None, along: int | None) -> Any:
    """The largest of each block of a matrix of peaks. It is small, so Inductor's own kernel will do."""
    sizes, load = peaks.get_size(), peaks.make_loader()
    rows, columns = (
        sympy.sympify(length or size) for length, size in zip((across, along), sizes, strict=True)
    )

    def element(index: Sequence[sympy.Expr]) -> Any:
        position = index[0] * rows + index[1], index[2] * columns + index[3]
        # A shorter last block repeats its edge.
        return load([sympy.Min(each, size - 1) for each, size in zip(position, sizes, strict=True)])

    shape = [CeilDiv(sizes[0], rows) if across else 1, rows, CeilDiv(sizes[1], columns), columns]
    blocks = ir.Pointwise.create(
        device=peaks.get_device(), dtype=torch.float32, inner_fn=element, ranges=sympy.sympify(shape)
    )
    return template.contiguous(lowering.lowerings[torch.ops.aten.amax.default](blocks, [1, 3]))
