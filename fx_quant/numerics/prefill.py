"""Large batches on 4-bit weights: both operands change to a format that the tensor cores multiply."""

from dataclasses import dataclass

from torch import Tensor

from fx_quant._base.gpus import Gpu
from fx_quant.numerics import quantization
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.methods import method_for
from fx_quant.numerics.quantization import Quantized
from fx_quant.numerics.spec import NVFP4, Spec


@dataclass(frozen=True)
class Prefill:
    spec: Spec
    least_rows: int  # With fewer, converting the weight costs more than the faster product saves.

    def converted(self, operand: Quantized | Tensor, spec: Spec | None) -> Quantized:
        """`spec` is the operand's own."""
        if isinstance(operand, Quantized) and spec == self.spec:
            return operand
        values = operand if isinstance(operand, Tensor) else operand.dequantize()
        return quantization.encode(values, self.spec, None)


# By the name that the ops' argument `prefill` takes.
PREFILLS = {
    # FP8 would add more than a tenth to a 4-bit weight's own KL.
    "int8": Prefill(Spec("int8", rotation=16), 129),
    # It holds MXFP4 exactly, but for blocks that are 2 ** -14 of their row's largest.
    "e4m3": Prefill(Spec("e4m3", scale="pow2"), 129),
    "nvfp4": Prefill(NVFP4, 128),
}


def prefill_for(left: Spec | None, right: Spec, gpu: Gpu) -> str | None:
    """None if the operands stay as they are."""
    if FORMATS[right.format].bits != 4 or not method_for(left, right).decodes_on(gpu):
        return None
    if left is None:
        names = ["nvfp4", "int8"] if right == NVFP4 else ["int8"]
    else:
        names = ["e4m3"] if left.format == right.format and method_for(left, right).name == "mx" else []
    specs = {name: PREFILLS[name].spec for name in names if left != NVFP4}
    return next((name for name, spec in specs.items() if not method_for(spec, spec).decodes_on(gpu)), None)
