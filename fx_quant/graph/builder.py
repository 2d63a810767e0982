"""Adding nodes to a graph, each with a correct example value."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.operators import enable_python_dispatcher
from fx_quant._base.torch_api.tensors import maybe_get_fake_mode, tree_leaves
from fx_quant.graph.nodes import TRACED_BY_A_PASS, value
from fx_quant.numerics.quantization import SEEDS
from fx_quant.ops.arguments import by_name
from fx_quant.ops.table import OPS

_PROVENANCE = ("nn_module_stack", "source_fn_stack", "stack_trace")


class Builder:
    """Adds nodes in front of `anchor`."""

    def __init__(self, anchor: Node) -> None:
        self._anchor = anchor

    def call(self, target: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Node:
        """Call a function or an op, or the method named `target`."""
        node = self.untraced(target, *args)
        node.kwargs = kwargs
        retrace(node)
        if target in OPS:
            node.args, node.kwargs = tuple(by_name(target, args, kwargs).values()), {}
        return node

    def unpack(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Node]:
        """Call a function that returns a tuple, and give a node for each element."""
        node = self.call(target, *args, **kwargs)
        return [self.call(operator.getitem, node, index) for index in range(len(value(node)))]

    def linear(self, x: Node, weight: Node, bias: Node | None) -> Node:
        """`F.linear`, with the anchor's dtype, which may come from autocast, and its need of a gradient."""
        node, like = self.untraced(F.linear, x, weight, bias), value(self._anchor)
        with tracing_on(like):
            example = value(x).new_empty((*value(x).shape[:-1], len(value(weight))), dtype=like.dtype)
            node.meta["example_value"] = example.requires_grad_(like.requires_grad)
        return node

    def laid_out_like(self, tensor: Node, like: Tensor) -> Node:
        """`tensor`, with its axes in memory in the order of those of `like`."""
        order = list(like.dim_order())
        laid_out = self.call("contiguous", self.call("permute", tensor, order))
        return self.call("permute", laid_out, [order.index(axis) for axis in range(like.dim())])

    def size(self, tensor: Node, axis: int) -> Node | int:
        length = value(tensor).shape[axis]
        return length if isinstance(length, int) else self.call("size", tensor, axis)

    def arange(self, length: Node | int) -> Node:
        return self._integers(value(length) if isinstance(length, Node) else length, torch.arange, length)

    def seed(self) -> Node:
        """A fresh random seed on every call, from torch's generator for the anchor's device."""
        return self._integers(1, torch.randint, SEEDS, (1,))

    def _integers(self, count: Any, factory: Callable[..., Tensor], *args: Any) -> Node:
        node, like = self.untraced(factory, *args), tree_leaves(value(self._anchor))[0]
        node.kwargs = {"device": like.device}
        with tracing_on(like):
            node.meta["example_value"] = like.new_empty(count, dtype=torch.int64)
        return node

    def constant(self, name: str, tensor: Tensor) -> Node:
        graph, like = self._anchor.graph, value(self._anchor)
        assert graph.owning_module is not None
        graph.owning_module.register_buffer(name, tensor)
        with graph.inserting_before(self._anchor), tracing_on(like):
            node = graph.get_attr(name)
            node.meta["example_value"] = like.new_empty(
                tensor.shape, dtype=tensor.dtype, device=tensor.device
            )
        return node

    def untraced(self, target: Callable[..., Any] | str, *args: Any) -> Node:
        """A call that still needs its example value."""
        graph = self._anchor.graph
        with graph.inserting_before(self._anchor):
            node = graph.create_node(
                "call_method" if isinstance(target, str) else "call_function", target, args
            )
        node.meta.update({key: self._anchor.meta[key] for key in _PROVENANCE if key in self._anchor.meta})
        node.meta[TRACED_BY_A_PASS] = True
        return node


def evaluate(node: Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def retrace(node: Node) -> None:
    """Compute the node's example value from those of its inputs."""
    args, kwargs = map_arg((node.args, node.kwargs), value)
    with tracing_on((args, kwargs)), torch.no_grad():
        node.meta["example_value"] = evaluate(node, args, kwargs)


@contextlib.contextmanager
def tracing_on(examples: Any) -> Iterator[None]:
    """Compute on example values, in the mode that made them: Dynamo gives a backend another."""
    mode = next(filter(None, map(maybe_get_fake_mode, tree_leaves(examples))), None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        if mode is not None:
            stack.enter_context(mode)
            stack.enter_context(enable_python_dispatcher())  # Some ops take symbolic sizes only through it.
            stack.enter_context(dynamo.tracing_in(mode))
        yield


def fill_in_values(graph: Graph) -> None:
    """Give an example value to nodes that a user's pass added without one."""
    for node in graph.nodes:
        inputs = [value(source) for source in node.all_input_nodes]
        lacks_value = node.op in ("call_function", "call_method") and "example_value" not in node.meta
        if lacks_value and node.users and inputs and all(known is not None for known in inputs):
            retrace(node)
            if isinstance(value(node), Tensor) and value(node).is_floating_point():
                needs_grad = any(getattr(known, "requires_grad", False) for known in inputs)
                node.meta["example_value"] = value(node).detach().requires_grad_(needs_grad)
