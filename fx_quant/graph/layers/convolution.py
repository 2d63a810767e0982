"""Linears that are written as convolutions with a kernel of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch.fx import GraphModule, Node

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api.inductor import inductor_prims
from fx_quant.graph.builder import Builder
from fx_quant.graph.edits import replace
from fx_quant.graph.layers.kind import owner_of
from fx_quant.graph.layers.linear import Linear
from fx_quant.graph.nodes import arguments, is_contiguous, is_tensor, op_name, value
from fx_quant.graph.weights import Weights, is_parameter
from fx_quant.model import costs
from fx_quant.recipes import Recipe

_ARGUMENTS = "input", "weight", "bias", "stride", "padding", "dilation", "groups"


@dataclass(frozen=True)
class Convolution(Linear):
    """Once it is `uniform`, it is a linear on the input with its channels last."""

    @classmethod
    def at(cls, node: Node, weights: Weights) -> Self | None:
        if op_name(node) not in ("conv1d", "conv2d", "conv3d") or not is_tensor(node):
            return None
        x, weight, bias, stride, padding, _, groups = arguments(
            node, *_ARGUMENTS, stride=1, padding=0, groups=1
        )
        source, settings = weights.main_source(weight), (stride, padding)
        strides, paddings = (each if isinstance(each, list | tuple) else [each] for each in settings)
        is_linear = (
            set(strides) == {1}
            and set(paddings) <= {0, "valid", "same"}
            and groups == 1
            and value(x).dim() == value(weight).dim()
            and math.prod(value(weight).shape[2:]) == 1
        )
        return (
            cls(node, owner_of(source, node), source, (x, weight, bias))
            if is_linear and is_parameter(source)
            else None
        )

    @property
    def in_features(self) -> int:
        return value(self.weight).shape[1]

    @classmethod
    def objection(cls, family: Sequence[Self], recipe: Recipe, gpu: Gpu, tokens: int | None) -> str | None:
        first, outputs = family[0], [layer.out_features for layer in family]
        moved = 0 if value(first.input).stride(1) == 1 else first.in_features + sum(outputs)
        return costs.objection(
            gpu, recipe.forward, tokens, first.in_features, outputs, fused=False, moved=moved
        )

    @classmethod
    def uniform(cls, gm: GraphModule, selected: Sequence[tuple[Self, Recipe]]) -> list[tuple[Self, Recipe]]:
        return [(layer.as_linear(), recipe) for layer, recipe in selected]

    def as_linear(self) -> Self:
        build, like = Builder(self.node), value(self.node)
        rows = build.call("movedim", self.input, 1, -1)
        if not is_contiguous(rows):
            rows = build.call("contiguous", rows)
            if not like.requires_grad and like.is_cuda:  # A row kernel would read each channel from afar.
                rows = build.call(inductor_prims.force_stride_order, rows, build.call("stride", rows))
        operands = rows, build.call("flatten", self.weight, 1), self.bias
        linear = build.linear(*operands)
        replace(self.node, build.laid_out_like(build.call("movedim", linear, -1, 1), like))
        return type(self)(linear, self.owner, self.source, operands)
