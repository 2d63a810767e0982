"""Merge the products of linears that share an input, such as Q, K and V, into one."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_dead, move_before, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.layouts import accept_strides_of
from fx_quant.graph.nodes import TRACED_BY_A_PASS, calls_to, named_arguments, op_name, operand, value
from fx_quant.graph.weights import JOINED, STORED, Weights, needs_gradients
from fx_quant.numerics.spec import ROWWISE

# Attention kernels need each slice of the merged result to start at a multiple of 16 bytes.
_ALIGNMENT = 8
# Kernels assume that each weight has the same alignment.
_BYTE_ALIGNMENT = 16


# The arguments of `scaled_mm` in which siblings differ.
_OWN = "weight_data", "weight_scale", "bias"
_OWN_FOR_GRADIENTS = "weight", "transposed_data", "transposed_scale"


def merge_siblings(gm: GraphModule, ctx: PassContext) -> None:
    """Each sibling's weight keeps its own scales."""
    weights, effects = Weights(gm.graph), Effects(gm.graph)
    families: dict[object, list[Node]] = defaultdict(list)
    differentiated = _differentiated(gm)
    for node in calls_to(gm, ops.scaled_mm):
        # Merged, a weight that should have no gradient would get zeros, and an optimizer would decay it.
        if _can_merge(node, weights) and (node in differentiated or _encoding_if_trained(node) is None):
            gemm = named_arguments(node)
            data, scale, _ = map(gemm.pop, _OWN)
            gemm |= {name: gemm[name] is None for name in _OWN_FOR_GRADIENTS}
            shared = (each if isinstance(each, Node) else str(each) for each in gemm.values())
            kind = value(data).dtype, value(scale).dtype, STORED in data.meta, str(_encoding_if_trained(node))
            family = families[*shared, *kind]
            if not family or effects.can_move([gemm["x_data"]], family[0], node):
                family.append(node)
    for siblings in families.values():
        if len(siblings) > 1:
            _merge(siblings, effects)


def _differentiated(gm: GraphModule) -> set[Node]:
    """The nodes that a gradient can reach from the graph's results."""
    found: set[Node] = set()
    for node in reversed(gm.graph.nodes):
        values = tree_leaves(node.meta.get("example_value"))
        has_gradient = node.meta.get(TRACED_BY_A_PASS) or any(
            getattr(each, "requires_grad", False) for each in values
        )
        if node.op == "output" or (has_gradient and not found.isdisjoint(node.users)):
            found.add(node)
    return found


def _can_merge(node: Node, weights: Weights) -> bool:
    data, scale, bias = (named_arguments(node)[name] for name in _OWN)
    return (
        (not needs_gradients(node) or _is_frozen(node, weights) or _encoding_if_trained(node) is not None)
        and len(data.users) == 1  # A weight that is used again keeps its one copy.
        and len(value(data)) % _ALIGNMENT == 0
        and all(weights.is_constant(part) for part in (data, scale, bias) if isinstance(part, Node))
        and (STORED not in data.meta or _can_share_a_buffer(data))
    )


def _is_frozen(node: Node, weights: Weights) -> bool:
    """Whether training would read only cached tensors."""
    given = named_arguments(node)
    parts = [given[name] for name in _OWN if given[name] is not None]
    is_cached = given["weight"] is None or given["transposed_data"] is not None
    return is_cached and not any(
        value(each).requires_grad for part in parts for each in weights.sources(part)
    )


def _encoding_if_trained(node: Node) -> dict[str, Any] | None:
    """How a trained weight is quantized, if its rows would get the same codes among its siblings'."""
    given = named_arguments(node)
    weight, data = given["weight"], given["weight_data"]
    if given["transposed_data"] is None or not value(weight).requires_grad or op_name(data) != "getitem":
        return None
    encoding = named_arguments(operand(data)) if operand(data).target is ops.quantize else {}
    is_by_row = encoding.pop("x", None) is weight and (encoding["tile"] or ROWWISE)[0] == 1
    return encoding if is_by_row and not any(isinstance(each, Node) for each in encoding.values()) else None


def _can_share_a_buffer(part: Node) -> bool:
    return STORED in part.meta and part.op == "placeholder" and value(part).nbytes % _BYTE_ALIGNMENT == 0


def _merge(siblings: list[Node], effects: Effects) -> None:
    first, gemms = siblings[0], [named_arguments(node) for node in siblings]
    build = Builder(first)

    def concatenate(parts: list[Any], *axis: int) -> Node:
        for part in parts:
            move_before(part, first)
        # Autocast is off, as it will be when this is hoisted. On a CPU it would reject FP8.
        with torch.autocast(value(first).device.type, enabled=False):
            whole = build.call(torch.cat, parts, *axis)
        whole.meta[JOINED] = all(map(_can_share_a_buffer, parts))
        return whole

    lengths = [len(value(gemm["weight_data"])) for gemm in gemms]
    scales, tile = [gemm["weight_scale"] for gemm in gemms], gemms[0]["weight_tile"]
    if encoding := _encoding_if_trained(first):
        # With its axis spelled like the one below, it would be shared with the backward pass, and saved.
        joined = concatenate([gemm["weight"] for gemm in gemms], -2)
        data, scale = build.unpack(ops.quantize, joined, **encoding)
    else:
        data = concatenate([gemm["weight_data"] for gemm in gemms])
        if tile and (not tile[0] or any(length % tile[0] for length in lengths[:-1])):
            # A tile would span two siblings, so each row gets a copy of its own tile's scales.
            for index, (node, length) in enumerate(zip(siblings, lengths, strict=True)):
                repeated = Builder(node).call("repeat_interleave", scales[index], tile[0] or length, 0)
                scales[index] = Builder(node).call("narrow", repeated, 0, 0, length)
            tile = (1, tile[1])
        scale = concatenate(scales)
    bias = next((gemm["bias"] for gemm in gemms if gemm["bias"]), None)
    if bias is not None:
        move_before(bias, first)
        pairs = zip(gemms, lengths, strict=True)
        bias = concatenate([gemm["bias"] or build.call("new_zeros", bias, length) for gemm, length in pairs])
    whole: dict[str, Any] = gemms[0] | {
        "weight_data": data,
        "weight_scale": scale,
        "weight_tile": tile,
        "bias": bias,
    }
    if whole["weight"] is not None:
        transposing = named_arguments(operand(whole["transposed_data"])) | {
            "x": concatenate([gemm["weight"] for gemm in gemms])
        }
        whole["transposed_data"], whole["transposed_scale"] = build.unpack(
            ops.quantize_transposed, **transposing
        )
        whole["weight"] = transposing["x"]  # The forward pass does not read it.
    merged = build.call(ops.scaled_mm, **whole)
    # The gradient of a split is one concatenation, where that of each slice would be as wide as the whole.
    parts = build.unpack(torch.split, merged, lengths, -1) if needs_gradients(first) else []

    start = 0
    for index, (node, length) in enumerate(zip(siblings, lengths, strict=True)):
        part = parts[index] if parts else Builder(node).call("narrow", merged, -1, start, length)
        if effects.is_written(node) or not accept_strides_of(node, value(part)):
            part = Builder(node).call("clone", part, memory_format=torch.contiguous_format)
        replace(node, part)
        start += length
    erase_dead(
        [gemm[name] for gemm in gemms for name in (*_OWN, *_OWN_FOR_GRADIENTS) if gemm[name] is not None]
    )
