"""Recognize LayerNorm and RMSNorm, native or written out."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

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
