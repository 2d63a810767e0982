"""Checks on what a user's pass puts in a node's place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from fx_quant._base import checks
from fx_quant.graph import edits
from fx_quant.graph.builder import evaluate, retrace, tracing_on
from fx_quant.graph.nodes import is_tensor, same, value


def replace(old: Node, new: Node) -> None:
    """Use `new` in place of `old`, and erase `old`. They must have the same shape, dtype and strides."""
    check_substitute(f"The node {old.name}", old, new)
    edits.replace(old, new)


def check_substitute(name: str, old: Node, new: Node, operands: Sequence[Node] = ()) -> list[Node]:
    """Returns the nodes that `new` is computed from, back to `operands`, which must keep their gradients."""
    checks.instance("The replacement", new, Node, "a node of the graph")
    found = {new}
    pending = [new]
    while pending:
        node = pending.pop()
        if node not in operands and (operands or not _needs_gradient(node)):
            pending += set(node.all_input_nodes) - found
            found.update(node.all_input_nodes)
    if old in found or any(user < new for user in old.users):
        raise ValueError(
            f"{name} must be replaced by a node that comes before its users and does not read it."
        )
    steps = sorted(found)
    for step in steps:
        if value(step) is None and step.op.startswith("call"):
            retrace(step)
    expected, given = value(old), value(new)
    if is_tensor(old) and not (
        is_tensor(new) and same(given.shape, expected.shape) and given.dtype == expected.dtype
    ):
        raise ValueError(f"{name} gives {_described(old)}, and the pass put {_described(new)} in its place.")
    if _needs_gradient(old):
        try:
            _check_gradients(steps, new, [each for each in operands if _needs_gradient(each)])
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"{name} needs gradients, and what the pass put in its place does not give them all "
                f"({error}). Skip nodes that need a gradient, or register one for the op. An op that "
                "quantizes must mark its quantized results as not differentiable."
            ) from None
    return steps


def _needs_gradient(node: Node) -> bool:
    return is_tensor(node) and value(node).requires_grad


def _described(node: Node) -> str:
    return f"{value(node).dtype} of shape {tuple(value(node).shape)}" if is_tensor(node) else "no tensor"


def _check_gradients(steps: list[Node], result: Node, trained: list[Node]) -> None:
    """Quantized tensors carry no gradient, so a result made from them alone would silently cut it off."""
    with tracing_on(value(result)), torch.enable_grad():
        leaves = {
            node: value(node).detach().requires_grad_() for node in trained or filter(_needs_gradient, steps)
        }
        values: dict[Node, Any] = dict(leaves)
        for step in steps:
            if step not in values and any(source in values for source in step.all_input_nodes):
                args, kwargs = map_arg((step.args, step.kwargs), lambda node: values.get(node, value(node)))
                values[step] = evaluate(step, args, kwargs)
        output = values.get(result)
        if output is None or not output.requires_grad:
            raise ValueError("none flows through it")
        found = torch.autograd.grad(
            output, list(leaves.values()), torch.empty_like(output), allow_unused=True
        )
    if trained and any(gradient is None for gradient in found):
        raise ValueError("an operand gets none")
