"""Fuse an output head with the cross-entropy of its logits."""

import itertools
import logging
from typing import Any

from torch.fx import GraphModule, Node, map_arg

from fx_quant.graph import Builder, PassContext
from fx_quant.graph.edits import erase_dead, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers import logits
from fx_quant.graph.matchers.linears import Linear
from fx_quant.graph.nodes import arguments, is_tensor, op_name, operand, value
from fx_quant.graph.weights import Weights

log = logging.getLogger("fx_quant")


def fuse_losses(gm: GraphModule, ctx: PassContext) -> None:
    """In training, for a head that stays in the model's precision, and whose logits nothing else reads."""
    for loss in [node for node in gm.graph.nodes if op_name(node) == "cross_entropy"]:
        steps = [operand(loss)]
        while op_name(steps[0]) in logits.STEPS and is_tensor(_operands(steps[0])[0]):
            steps.insert(0, _operands(steps[0])[0])
        weights = Weights(gm.graph)
        head = Linear.at(steps[0], weights)
        if (
            head
            and head.needs_gradient
            and not head.obstacle()
            and logits.is_worth_fusing(value(head.weight))
        ):
            _fuse(head, steps, loss, weights.effects)


def _fuse(head: Linear, steps: list[Node], loss: Node, effects: Effects) -> None:
    found = _logits_after(steps)
    names = list(logits.CROSS_ENTROPY)
    given = dict(zip(names, arguments(loss, *names, **logits.CROSS_ENTROPY), strict=True))
    readers = {user for step in steps for user in step.users} - {loss, *steps}
    if (
        found is None
        or readers
        or not found.can_fuse(value(steps[-1]), map_arg(given, value))  # type: ignore[arg-type]
        or not effects.can_move([head.input, head.weight, head.bias, *steps], head.node, loss)
    ):
        log.info("%s is not fused with its loss, which needs its whole logits", head.name)
        return
    build, operands = Builder(loss), (head.input, head.weight, head.bias, given["target"])
    total = build.call(
        logits.fused_loss, *operands, dtype=value(head.node).dtype, **logits.options_of(found, given)
    )
    replace(loss, build.call("to", total, value(loss).dtype))
    erase_dead(steps)


def _logits_after(steps: list[Node]) -> logits.Logits | None:
    found: logits.Logits | None = logits.Logits()
    for before, step in itertools.pairwise(steps):
        if found is None or step.kwargs.keys() - {"dtype", "device"}:
            return None
        found = found.after(op_name(step), _operands(step)[1:], value(before), value(step))
    return found


def _operands(step: Node) -> tuple[Any, ...]:
    """With the tensor first."""
    return (
        step.args[::-1] if op_name(step) == "mul" and not is_tensor(operand(step)) else step.args or (None,)
    )
