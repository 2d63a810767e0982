"""Recognize a norm whose result is then scaled and shifted, in any order and by tensors of any shape."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fx_quant.graph.builder import Builder
from fx_quant.graph.nodes import before_casts, binary_operands, has_shape, is_tensor, op_name, value
from fx_quant.graph.norms import Norm, match_norm
from fx_quant.numerics.references import FLOAT_DTYPES

_MOST_STEPS = 6

# An op of torch's, and the tensor or number that it combines the normed rows with.
Step = tuple[str, Any]


@dataclass(frozen=True)
class Modulated:
    norm: Norm
    steps: tuple[Step, ...] = ()

    @property
    def inputs(self) -> list[Any]:
        return [self.norm.x, *self.parameters]

    @property
    def parameters(self) -> list[Node]:
        given = self.norm.weight, self.norm.bias, self.norm.eps, *(other for _, other in self.steps)
        return [each for each in given if isinstance(each, Node)]

    def folded(self, build: Builder, x: Node) -> tuple[Node | None, Node | None]:
        """The one weight and bias that do all the steps. They broadcast to the rows `x`."""

        def wide(term: Any) -> Any:
            if isinstance(term, Node):
                return build.call("float", term)
            return build.call("new_full", x, (), term, dtype=torch.float32)

        weight, bias = self.norm.weight, self.norm.bias
        for name, other in self.steps:
            if name in ("mul", "div"):
                weight = build.call(name, wide(weight or 1), wide(other))
            if bias or name in ("add", "sub"):
                bias = (
                    build.call(name, wide(bias or 0), wide(other)) if bias or name == "sub" else wide(other)
                )
        return weight, bias


def match_modulated(node: Any, depth: int = _MOST_STEPS) -> Modulated | None:
    """The norm, with any steps after it, whose result is `node`."""
    if norm := match_norm(node):
        return Modulated(norm)
    if not depth or not is_tensor(node) or value(node).dtype not in FLOAT_DTYPES:
        return None
    for rows, *steps in _readings(node):
        if has_shape(rows, value(node).shape) and all(_is_term(other) for _, other in steps):
            found = match_modulated(before_casts(rows), depth - 1)
            if found:
                return Modulated(found.norm, (*found.steps, *steps))
    return None


def _readings(node: Node) -> list[tuple[Any, ...]]:
    """Each way to see `node` as steps on one of its operands."""
    name = op_name(node)
    if name == "addcmul" and len(node.args) == 3 and not node.kwargs:
        shift, first, second = node.args
        return [(rows, ("mul", other), ("add", shift)) for rows, other in ((first, second), (second, first))]
    if name not in ("mul", "add", "sub", "div") or not (operands := binary_operands(node, name)):
        return []
    left, right = operands
    mirrored = {"sub": [(right, ("mul", -1), ("add", left))], "div": []}.get(name, [(right, (name, left))])
    return [(left, (name, right)), *mirrored]


def _is_term(term: Any) -> bool:
    return type(term) in (int, float) or (is_tensor(term) and value(term).dtype in FLOAT_DTYPES)
