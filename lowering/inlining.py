"""The pointwise work that a template takes in: before it, as it reads its inputs, or after it."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from fx_quant import ops
from fx_quant._base.torch_api.inductor import V, ir
from fx_quant.lowering.operands import Side
from fx_quant.ops.table import OPS

# Pointwise ops that do not care where in the tensor an element lies, and so can be inlined.
_INLINABLE_OPS = frozenset(
    "load constant identity to_dtype add sub mul truediv neg abs square reciprocal pow fma sqrt rsqrt exp "  # noqa: SIM905
    "expm1 log log1p sin cos tanh erf sigmoid relu maximum minimum where lt le gt ge eq ne isnan isinf "
    "logical_and logical_or logical_not bitwise_and bitwise_or floor ceil round sign".split()
)
# A concatenation as pointwise work. Its loads are not vectorized, so it suits only a small input.
CONCATENATION = frozenset(["masked", "index_expr"])

_aten = torch.ops.aten
_VIEWS = _aten.reshape.default, _aten.split_with_sizes.default, _aten.slice.Tensor, operator.getitem


class Input:
    """An input that a kernel reads row by row: any view of any buffers, with any pointwise work on them."""

    def __init__(self, tensor: ir.TensorBox, also_inlines: frozenset[str] = frozenset()) -> None:
        if not (_INLINABLE_OPS | also_inlines).issuperset(_inspect(tensor).used_ops):
            tensor = ir.ExternKernel.realize_input(tensor)  # type: ignore[assignment]
        self.size = tensor.get_size()
        self.load = tensor.make_loader()
        self.buffer_names = list(_inspect(tensor).read_buffers)


class Joined:
    """Inputs side by side, which a kernel reads as one row. Each may have an activation."""

    def __init__(self, tensors: Sequence[ir.TensorBox], activations: Sequence[str | None]) -> None:
        self.activations = activations
        self.parts = [Input(tensor) for tensor in tensors]
        widths = (V.graph.sizevars.guard_int(part.size[-1]) for part in self.parts)
        self.edges = [0, *itertools.accumulate(widths)]
        self.buffer_names = [name for part in self.parts for name in part.buffer_names]
        self.get_device = tensors[0].get_device

    def get_size(self) -> list[Any]:
        return [*self.parts[0].size[:-1], sympy.Integer(self.edges[-1])]


class Stored:
    """Codes and their scales, which a kernel decodes as it reads them."""

    def __init__(self, data: ir.TensorBox, scale: ir.TensorBox, side: Side) -> None:
        self.data, self.scale, self.side, self.get_device = data, scale, side, data.get_device

    def get_size(self) -> list[Any]:
        return [*self.data.get_size()[:-1], sympy.Integer(self.side.width)]


def buffers_of(operands: Iterable[Input | Joined]) -> dict[str, ir.IRNode]:
    """What the operands read, with layouts fixed so that a template can index them."""
    names = dict.fromkeys(name for operand in operands for name in operand.buffer_names)
    buffers: list[Any] = [V.graph.get_buffer(name) for name in names]
    for buffer in buffers:
        if isinstance(buffer, ir.ComputedBuffer):
            buffer.decide_layout()
        buffer.freeze_layout()
    return {f"IN{index}": buffer for index, buffer in enumerate(buffers)}


def _inspect(tensor: ir.IRNode) -> Any:
    device, dtype, size = tensor.get_device_or_error(), tensor.get_dtype(), tensor.get_size()
    return ir.Pointwise(
        device=device, dtype=dtype, inner_fn=tensor.make_loader(), ranges=size
    ).inner_fn_opcount()


def inline_concatenations(graph: Graph) -> None:
    """Merged linears' gradients are concatenated only to be quantized. No pass sees a backward graph."""
    for whole in graph.find_nodes(op="call_function", target=_aten.cat.default):
        parts: Any = whole.args[0]
        if len(whole.users) != 1 or whole.args[1:] not in ((-1,), (whole.meta["val"].dim() - 1,)):
            continue
        [user] = whole.users
        if user.target is ops.quantize and not user.kwargs:
            user.target, user.args = ops.quantize_joined, (list(parts), None, None, *user.args[1:])
            graph.erase_node(whole)
        elif user.target is ops.quantize_both and len(parts) == 2:
            whole.target, whole.args = ops.side_by_side, (parts,)


def side_by_side(parts: Sequence[ir.TensorBox]) -> ir.TensorBox:
    """One kernel then writes both halves. As pointwise work, each would read their inputs again."""
    return ir.TensorBox(ir.ConcatKernel.create(parts, len(parts[0].get_size()) - 1))


def has_epilogue(node: Node) -> bool:
    """Whether pointwise work follows that would otherwise be a kernel of its own."""
    chain = [node]
    for step in chain:
        for user in step.users:
            tags = getattr(user.target, "tags", ())
            if step is not node and (torch.Tag.reduction in tags or _inlines_input(user)):
                return False  # That kernel inlines the work.
            if _is_pointwise(user) and user not in chain:
                chain.append(user)
    return len(chain) > 1


def is_read_inline(node: Node) -> bool:
    """Whether pointwise work on this result would take no kernel of its own."""
    chain = [node]
    for step in chain:
        for user in step.users:
            if _inlines_input(user):
                continue
            if not (_is_pointwise(user) or user.target in _VIEWS):
                return False
            if user not in chain:
                chain.append(user)
    return True


def _is_pointwise(node: Node) -> bool:
    is_cast = node.target is torch.ops.prims.convert_element_type.default
    return is_cast or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _inlines_input(node: Node) -> bool:
    return node.target in OPS and OPS[node.target].inlines_input
