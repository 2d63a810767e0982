"""In-place writes and mode switches. A Dynamo graph has both, so nodes cannot be moved freely.

A node counts as harmless only if it is known to be: see behaviour.py.
"""

import bisect
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fx_quant._base.torch_api.tensors import local_shard, tree_leaves
from fx_quant.graph.behaviour import behaviour_of, memory_ids, written_by
from fx_quant.graph.nodes import arguments, op_name, value


class Effects:
    """Describes `graph` as it was when this was made."""

    def __init__(self, graph: Graph) -> None:
        self._barriers: list[Node] = []
        self._writers: dict[int, list[Node]] = defaultdict(list)
        swapped: set[int] = set()
        for node in graph.nodes:
            behaviour = behaviour_of(node)
            if behaviour.is_barrier:
                self._barriers.append(node)
            for memory in memory_ids([*map(value, written_by(node))]) if behaviour.writes else ():
                self._writers[memory].append(node)
                swapped |= {memory} if behaviour.changes_layout else set()
        # After `x.data = y` the example value has lost its earlier aliases, so any write may have been to it.
        everyone = [writer for writers in self._writers.values() for writer in writers]
        self._writers.update(dict.fromkeys(swapped, everyone))

    def is_written(self, tensor: Node) -> bool:
        """Whether anything in the graph may write to `tensor`, or to an alias of it."""
        return bool(self._writers) and not self._writers.keys().isdisjoint(memory_ids(value(tensor)))

    def writers_of(self, tensor: Node) -> list[Node]:
        return [writer for memory in memory_ids(value(tensor)) for writer in self._writers.get(memory, ())]

    def can_move(self, reads: list[Any], start: Node, end: Node) -> bool:
        """Whether an op on the nodes `reads` gives the same result at `start` as at `end`."""
        start, end = sorted((start, end))
        if bisect.bisect(self._barriers, start) != bisect.bisect(self._barriers, end):
            return False
        memory = memory_ids([value(read) for read in reads if isinstance(read, Node)])
        return not any(start < writer < end for each in memory for writer in self._writers.get(each, ()))


def can_repeat(gm: GraphModule) -> bool:
    """Whether a call of the graph leaves no trace but its result: no write, draw, message or saved tensor."""
    effects = Effects(gm.graph)
    for node in gm.graph.find_nodes(op="placeholder"):
        example = value(node)
        if effects.is_written(node) or (isinstance(example, Tensor) and local_shard(example) is not example):
            return False
    results = tree_leaves([*map(value, gm.graph.output_node().all_input_nodes)])
    return not any(getattr(each, "requires_grad", False) for each in results) and not any(
        _has_outside_effect(node)
        for part in gm.modules()
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
    )


def _has_outside_effect(node: Node) -> bool:
    behaviour, name = behaviour_of(node), op_name(node)
    if behaviour.ops is None:
        return not name or "rand" in name or name == "normal"
    if name == "scaled_dot_product_attention":  # Its kernels count as random even with no dropout.
        return bool(arguments(node, "query", "key", "value", "attn_mask", "dropout_p")[-1])
    return not replace(behaviour, writes=()).is_pure


def are_aliases(first: Node, second: Node) -> bool:
    return bool(memory_ids(value(first)) & memory_ids(value(second)))
