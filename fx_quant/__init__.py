"""Run an unmodified PyTorch model in FP8: ``torch.compile(model, backend=fx_quant.backend())``."""

from fx_quant import ops as ops  # Registers torch.ops.fx_quant.
from fx_quant import recipes
from fx_quant.accuracy.comparison import compare
from fx_quant.accuracy.tuning import tune
from fx_quant.checkpoints import load, save
from fx_quant.compiler import backend
from fx_quant.compression import compress
from fx_quant.config import Config, Rule
from fx_quant.fallbacks import FallbackError, FallbackWarning
from fx_quant.in_place import compile
from fx_quant.passes import default_passes
from fx_quant.quantization import quantize
from fx_quant.recipes import Product, Recipe
from fx_quant.reporting import report
from fx_quant.spec import Spec
from fx_quant.weight_cache import refresh

__all__ = [
    "Config",
    "FallbackError",
    "FallbackWarning",
    "Product",
    "Recipe",
    "Rule",
    "Spec",
    "backend",
    "compare",
    "compile",
    "compress",
    "default_passes",
    "load",
    "quantize",
    "recipes",
    "refresh",
    "report",
    "save",
    "tune",
]
