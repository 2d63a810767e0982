"""Remove the sort that a model puts around its grouped products.

Between the sort and its undoing, a model treats each row on its own. Any order of the rows then gives the
same result, so they can stay as they are, if the products take each row's expert instead of offsets.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.graph.behaviour import behaviour_of, memory_ids, written_by
from fx_quant.graph.builder import Builder
from fx_quant.graph.edits import erase_unused, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers.experts import index_of
from fx_quant.graph.nodes import (
    CASTS,
    arguments,
    has_shape,
    is_contiguous,
    is_tensor,
    op_name,
    operand,
    same,
    value,
)

# They work element by element, though torch does not tag them so.
_UNTAGGED = {"masked_fill", "_to_copy", "floor_divide", "clone", "scalar_tensor"}
_FRESH = {"empty_like", "zeros_like", "new_empty", "new_zeros"}
_EXACT = torch.int32, torch.int64, torch.float32, torch.float64


@dataclass(frozen=True)
class _Sort:
    node: Node
    ids: Node
    sorted_ids: list[Node]
    orders: list[Node]
    counting: list[Node]  # From the ids to the offsets.


def unsort(offsets: Node, products: Mapping[Node, Node], effects: Effects) -> Node | None:
    """Put the rows of `products` back in the model's first order, and return each row's expert.

    `products` maps each to its input, and they must all be replaced. None means that nothing was changed.
    """
    sort = _sort_behind(offsets, len(value(offsets)))
    if sort is None or not _can_count_once(sort, list(products), effects):
        return None
    rows = _Rows(sort, products, effects)
    if not rows.are_independent():
        return None
    build = Builder(sort.node)
    # Copies, since the model may write to any of these.
    experts = build.call("clone" if value(sort.ids).dtype in _EXACT else "long", sort.ids)
    for node in sort.sorted_ids:
        replace(node, build.call("clone", sort.ids))
    for node in rows.undoings:
        _skip_undoing(node)
    for node in (user for each in rows.inverses for user in list(each.users) if index_of(user)):
        replace(node, Builder(node).call("clone", operand(node)))
    for order in sort.orders:
        _skip_gathers(order, effects)
        replace(order, build.arange(build.size(sort.ids, 0)))
    erase_unused([sort.node])
    return experts


def _sort_behind(offsets: Node, count: int) -> _Sort | None:
    """The sort of the ids whose running counts `offsets` are."""
    totals, counting = _before_exact_casts(offsets)
    if op_name(totals) != "cumsum" or value(totals).dtype not in _EXACT:
        return None
    counts, casts = _before_exact_casts(operand(totals))
    if op_name(counts) != "histc" or count < 2:
        return None
    counted, *bins = arguments(counts, "input", "bins", "min", "max")
    ids, more_casts = _before_exact_casts(counted)
    if bins != [count, 0, count - 1] or value(ids).dim() != 1 or value(ids).is_floating_point():
        return None
    counting += [totals, *casts, counts, *more_casts]
    if op_name(ids) == "getitem" and op_name(operand(ids)) == "sort" and ids.args[1] == 0:
        sorts, ids = [operand(ids)], operand(operand(ids))
    else:
        sorts = [user for user in ids.users if op_name(user) in ("sort", "argsort")]
    if len(sorts) != 1 or any(arguments(sorts[0], "input", "dim", "descending")[2:]):
        return None
    (node,) = sorts
    if op_name(node) == "argsort":
        return _Sort(node, ids, [], [node], counting)
    if not all(op_name(item) == "getitem" for item in node.users):
        return None
    sorted_ids, orders = ([item for item in node.users if item.args[1] == index] for index in (0, 1))
    return _Sort(node, ids, sorted_ids, orders, counting)


def _before_exact_casts(node: Node) -> tuple[Node, list[Node]]:
    casts = []
    while op_name(node) in CASTS | {"int", "long"} and value(node).dtype in _EXACT:
        casts.append(node)
        node = operand(node)
    return node, casts


def _can_count_once(sort: _Sort, products: list[Node], effects: Effects) -> bool:
    """Whether nothing changes the ids before they are both sorted and counted, or the counts after that."""
    steps = sorted(sort.counting)
    counted = next(step for step in steps if op_name(step) == "histc")
    earlier = [sort.ids, *sort.sorted_ids, *(step for step in steps if step < counted)]
    return (
        sort.node < min(products)
        and effects.can_move(earlier, min(sort.node, steps[0]), max(sort.node, counted))
        and not any(effects.is_written(step) for step in steps if not step < counted)
    )


class _Rows:
    """Follows the tensors whose first axis is in sorted order."""

    def __init__(self, sort: _Sort, products: Mapping[Node, Node], effects: Effects) -> None:
        self._sort, self._products, self._effects = sort, products, effects
        self._sorted = {*sort.sorted_ids, *sort.orders}
        self.undoings: list[Node] = []  # They write each row back to where it came from.
        self.inverses: list[Node] = []  # For each row of the first order, its place in the sorted one.

    def are_independent(self) -> bool:
        pending = {user for node in self._sorted for user in node.users}
        while pending:
            pending.remove(node := min(pending))
            if not self._follow(node):
                return False
            pending.update(node.users if node in self._sorted else ())
        lookups = [(user, inverse) for inverse in self.inverses for user in inverse.users]
        return self._sorted.issuperset(self._products) and all(
            op_name(user) == "setitem" or self._is_looked_up(user, inverse) for user, inverse in lookups
        )

    def _follow(self, node: Node) -> bool:
        if op_name(node) in _FRESH | {"size", "numel"} or (
            op_name(node) == "histc" and node in self._sort.counting
        ):
            return True
        picked = index_of(node)
        if picked and picked[1] in self.inverses:
            return True
        if node in self._products:
            stays_sorted = self._products[node] in self._sorted
        elif picked:
            stays_sorted = picked[0] not in self._sorted
        else:
            stays_sorted = self._is_view_of_rows(node) or self._is_pointwise(node)
        if stays_sorted:
            self._sorted.add(node)
        return stays_sorted or self._is_undoing(node) or self._adds_rows(node)

    def _is_looked_up(self, user: Node, inverse: Node) -> bool:
        picked = index_of(user)
        return picked is not None and picked[0] in self._sorted and picked[1] is inverse

    def _is_pointwise(self, node: Node) -> bool:
        ops, result = behaviour_of(node).ops, value(node)
        if ops is None or not isinstance(result, Tensor) or not self._sorted.issuperset(written_by(node)):
            return False
        names = {str(op).split(".")[1].removesuffix("_") for op in ops if torch.Tag.pointwise not in op.tags}
        tensors = [each for each in node.all_input_nodes if is_tensor(each)]
        return (
            bool(ops)
            and names <= _UNTAGGED
            and all(
                value(each).dim() == result.dim() and same(value(each).shape[:1], result.shape[:1])
                if each in self._sorted
                else value(each).dim() < result.dim() or same(value(each).shape[:1], [1])
                for each in tensors
            )
        )

    def _is_view_of_rows(self, node: Node) -> bool:
        """Whether each row of its results lies within the same row of its operand."""
        if node.op == "output" or behaviour_of(node).writes or operand(node) not in self._sorted:
            return False
        source, views = value(operand(node)), tree_leaves(value(node))
        if not isinstance(source, Tensor):
            return op_name(node) == "getitem"  # One of several views.
        ops = behaviour_of(node).ops
        if ops is None or not all(op.is_view for op in ops) or not all(isinstance(v, Tensor) for v in views):
            return False
        first_row_end = _last_offset(source)
        return statically_known_true(first_row_end - source.storage_offset() < source.stride(0)) and all(
            memory_ids(view) == memory_ids(source)
            and view.dim() > 0
            and view.dtype == source.dtype
            and same([view.shape[0], view.stride(0)], [source.shape[0], source.stride(0)])
            and statically_known_true(view.storage_offset() >= source.storage_offset())
            and statically_known_true(_last_offset(view) <= first_row_end)
            for view in views
        )

    def _is_undoing(self, node: Node) -> bool:
        """``fresh[order] = rows``, where the rows are sorted, or count from zero to invert the order."""
        fresh, order, rows = _written_rows(node)
        if order not in self._sort.orders or op_name(fresh) not in _FRESH or self._effects.is_written(order):
            return False
        if not has_shape(rows, value(fresh).shape) or value(rows).dtype != value(fresh).dtype:
            return False
        if min(fresh.users) is not node or not is_contiguous(fresh):
            return False
        if rows in self._sorted:
            self.undoings.append(node)
        elif op_name(node) == "setitem" and _counts_from_zero(rows) and not self._effects.is_written(rows):
            self.inverses.append(fresh)
            return sum(op_name(user) == "setitem" for user in fresh.users) == 1
        return rows in self._sorted

    def _adds_rows(self, node: Node) -> bool:
        if op_name(node) not in ("index_add", "index_add_"):
            return False
        total, axis, indices, rows = arguments(node, "input", "dim", "index", "source")
        return axis == 0 and total not in self._sorted and self._sorted.issuperset([indices, rows])


def _last_offset(tensor: Tensor) -> Any:
    """That of the last element of its first row."""
    steps = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
    return tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)


def _written_rows(node: Node) -> tuple[Any, Any, Any]:
    """The tensor, the indices and the rows, if `node` writes rows to a tensor."""
    if op_name(node) == "setitem":
        return node.args[0], node.args[1], node.args[2]
    tensor, axis, indices, rows = arguments(node, "input", "dim", "index", "source")
    return (
        (tensor, indices, rows)
        if op_name(node) in ("index_copy", "index_copy_") and axis == 0
        else (None,) * 3
    )


def _counts_from_zero(node: Node) -> bool:
    return op_name(node) == "arange" and len(node.args) == 1 and node.kwargs.keys() <= {"device", "dtype"}


def _skip_undoing(node: Node) -> None:
    fresh, _, rows = _written_rows(node)
    copy = Builder(node).call("clone", rows, memory_format=torch.contiguous_format)
    if op_name(node) == "index_copy":
        replace(node, copy)
    else:
        node.replace_all_uses_with(copy)
        fresh.replace_all_uses_with(copy, lambda user: user is not node)
        copy.meta["example_value"] = value(fresh)
    erase_unused([node, fresh])


def _skip_gathers(order: Node, effects: Effects) -> None:
    """With `order` counting from zero, ``x[order // k]`` only repeats rows."""
    quotients = {user: k for user in order.users if (k := _divisor(user, order))}
    for indices, repeats in {order: 1, **quotients}.items():
        for node in list(indices.users):
            picked = index_of(node)
            if picked and not any(map(effects.is_written, (order, indices))):
                tensor = picked[0]
                if same([value(tensor).shape[0] * repeats], value(order).shape):
                    replace(node, Builder(node).call("repeat_interleave", tensor, repeats, 0))
    erase_unused(list(quotients))


def _divisor(node: Node, order: Node) -> int | None:
    is_floor = op_name(node) in ("floordiv", "floor_divide") or (
        op_name(node) == "div" and node.kwargs.get("rounding_mode") == "floor"
    )
    if not is_floor or len(node.args) != 2 or node.args[0] is not order:
        return None
    return node.args[1] if type(node.args[1]) is int and node.args[1] > 0 else None
