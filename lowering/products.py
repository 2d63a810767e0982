"""What a pair of operands asks of any kernel that multiplies them, plain or grouped."""

import math
from dataclasses import replace
from typing import Any

import torch

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api.inductor import TensorBox, V
from fx_quant.lowering import tiles
from fx_quant.lowering.operands import Side
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.methods import DECODE, Method, method_for
from fx_quant.numerics.spec import Spec, has_two_levels
from fx_quant.ops.arguments import Operand

ALIGNMENT = 16  # The alignment in bytes that TMA and cuBLASLt need.
_RUN = 32  # The 4-bit codes in one load, which must share one scale or two.


def pointers(x: Operand, weight: Operand, bias: TensorBox | None) -> dict[str, TensorBox]:
    """By their names in the templates."""
    given = {
        "X": x.data,
        "X_SCALE": x.scale,
        "WEIGHT": weight.data,
        "WEIGHT_SCALE": weight.scale,
        "BIAS": bias,
    }
    return {name: tensor for name, tensor in given.items() if tensor is not None}


def sides(gpu: Gpu, x: Operand, weight: Operand, k: Any) -> tuple[Method, Side, Side]:
    def simplified(spec: Spec) -> Spec:
        is_one_tile = (spec.tile[1] or 0) >= k and not has_two_levels(spec)
        return replace(spec, tile=(spec.tile[0], None)) if is_one_tile else spec

    left, right = x.spec, weight.spec
    assert right is not None
    if not method_for(left, right).keeps_tiles and isinstance(k, int):
        left, right = left and simplified(left), simplified(right)
    method = method_for(left, right)
    fits = not isinstance(k, int) or k <= method.longest_sum
    return (
        method if fits and not method.decodes_on(gpu) else DECODE,
        Side("x", left, k),
        Side("weight", right, k),
    )


def suits_one_row(method: Method, x: Side, weight: Side, inputs: dict[str, Any]) -> bool:
    if not isinstance(weight.width, int) or not are_aligned(x, weight, inputs):
        return False
    if method is not DECODE:
        return method.has_one_row_schedule
    if weight.packing != 2 or weight.width % _RUN or (weight.along or 1) % (_RUN // 2):
        return False
    if x.spec is None:
        return inputs["X"].get_dtype() in (torch.bfloat16, torch.float16)
    return x.format == weight.format == FORMATS["e2m1"] and not (x.along or 1) % _RUN


def tile_needs(
    x: Side, weight: Side, inputs: dict[str, Any], dtype: torch.dtype, *, fast_accum: bool | None
) -> tiles.Needs:
    step = math.gcd(x.along or 0, weight.along or 0, 2**16)
    return tiles.Needs(are_aligned(x, weight, inputs), fast_accum, step, wide=dtype.itemsize == 4)


def decoded_dtype(x: Side, result: torch.dtype) -> torch.dtype:
    # An input that was quantized may have been beyond fp16's range.
    return torch.bfloat16 if x.spec and result.itemsize == 2 else result


def are_aligned(x: Side, weight: Side, inputs: dict[str, Any]) -> bool:
    row_bytes = x.length * inputs["X"].get_dtype().itemsize, weight.length
    rows_align = not isinstance(weight.width, int) or not any(n % ALIGNMENT for n in row_bytes)
    return rows_align and all(map(_starts_aligned, inputs.values()))


def _starts_aligned(tensor: Any) -> bool:
    offset = tensor.get_layout().offset * tensor.get_dtype().itemsize
    is_multiple = V.graph.sizevars.statically_known_multiple_of(offset, ALIGNMENT)
    return is_multiple and tensor.get_name() not in V.graph.unaligned_buffers
