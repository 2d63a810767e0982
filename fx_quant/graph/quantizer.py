"""A layer's operands, quantized and calibrated as its recipe and the config say.

Centring rewrites W x + b as W (x - mean) + (W mean + b), because x - mean has less rounding error.
Balancing multiplies each channel of the input by a number, and divides the weight's column by the same.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base.torch_api.inductor import inductor_prims
from fx_quant.config.calibration import EFFECTS, Calibration, content_of
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import CENTRED_BIAS, NOTES, PassContext
from fx_quant.graph.edits import move_before
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers.linears import Linear
from fx_quant.graph.nodes import named_arguments, value
from fx_quant.graph.stored import refuse_writes, stored_operands, stored_order
from fx_quant.graph.weights import AHEAD, ORIGIN, STORED, Origin, prepares_weights
from fx_quant.numerics import stacks
from fx_quant.numerics.quantization import for_the_weight
from fx_quant.numerics.references import response_to
from fx_quant.numerics.spec import Spec
from fx_quant.ops.arguments import Operand, by_name, encoding_of
from fx_quant.recipes import Recipe

prepares_weights(response_to)
prepares_weights(for_the_weight)


class Quantizer:
    """Adds the nodes that quantize linears' operands. Linears with a common input share its `quantize`."""

    def __init__(self, gm: GraphModule, ctx: PassContext) -> None:
        self._ctx, self._effects = ctx, Effects(gm.graph)
        self._done: dict[object, list[Node]] = {}
        self._vectors: dict[str, Node] = {}  # By their content, so that siblings still share a `quantize`.
        refuse_writes(gm, self._effects)

    def operands(self, linear: Linear, recipe: Recipe) -> dict[str, Any]:
        """The nodes `x_data`, `x_scale`, `weight_data`, `weight_scale` and `bias`, as `scaled_mm` takes them.

        The input is centred if the config says so, and a compressed weight is read where it is stored.
        """
        given = self.arguments(linear, recipe, linear.input)
        return {name: given[name] for name in ("x_data", "x_scale", "weight_data", "weight_scale", "bias")}

    def specs(self, linear: Linear, recipe: Recipe) -> tuple[Spec | None, Spec]:
        """How those operands are stored: the recipe's Specs, with their tiles fitted to the layer."""
        return linear.fit(recipe)[0]

    def arguments(self, layer: Linear, recipe: Recipe, x: Node) -> dict[str, Any]:
        """Those that all products take, for the layer's weight and the input `x`."""
        node, (left, right), notes = layer.node, *layer.fit(recipe)
        calibration = self._ctx.calibration(layer, recipe)
        stored = stored_operands(layer.weight, right, node, is_balanced="balance" in calibration)
        if order := stored_order(layer.weight):
            stored = None if calibration else stored  # Those vectors are in the input's own order.
            x = self._reordered(layer, x, order) if stored else x
        if layer.owner.is_compressed and not stored:
            notes.append("a compressed weight is changed before its product, so a second copy is cached")
        node.meta[NOTES], vectors, bias = notes, self._vectors_for(layer, calibration), layer.bias
        if "mean" in vectors:
            offset = calibration.get("offset") if stored and stored[0] is layer.source else None
            bias = node.meta[CENTRED_BIAS] = self._centred_bias(layer, vectors["mean"], offset)
        rows, balance = Operand(*self._quantized(x, left, node, **vectors), left), vectors.get("balance")
        undoing = {"balance": Builder(node).call(for_the_weight, balance)} if balance and not stored else {}
        data, scale = stored or self._quantized(_padded(layer, right), right, node, **undoing)
        given = rows.arguments("x") | Operand(data, scale, right).arguments("weight")
        given |= {"bias": bias, "out_dtype": value(node).dtype, "fast_accum": recipe.forward.fast_accum}
        if not layer.needs_gradient:
            return given
        # The backward pass dequantizes a compressed weight anew, so that no 16-bit copy is kept.
        decoding = {"rotation": right.rotation or 0, "balance": balance}
        return given | {"x": x} | (decoding if STORED in data.meta else {"weight": layer.weight})

    def _reordered(self, layer: Linear, x: Node, order: Node) -> Node:
        """Each expert has an order of its own, so a row is then repeated for each of its experts."""
        build = Builder(layer.node)
        if value(order).dim() > 1:
            *_, experts, repeats = layer.node.args
            orders = build.call(
                "index_select", order, 0, build.call("clamp", experts, 0, len(value(order)) - 1)
            )
            rows = build.call("repeat_interleave", build.call("flatten", x, 0, -2), repeats, 0)
            layer.node.update_arg(4, 1)
            return build.call("gather", rows, 1, orders)
        storage = self._ctx.storages.get(layer.owner.parameter)
        key = x, storage.order_digest if storage else order
        if key not in self._done or not self._effects.can_move([x], self._done[key][0], layer.node):
            if self._ctx.gpu(value(x).device) and not layer.needs_gradient:
                # Fused with a norm, the gather would wait on scattered reads of each of its inputs.
                x = build.call(inductor_prims.force_stride_order, x, build.call("stride", x))
            self._done[key] = [build.call("index_select", x, -1, order)]
        return self._done[key][0]

    def _quantized(
        self, tensor: Node, spec: Spec | None, use: Node, **vectors: Node
    ) -> tuple[Node, Node | None]:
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
        return self._done[key][0], self._done[key][1] if spec else None

    def _by_an_earlier_pass(self, tensor: Node, encoding: dict[str, Any], use: Node) -> list[Node] | None:
        wanted = by_name(ops.quantize, [tensor], encoding)
        for node in tensor.users:
            is_alike = node.target is ops.quantize and named_arguments(node) == wanted
            if is_alike and len(node.users) == 2 and self._effects.can_move([tensor], node, use):
                for item in node.users:
                    move_before(item, use)
                return sorted(node.users, key=lambda item: bool(item.args[1]))
        return None

    def _vectors_for(self, layer: Linear, calibration: Calibration) -> dict[str, Node]:
        vectors = {}
        for name in filter(calibration.__contains__, EFFECTS):
            if len(calibration[name]) != layer.in_features:
                self._ctx.fallbacks.append(
                    f"the {name} for {layer.owner.parameter} has {len(calibration[name])} values and its "
                    f"input has {layer.in_features}, so it is not {EFFECTS[name]}."
                )
                continue
            if (content := content_of(calibration[name])) not in self._vectors:
                self._vectors[content] = self._given(calibration[name], layer.node)
            vectors[name] = self._vectors[content]
        return vectors

    def _centred_bias(self, layer: Linear, mean: Node, stored_offset: Tensor | None) -> Node:
        build = Builder(layer.node)
        if stored_offset is None:
            offset = build.call(response_to, mean, layer.weight)
            offset.meta[AHEAD] = not (layer.needs_gradient and layer.is_trained)
        else:
            offset = self._given(stored_offset, layer.node)
        bias = offset if layer.bias is None else build.call(torch.add, offset, layer.bias)
        return build.call("to", bias, value(layer.node).dtype)  # cuBLASLt takes no other dtype.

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


def _padded(layer: Linear, spec: Spec) -> Node:
    weight = layer.weight
    padding = stacks.padding_for(spec, layer.out_features) if value(weight).dim() == 3 else 0
    return Builder(layer.node).call(torch.constant_pad_nd, weight, (0, 0, 0, padding)) if padding else weight
