"""In-place writes and mode switches. A Dynamo graph has both, so nodes cannot be moved freely."""

import bisect
import inspect
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_quant._base.torch_api.operators import HigherOrderOperator, schema_of
from fx_quant._base.torch_api.tensors import FakeTensor, is_view, storage_id, version_of
from fx_quant.graph.nodes import op_name, operand, value

_MODE_SWITCHES = {
    "_set_grad_enabled",
    "_enter_autocast",
    "_exit_autocast",
    "_enter_inference_mode",
    "_exit_inference_mode",
    "set_autocast_enabled",
}
_AUGMENTED = {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "setitem"}


class Effects:
    def __init__(self, graph: Graph) -> None:
        self._switches = [node for node in graph.nodes if op_name(node) in _MODE_SWITCHES]
        # Making such an input's example value counts as a write.
        self._set_once = set(map(storage, filter(_is_set_in_a_buffer, graph.find_nodes(op="placeholder"))))
        self._writers: dict[int | None, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            suspects = filter(self.has_been_written, node.all_input_nodes)
            for written in suspects if _is_opaque(node) else written_operands(node):
                self._writers[storage(written)].append(node)
        self._writers.pop(None, None)

    def is_written(self, tensor: Node) -> bool:
        """Whether anything in the graph writes to `tensor`, or to an alias of it."""
        return storage(tensor) in self._writers

    def has_been_written(self, node: Node) -> bool:
        """Whether tracing moved the tensor's version counter, which a composite op may also do."""
        tensor, start = value(node), int(storage(node) in self._set_once)
        return isinstance(tensor, Tensor) and (version_of(tensor) or 0) > start

    def can_move(self, reads: list[Any], start: Node, end: Node) -> bool:
        """Whether an op on `reads` gives the same result at `start` as at `end`."""
        if bisect.bisect(self._switches, start) != bisect.bisect(self._switches, end):
            return False
        tensors = [read for read in reads if isinstance(read, Node)]
        return not any(start < writer < end for t in tensors for writer in self._writers.get(storage(t), ()))


def storage(node: Node) -> int | None:
    """An id that the aliases of a tensor share."""
    tensor = value(node)
    if not isinstance(tensor, FakeTensor) or tensor.layout != torch.strided:
        return None
    return storage_id(tensor)


def _is_set_in_a_buffer(placeholder: Node) -> bool:
    """Whether the input is part of a larger storage, without being a view of a tensor."""
    tensor = value(placeholder)
    if storage(placeholder) is None or is_view(tensor):
        return False
    return statically_known_true(tensor.numel() * tensor.itemsize < tensor.untyped_storage().nbytes())


def _is_opaque(node: Node) -> bool:
    """Whether it is a call that may write to its inputs without saying so."""
    if not node.op.startswith("call") or (op_name(node) and not isinstance(node.target, HigherOrderOperator)):
        return False
    schema = schema_of(node.target)
    return schema is None or schema.is_mutable


def written_operands(node: Node) -> list[Node]:
    """What one of torch's ops writes to."""
    written: list[Node] = []
    map_arg(node.kwargs.get("out"), written.append)
    if op_name(node) and _is_in_place(node, op_name(node)):
        map_arg(operand(node), written.append)
    return written


def _is_in_place(node: Node, name: str) -> bool:
    if name.strip("_") in _AUGMENTED:
        return True
    if name.endswith("_") and not name.endswith("__"):
        return node.target not in (operator.and_, operator.or_, operator.not_)
    if inspect.isfunction(node.target) and "inplace" in node.target.__code__.co_varnames:
        return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))
    return False
