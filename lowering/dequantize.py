"""The lowering of `dequantize`."""

import math
from collections.abc import Sequence

import sympy
import torch

from fx_quant._base.torch_api.inductor import CeilDiv, TensorBox, V, ir
from fx_quant.lowering import template
from fx_quant.lowering.operands import Side
from fx_quant.ops.arguments import stored_spec

_HEIGHT, _DEPTH = 8, 512


def dequantize(
    data: TensorBox,
    scale: TensorBox,
    width: int,
    dtype: torch.dtype,
    format: str,
    tile: Sequence[int] | None,
    rotation: int,
    balance: TensorBox | None,
    order: TensorBox | None,
) -> TensorBox:
    static = V.graph.sizevars.guard_int
    spec = stored_spec(data.get_dtype(), scale.get_dtype(), format, tile, static(rotation))
    return decoded(data, scale, Side("x", spec, static(width)), dtype, balance, order)


def decoded(
    data: TensorBox,
    scale: TensorBox,
    side: Side,
    dtype: torch.dtype,
    balance: TensorBox | None = None,
    order: TensorBox | None = None,
) -> TensorBox:
    leading = data.get_size()[:-1]
    rows = math.prod(leading, start=sympy.S.One)
    layout = ir.FixedLayout(data.get_device_or_error(), dtype, [*leading, sympy.Integer(side.width)])
    if rows == 0:
        return template.allocate(layout)
    steps = side.count(_DEPTH)
    settings = {"x": Side("x", side.spec, side.width), "m": rows, "k": side.width, "dtype": dtype}
    inputs = {"X": data, "X_SCALE": scale, "BALANCE": balance, "ORDER": order}
    return template.run(
        "dequantize",
        settings
        | {"height": _HEIGHT, "depth": _DEPTH, "steps": steps, "matrix_rows": leading[-1] if leading else 1},
        {name: template.contiguous(tensor) for name, tensor in inputs.items() if tensor is not None},
        layout,
        programs=CeilDiv(rows, _HEIGHT) * steps,
        warps=4,
    )
