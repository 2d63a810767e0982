"""Linears, as a kind of layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api import dynamo
from fx_quant.graph.activations import match_activation
from fx_quant.graph.builder import Builder, tracing_on
from fx_quant.graph.edits import erase_unused
from fx_quant.graph.layers.kind import NOTES, LayerCall, owner_of
from fx_quant.graph.layers.quantizer import Quantizer, for_dequantizing
from fx_quant.graph.layers.stored import drop_dequantizing
from fx_quant.graph.modulation import match_modulated
from fx_quant.graph.nodes import (
    arguments,
    before_casts,
    has_shape,
    is_tensor,
    op_name,
    operand,
    rows_of,
    same,
    value,
)
from fx_quant.graph.weights import STORED, Weights
from fx_quant.model import costs
from fx_quant.ops.arguments import encoding_of, stored_as
from fx_quant.ops.backward import UNPADDED, Backward
from fx_quant.recipes import Recipe

if TYPE_CHECKING:
    from fx_quant.graph.context import PassContext

_ARGUMENTS = "input", "weight", "bias"


@dataclass(frozen=True)
class Linear(LayerCall):
    """A node ``F.linear(input, weight, bias)`` that has not been rewritten."""

    _found: tuple[Any, ...]  # Its arguments when it was found.

    @classmethod
    def at(cls, node: Node, weights: Weights) -> Self | None:
        if op_name(node) != "linear" or not is_tensor(node):
            return None
        found = tuple(arguments(node, *_ARGUMENTS))
        source = weights.main_source(found[1])
        return cls(node, owner_of(source, node), source, found)

    @property
    def _arguments(self) -> Sequence[Any]:
        # Read afresh, since an operand that was itself a linear may have been replaced.
        return self._found if dynamo.is_erased(self.node) else arguments(self.node, *_ARGUMENTS)

    @property
    def input(self) -> Node:
        return self._arguments[0]

    @property
    def weight(self) -> Node:
        return self._arguments[1]

    @property
    def bias(self) -> Node | None:
        return self._arguments[2]

    @property
    def in_features(self) -> int:
        return value(self.weight).shape[-1]

    @property
    def out_features(self) -> int:
        return value(self.weight).shape[0]

    def obstacle(self) -> str | None:
        weight = value(self.weight)
        if obstacle := super().obstacle():
            return obstacle
        if weight.dim() < 2 or weight.numel() == 0:
            return "its weight is empty or not a matrix"
        if self.bias is not None and not has_shape(self.bias, weight.shape[:1]):
            return "its bias is not one value per output"
        return None

    @property
    def family(self) -> Node:
        return rows_of(self.input)

    @classmethod
    def objection(cls, family: Sequence[Self], recipe: Recipe, gpu: Gpu, tokens: int | None) -> str | None:
        producer, outputs = before_casts(family[0].family), [linear.out_features for linear in family]
        fused = bool(match_modulated(producer) or match_activation(producer))
        return costs.objection(gpu, recipe.forward, tokens, family[0].in_features, outputs, fused=fused)

    @classmethod
    def rewrite(cls, gm: GraphModule, selected: Sequence[tuple[Self, Recipe]], ctx: "PassContext") -> None:
        selected = cls.uniform(gm, selected)
        quantizer = Quantizer(gm, ctx)
        for linear, recipe in selected:
            _rewrite(linear, recipe, quantizer, ctx)
        drop_dequantizing(gm)


def _rewrite(linear: Linear, recipe: Recipe, quantizer: Quantizer, ctx: "PassContext") -> None:
    node, build, reshaped = linear.node, Builder(linear.node), linear.input
    x = rows_of(reshaped)
    if linear.needs_gradient and value(x).dim() < value(reshaped).dim():
        x = reshaped  # The weight's gradient is tiled by sequence.
    operands = quantizer.operands(linear, recipe, x)
    left, right = quantizer.specs(linear, recipe)
    options = {"out_dtype": value(node).dtype, "fast_accum": recipe.forward.fast_accum}
    options |= stored_as(left, "x_") | stored_as(right, "weight_")
    if linear.needs_gradient:
        options |= _for_gradients(linear, x, recipe, is_stored=STORED in operands["weight_data"].meta)
    result = build.call(ops.scaled_mm, **operands, **options)
    if not same(value(result).shape, value(node).shape):
        with tracing_on(value(node)):  # Writes to the reshaped result are writes to this one.
            result.meta["example_value"] = value(node).detach().reshape(value(result).shape)
        result = build.call("reshape", result, [*_leading_sizes(reshaped, build), linear.out_features])
    ctx.substitute(linear, result, recipe)
    reshapes = []
    while reshaped is not x:
        reshapes.append(reshaped)
        reshaped = operand(reshaped)
    erase_unused(reshapes)


def _for_gradients(linear: Linear, x: Node, recipe: Recipe, *, is_stored: bool) -> dict[str, Any]:
    """The weight's transpose is a node, so that it can be cached.

    That of a compressed weight is made in each backward pass instead, and never kept.
    """
    needed = replace(recipe, wgrad=recipe.wgrad if linear.is_trained else None)
    sequence = value(x).shape[-2] if value(x).dim() > 1 else 1
    sizes = linear.out_features, linear.in_features, sequence if isinstance(sequence, int) else None
    backward, notes = Backward.fitted(needed, *sizes)
    linear.node.meta[NOTES] += notes
    given = {"x": x, "weight": None if is_stored else linear.weight, "backward": str(backward)}
    if is_stored:
        given |= for_dequantizing(linear, recipe)
    elif backward.dgrad:
        build = Builder(linear.node)
        encoding = encoding_of(backward.dgrad.right, build.seed)
        transposed = build.unpack(ops.quantize_transposed, linear.weight, **UNPADDED, **encoding)
        given["transposed_data"], given["transposed_scale"] = transposed
    return given


def _leading_sizes(x: Node, build: Builder) -> list[Any]:
    sizes = value(x).shape[:-1]
    if len(sizes) == 1:
        return [-1]
    return [build.size(x, axis) for axis in range(len(sizes))]
