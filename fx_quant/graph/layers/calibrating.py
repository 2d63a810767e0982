"""Bringing a layer's calibration into the graph.

Centring rewrites W x + b as W (x - mean) + (W mean + b), because x - mean has less rounding error.
Balancing multiplies each channel of the input by a number, and divides the weight's column by the same.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.fx import Node

from fx_quant.config.calibration import STATISTICS, content_of
from fx_quant.graph.builder import Builder
from fx_quant.graph.layers.kind import CENTRED_BIAS, LayerCall
from fx_quant.graph.nodes import value
from fx_quant.graph.weights import AHEAD, ORIGIN, Origin, prepares_weights
from fx_quant.numerics.quantization import for_the_weight
from fx_quant.numerics.references import response_to
from fx_quant.recipes import Recipe

if TYPE_CHECKING:
    from fx_quant.graph.context import PassContext

prepares_weights(response_to)
prepares_weights(for_the_weight)


class Calibrator:
    """Serves one graph. Equal vectors become one node, so that siblings still share a `quantize`."""

    def __init__(self, ctx: "PassContext") -> None:
        self._ctx = ctx
        self._nodes: dict[str, Node] = {}

    def __call__(
        self, linear: LayerCall, recipe: Recipe, *, is_as_stored: bool
    ) -> tuple[dict[str, Node], Node | None]:
        """The vectors that the input's `quantize` takes, by name, and the bias that goes with them.

        `is_as_stored` says that the weight is the whole of a compressed one.
        """
        node, build, calibration = linear.node, Builder(linear.node), self._ctx.calibration(linear, recipe)
        vectors = {}
        for name, effect in ((each.name, each.effect) for each in STATISTICS if each.name in calibration):
            if len(calibration[name]) == linear.in_features:
                vectors[name] = self._shared(calibration[name], node)
            else:
                self._ctx.fallbacks.append(
                    f"the {name} for {linear.owner.parameter} has {len(calibration[name])} values and its "
                    f"input has {linear.in_features}, so it is not {effect}."
                )
        if "mean" not in vectors:
            return vectors, linear.bias
        if "offset" in calibration and is_as_stored:
            offset = self._given(calibration["offset"], node)
        else:
            offset = build.call(response_to, vectors["mean"], linear.weight)
            offset.meta[AHEAD] = not (linear.needs_gradient and linear.is_trained)
        bias = offset if linear.bias is None else build.call(torch.add, offset, linear.bias)
        # cuBLASLt takes a bias only in the result's dtype.
        node.meta[CENTRED_BIAS] = build.call("to", bias, value(node).dtype)
        return vectors, node.meta[CENTRED_BIAS]

    def _shared(self, vector: Tensor, use: Node) -> Node:
        content = content_of(vector)
        if content not in self._nodes:
            self._nodes[content] = self._given(vector, use)
        return self._nodes[content]

    def _given(self, tensor: Tensor, use: Node) -> Node:
        """A tensor that Dynamo never saw. Hoisting makes it an input, so no compiled code holds it."""
        build, position = Builder(use), len(self._ctx.arguments)
        self._ctx.arguments.append(tensor)
        constant = build.constant(f"fx_quant_given_{position}", tensor)
        constant.meta[ORIGIN] = Origin(position, ())
        node = build.call(_onto, constant, value(use).device)
        node.meta[AHEAD] = True
        return node


@prepares_weights
def _onto(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device)
