"""What passes are written with. docs/fusions.md shows these in use."""

from fx_quant.graph.builder import Builder
from fx_quant.graph.context import Pass, PassContext
from fx_quant.graph.edits import erase_unused
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers.activations import match_activation
from fx_quant.graph.matchers.linears import Linear
from fx_quant.graph.matchers.norms import match_norm
from fx_quant.graph.nodes import calls_to, named_arguments, op_name, value
from fx_quant.graph.quantizer import Quantizer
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
