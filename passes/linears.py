"""Turn every spelling of a linear into ``F.linear(x, weight, bias)``."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fx_quant.graph.builder import Builder
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_unused, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import (
    arguments,
    binary_operands,
    has_shape,
    is_contiguous,
    is_tensor,
    op_name,
    operand,
    value,
)
from fx_quant.graph.weights import Weights, is_parameter

IsWeight = Callable[[Any], bool]


def canonicalize_linears(gm: GraphModule, ctx: PassContext) -> None:
    """Rewrite `addmm`, `matmul`, `mm` and `einsum` where one operand is a 2-D parameter."""
    _name_borrowed_dtypes(gm)
    weights, effects = Weights(gm.graph), Effects(gm.graph)

    def is_weight(node: Any) -> bool:
        return is_tensor(node) and value(node).dim() == 2 and is_parameter(weights.main_source(node))

    for node in gm.graph.nodes:
        spelling = _SPELLINGS.get(op_name(node))
        if op_name(node) == "linear":
            node.target = F.linear
            node.args = tuple(arguments(node, "input", "weight", "bias"))
            node.kwargs = {}
            _absorb_bias(node, weights, effects)
        elif spelling and is_tensor(node) and not {"out", "out_dtype"} & set(node.kwargs):
            result = spelling(node, Builder(node), is_weight)
            if result is not None:
                replace(node, result)
                if result.target is F.linear:
                    _absorb_bias(result, weights, effects)


def _name_borrowed_dtypes(gm: GraphModule) -> None:
    """``weight.type_as(x)`` reads nothing of `x` but its dtype, and so depends on the weight alone."""
    for node in gm.graph.find_nodes(op="call_method"):
        is_borrowed = node.target in ("type_as", "to") and len(node.args) == 2 and is_tensor(node.args[1])
        if is_borrowed and value(operand(node)).device == value(node).device:
            node.target, node.args = "to", (operand(node), value(node).dtype)


def _matmul(node: Node, build: Builder, is_weight: IsWeight) -> Node | None:
    left, right, mat2 = arguments(node, "input", "other", "mat2")
    right = right or mat2
    if is_weight(left) == is_weight(right) or not is_contiguous(node):
        return None
    if is_weight(right):
        return build.linear(left, build.call("t", right), None)
    if value(right).dim() == 1:
        return build.linear(right, left, None)
    product = build.linear(build.call("transpose", right, -1, -2), left, None)
    return build.call("contiguous", build.call("transpose", product, -1, -2))


def _addmm(node: Node, build: Builder, is_weight: IsWeight) -> Node | None:
    addend, x, weight, beta, alpha = arguments(
        node, "input", "mat1", "mat2", "beta", "alpha", beta=1, alpha=1
    )
    if len(node.args) > 3 or is_weight(x) or not is_weight(weight):
        return None
    weight = build.call("t", weight)
    if alpha == 1 and beta == 1 and has_shape(addend, value(weight).shape[:1]):
        return build.linear(x, weight, addend)
    result = build.linear(x, weight, None)
    if alpha != 1:
        result = build.call(torch.mul, result, alpha)
    if beta == 0:  # The addend is then not read at all, even if it holds NaN.
        return result
    addend = build.call("to", addend, value(node).dtype)
    return build.call(torch.add, result, addend if beta == 1 else build.call(torch.mul, addend, beta))


def _einsum(node: Node, build: Builder, is_weight: IsWeight) -> Node | None:
    equation = node.args[0]
    operands: list[Any] = list(node.args[1:])
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    if not isinstance(equation, str) or len(operands) != 2 or sum(map(is_weight, operands)) != 1:
        return None
    terms, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    pairs = sorted(zip(terms.split(","), operands, strict=True), key=lambda pair: is_weight(pair[1]))
    (x_axes, x), (weight_axes, weight) = pairs
    if not arrow:
        output = "".join(sorted(axis for axis in set(terms) - {","} if terms.count(axis) == 1 or axis == "."))
    summed, kept = x_axes[-1:], weight_axes.replace(x_axes[-1:], "")
    is_linear = (
        len(set(x_axes + weight_axes)) == len(x_axes) + 1 == len(set(x_axes)) + len(kept)
        and "." not in weight_axes
        and output == x_axes[:-1] + kept
    )
    if not is_linear or not is_contiguous(node):
        return None
    # einsum also broadcasts a summed axis of length 1.
    if not has_shape(x, (*value(x).shape[:-1], value(weight).shape[weight_axes.index(summed)])):
        return None
    return build.linear(x, weight if weight_axes[1] == summed else build.call("t", weight), None)


def _absorb_bias(linear: Node, weights: Weights, effects: Effects) -> None:
    """Turn ``x @ w.T + b`` into one linear."""
    if linear.args[2] is not None or len(linear.users) != 1:
        return
    (add,) = linear.users
    bias = next((term for term in binary_operands(add, "add") or () if term is not linear), None)
    if (
        has_shape(bias, value(linear).shape[-1:])
        and bias is not None
        and weights.is_constant(bias)
        and value(bias).dtype == value(linear).dtype == value(add).dtype
        and effects.can_move(list(linear.args), linear, add)
    ):
        x, weight = arguments(linear, "input", "weight")
        replace(add, Builder(add).linear(x, weight, bias))
        erase_unused([linear])


_SPELLINGS: dict[str, Callable[[Node, Builder, IsWeight], Node | None]] = {
    "matmul": _matmul,
    "__matmul__": _matmul,
    "mm": _matmul,
    "addmm": _addmm,
    "einsum": _einsum,
}
