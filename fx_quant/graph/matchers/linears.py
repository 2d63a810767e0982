"""Recognize linears, also where they are written as convolutions with a kernel of one."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.fx import Node

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.tensors import FakeTensor
from fx_quant.graph.nodes import arguments, has_shape, is_tensor, op_name, rows_of, value
from fx_quant.graph.weights import Weights, is_parameter, owner_of
from fx_quant.model.naming import Owner
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.numerics.spec import Spec, fit
from fx_quant.recipes import Recipe

CONVOLUTION = "input", "weight", "bias", "stride", "padding", "dilation", "groups"


@dataclass(frozen=True)
class Linear:
    """A node ``F.linear(input, weight, bias)`` that has not been rewritten. Other layers subclass it."""

    node: Node
    owner: Owner
    source: Node | None  # The parameter or buffer that its weight comes from.
    _found: tuple[Any, ...] = ()  # Its input, weight and bias when it was found.

    @classmethod
    def at(cls, node: Node, weights: Weights) -> Self | None:
        """The layer whose result is `node`, if it is of this kind."""
        if op_name(node) != "linear" or not is_tensor(node):
            return None
        found = tuple(arguments(node, *CONVOLUTION[:3]))
        source = weights.main_source(found[1])
        return cls(node, owner_of(source, node), source, found)

    @property
    def _operands(self) -> Sequence[Any]:
        # Read afresh, since an operand that was itself a linear may have been replaced.
        return self._found if dynamo.is_erased(self.node) else arguments(self.node, *CONVOLUTION[:3])

    @property
    def input(self) -> Node:
        return self._operands[0]

    @property
    def weight(self) -> Node:
        return self._operands[1]

    @property
    def bias(self) -> Node | None:
        return self._operands[2]

    @property
    def in_features(self) -> int:
        return value(self.weight).shape[:2][-1]

    @property
    def out_features(self) -> int:
        return value(self.weight).shape[0]

    @property
    def name(self) -> str:
        """The layer's name in `named_modules()`."""
        return self.owner.name

    @property
    def needs_gradient(self) -> bool:
        return value(self.node).requires_grad

    @property
    def is_trained(self) -> bool:
        return any(node is not None and value(node).requires_grad for node in (self.weight, self.source))

    @property
    def family(self) -> Hashable:
        """A key that is equal for layers that share work, and so must be costed together."""
        return rows_of(self.input)

    def obstacle(self) -> str | None:
        """The reason that this layer cannot be quantized, or None if it can."""
        x, weight, result = value(self.input), value(self.weight), value(self.node)
        if any(type(t) is not FakeTensor or t.layout != torch.strided for t in (x, weight)):
            return "its input or weight is sparse, nested or a tensor subclass"
        if self.source is None:
            return "its weight is not a parameter or buffer, or is computed from one in an unknown way"
        if any(tensor.dtype not in FLOAT_DTYPES for tensor in (x, weight, result)):
            return f"it computes in {result.dtype}"
        if weight.dim() < 2 or weight.numel() == 0:
            return "its weight is empty or not a matrix"
        if op_name(self.node) == "linear" and self.bias and not has_shape(self.bias, weight.shape[:1]):
            return "its bias is not one value per output"
        return None

    def fit(self, recipe: Recipe) -> tuple[tuple[Spec | None, Spec], list[str]]:
        """The Specs of its input and weight, with their tiles fitted to it, and notes on any that changed."""
        product = recipe.forward
        left, notes = fit(product.left, None, self.in_features) if product.left else (None, [])
        right, weight_notes = fit(product.right, self.out_features, self.in_features)
        return (left, right), notes + weight_notes


class Convolution(Linear):
    @classmethod
    def at(cls, node: Node, weights: Weights) -> Self | None:
        if op_name(node) not in ("conv1d", "conv2d", "conv3d") or not is_tensor(node):
            return None
        x, weight, bias, stride, padding, _, groups = arguments(
            node, *CONVOLUTION, stride=1, padding=0, groups=1
        )
        strides, paddings = (each if isinstance(each, list | tuple) else [each] for each in (stride, padding))
        is_linear = (
            set(strides) == {1}
            and set(paddings) <= {0, "valid", "same"}
            and groups == 1
            and value(x).dim() == value(weight).dim()
            and math.prod(value(weight).shape[2:]) == 1
            and is_parameter(source := weights.main_source(weight))
        )
        return cls(node, owner_of(source, node), source, (x, weight, bias)) if is_linear else None
