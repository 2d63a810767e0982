"""A linear's operands, quantized as its recipe says."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph.builder import Builder
from fx_quant.graph.effects import Effects
from fx_quant.graph.layers.calibrating import Calibrator
from fx_quant.graph.layers.kind import NOTES
from fx_quant.graph.layers.stored import refuse_writes, stored_operands
from fx_quant.graph.nodes import value
from fx_quant.numerics.spec import Spec, fit
from fx_quant.ops.arguments import encoding_of
from fx_quant.recipes import Recipe

if TYPE_CHECKING:
    from fx_quant.graph.context import PassContext
    from fx_quant.graph.layers.linear import Linear


class Quantizer:
    """Adds the nodes that quantize linears' operands. Linears with a common input share its `quantize`."""

    def __init__(self, gm: GraphModule, ctx: "PassContext") -> None:
        self._effects, self._calibrator = Effects(gm.graph), Calibrator(ctx)
        self._done: dict[object, list[Node]] = {}
        refuse_writes(gm, self._effects)

    def operands(self, linear: "Linear", recipe: Recipe, x: Node | None = None) -> dict[str, Any]:
        """The nodes `x_data`, `x_scale`, `weight_data`, `weight_scale` and `bias`, as `scaled_mm` takes them.

        The input is centred if the config says so, and a compressed weight is read where it is stored.
        `x` replaces the linear's own input.
        """
        node, (left, right), notes = linear.node, *self._fitted(linear, recipe)
        stored = stored_operands(linear.weight, right, node)
        if linear.owner.is_compressed and not stored:
            notes.append("a compressed weight is changed before its product, so a second copy is cached")
        node.meta[NOTES] = notes
        vectors, bias = self._calibrator(
            linear, recipe, is_as_stored=bool(stored and stored[0] is linear.source)
        )
        x_data, x_scale = self._quantized(x or linear.input, left, node, **vectors)
        weight_data, weight_scale = stored or self._quantized(linear.weight, right, node)
        return {
            "x_data": x_data,
            "x_scale": x_scale,
            "weight_data": weight_data,
            "weight_scale": weight_scale,
            "bias": bias,
        }

    def specs(self, linear: "Linear", recipe: Recipe) -> tuple[Spec | None, Spec]:
        """How those operands are stored: the recipe's Specs, with their tiles fitted to the layer."""
        return self._fitted(linear, recipe)[0]

    @staticmethod
    def _fitted(linear: "Linear", recipe: Recipe) -> tuple[tuple[Spec | None, Spec], list[str]]:
        product = recipe.forward
        left, notes = fit(product.left, None, linear.in_features) if product.left else (None, [])
        right, weight_notes = fit(product.right, linear.out_features, linear.in_features)
        return (left, right), notes + weight_notes

    def _quantized(
        self, tensor: Node, spec: Spec | None, use: Node, **vectors: Node
    ) -> Sequence[Node | None]:
        """The data and the scales. With no `spec`, the tensor in the dtype of `use`, and None."""
        key, build = (tensor, spec or value(use).dtype, *vectors.items()), Builder(use)
        if key not in self._done or not self._effects.can_move([tensor], self._done[key][0], use):
            if spec is not None:
                self._done[key] = build.unpack(
                    ops.quantize, tensor, **encoding_of(spec, build.seed), **vectors
                )
            elif value(tensor).dtype != value(use).dtype:
                self._done[key] = [build.call("to", tensor, value(use).dtype)]
            else:
                return tensor, None
        return [*self._done[key], None][:2]
