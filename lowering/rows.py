"""Lowerings of the ops that quantize: one program per row, and one pass over it."""

import math
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.ir import TensorBox
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import CeilDiv

from fx_quant.cards import card_of
from fx_quant.lowering import template, tiles
from fx_quant.numerics import SMALLEST_SCALE
from fx_quant.spec import FORMATS, Spec

Outputs = tuple[TensorBox | None, ...]

# The outputs that follow the FP8 data, in the order in which the ops return them.
_SIDE_OUTPUTS = ("SCALE", "RESULT", "TOTAL")


def quantize(x: TensorBox, format: str) -> Outputs:
    return _lower("quantize", {"x": x}, format, [])


def norm(
    kind: str,
    x: TensorBox,
    weight: TensorBox | None,
    bias: TensorBox | None,
    eps: float,
    residual: TensorBox | None,
    format: str,
    out_dtype: torch.dtype | None,
) -> Outputs:
    total_dtype = x.get_dtype()
    if residual is not None:
        total_dtype = torch.promote_types(total_dtype, residual.get_dtype())
    operands = {"x": x, "residual": residual, "weight": weight, "bias": bias}
    settings = {"eps": float(eps), "centred": kind == "layernorm_fp8", "total_dtype": total_dtype}
    return _lower(kind, operands, format, [out_dtype or total_dtype, total_dtype], **settings)


def activation(
    x: TensorBox, kind: str, multiplier: TensorBox | None, format: str, out_dtype: torch.dtype | None
) -> Outputs:
    operands = {"x": x, "multiplier": multiplier}
    return _lower("activation_fp8", operands, format, [out_dtype or x.get_dtype()], activation=kind)


def _lower(
    kind: str, tensors: dict[str, Any], format_name: str, extra_dtypes: list[torch.dtype], **settings: Any
) -> Outputs:
    format = FORMATS[Spec(format_name).format]
    device = tensors["x"].get_device()
    *leading, last = tensors["x"].get_size()
    width = V.graph.sizevars.guard_int(last)
    rows = math.prod(leading, start=sympy.S.One)
    size = [*leading, sympy.Integer(width)]

    def allocate(size: list[Any], dtype: torch.dtype) -> TensorBox:
        return lowering.empty_strided(size, None, dtype=dtype, device=device)

    used = {user.args[1] for user in V.graph.current_node.users}
    extras = [allocate(size, dtype) if i in used else None for i, dtype in enumerate(extra_dtypes, start=2)]
    side_outputs = [allocate([*leading, sympy.S.One], torch.float32), *extras]
    if rows == 0:
        return allocate(size, format.dtype), *side_outputs

    card = card_of(device)
    assert card is not None
    plan = tiles.row_plan(width, few_rows=V.graph.sizevars.statically_known_leq(rows, card.processors))
    # A program takes several rows only once there are enough programs to fill the card.
    programs = sympy.Max(sympy.Min(rows, 32 * card.processors), CeilDiv(rows, plan.rows_per_program))
    loops = plan.rows_per_program > 1 and programs != rows
    operands = {name: template.Operand(tensor) for name, tensor in tensors.items() if tensor is not None}
    read = {f"IN{i}": buffer for i, buffer in enumerate(template.buffers_of(list(operands.values())))}
    written = {name: out for name, out in zip(_SIDE_OUTPUTS, side_outputs, strict=False) if out is not None}
    settings = {"eps": None, "activation": None} | settings
    settings |= {"kind": kind, "operands": operands, "width": width, "plan": plan, "format": format}
    data = template.choice(
        "rows" if plan.fits_in_registers else "rows_wide",
        {**settings, "smallest_scale": SMALLEST_SCALE, "rows": rows, "loops": loops},
        read | written,
        ir.FixedLayout(device, format.dtype, size),
        programs=programs if loops else rows,
        warps=plan.warps,
        also_writes=list(written.values()),
    ).output_node()
    template.forbid_epilogue(data)
    return data, *side_outputs
