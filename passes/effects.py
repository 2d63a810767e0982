"""In-place writes and mode switches. A Dynamo graph has both, so nodes cannot be moved freely."""

import bisect
import inspect
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx import Graph, Node, map_arg

from fx_quant.passes.nodes import op_name, operand, value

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
        self._writers: dict[int | None, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for written in written_operands(node):
                self._writers[storage(written)].append(node)
        self._writers.pop(None, None)

    def is_written(self, tensor: Node) -> bool:
        """Whether anything in the graph writes to `tensor`, or to an alias of it."""
        return storage(tensor) in self._writers

    def can_move(self, reads: list[Any], start: Node, end: Node) -> bool:
        """Whether an op on `reads` gives the same result at `start` as at `end`."""
        if bisect.bisect(self._switches, start) != bisect.bisect(self._switches, end):
            return False
        tensors = [read for read in reads if isinstance(read, Node)]
        return not any(start < writer < end for t in tensors for writer in self._writers.get(storage(t), ()))


def storage(node: Node) -> int | None:
    """An id that the aliases of a tensor share."""
    tensor = value(node)
    if not isinstance(tensor, torch._subclasses.FakeTensor) or tensor.layout != torch.strided:
        return None
    return tensor.untyped_storage()._cdata


def has_been_written(node: Node) -> bool:
    """Whether tracing moved the tensor's version counter, which a composite op may also do."""
    tensor = value(node)
    return isinstance(tensor, Tensor) and not tensor.is_inference() and tensor._version > 0


def written_operands(node: Node) -> list[Node]:
    if node.op in ("placeholder", "get_attr", "output"):
        return []
    name = op_name(node)
    if not name or isinstance(node.target, HigherOrderOperator):
        schema = getattr(node.target, "_schema", None)
        is_pure = schema is not None and not schema.is_mutable
        return [] if is_pure else list(filter(has_been_written, node.all_input_nodes))
    written: list[Node] = []
    map_arg(node.kwargs.get("out"), written.append)
    if _is_in_place(node, name):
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
