"""The lowering of `dequantize`, and decoding an operand ahead of its product."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from fx_quant._base.torch_api.inductor import CeilDiv, TensorBox, V, ir
from fx_quant.lowering import template
from fx_quant.lowering.operands import Side
from fx_quant.lowering.tiles import Regime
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
    inputs = {"X": data, "X_SCALE": scale, "BALANCE": balance, "ORDER": order}
    return _run(inputs, side, layout, _DEPTH, matrix_rows=leading[-1] if leading else 1, regimes=[])


def interleaved(
    inputs: Mapping[str, Any], side: Side, rows: sympy.Expr, dtype: torch.dtype, regimes: list[Regime]
) -> TensorBox:
    """A product's input in whole steps, with its columns in the order in which the regimes' tiles read."""
    depth = max(each.tile.k for each in regimes)
    size = [rows, sympy.Integer(side.count(depth) * depth)]
    layout = ir.FixedLayout(inputs["X"].get_device_or_error(), dtype, size)
    return _run({name: inputs.get(name) for name in ("X", "X_SCALE")}, side, layout, depth, regimes=regimes)


def _run(inputs: Mapping[str, Any], side: Side, layout: ir.FixedLayout, depth: int, **more: Any) -> TensorBox:
    rows, steps = math.prod(layout.size[:-1], start=sympy.S.One), side.count(depth)
    settings = {"x": Side("x", side.spec, side.width), "m": rows, "k": side.width, "dtype": layout.dtype}
    return template.run(
        "dequantize",
        settings | {"height": _HEIGHT, "depth": depth, "steps": steps} | more,
        {name: template.contiguous(tensor) for name, tensor in inputs.items() if tensor is not None},
        layout,
        programs=CeilDiv(rows, _HEIGHT) * steps,
        warps=4,
    )
