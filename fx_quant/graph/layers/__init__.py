"""The kinds of layer that passes can rewrite."""

from fx_quant.graph.layers.convolution import Convolution
from fx_quant.graph.layers.experts import Experts
from fx_quant.graph.layers.kind import LayerCall
from fx_quant.graph.layers.linear import Linear

KINDS: tuple[type[LayerCall], ...] = (Convolution, Linear, Experts)
