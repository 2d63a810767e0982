"""Which nodes depend on the model's weights alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.graph.behaviour import behaviour_of
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import module_path, named_arguments, op_name, value
from fx_quant.model.naming import Owner, closest
from fx_quant.ops.table import OPS

# Keys of a node's metadata.
ORIGIN = "fx_quant_origin"
STORED = "fx_quant_stored"  # It is a compressed weight's data or scales, which are read without a copy.
JOINED = "fx_quant_joined"  # If true, it concatenates such tensors, which can then share its memory.
AHEAD = "fx_quant_ahead"  # If true, cache it even though it is not an operand of a GEMM.

# Their result is an activation, even if their input is a parameter too.
_LAYERS = {"linear", "embedding"}
_PREPARING_FUNCTIONS: set[object] = set()


def prepares_weights(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function that a pass puts in graphs as one that may run outside them."""
    _PREPARING_FUNCTIONS.add(function)
    return function


@dataclass(frozen=True)
class Origin:
    """The metadata that marks a node as a parameter, a buffer or a tensor that a pass added."""

    position: int  # Among the arguments of the outermost graph.
    owners: tuple[Owner, ...]


class Weights:
    """Describes `graph` as it was when this was made."""

    def __init__(self, graph: Graph) -> None:
        self.effects = effects = Effects(graph)
        self._sources: dict[Node, tuple[Node, ...]] = {}
        self._constants: set[Node] = set()
        for node in graph.nodes:
            inputs = node.all_input_nodes
            if ORIGIN in node.meta:
                self._sources[node] = (node,)
                is_gathered = any(owner.is_gathered for owner in node.meta[ORIGIN].owners)
                unwritten = not is_gathered
            elif inputs and all(map(self.sources, inputs)) and _prepares(node):
                self._sources[node] = tuple(dict.fromkeys(w for i in inputs for w in self._sources[i]))
                unwritten = self._constants.issuperset(inputs)
            else:
                continue
            if unwritten and not effects.is_written(node):
                self._constants.add(node)

    def sources(self, node: Node) -> tuple[Node, ...]:
        """The weights that `node` is computed from. Empty if it depends on anything else."""
        return self._sources.get(node, ())

    def main_source(self, node: Node) -> Node | None:
        """The source that gives a layer its name: a parameter before a buffer, then the largest."""
        return max(self.sources(node), key=lambda w: (is_parameter(w), value(w).numel()), default=None)

    def is_constant(self, node: Node) -> bool:
        """Whether `node` depends on weights alone, and the graph writes to none of them."""
        return node in self._constants


def is_parameter(node: Node | None) -> bool:
    """Whether `node` is a parameter, or stores one that was compressed."""
    if node is None:
        return False
    owners = node.meta[ORIGIN].owners if ORIGIN in node.meta else ()
    return isinstance(value(node), torch.nn.Parameter) or any(owner.is_compressed for owner in owners)


def owner_of(weight: Node | None, use: Node) -> Owner:
    """The module that `use` takes `weight` from."""
    path = module_path(use)
    if weight is None:
        return Owner(path, use.name if not path else "weight")
    # With no model to look in, the traced path is the best name there is.
    owners = weight.meta[ORIGIN].owners or [Owner(path, "weight" if path else str(weight.target))]
    return closest(owners, path)


def _prepares(node: Node) -> bool:
    is_layer = op_name(node) in _LAYERS or (node.target in OPS and OPS[node.target].stands_for is not None)
    return node.target in _PREPARING_FUNCTIONS or (behaviour_of(node).is_pure and not is_layer)


def needs_gradients(product: Node) -> bool:
    """Whether a gradient flows through this call of an op of the table."""
    given = named_arguments(product)
    has_edges = any(given[name] is not None for name in OPS[product.target].gradient_edges)
    return has_edges or any(getattr(each, "requires_grad", False) for each in tree_leaves(value(product)))
