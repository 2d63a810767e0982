"""Recognize activations by what they compute, so that no spelling needs a pattern of its own."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fx_quant.graph.behaviour import behaviour_of
from fx_quant.graph.builder import evaluate
from fx_quant.graph.nodes import (
    before_casts,
    either_order,
    has_shape,
    is_float_cast,
    is_tensor,
    op_name,
    operand,
    value,
)
from fx_quant.numerics.references import ACTIVATIONS, FLOAT_DTYPES

_NONLINEAR = {"gelu", "silu", "relu", "tanh", "erf", "sigmoid", "exp"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "square"}
_LONGEST_FORMULA = 16
# With one smooth function and constants of this size, a formula has no feature narrow or distant enough
# to lie between the points of the probe.
_SMALLEST_CONSTANT, _LARGEST_CONSTANT = 0.01, 10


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
    for activated, multiplier in either_order(node, "mul"):
        is_whole = has_shape(activated, value(node).shape) and has_shape(multiplier, value(node).shape)
        if is_whole and (plain := _plain(before_casts(activated))):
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
        if len(inputs) == 1 and _can_be_probed(formula):
            (x,) = inputs
            if is_tensor(x) and value(x).dtype in FLOAT_DTYPES and (kind := _identify(x, formula)):
                return Activation(x, kind)
    return None


def _is_pointwise(node: Node) -> bool:
    known = op_name(node) in _NONLINEAR | _ARITHMETIC or is_float_cast(node)
    return known and is_tensor(node) and bool(node.all_input_nodes) and behaviour_of(node).is_pure


def _can_be_probed(formula: list[Node]) -> bool:
    steps = [step for step in formula if not is_float_cast(step)]
    curves = [op_name(step) for step in steps if op_name(step) in _NONLINEAR]
    numbers: list[Any] = [
        each for step in steps for each in (*step.args, *step.kwargs.values()) if type(each) in (int, float)
    ]
    return (
        len(curves) == 1
        and (curves != ["relu"] or len(steps) == 1)
        and all(_SMALLEST_CONSTANT <= abs(number) <= _LARGEST_CONSTANT for number in numbers)
    )


def _identify(x: Node, formula: list[Node]) -> str | None:
    magnitudes = torch.logspace(-6, 39, 901, dtype=torch.float64, device="cpu")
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
