"""The lowerings of `quantize_for_attention` and `attention_8bit`."""

import math
from typing import Any

import sympy
import torch

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api.inductor import TensorBox, V, ir, lowering
from fx_quant.lowering import template
from fx_quant.lowering.attention import AttentionTile, realized, strides_of
from fx_quant.lowering.operands import ceil_div
from fx_quant.numerics.scales import SMALLEST_SCALE
from fx_quant.ops.attention_8bit import (
    FEWEST_TILES,
    KEYS_PER_SCALE,
    LARGEST_CODE,
    LARGEST_WEIGHT,
    padded_width,
)

_OF_THE_MASK = "mask", "first", "end", "unchanged"
_CONSTANTS = {
    "keys_per_scale": KEYS_PER_SCALE,
    "largest_code": LARGEST_CODE,
    "largest_weight": LARGEST_WEIGHT,
    "smallest_scale": SMALLEST_SCALE,
}
_MOST_SHARES = 32


def quantize_for_attention(
    key: TensorBox, value: TensorBox, used: TensorBox | None, reach: Any
) -> tuple[TensorBox, ...]:
    """One launch for the statistics of shares of the tokens, and one that joins them and encodes."""
    device, static = key.get_device_or_error(), V.graph.sizevars.guard_int
    gpu, (batch, heads, keys, _) = _gpu_with_fp8(device), key.get_size()
    inputs = {"KEY": realized(key, is_operand=True), "VALUE": realized(value, is_operand=True)}
    widths = {name: static(tensor.get_size()[3]) for name, tensor in inputs.items()}
    width, value_width = map(padded_width, widths.values())
    if used is not None:
        inputs["USED"] = realized(lowering.expand(used, [batch, heads, keys]), is_operand=False)
    heads, tiles = static(heads), sympy.Max(ceil_div(keys, KEYS_PER_SCALE), FEWEST_TILES)
    shares = min(1 << (4 * gpu.sms // heads >> 1).bit_length(), _MOST_SHARES)
    settings = _CONSTANTS | {
        "strides": {name: strides_of(tensor) for name, tensor in inputs.items()},
        "widths": {name: (each, padded_width(each)) for name, each in widths.items()},
        "reach": sympy.Min(reach, keys),
        "kv_heads": heads,
        "sequences": batch * heads,
        "shares": shares,
        "step": 4096 // max(width, value_width),
        "tiles": tiles,
    }

    def layout(dtype: torch.dtype, *size: Any) -> ir.FixedLayout:
        return ir.FixedLayout(device, dtype, sympy.sympify([batch, heads, *size]))

    found = {
        "PEAKS": template.allocate(layout(torch.int32, shares, value_width)),
        "COUNTS": template.allocate(layout(torch.float32, shares)),
    }
    sums, programs = layout(torch.float32, shares, width), batch * heads * shares
    found["SUMS"] = template.run(
        "attention_statistics", settings, inputs, sums, programs=programs, warps=4, also_writes=found
    )
    inputs |= {name: template.contiguous(tensor) for name, tensor in found.items()}
    written = {
        "KEY_SCALE": template.allocate(layout(torch.float32, tiles)),
        "VALUE_CODES": template.allocate(layout(torch.float8_e4m3fn, value_width, tiles * KEYS_PER_SCALE)),
        "VALUE_SCALE": template.allocate(layout(torch.float32, value_width)),
    }
    options: dict[str, Any] = {"programs": batch * heads * tiles, "warps": max(width, value_width, 64) // 16}
    codes = layout(torch.int8, tiles * KEYS_PER_SCALE, width)
    return template.run(
        "attention_encode", settings, inputs, codes, also_writes=written, **options
    ), *written.values()


def _gpu_with_fp8(device: torch.device) -> Gpu:
    if not (gpu := template.gpu(device)).has_fp8:
        raise RuntimeError(f"Attention in 8 bits needs FP8 units, which {gpu.name} lacks.")
    return gpu


def _tile_for(width: int, *, uses_tma: bool, has_mask: bool) -> AttentionTile:
    """The scores, their product with the values and the running sum must all fit in registers."""
    if width > 128:
        return AttentionTile(64, 32, 8, 2)
    return AttentionTile(64, 128 if uses_tma and not has_mask else 64, 4, 2)


def attention_8bit(
    keys: Any, value_width: int, scale: float, out_dtype: torch.dtype, is_causal: bool, **given: Any
) -> TensorBox:
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    device, static = tensors["query"].get_device_or_error(), V.graph.sizevars.guard_int
    gpu, (batch, heads, queries, width) = _gpu_with_fp8(device), tensors["query"].get_size()
    heads, width, value_width = map(static, (heads, width, value_width))
    kv_heads, padded_value_width = map(static, tensors["value"].get_size()[1:3])
    inputs = {
        name.upper(): realized(tensor, is_operand=name == "query")
        if name in ("query", *_OF_THE_MASK)
        else template.contiguous(tensor)
        for name, tensor in tensors.items()
    }
    uses_tma = gpu.has_tma
    tile = _tile_for(
        max(padded_width(width), padded_value_width), uses_tma=uses_tma, has_mask="mask" in tensors
    )
    settings = _CONSTANTS | {
        "strides": {name: strides_of(tensor) for name, tensor in inputs.items()},
        "queries": queries,
        "keys": keys,
        "padded_keys": tensors["key"].get_size()[2],
        "sequences": batch * kv_heads,
        "heads": heads,
        "group": heads // kv_heads,
        "query_width": width,
        "width": padded_width(width),
        "value_width": value_width,
        "padded_value_width": padded_value_width,
        "scale": float(scale) * math.log2(math.e),
        "lift": math.log2(LARGEST_WEIGHT),
        "is_causal": is_causal,
        "is_additive": "mask" in tensors and tensors["mask"].get_dtype() != torch.bool,
        "uses_tma": uses_tma,
        "tile": tile,
    }
    layout = ir.FixedLayout(device, out_dtype, sympy.sympify([batch, queries, heads, value_width]))
    programs = batch * heads * ceil_div(queries, tile.rows)
    inputs |= _quantized_queries(inputs["QUERY"], settings, programs)
    return template.run(
        "attention_8bit", settings, inputs, layout, programs=programs, warps=tile.warps, stages=tile.stages
    )


def _quantized_queries(query: Any, settings: dict[str, Any], programs: Any) -> dict[str, Any]:
    device, rows = query.get_device(), query.get_size()[:3]
    layout = ir.FixedLayout(device, torch.int8, [*rows, sympy.Integer(settings["width"])])
    found = {"QUERY_SCALE": template.allocate(ir.FixedLayout(device, torch.float32, rows))}
    options: dict[str, Any] = {"programs": programs, "warps": 8, "also_writes": found}
    found["QUERY"] = template.run("attention_queries", settings, {"QUERY": query}, layout, **options)
    return {name: template.contiguous(tensor) for name, tensor in found.items()}
