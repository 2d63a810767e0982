"""What passes are written with. docs/fusions.md shows these in use."""

from fx_quant.graph.activations import match_activation
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import Pass, PassContext
from fx_quant.graph.edits import erase_unused
from fx_quant.graph.effects import Effects
from fx_quant.graph.layers.linear import Linear
from fx_quant.graph.layers.quantizer import Quantizer
from fx_quant.graph.nodes import calls_to, named_arguments, op_name, value
from fx_quant.graph.norms import match_norm
from fx_quant.graph.substitutes import replace

__all__ = [
    "Builder",
    "Effects",
    "Linear",
    "Pass",
    "PassContext",
    "Quantizer",
    "calls_to",
    "erase_unused",
    "match_activation",
    "match_norm",
    "named_arguments",
    "op_name",
    "replace",
    "value",
]
