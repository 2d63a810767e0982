"""A mask's extents. Every block's attention needs them, and one call of the model works them out once."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule

from fx_quant import ops
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.tensors import version_of
from fx_quant.graph.edits import erase_unused
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import calls_to, operand, value
from fx_quant.runtime import calls
from fx_quant.runtime.inductor import Compile, Compiled, LateVariant


def take_out(gm: GraphModule) -> list[tuple[int, GraphModule]]:
    """The position of each mask among the inputs, with a graph of its extents. Those become inputs too."""
    inputs, effects, found = gm.graph.find_nodes(op="placeholder"), Effects(gm.graph), []
    for node in calls_to(gm, ops.mask_extents):
        mask, items = operand(node), sorted(node.users)
        if mask in inputs and not effects.is_written(mask) and [each.args[1] for each in items] == [0, 1, 2]:
            graph = Graph()
            copies = {mask: dynamo.add_input(graph, "mask", value(mask))}
            for step in (node, *items):
                copies[step] = graph.node_copy(step, copies.__getitem__)
            graph.output(tuple(copies[item] for item in items))
            found.append((inputs.index(mask), GraphModule({}, graph)))
            for item in items:
                with gm.graph.inserting_after(gm.graph.find_nodes(op="placeholder")[-1]):
                    item.replace_all_uses_with(dynamo.add_input(gm.graph, "extent", value(item)))
            erase_unused([node, *items])
    gm.recompile()
    return found


def fed(compiled: Compiled, summaries: list[tuple[int, GraphModule]], compile: Compile) -> Compiled:
    """`compiled`, with the inputs that `take_out` added filled in."""
    steps = [(position, LateVariant(graph, compile)) for position, graph in summaries]
    return functools.partial(_run, compiled, steps) if steps else compiled


def _run(compiled: Compiled, steps: list[tuple[int, LateVariant]], *args: Any) -> Any:
    return compiled(*args, *(each for position, step in steps for each in _extents(args[position], step)))


def _extents(mask: Tensor, compute: Compiled) -> Sequence[Tensor]:
    call, version = calls.current(), version_of(mask)
    if call is None or version is None:  # Nothing would show a write to an inference tensor.
        return compute(mask)
    if (id(mask), version) not in call.summaries:
        call.summaries[id(mask), version] = mask, compute(mask)
    return call.summaries[id(mask), version][1]
