"""Register an Inductor lowering for each op in the table of ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fx_quant import ops
from fx_quant._base import gpus
from fx_quant._base.torch_api.inductor import TensorBox, V, convert_shape_to_inductor, lowering
from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.lowering import (
    attention,
    attention_8bit,
    blocks,
    dequantize,
    gemm,
    grouped,
    inlining,
    rotary,
    rows,
)
from fx_quant.lowering.outside import Kernel
from fx_quant.numerics.formats import FORMATS
from fx_quant.ops import packaged
from fx_quant.ops.arguments import by_name
from fx_quant.ops.table import OPS

# Each takes the arguments of the op's reference.
_LOWERINGS: dict[object, Callable[..., Any]] = {
    ops.activation_fp8: rows.activation,
    ops.attention: attention.attention,
    ops.attention_8bit: attention_8bit.attention_8bit,
    ops.attention_backward: attention.attention_backward,
    ops.attention_forward: attention.attention_forward,
    ops.attention_on_codes: attention.attention,
    ops.dequantize: dequantize.dequantize,
    ops.gated_mm: gemm.gated_mm,
    ops.grouped_mm: grouped.grouped_mm,
    ops.grouped_sums: grouped.grouped_sums,
    ops.layernorm_fp8: functools.partial(rows.norm, "layernorm_fp8"),
    ops.paged_attention: attention.paged_attention,
    ops.quantize: rows.quantize,
    ops.quantize_both: blocks.quantize_both,
    ops.quantize_for_attention: attention_8bit.quantize_for_attention,
    ops.quantize_joined: rows.quantize_joined,
    ops.quantize_transposed: blocks.quantize_transposed,
    ops.rmsnorm_fp8: functools.partial(rows.norm, "rmsnorm_fp8"),
    ops.rotary: rotary.rotary,
    ops.scaled_mm: gemm.scaled_mm,
    ops.side_by_side: inlining.side_by_side,
    ops.sort_by_expert: grouped.sort_by_expert,
}


def register_lowerings() -> None:
    for op in list(OPS):
        _register(op)


@functools.cache
def _register(op: Any) -> None:
    call_reference = lowering.fallback_handler(op, add_to_fallback_set=False)
    call_twin = lowering.fallback_handler(packaged.twin_of(op), add_to_fallback_set=False)

    @lowering.register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any, **kwargs: Any) -> Any:
        row, arguments = OPS[op], by_name(op, args, kwargs)
        device = _device_of(op, arguments)
        if (gpu := gpus.gpu_of(device)) is None or gpus.obstacle(device, gpu):
            if V.graph.aot_mode:
                return call_twin(**{name: packaged.spelled_out(each) for name, each in arguments.items()})
            return call_reference(*args, **kwargs)
        if op is ops.quantize and FORMATS[arguments["format"]].has_zero_point:
            # Only weights have one, and only those that are being trained are quantized on each call.
            return call_reference(*args, **kwargs)
        if not (row.lowering and row.template):
            return _LOWERINGS[op](**row.grouped(arguments))
        result = row.lowering(Kernel(op.name(), row.template, device), **arguments)
        _check_against_reference(op, result)
        return result


def _device_of(op: Any, arguments: dict[str, Any]) -> torch.device:
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, TensorBox)]
    # As in torch's own ops, a scalar on the CPU goes with tensors on any device.
    devices = {each.get_device_or_error() for each in [t for t in tensors if t.get_size()] or tensors[:1]}
    if len(devices) > 1:
        raise ValueError(f"{op.name()} needs its tensors on one device; got {sorted(map(str, devices))}.")
    return devices.pop()


def _check_against_reference(op: Any, result: Any) -> None:
    expected = [
        (each.dtype, convert_shape_to_inductor(each.shape))
        for each in tree_leaves(V.graph.current_node.meta["val"])
    ]
    found = [
        (each.get_dtype(), list(each.get_size()))
        for each in tree_leaves(result)
        if isinstance(each, TensorBox)
    ]
    if len(found) != len(expected) or not all(
        ours[0] == theirs[0] and V.graph.sizevars.statically_known_list_equals(ours[1], theirs[1])
        for ours, theirs in zip(found, expected, strict=True)
    ):
        raise ValueError(f"The lowering of {op.name()} gives {found}, and its reference gives {expected}.")
