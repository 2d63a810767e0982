"""What one node does to its inputs, found by running it on example values and watching the dispatcher.

The schemas of the ops that it reaches say what it writes, so no spelling needs to be known by name.
"""

import contextlib
import logging
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from fx_quant._base.torch_api.operators import (
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    is_composite,
    schema_of,
    written_arguments,
)
from fx_quant._base.torch_api.tensors import (
    FakeTensor,
    local_shard,
    maybe_get_fake_mode,
    storage_id,
    tree_leaves,
    tree_map_only,
)
from fx_quant.graph.builder import evaluate, tracing_on
from fx_quant.graph.nodes import op_name, value
from fx_quant.ops.arguments import by_name
from fx_quant.ops.table import OPS

log = logging.getLogger("fx_quant.passes")

# Stands for the memory of every tensor whose aliases cannot be told, such as a sparse one.
UNKNOWN_MEMORY = -1

_NUMBERS = int | float | torch.SymInt | torch.SymFloat | torch.SymBool
_BEHAVIOUR = "fx_quant_behaviour"


@dataclass(frozen=True)
class Behaviour:
    writes: tuple[int, ...] = ()  # Positions among the node's `all_input_nodes`.
    # The ops that it dispatches to, or None if it could not be watched.
    ops: frozenset[OpOverload] | None = frozenset()
    # The dtype of the autocast region that it depends on.
    autocast: torch.dtype | None = None
    # Whether it acts on something other than tensors, as a switch of autocast or of grad mode does.
    is_barrier: bool = False

    @property
    def changes_layout(self) -> bool:
        return bool(self.writes) and any(torch.Tag.inplace_view in op.tags for op in self.ops or ())

    @property
    def is_pure(self) -> bool:
        """Whether it gives the same result whenever it runs, and does nothing else."""
        return (
            self.ops is not None
            and not (self.writes or self.is_barrier)
            and all(op in OPS or op.namespace in ("aten", "prims", "prim") for op in self.ops)
            and not any(torch.Tag.nondeterministic_seeded in op.tags for op in self.ops)
        )


_OF_NO_CALL = Behaviour()
# Calls of torch's own functions repeat from layer to layer.
_seen: dict[str, Behaviour] = {}


def behaviour_of(node: Node) -> Behaviour:
    if not node.op.startswith("call"):
        return _OF_NO_CALL
    if isinstance(node.target, HigherOrderOperator):  # Passes edit its bodies, so nothing is kept.
        return _of_subgraph_call(node)
    call = node.target, node.args, node.kwargs
    known = node.meta.get(_BEHAVIOUR)
    if known is None or not all(map(operator.is_, known[0], call)):
        known = node.meta[_BEHAVIOUR] = call, _of_call(node)
    return known[1]


def declare_read_only(node: Node) -> None:
    """For a call of a function that must not be run on example values, and writes to none of its inputs."""
    node.meta[_BEHAVIOUR] = (node.target, node.args, node.kwargs), Behaviour(ops=None)


def written_by(node: Node) -> list[Node]:
    return [node.all_input_nodes[position] for position in behaviour_of(node).writes]


def memory_ids(example: Any) -> set[int]:
    """An id for the memory of each tensor in an example value. Aliases share theirs."""
    leaves = [example] if isinstance(example, Tensor) else tree_leaves(example)
    tensors = [local_shard(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    is_plain = [isinstance(each, FakeTensor) and each.layout == torch.strided for each in tensors]
    return {storage_id(t) if plain else UNKNOWN_MEMORY for t, plain in zip(tensors, is_plain, strict=True)}


def run_on(node: Node, examples: Mapping[Node, Any], autocast: torch.dtype | None) -> Any:
    """The node's result for other example values. It leaves no guard and no symbol behind."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: examples.get(source, value(source)))
    tensor = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    device = "cuda" if tensor.is_cuda else "cpu"
    region = torch.autocast(device, autocast, autocast is not None, cache_enabled=False)
    with tracing_on(tensor), _unrecorded(tensor), torch.no_grad(), region:
        return evaluate(node, args, kwargs)


def _of_call(node: Node) -> Behaviour:
    inputs = [value(source) for source in node.all_input_nodes]
    if node.target in OPS:
        return Behaviour(ops=frozenset([node.target]))  # type: ignore[list-item]
    if not any(map(memory_ids, inputs)):
        is_arithmetic = isinstance(value(node), _NUMBERS) or (
            inputs and all(isinstance(x, _NUMBERS) for x in inputs)
        )
        return Behaviour(ops=None, is_barrier=not (is_arithmetic or memory_ids(value(node))))
    if not op_name(node):
        return _watched(node)
    key = _signature(node)
    behaviour = _seen.get(key) or _watched(node)
    if behaviour.ops is not None:
        _seen[key] = behaviour
    return behaviour


def _signature(node: Node) -> str:
    """All that can decide which ops one of torch's own functions dispatches to."""
    sharing = [*map(memory_ids, map(value, node.all_input_nodes))]

    def described(example: Any) -> Any:
        if not isinstance(example, Tensor):
            return type(example) if isinstance(example, _NUMBERS) else example
        return type(example), example.dtype, example.device.type, example.dim(), example.layout

    def source(each: Node) -> Any:
        position = node.all_input_nodes.index(each)
        return position, sharing.index(sharing[position]), [*map(described, tree_leaves(value(each)))]

    results = [described(leaf) for leaf in tree_leaves(value(node))]
    return repr((node.target, map_arg((node.args, node.kwargs), source), results))


def _watched(node: Node) -> Behaviour:
    """Autocast leaves no trace on a node, so it is tried if the node otherwise fails or gives other types."""
    watcher = _Watcher()
    for autocast in (None, torch.bfloat16, torch.float16):
        try:
            with tracing_on([*map(value, node.all_input_nodes)]):
                # Aliases, so that an in-place change of shape cannot reach the example values.
                aliases = {n: tree_map_only(Tensor, Tensor.detach, value(n)) for n in node.all_input_nodes}
            memory = [memory_ids(alias) for alias in aliases.values()]
            with watcher:
                result = run_on(node, aliases, autocast)
        except Exception as error:  # Any failure means only that nothing is known.
            log.debug("%s fails on example values, with autocast to %s: %s", node.name, autocast, error)
            continue
        if _dtypes(result) == _dtypes(value(node)) or not _dtypes(value(node)):
            writes = tuple(position for position, each in enumerate(memory) if each & watcher.written)
            return Behaviour(writes, frozenset(watcher.ops), autocast)
    log.info("%s cannot be watched, so it is taken to write to all its inputs", node.name)
    layout_changes = frozenset(op for op in watcher.ops if torch.Tag.inplace_view in op.tags)
    return Behaviour(_all_inputs(node), layout_changes or None)


def _of_subgraph_call(node: Node) -> Behaviour:
    """It writes nothing if it has bodies, and they write to none of their inputs."""
    root = node.graph.owning_module
    attributes = [getattr(root, str(n.target), None) for n in node.all_input_nodes if n.op == "get_attr"]
    bodies = [each.graph for each in attributes if isinstance(each, GraphModule)]
    for body in bodies:
        given = memory_ids([*map(value, body.find_nodes(op="placeholder"))])
        if any(given & memory_ids(value(written)) for step in body.nodes for written in written_by(step)):
            return Behaviour(_all_inputs(node), None)
    return Behaviour(() if bodies else _all_inputs(node), None)


def _all_inputs(node: Node) -> tuple[int, ...]:
    return tuple(position for position, each in enumerate(node.all_input_nodes) if memory_ids(value(each)))


def _dtypes(example: Any) -> list[torch.dtype]:
    return [leaf.dtype for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def _unrecorded(example: Tensor) -> Iterator[None]:
    shapes = getattr(maybe_get_fake_mode(example), "shape_env", None)
    with contextlib.ExitStack() as stack:
        if shapes is not None:
            stack.enter_context(shapes.suppress_guards())
            stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        yield


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: set[OpOverload] = set()
        self.written: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema_of(op) is not None and op.namespace != "prim":
            given = by_name(op, args, kwargs)
            if is_composite(op) and not schema_of(op).is_mutable:  # Inference tensors bring these here whole.
                with self:
                    return op.decompose(*args, **kwargs)
            self.written |= memory_ids([given[name] for name in written_arguments(op)])
            self.ops.add(op)
        return op(*args, **kwargs)
