"""The custom ops, which are also under ``torch.ops.fx_quant``, and `register` for adding your own.

Called eagerly, on any device, an op runs its plain-torch reference. docs/passes.md lists them.
"""

from fx_quant.ops.attention_8bit import attention_8bit, quantize_for_attention, used_keys
from fx_quant.ops.cached_attention import attention_on_codes, from_cache, paged_attention
from fx_quant.ops.encoding import (
    dequantize,
    quantize,
    quantize_both,
    quantize_joined,
    quantize_transposed,
    side_by_side,
)
from fx_quant.ops.grouped import grouped_mm
from fx_quant.ops.grouped_backward import grouped_sums, sort_by_expert
from fx_quant.ops.losses import head_loss
from fx_quant.ops.masked_attention import attention, attention_backward, attention_forward, mask_extents
from fx_quant.ops.outside import register
from fx_quant.ops.producers import activation_fp8, layernorm_fp8, rmsnorm_fp8
from fx_quant.ops.products import gated_mm, scaled_mm
from fx_quant.ops.rotary_embedding import rotary

__all__ = [
    "activation_fp8",
    "attention",
    "attention_8bit",
    "attention_backward",
    "attention_forward",
    "attention_on_codes",
    "dequantize",
    "from_cache",
    "gated_mm",
    "grouped_mm",
    "grouped_sums",
    "head_loss",
    "layernorm_fp8",
    "mask_extents",
    "paged_attention",
    "quantize",
    "quantize_both",
    "quantize_for_attention",
    "quantize_joined",
    "quantize_transposed",
    "register",
    "rmsnorm_fp8",
    "rotary",
    "scaled_mm",
    "side_by_side",
    "sort_by_expert",
    "used_keys",
]
