"""Lowerings of the ops that quantize: one program per row, and one pass over it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from fx_quant._base.torch_api.inductor import CeilDiv, TensorBox, V, ir
from fx_quant.lowering import blocks, encoders, inlining, template, tiles
from fx_quant.lowering.operands import Side
from fx_quant.numerics.spec import Spec
from fx_quant.ops.arguments import Encoding, Operand

Outputs = tuple[TensorBox | None, ...]

# The outputs that follow the quantized data, in the order in which the ops return them.
_SIDE_OUTPUTS = ("SCALE", "RESULT", "TOTAL")


def quantize(x: TensorBox | inlining.Joined, encoding: Encoding) -> Outputs:
    if isinstance(x, TensorBox) and blocks.is_turned_stack(x, encoding):
        return blocks.quantize_turned_stack(x, encoding)
    return _lower({"kind": "quantize"}, {"x": x}, [], encoding)


def converted(operand: Operand, width: int, spec: Spec) -> Operand:
    """The same values in `spec`, for a product's own use."""
    if operand.spec == spec:
        return operand
    x = (
        inlining.Stored(operand.data, operand.scale, Side("weight", operand.spec, width))
        if operand.spec
        else operand.data
    )
    data, scale = _lower({"kind": "quantize"}, {"x": x}, [], Encoding(spec))
    return Operand(data, scale, spec)


def quantize_joined(
    parts: Sequence[TensorBox], kind: str | None, activated: Sequence[int] | None, encoding: Encoding
) -> Outputs:
    kinds = [kind if index in (activated or ()) else None for index in range(len(parts))]
    return quantize(inlining.Joined(parts, kinds), encoding)


def norm(
    kind: str,
    x: TensorBox,
    weight: TensorBox | None,
    bias: TensorBox | None,
    eps: float,
    residual: TensorBox | None,
    out_dtype: torch.dtype | None,
    encoding: Encoding,
) -> Outputs:
    total_dtype = x.get_dtype()
    if residual is not None:
        total_dtype = torch.promote_types(total_dtype, residual.get_dtype())
    terms = {
        name: _spread(term, x) for name, term in (("weight", weight), ("bias", bias)) if term is not None
    }
    operands = {"x": x, "residual": residual, **terms}
    settings = {
        "kind": kind,
        "eps": float(eps),
        "centred": kind == "layernorm_fp8",
        "total_dtype": total_dtype,
    }
    return _lower(settings, operands, [out_dtype or total_dtype, total_dtype], encoding)


def _spread(term: TensorBox, x: TensorBox) -> Any:
    is_one_row = list(term.get_size()) == list(x.get_size()[-1:])
    return term if is_one_row else TensorBox(ir.ExpandView.create(term.data, x.get_size()))


def activation(
    x: TensorBox, kind: str, multiplier: TensorBox | None, out_dtype: torch.dtype | None, encoding: Encoding
) -> Outputs:
    settings = {"kind": "activation_fp8", "activation": kind}
    return _lower(settings, {"x": x, "multiplier": multiplier}, [out_dtype or x.get_dtype()], encoding)


def _lower(
    settings: dict[str, Any], tensors: dict[str, Any], extra_dtypes: list[torch.dtype], encoding: Encoding
) -> Outputs:
    spec, seed, device = encoding.spec, encoding.seed, tensors["x"].get_device()
    *leading, last = tensors["x"].get_size()
    side = Side("x", spec, V.graph.sizevars.guard_int(last), None if seed is None else "SEED")
    rows = math.prod(leading, start=sympy.S.One)

    def layout(leading: Sequence[Any], length: int, dtype: torch.dtype) -> ir.FixedLayout:
        return ir.FixedLayout(device, dtype, [*leading, sympy.Integer(length)])

    used = {user.args[1] for user in V.graph.current_node.users if extra_dtypes}
    data, scales = encoders.layouts(side, leading, device)
    side_outputs = [
        template.allocate(scales),
        *(
            template.allocate(layout(leading, side.width, dtype)) if index in used else None
            for index, dtype in enumerate(extra_dtypes, start=2)
        ),
    ]
    if rows == 0:
        return template.allocate(data), *side_outputs

    sms = template.gpu(device).sms
    plan = tiles.row_plan(
        side.width, few_rows=V.graph.sizevars.statically_known_leq(rows, sms), rotation=spec.rotation
    )
    group = side.group(plan.chunk) if side.scales_per_row > 1 else None
    stored = tensors.pop("x") if isinstance(tensors["x"], inlining.Stored) else None
    tensors = tensors | {"mean": encoding.mean, "balance": encoding.balance}
    operands = {
        name: tensor if isinstance(tensor, inlining.Joined) else inlining.Input(tensor)
        for name, tensor in tensors.items()
        if tensor is not None
    }
    settings = {"eps": None, "activation": None, "side": side, "width": side.width, "group": group} | settings
    settings |= {"stored": stored and stored.side, "dtype": torch.bfloat16}
    kernel = _RowKernel(settings | encoders.SETTINGS, operands, plan, rows, sms)

    given = {} if seed is None else {"SEED": template.contiguous(seed)}
    if stored:
        given |= {
            "WEIGHT": template.contiguous(stored.data),
            "WEIGHT_SCALE": template.contiguous(stored.scale),
        }
    if side.across != 1 or group not in (None, side.along):
        peaks = kernel.run("peaks", layout([rows], side.count(group or side.width), torch.float32))
        given["PEAKS"] = encoders.tile_peaks(peaks, side.across, (side.along or 1) // group if group else 1)
    written = {name: out for name, out in zip(_SIDE_OUTPUTS, side_outputs, strict=False) if out is not None}
    return kernel.run("given" if "PEAKS" in given else "whole", data, given, written), *side_outputs


@dataclass(frozen=True)
class _RowKernel:
    settings: dict[str, Any]
    operands: dict[str, inlining.Input | inlining.Joined]
    plan: tiles.RowPlan
    rows: sympy.Expr
    sms: int

    def run(
        self,
        mode: str,
        layout: ir.Layout,
        given: dict[str, Any] | None = None,
        written: dict[str, TensorBox] | None = None,
    ) -> TensorBox:
        plan, rows = self.plan, self.rows
        # A program takes several rows only once there are enough programs to fill the GPU.
        programs = sympy.Max(sympy.Min(rows, 32 * self.sms), CeilDiv(rows, plan.rows_per_program))
        loops = plan.fits_in_registers and plan.rows_per_program > 1 and programs != rows
        shape = {"operands": self.operands, "plan": plan, "rows": rows, "loops": loops, "mode": mode}
        return template.run(
            "rows" if plan.fits_in_registers else "rows_wide",
            self.settings | shape,
            inlining.buffers_of(self.operands.values()) | (given or {}),
            layout,
            programs=programs if loops else rows,
            warps=plan.warps,
            also_writes=written or {},
        )
