"""A linear's operands, quantized as its recipe says."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph.builder import Builder
from fx_quant.graph.edits import move_before
from fx_quant.graph.effects import Effects
from fx_quant.graph.layers.calibrating import Calibrator
from fx_quant.graph.layers.kind import NOTES, LayerCall
from fx_quant.graph.layers.stored import refuse_writes, stored_operands
from fx_quant.graph.nodes import named_arguments, value
from fx_quant.numerics import stacks
from fx_quant.numerics.quantization import for_the_weight
from fx_quant.numerics.spec import Spec
from fx_quant.ops.arguments import by_name, encoding_of, rotation_of
from fx_quant.recipes import Recipe

if TYPE_CHECKING:
    from fx_quant.graph.context import PassContext

_BALANCE = "fx_quant_balance"  # A key of a node's metadata.


def for_dequantizing(layer: LayerCall, recipe: Recipe) -> dict[str, Any]:
    """What a product's backward pass needs to read the weight that a `Quantizer` gave, beyond its format."""
    return {**rotation_of(recipe.forward.right), "balance": layer.node.meta[_BALANCE]}


class Quantizer:
    """Adds the nodes that quantize linears' operands. Linears with a common input share its `quantize`."""

    def __init__(self, gm: GraphModule, ctx: "PassContext") -> None:
        self._ctx, self._effects, self._calibrator = ctx, Effects(gm.graph), Calibrator(ctx)
        self._done: dict[object, list[Node]] = {}
        refuse_writes(gm, self._effects)

    def operands(self, linear: LayerCall, recipe: Recipe, x: Node | None = None) -> dict[str, Any]:
        """The nodes `x_data`, `x_scale`, `weight_data`, `weight_scale` and `bias`, as `scaled_mm` takes them.

        The input is centred if the config says so, and a compressed weight is read where it is stored.
        `x` replaces the linear's own input.
        """
        node, (left, right), notes = linear.node, *linear.fit(recipe)
        is_balanced = "balance" in self._ctx.calibration(linear, recipe)
        stored = stored_operands(linear.weight, right, node, is_balanced=is_balanced)
        if linear.owner.is_compressed and not stored:
            notes.append("a compressed weight is changed before its product, so a second copy is cached")
        node.meta[NOTES] = notes
        vectors, bias = self._calibrator(
            linear, recipe, is_as_stored=bool(stored and stored[0] is linear.source)
        )
        x_data, x_scale = self._quantized(x or linear.input, left, node, **vectors)
        balance = vectors.get("balance")
        cancelling = (
            {"balance": Builder(node).call(for_the_weight, balance)} if balance and not stored else {}
        )
        weight_data, weight_scale = stored or self._quantized(
            _padded(linear, right), right, node, **cancelling
        )
        node.meta[_BALANCE] = balance
        return {
            "x_data": x_data,
            "x_scale": x_scale,
            "weight_data": weight_data,
            "weight_scale": weight_scale,
            "bias": bias,
        }

    def specs(self, linear: LayerCall, recipe: Recipe) -> tuple[Spec | None, Spec]:
        """How those operands are stored: the recipe's Specs, with their tiles fitted to the layer."""
        return linear.fit(recipe)[0]

    def _quantized(
        self, tensor: Node, spec: Spec | None, use: Node, **vectors: Node
    ) -> Sequence[Node | None]:
        """The data and the scales. With no `spec`, the tensor in the dtype of `use`, and None."""
        key, build = (tensor, spec or value(use).dtype, *vectors.items()), Builder(use)
        if key not in self._done or not self._effects.can_move([tensor], self._done[key][0], use):
            if spec is not None:
                encoding = encoding_of(spec, build.seed) | vectors
                found = self._by_an_earlier_pass(tensor, encoding, use)
                self._done[key] = found or build.unpack(ops.quantize, tensor, **encoding)
            elif value(tensor).dtype != value(use).dtype:
                self._done[key] = [build.call("to", tensor, value(use).dtype)]
            else:
                return tensor, None
        return [*self._done[key], None][:2]

    def _by_an_earlier_pass(self, tensor: Node, encoding: dict[str, Any], use: Node) -> list[Node] | None:
        wanted = by_name(ops.quantize, [tensor], encoding)
        for node in tensor.users:
            is_alike = (
                node.target is ops.quantize and named_arguments(node) == wanted and len(node.users) == 2
            )
            if is_alike and self._effects.can_move([tensor], node, use):
                for item in node.users:
                    move_before(item, use)
                return sorted(node.users, key=lambda item: bool(item.args[1]))
        return None


def _padded(layer: LayerCall, spec: Spec) -> Node:
    weight = layer.weight
    padding = stacks.padding_for(spec, layer.out_features) if value(weight).dim() == 3 else 0
    return Builder(layer.node).call(torch.constant_pad_nd, weight, (0, 0, 0, padding)) if padding else weight
