"""Give linears one input where each computes its own copy of it."""

from typing import Any

from torch.fx import GraphModule, Node

from fx_quant.graph.behaviour import behaviour_of
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_dead
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import is_tensor

_MOST_STEPS = 3


def share_inputs(gm: GraphModule, ctx: PassContext) -> None:
    """Each block of a diffusion model applies SiLU to the same embedding. Shared, their linears can merge."""
    effects = Effects(gm.graph)
    first: dict[Any, Node] = {}
    for linear in ctx.linears(gm):
        x, steps = linear.input, _steps_to(linear.input)
        if not steps or any(map(effects.is_written, steps)):
            continue
        (source,) = steps[-1].all_input_nodes
        key = source, *((step.target, str(step.args[1:]), str(step.kwargs)) for step in steps)
        earlier = first.setdefault(key, x)
        if earlier < x and effects.can_move([source], _steps_to(earlier)[-1], x):
            linear.node.replace_input_with(x, earlier)
            erase_dead([x])


def _steps_to(x: Node) -> list[Node]:
    """The chain of calls on one tensor that ends in `x`, last first, as far back as nothing else uses it."""
    steps: list[Node] = []
    while len(steps) < _MOST_STEPS and x.op.startswith("call") and (not steps or len(x.users) == 1):
        inputs = x.all_input_nodes
        if (
            len(inputs) != 1
            or x.args[:1] != tuple(inputs)
            or not is_tensor(inputs[0])
            or not behaviour_of(x).is_pure
        ):
            break
        steps.append(x)
        x = inputs[0]
    return steps
