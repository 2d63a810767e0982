"""The lowering of `attention`."""

import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api.inductor import FloorDiv, TensorBox, V, ir
from fx_quant.lowering import template
from fx_quant.lowering.operands import ceil_div

# With so few queries, a program takes the rows of all the heads that share keys, and the keys are split.
_MOST_DECODED_QUERIES, _MOST_DECODED_ROWS = 32, 64
_DECODED_ROWS = 32  # In a program, if only the call knows how many there are.
_MOST_SPLITS = 16


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    keys: int
    warps: int
    stages: int


def tile_for(gpu: Gpu, width: int, decoded_rows: int | None, *, is_additive: bool) -> AttentionTile:
    """Measured on sm90. `width` is that of a head, padded to a power of two."""
    is_tight = gpu.shared_memory < 227 * 1024
    if decoded_rows is not None:
        return AttentionTile(_padded(decoded_rows), 32 if width > 128 else 64, 4, 2 if is_tight else 3)
    if width > 128 or is_tight:
        return AttentionTile(64, 32 if width > 64 else 64, 8 if width > 128 else 4, 2)
    if width > 64:
        return AttentionTile(128, 64, 8, 3)
    return AttentionTile(64 if is_additive else 128, 64, 4, 3)  # An additive mask's tile takes registers too.


def attention(scale: float, is_causal: bool, cap: float, **given: TensorBox | None) -> TensorBox:
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    query, key, value = (tensors[name] for name in ("query", "key", "value"))
    device, static = query.get_device_or_error(), V.graph.sizevars.guard_int
    batch, heads, queries, width = query.get_size()
    heads, kv_heads, width, value_width = map(static, (heads, key.get_size()[1], width, value.get_size()[3]))
    layout = ir.FixedLayout(device, query.get_dtype(), sympy.sympify([batch, queries, heads, value_width]))
    inputs = {
        name.upper(): realized(tensor, is_operand=name in ("query", "key", "value"))
        for name, tensor in tensors.items()
    }

    gpu, group = template.gpu(device), heads // kv_heads
    decodes = V.graph.sizevars.statically_known_leq(queries, _MOST_DECODED_QUERIES)
    decoded_rows = min(int(queries * group), _MOST_DECODED_ROWS) if queries.is_number else _DECODED_ROWS
    is_additive = "mask" in tensors and tensors["mask"].get_dtype() != torch.bool
    widest = _padded(max(width, value_width))
    tile = tile_for(gpu, widest, decoded_rows if decodes else None, is_additive=is_additive)
    settings = {
        "strides": {name: strides_of(tensor) for name, tensor in inputs.items()},
        "queries": queries,
        "keys": key.get_size()[2],
        "heads": heads,
        "group": group,
        "widths": {"QUERY": width, "KEY": width, "VALUE": value_width},
        "padded": _padded,
        "scale": float(cap or scale) * math.log2(math.e),
        "before_cap": cap and 2 * math.log2(math.e) * float(scale) / float(cap),
        "is_causal": is_causal,
        "is_additive": is_additive,
        "decodes": decodes,
        "tile": tile,
    }
    options: dict[str, Any] = {"warps": tile.warps, "stages": tile.stages}
    if not decodes:
        programs = batch * heads * ceil_div(queries, tile.rows)
        return template.run("attention", settings, inputs, layout, programs=programs, **options)

    row_tiles = ceil_div(queries * group, tile.rows)
    splits = sympy.Min(FloorDiv(2 * gpu.sms - 1, batch * kv_heads) + 1, _MOST_SPLITS)
    rows = batch * queries * heads
    parts = ir.FixedLayout(device, torch.float32, [rows, splits, sympy.Integer(value_width)])
    totals = template.allocate(ir.FixedLayout(device, torch.float32, [rows, splits, sympy.Integer(2)]))
    settings |= {"splits": splits, "row_tiles": row_tiles, "most_splits": _MOST_SPLITS}
    options |= {"programs": batch * kv_heads * splits * row_tiles, "also_writes": {"TOTALS": totals}}
    sinks = {"SINKS": inputs.pop("SINKS")} if "SINKS" in inputs else {}
    found = {"PARTS": template.run("attention", settings, inputs, parts, **options), "TOTALS": totals}
    joined = {name: template.contiguous(tensor) for name, tensor in found.items()}
    return template.run("attention_join", settings, joined | sinks, layout, programs=rows, warps=4)


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


def realized(tensor: TensorBox, *, is_operand: bool) -> Any:
    """In memory, in whatever layout it has, but that an operand's rows must be contiguous."""
    stored: Any = ir.ExternKernel.realize_input(tensor)
    if ir.is_storage_and_layout(stored):
        ir.as_storage_and_layout(stored, freeze=True)
    return template.contiguous(tensor) if is_operand and stored.get_stride()[-1] != 1 else stored


def strides_of(tensor: Any) -> list[Any]:
    """An axis of length 1 is broadcast."""
    return [
        0 if size == 1 else stride
        for size, stride in zip(tensor.get_size(), tensor.get_stride(), strict=True)
    ]
