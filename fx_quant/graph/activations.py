"""Recognize activations by what they compute, so that no spelling needs a pattern of its own."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fx_quant.graph.builder import evaluate
from fx_quant.graph.effects import written_operands
from fx_quant.graph.nodes import (
    before_casts,
    binary_operands,
    has_shape,
    is_float_cast,
    is_tensor,
    op_name,
    operand,
    value,
)
from fx_quant.numerics.references import ACTIVATIONS, FLOAT_DTYPES

# No clamp or comparison is among these, so a formula cannot agree on the probe and differ elsewhere.
_NONLINEAR = {"gelu", "silu", "relu", "tanh", "erf", "sigmoid", "exp"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "square"}
_LONGEST_FORMULA = 16


@dataclass(frozen=True)
class Activation:
    """``kind(x)``, times `multiplier` if it is gated."""

    x: Node
    kind: str
    multiplier: Node | None = None


def match_activation(node: Any) -> Activation | None:
    """The activation, plain or gated, whose result is `node`."""
    if not is_tensor(node) or value(node).dtype not in FLOAT_DTYPES:
        return None
    if plain := _plain(node):
        return plain
    factors = binary_operands(node, "mul")
    if factors and all(has_shape(factor, value(node).shape) for factor in factors):
        for activated, multiplier in (factors, factors[::-1]):
            if plain := _plain(before_casts(activated)):
                return replace(plain, multiplier=multiplier)
    return None


def _plain(result: Node) -> Activation | None:
    """Walk back from `result`, and try each point at which it depends on one tensor alone."""
    formula: list[Node] = []
    inputs = {result}
    while len(formula) < _LONGEST_FORMULA:
        node = max(inputs)
        if not _is_pointwise(node):
            return None
        formula.insert(0, node)
        inputs = inputs - {node} | set([operand(node)] if is_float_cast(node) else node.all_input_nodes)
        if len(inputs) == 1 and any(op_name(step) in _NONLINEAR for step in formula):
            (x,) = inputs
            if is_tensor(x) and value(x).dtype in FLOAT_DTYPES and (kind := _identify(x, formula)):
                return Activation(x, kind)
    return None


def _is_pointwise(node: Node) -> bool:
    known = op_name(node) in _NONLINEAR | _ARITHMETIC or is_float_cast(node)
    return known and is_tensor(node) and bool(node.all_input_nodes) and not written_operands(node)


def _identify(x: Node, formula: list[Node]) -> str | None:
    magnitudes = torch.logspace(-3, 4, 141, dtype=torch.float64, device="cpu")
    probe = torch.cat([-magnitudes, magnitudes])
    values: dict[Node, Tensor] = {x: probe}
    for node in formula:
        if is_float_cast(node):
            values[node] = values[operand(node)]
        else:
            values[node] = evaluate(node, *map_arg((node.args, node.kwargs), values.__getitem__))
    # Wide enough for constants written to six digits; the two GELUs differ by 5e-4.
    tolerances: dict[str, Any] = {"rtol": 1e-5, "atol": 1e-5}
    result = values[formula[-1]]
    return next(
        (k for k, reference in ACTIVATIONS.items() if result.allclose(reference(probe), **tolerances)), None
    )
