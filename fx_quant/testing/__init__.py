"""Read, snapshot, compile and run the GPU kernels of a model, with no GPU. See docs/testing.md."""

from fx_quant.testing.generated import GeneratedCode, generated_code
from fx_quant.testing.kernels import Binary
from fx_quant.testing.launches import Launch

__all__ = ["Binary", "GeneratedCode", "Launch", "generated_code"]
