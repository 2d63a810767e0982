"""The lowering of `attention_8bit`."""

import math
from typing import Any

import sympy
import torch

from fx_quant._base.torch_api.inductor import TensorBox, V, can_allocate_tma_scratch, ir
from fx_quant.lowering import template
from fx_quant.lowering.attention import AttentionTile, realized, strides_of
from fx_quant.lowering.operands import ceil_div
from fx_quant.ops.attention_8bit import KEYS_PER_SCALE, LARGEST_WEIGHT

_OF_THE_MASK = "mask", "first", "end", "unchanged"


def _tile_for(width: int, *, uses_tma: bool, has_mask: bool) -> AttentionTile:
    """The scores, their product with the values and the running sum must all fit in registers."""
    if width > 128:
        return AttentionTile(64, 32, 8, 2)
    return AttentionTile(64, 128 if uses_tma and not has_mask else 64, 4, 2)


def attention_8bit(
    keys: Any, value_width: int, out_dtype: torch.dtype, is_causal: bool, **given: Any
) -> TensorBox:
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    device, static = tensors["query"].get_device_or_error(), V.graph.sizevars.guard_int
    gpu, (batch, heads, queries, width) = template.gpu(device), tensors["query"].get_size()
    heads, width, value_width = map(static, (heads, width, value_width))
    kv_heads, padded_value_width = map(static, tensors["value"].get_size()[1:3])
    if not gpu.has_fp8:
        raise RuntimeError(f"attention_8bit needs FP8 units, which {gpu.name} lacks.")
    inputs = {
        name.upper(): realized(tensor, is_operand=False)
        if name in _OF_THE_MASK
        else template.contiguous(tensor)
        for name, tensor in tensors.items()
    }
    uses_tma = gpu.has_tma and can_allocate_tma_scratch()
    tile = _tile_for(max(width, padded_value_width), uses_tma=uses_tma, has_mask="mask" in tensors)
    settings = {
        "strides": {name: strides_of(tensor) for name, tensor in inputs.items()},
        "queries": queries,
        "keys": keys,
        "sequences": batch * kv_heads,
        "heads": heads,
        "group": heads // kv_heads,
        "width": width,
        "value_width": value_width,
        "padded_value_width": padded_value_width,
        "keys_per_scale": KEYS_PER_SCALE,
        "lift": math.log2(LARGEST_WEIGHT),
        "is_causal": is_causal,
        "is_additive": "mask" in tensors and tensors["mask"].get_dtype() != torch.bool,
        "uses_tma": uses_tma,
        "tile": tile,
    }
    layout = ir.FixedLayout(device, out_dtype, sympy.sympify([batch, queries, heads, value_width]))
    programs = batch * heads * ceil_div(queries, tile.rows)
    return template.run(
        "attention_8bit", settings, inputs, layout, programs=programs, warps=tile.warps, stages=tile.stages
    )
