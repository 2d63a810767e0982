"""Strides: ops that change them in place, and ops that depend on them."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fx_quant._base.torch_api.operators import schema_of
from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.graph.behaviour import behaviour_of, memory_ids, run_on, written_by
from fx_quant.graph.builder import tracing_on
from fx_quant.graph.effects import are_aliases
from fx_quant.graph.nodes import op_name, operand, same, value
from fx_quant.ops.table import OPS


def settle_layouts(graph: Graph) -> str | None:
    """Turn ops such as `transpose_` into views, so that each node has one shape and one set of strides.

    Returns the name of an op for which that cannot be done.
    """
    # Assigning to `.data` is `set_`, and Dynamo traces it only if the shape stays the same.
    changes = [node for node in graph.nodes if behaviour_of(node).changes_layout and op_name(node) != "set_"]
    # Dynamo's example value is the very tensor that was changed, so it shows only its last layout.
    changed = {id(value(source)) for change in changes for source in written_by(change)}
    holders = [node for node in graph.nodes if changed & set(map(id, tree_leaves(value(node))))]
    if not changes:
        return None
    for change in changes:
        has_view = op_name(change).endswith("_") and hasattr(Tensor, view := op_name(change)[:-1])
        if (
            not has_view
            or view.startswith("resize")
            or any(behaviour_of(each).ops is None or not each.all_input_nodes for each in holders)
        ):
            return op_name(change) or str(change.target)
    for change in changes:
        for earlier in (each for each in holders if each < change and value(each) is value(change)):
            earlier.replace_all_uses_with(change, lambda user: user > change)  # noqa: B023
        change.op, change.target = "call_method", op_name(change)[:-1]
    for node in holders:
        _recompute(node)
    return None


def _recompute(node: Node) -> None:
    old, inputs = value(node), [*map(value, node.all_input_nodes)]
    new = run_on(node, {}, behaviour_of(node).autocast)
    if isinstance(new, Tensor):
        with tracing_on(old):
            if not memory_ids(new) & memory_ids(inputs):  # The old memory is what its views are known by.
                new = old.as_strided(new.shape, new.stride(), new.storage_offset())
            flows = torch.is_grad_enabled() and op_name(node) != "detach" and new.is_floating_point()
            needs_gradient = flows and any(getattr(x, "requires_grad", False) for x in tree_leaves(inputs))
            new = new.detach().requires_grad_(needs_gradient or old.requires_grad)
    node.meta["example_value"] = new


def accept_strides_of(node: Node, strided: Tensor) -> bool:
    """Make the users of `node` accept a tensor laid out as `strided`. False if one needs its very layout."""
    examples: dict[Node, Any] = {node: strided}
    pending, views = set(node.users), []
    while pending:
        user = min(pending)
        pending.remove(user)
        if user.target in OPS:
            continue
        if user.op == "output" or not _reads_values_only(user):
            return False
        if (
            memory_ids(value(user))
            and not are_aliases(user, node)
            and not any(op.is_view for op in behaviour_of(user).ops or ())
        ):
            continue  # It computes new values, which any strides will do for.
        if op_name(user) in ("view", "view_as") and value(user).dtype == value(operand(user)).dtype:
            # As a reshape it takes any strides. It may then be a copy, but only a view can be in the way.
            views.append(user)
            with tracing_on(strided):
                result = examples.get(operand(user), value(operand(user))).reshape(value(user).shape)
        else:
            try:
                result = run_on(user, examples, behaviour_of(user).autocast)
            except Exception:  # The user does not take these strides.
                return False
        if not memory_ids(result) and not _are_equal(result, value(user)):
            return False  # It reads a stride or an offset.
        if are_aliases(user, node) or memory_ids(result) & memory_ids(strided):
            examples[user] = result
            pending.update(user.users)
    for view in views:
        arguments = [*view.args, *view.kwargs.values()]
        view.op, view.target = "call_method", op_name(view).replace("view", "reshape")
        view.args, view.kwargs = tuple(arguments), {}
    return True


def _reads_values_only(node: Node) -> bool:
    """Someone else's kernel may assume a layout, and `as_strided` and its kin address memory directly."""
    ops = behaviour_of(node).ops
    return ops is not None and all(
        op.namespace in ("aten", "prims")
        and all(each.name != "storage_offset" for each in schema_of(op).arguments)
        for op in ops
    )


def _are_equal(first: Any, second: Any) -> bool:
    first, second = tree_leaves(first), tree_leaves(second)
    return all(isinstance(each, int | torch.SymInt) for each in (*first, *second)) and same(first, second)
