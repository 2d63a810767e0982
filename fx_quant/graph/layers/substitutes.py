"""Checks on what a user's pass puts in a layer's place."""

from typing import Any

import torch
from torch.fx import Node, map_arg

from fx_quant._base import checks
from fx_quant.graph.builder import evaluate, retrace, tracing_on
from fx_quant.graph.layers.kind import LayerCall
from fx_quant.graph.nodes import is_tensor, same, value


def check_substitute(layer: LayerCall, result: Node) -> None:
    checks.instance("result", result, Node, "a node of the graph")
    steps = _steps(layer, result)
    for step in steps:
        if value(step) is None:
            retrace(step)
    expected, found = value(layer.node), value(result)
    if not (is_tensor(result) and same(found.shape, expected.shape) and found.dtype == expected.dtype):
        given = f"{found.dtype} of shape {tuple(found.shape)}" if is_tensor(result) else "no tensor"
        raise ValueError(
            f"{layer.name} gives {expected.dtype} of shape {tuple(expected.shape)}, and the pass put {given} "
            "in its place."
        )
    if layer.needs_gradient and not _passes_gradients(layer, steps, result):
        raise ValueError(
            f"{layer.name} needs gradients, and what the pass put in its place does not give them all. Skip "
            "linears whose `needs_gradient` is true, or register a gradient for the op."
        )


def _steps(layer: LayerCall, result: Node) -> list[Node]:
    """The calls that lead from the layer's operands to `result`, in order."""
    found = [result]
    for node in found:
        found += [source for source in node.all_input_nodes if source not in (*layer.operands, *found)]
    if layer.node in found or result > layer.node:
        raise ValueError(f"What replaces {layer.name} must come before it: use Builder(linear.node).")
    return sorted(node for node in found if node.op.startswith("call"))


def _passes_gradients(layer: LayerCall, steps: list[Node], result: Node) -> bool:
    """Quantized tensors carry no gradient, so a product of them alone would cut it off in silence."""
    with tracing_on(value(layer.node)), torch.enable_grad():
        trained = [node for node in layer.operands if value(node).requires_grad]
        values: dict[Node, Any] = {node: value(node).detach().requires_grad_() for node in trained}
        for step in steps:
            args, kwargs = map_arg((step.args, step.kwargs), lambda node: values.get(node, value(node)))
            values[step] = evaluate(step, args, kwargs)
        output, leaves = values.get(result, value(result)), [values[node] for node in trained]
        if not output.requires_grad:
            return False
        gradients = torch.autograd.grad(output, leaves, torch.empty_like(output), allow_unused=True)
    return all(gradient is not None for gradient in gradients)
