"""Merge the products of linears that share an input, such as Q, K and V, into one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.passes.context import PassContext
from fx_quant.passes.edits import Builder, move_before, replace
from fx_quant.passes.effects import Effects, storage
from fx_quant.passes.nodes import VIEWS, op_name, value
from fx_quant.passes.weights import JOINED, STORED, Weights

# Attention kernels need each slice of the merged result to start at a multiple of 16 bytes.
_ALIGNMENT = 8
# Kernels take it that a weight starts at such a multiple too.
_BYTE_ALIGNMENT = 16


class Gemm(NamedTuple):
    """The arguments of a `scaled_mm` node."""

    x_data: Node
    x_scale: Node | None
    weight_data: Node
    weight_scale: Node
    bias: Node | None
    out_dtype: torch.dtype
    fast_accum: bool = True
    x_format: str | None = None
    x_tile: Sequence[int] | None = None
    weight_format: str | None = None
    weight_tile: Sequence[int] | None = None
    x: Node | None = None
    weight: Node | None = None
    backward: str = "{}"
    transposed_data: Node | None = None
    transposed_scale: Node | None = None

    @classmethod
    def of(cls, node: Any) -> "Gemm":
        return cls(*node.args, **node.kwargs)


def merge_siblings(gm: GraphModule, ctx: PassContext) -> None:
    """Concatenate frozen weights after they are quantized, so each sibling keeps its own scales."""
    weights, effects = Weights(gm.graph), Effects(gm.graph)
    families: dict[object, list[Node]] = defaultdict(list)
    for node in sorted(gm.graph.find_nodes(op="call_function", target=ops.scaled_mm)):
        gemm = Gemm.of(node)
        if _can_merge(gemm, weights):
            kinds = value(gemm.weight_data).dtype, value(gemm.weight_scale).dtype, str(gemm[5:11])
            family = families[gemm.x_data, gemm.x_scale, *kinds, STORED in gemm.weight_data.meta]
            if not family or effects.can_move([gemm.x_data], family[0], node):
                family.append(node)
    for siblings in families.values():
        if len(siblings) > 1:
            _merge(siblings, effects)


def _can_merge(gemm: Gemm, weights: Weights) -> bool:
    return (
        gemm.x is None  # With gradients, the backward pass would concatenate on every step.
        and len(gemm.weight_data.users) == 1  # A weight that is used again keeps its one copy.
        and len(value(gemm.weight_data)) % _ALIGNMENT == 0
        and all(weights.is_constant(part) for part in gemm[2:5] if isinstance(part, Node))
        and (STORED not in gemm.weight_data.meta or _can_share_a_buffer(gemm.weight_data))
    )


def _can_share_a_buffer(part: Node) -> bool:
    return STORED in part.meta and part.op == "placeholder" and value(part).nbytes % _BYTE_ALIGNMENT == 0


def _merge(siblings: list[Node], effects: Effects) -> None:
    first, gemms = siblings[0], [Gemm.of(node) for node in siblings]
    build = Builder(first)

    def concatenate(parts: list[Any]) -> Node:
        for part in parts:
            move_before(part, first)
        # As it will run, ahead of the graph. A CPU's autocast would refuse FP8.
        with torch.autocast(value(first).device.type, enabled=False):
            whole = build.call(torch.cat, parts)
        whole.meta[JOINED] = all(map(_can_share_a_buffer, parts))
        return whole

    lengths = [len(value(gemm.weight_data)) for gemm in gemms]
    data = concatenate([gemm.weight_data for gemm in gemms])
    scales, tile = [gemm.weight_scale for gemm in gemms], gemms[0].weight_tile
    if tile and (not tile[0] or any(length % tile[0] for length in lengths[:-1])):
        # A tile would span two siblings, so each row gets a copy of its own tile's scales.
        for index, (node, length) in enumerate(zip(siblings, lengths, strict=True)):
            repeated = Builder(node).call("repeat_interleave", scales[index], tile[0] or length, 0)
            scales[index] = Builder(node).call("narrow", repeated, 0, 0, length)
        tile = (1, tile[1])
    scale = concatenate(scales)
    bias = next((gemm.bias for gemm in gemms if gemm.bias), None)
    if bias is not None:
        move_before(bias, first)
        pairs = zip(gemms, lengths, strict=True)
        bias = concatenate([gemm.bias or build.call("new_zeros", bias, length) for gemm, length in pairs])
    whole = gemms[0]._replace(weight_data=data, weight_scale=scale, weight_tile=tile, bias=bias)
    merged = build.call(ops.scaled_mm, *whole)

    start = 0
    for node, length in zip(siblings, lengths, strict=True):
        part = Builder(node).call("narrow", merged, -1, start, length)
        if effects.is_written(node) or not _loosen_views(node):
            part = Builder(node).call("clone", part)
        replace(node, part)
        start += length


def _loosen_views(node: Node) -> bool:
    """Make the users of `node` accept a strided slice in its place. False if one needs its very layout."""
    aliases, views = [node], []
    for alias in aliases:
        for user in alias.users:
            name = op_name(user)
            if not name and getattr(user.target, "namespace", None) != "fx_quant":
                return False  # The graph's output, a subgraph or someone's own kernel.
            if name in VIEWS:
                aliases.append(user)
                if name in ("view", "view_as"):
                    views.append(user)
            elif name in ("as_strided", "stride", "storage_offset") or storage(user) == storage(node):
                return False
    if any(view.op != "call_method" or value(view).dtype != value(node).dtype for view in views):
        return False
    for view in views:
        view.target = str(view.target).replace("view", "reshape")
    return True
