"""Run an unmodified PyTorch model in FP8: ``torch.compile(model, backend=fx_quant.backend())``."""

from fx_quant import _pickles as _pickles
from fx_quant import integrations as integrations  # Registers the libraries.
from fx_quant import ops as ops  # Registers torch.ops.fx_quant.
from fx_quant import recipes
from fx_quant._base.fallbacks import FallbackError, FallbackWarning
from fx_quant.accuracy.comparison import compare
from fx_quant.accuracy.tuning import tune
from fx_quant.config import Config, Rule
from fx_quant.deploy.checkpoints.reading import load
from fx_quant.deploy.checkpoints.writing import save
from fx_quant.deploy.compression import compress
from fx_quant.deploy.exporting import export
from fx_quant.deploy.pretrained import from_pretrained
from fx_quant.model.reporting import report
from fx_quant.numerics.quantization import quantize
from fx_quant.numerics.spec import Spec
from fx_quant.passes import default_passes
from fx_quant.recipes import Product, Recipe
from fx_quant.runtime.backend import backend
from fx_quant.runtime.cache.entries import refresh
from fx_quant.runtime.in_place import compile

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
    "export",
    "from_pretrained",
    "load",
    "quantize",
    "recipes",
    "refresh",
    "report",
    "save",
    "tune",
]
