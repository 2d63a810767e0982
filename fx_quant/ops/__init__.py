"""The custom ops, which are also under ``torch.ops.fx_quant``, and `register` for adding your own.

Called eagerly, on any device, an op runs its plain-torch reference. docs/passes.md lists them.
"""

from fx_quant.ops.encoding import dequantize, quantize, quantize_both, quantize_transposed
from fx_quant.ops.grouped import grouped_mm
from fx_quant.ops.masked_attention import attention, mask_extents
from fx_quant.ops.outside import register
from fx_quant.ops.producers import activation_fp8, layernorm_fp8, rmsnorm_fp8
from fx_quant.ops.products import scaled_mm

__all__ = [
    "activation_fp8",
    "attention",
    "dequantize",
    "grouped_mm",
    "layernorm_fp8",
    "mask_extents",
    "quantize",
    "quantize_both",
    "quantize_transposed",
    "register",
    "rmsnorm_fp8",
    "scaled_mm",
]
