"""Stacked experts, as a kind of layer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base.gpus import Gpu
from fx_quant.graph.builder import Builder
from fx_quant.graph.edits import erase_dead
from fx_quant.graph.layers.experts.spellings import UNIFORM_ARGUMENTS, Spelling, spelling_of
from fx_quant.graph.layers.experts.uniform import make_uniform
from fx_quant.graph.layers.kind import NOTES, LayerCall, owner_of
from fx_quant.graph.layers.quantizer import Quantizer, for_dequantizing
from fx_quant.graph.layers.stored import drop_dequantizing
from fx_quant.graph.nodes import arguments, rows_of, value
from fx_quant.graph.weights import STORED, Weights, is_parameter
from fx_quant.model import costs
from fx_quant.model.reporting import BACKWARD_IN_16_BITS
from fx_quant.numerics.spec import Spec
from fx_quant.numerics.stacks import fit_stack, grouped_linear
from fx_quant.ops.arguments import stored_as
from fx_quant.recipes import Recipe

if TYPE_CHECKING:
    from fx_quant.graph.context import PassContext


@dataclass(frozen=True)
class Experts(LayerCall):
    """A product of rows with a stack of weights, in any spelling.

    Once it is `uniform`, its node is ``grouped_linear(input, weight, bias, experts, repeats)``.
    """

    @classmethod
    def at(cls, node: Node, weights: Weights) -> Self | None:
        spelling = spelling_of(node)
        source = spelling and weights.main_source(spelling.stack)
        if not (spelling and source and is_parameter(source)) or weights.sources(spelling.input):
            return None
        if value(source).dim() != 3 or value(source).shape[0] != value(spelling.stack).shape[0]:
            return None
        picked, effects = spelling.picked, weights.effects
        if picked and (effects.is_written(picked) or not effects.can_move([spelling.stack], picked, node)):
            return None
        return cls(node, owner_of(source, node), source)

    @property
    def _spelling(self) -> Spelling:
        spelling = spelling_of(self.node)
        assert spelling is not None
        return spelling

    @property
    def input(self) -> Node:
        return self._spelling.input

    @property
    def weight(self) -> Node:
        return self._spelling.stack

    @property
    def bias(self) -> Node | None:
        return self._spelling.bias

    @property
    def in_features(self) -> int:
        return value(self.weight).shape[1 if self._spelling.is_transposed else 2]

    @property
    def out_features(self) -> int:
        return value(self.weight).shape[2 if self._spelling.is_transposed else 1]

    @property
    def rows_per_token(self) -> int:
        ids = self._spelling.ids
        alike = [user for user in ids.users if user.target is grouped_linear] if ids else []
        return max((arguments(each, *UNIFORM_ARGUMENTS)[-1] for each in alike), default=1)

    def obstacle(self) -> str | None:
        if not all(isinstance(size, int) and size for size in value(self.weight).shape):
            return "its weight is empty, or its shape varies"
        return super().obstacle()

    def fit(self, recipe: Recipe) -> tuple[tuple[Spec | None, Spec], list[str]]:
        (left, _), notes = super().fit(recipe)
        if left and left.tile[0] != 1:
            left = replace(left, tile=(1, left.tile[1]))
            notes.append("the rows of an input to experts cannot share a scale, so each has its own")
        return (left, fit_stack(recipe.forward.right, self.out_features, self.in_features)[0]), notes

    @property
    def family(self) -> Hashable:
        # The sort around a model's products goes only if all of them are rewritten.
        return self._spelling.offsets or self._spelling.ids or self.node

    @classmethod
    def objection(cls, family: Sequence[Self], recipe: Recipe, gpu: Gpu, tokens: int | None) -> str | None:
        sizes = ((each.in_features, [each.out_features]) for each in family)
        return next(
            filter(None, (costs.objection(gpu, recipe.forward, tokens, *each, fused=True) for each in sizes)),
            None,
        )

    @classmethod
    def uniform(cls, gm: GraphModule, selected: Sequence[tuple[Self, Recipe]]) -> list[tuple[Self, Recipe]]:
        calls = make_uniform(gm.graph, [layer.node for layer, _ in selected]) if selected else []
        return [
            (replace(layer, node=call), recipe) for (layer, recipe), call in zip(selected, calls, strict=True)
        ]

    @classmethod
    def rewrite(cls, gm: GraphModule, selected: Sequence[tuple[Self, Recipe]], ctx: "PassContext") -> None:
        if not selected:
            return
        selected = cls.uniform(gm, selected)
        quantizer = Quantizer(gm, ctx)
        for layer, recipe in selected:
            _rewrite(layer, recipe, quantizer, ctx)
        drop_dequantizing(gm)


def _rewrite(layer: Experts, recipe: Recipe, quantizer: Quantizer, ctx: "PassContext") -> None:
    node, weight, flat = layer.node, layer.weight, layer.input
    x, (left, right) = rows_of(flat), quantizer.specs(layer, recipe)
    x = x if value(x).dim() > 1 else flat
    operands = quantizer.operands(layer, recipe, x)
    operands |= {"experts": node.args[3], "repeats": node.args[4], "outputs": layer.out_features}
    operands |= {"out_dtype": value(node).dtype, "fast_accum": recipe.forward.fast_accum}
    operands |= stored_as(left, "x_") | stored_as(right, "weight_")
    if layer.needs_gradient:
        is_stored = STORED in operands["weight_data"].meta
        operands |= {"x": x} | (for_dequantizing(layer, recipe) if is_stored else {"weight": weight})
        node.meta[NOTES] += [BACKWARD_IN_16_BITS] if recipe.dgrad or recipe.wgrad else []
    ctx.substitute(layer, Builder(node).call(ops.grouped_mm, **operands), recipe)
    erase_dead([flat, weight])
