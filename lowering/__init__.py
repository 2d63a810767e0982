"""Inductor lowerings: on an NVIDIA GPU, each custom op becomes one Triton template."""

import functools
from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload

from fx_quant import ops

# A key in each node's metadata: true if no library kernel may be used.
TEMPLATES_ONLY = "fx_quant_templates_only"


@functools.cache
def register() -> None:
    """Teach Inductor the ops. This waits for the first compile, as importing Inductor's lowerings is slow."""
    from fx_quant.lowering import blocks, dequantize, gemm, rows

    _register(ops.quantize, rows.quantize)
    _register(ops.layernorm_fp8, functools.partial(rows.norm, "layernorm_fp8"))
    _register(ops.rmsnorm_fp8, functools.partial(rows.norm, "rmsnorm_fp8"))
    _register(ops.activation_fp8, rows.activation)
    _register(ops.quantize_transposed, functools.partial(blocks.quantize_transposed, "quantize_transposed"))
    _register(ops.quantize_both, functools.partial(blocks.quantize_transposed, "quantize_both"))
    _register(ops.dequantize, dequantize.dequantize)
    _register(ops.scaled_mm, gemm.scaled_mm)


def _register(op: OpOverload, template: Callable[..., Any]) -> None:
    from torch._inductor import lowering

    meaning = lowering.fallback_handler(op, add_to_fallback_set=False)
    parameters = op._schema.arguments

    @lowering.register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any, **kwargs: Any) -> Any:
        args = (*args, *(kwargs.get(each.name, each.default_value) for each in parameters[len(args) :]))
        return template(*args) if args[0].get_device().type == "cuda" else meaning(*args)
