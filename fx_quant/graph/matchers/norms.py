"""Recognize LayerNorm and RMSNorm, native or written out, and any scaling and shifting after them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fx_quant.graph.builder import Builder
from fx_quant.graph.nodes import (
    arguments,
    before_casts,
    binary_operands,
    either_order,
    has_shape,
    is_tensor,
    op_name,
    operand,
    same,
    value,
)
from fx_quant.numerics.references import FLOAT_DTYPES

_MOST_STEPS = 6

# An op of torch's, and the tensor or number that it combines the normed rows with.
Step = tuple[str, Any]


@dataclass(frozen=True)
class Norm:
    """A norm over the last axis of `x`."""

    x: Node
    eps: float | Node
    centred: bool = False
    weight: Node | None = None
    bias: Node | None = None


def match_norm(node: Any) -> Norm | None:
    """The norm whose result is `node`."""
    if not is_tensor(node) or value(node).dtype not in FLOAT_DTYPES:
        return None
    norm = _native(node) or _written_out(node) or _scaled(node)
    return norm if norm and value(norm.x).dtype in FLOAT_DTYPES else None


def _native(node: Node) -> Norm | None:
    if op_name(node) == "layer_norm":
        x, shape, weight, bias, eps = arguments(node, "input", "normalized_shape", "weight", "bias", "eps")
        norm = Norm(x, 1e-5 if eps is None else eps, True, weight, bias)
    elif op_name(node) == "rms_norm":
        x, shape, weight, eps = arguments(node, "input", "normalized_shape", "weight", "eps")
        # With no eps, torch takes that of the type it computes in, which is fp32 for 16-bit input too.
        norm = Norm(x, torch.finfo(torch.float32).eps if eps is None else eps, False, weight)
    else:
        return None
    axes = value(shape) if isinstance(shape, Node) else shape
    return norm if axes is not None and len(axes) == 1 else None


def _scaled(node: Node) -> Norm | None:
    """A bare norm times a weight. Llama and T5 cast before this product, and Gemma after it."""
    for normed, weight in either_order(node, "mul"):
        if has_shape(weight, value(node).shape[-1:]) and has_shape(normed, value(node).shape):
            inner = before_casts(normed)
            norm = _native(inner) or _written_out(inner)
            if norm and norm.weight is None and norm.bias is None:
                return replace(norm, weight=weight)
    return None


def _written_out(node: Node) -> Norm | None:
    """``x * rsqrt(mean(x ** 2) + eps)``, or ``x / sqrt(...)``."""
    spellings = [(x, root, "rsqrt") for x, root in either_order(node, "mul")]
    spellings += [(x, root, "sqrt") for x, root in either_order(node, "div")[:1]]
    for x, root, name in spellings:
        root = before_casts(root)
        if op_name(root) == name and has_shape(x, value(node).shape):
            for mean, eps in either_order(operand(root), "add"):
                source = _mean_square_of(mean)
                if _is_number(eps) and source is not None and source is before_casts(x):
                    return Norm(source, eps)
    return None


def _mean_square_of(mean: Any) -> Node | None:
    if op_name(mean) != "mean" or not is_tensor(mean):
        return None
    square = operand(mean)
    axes = arguments(mean, "input", "dim")[1]
    axes = axes if isinstance(axes, list | tuple) else [axes]
    rank = value(square).dim()
    if list(axes) not in ([-1], [rank - 1]) or not same(value(mean).shape, (*value(square).shape[:-1], 1)):
        return None
    _, exponent = binary_operands(square, "pow") or (None, None)
    left, right = binary_operands(square, "mul") or (None, False)
    if exponent == 2 or left is right or op_name(square) == "square":
        return before_casts(operand(square))
    return None


def _is_number(eps: Any) -> bool:
    return isinstance(value(eps) if isinstance(eps, Node) else eps, float | int | torch.SymFloat)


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
