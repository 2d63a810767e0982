"""Speed up attention under a mask. The library's kernels skip no tile for one, and read repeated keys."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base import gpus
from fx_quant._base.torch_api.tensors import FakeTensor
from fx_quant.graph import Builder, Effects, PassContext
from fx_quant.graph.behaviour import behaviour_of
from fx_quant.graph.edits import erase_unused, replace
from fx_quant.graph.effects import are_aliases
from fx_quant.graph.layouts import accept_strides_of
from fx_quant.graph.masks import CAUSAL, known_pattern
from fx_quant.graph.nodes import arguments, has_shape, is_tensor, op_name, operand, same, value

_SDPA = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
_WIDEST_HEAD = 256
_FEW_QUERIES = 8


def speed_up_masks(gm: GraphModule, ctx: PassContext) -> None:
    """On a GPU, drop a mask that is known to be all true or causal, and run any other on our kernels.

    With gradients, dropout, fp32 or unusual shapes, the call stays as it is.
    """
    calls = [node for node in gm.graph.nodes if op_name(node) == "scaled_dot_product_attention"]
    if not (calls := [call for call in calls if _is_supported(call, ctx)]):
        return
    effects = Effects(gm.graph)
    patterns: dict[Node, str | None] = {}
    extents: dict[Node, list[Node]] = {}
    for call in calls:
        given = dict(zip(_SDPA, arguments(call, *_SDPA), strict=True))
        mask, replaced = given["attn_mask"], [*call.all_input_nodes]
        unrepeated = [_before_repeat(given[name], call, effects) for name in ("key", "value")]
        if value(unrepeated[0]).shape[1] == value(unrepeated[1]).shape[1]:
            given["key"], given["value"] = unrepeated
        if mask not in patterns:
            patterns[mask] = known_pattern(mask, effects)
        build, operands = Builder(call), [given[name] for name in _SDPA[:3]]
        if patterns[mask] and same(value(operands[0]).shape[3:], value(operands[2]).shape[3:]):
            is_grouped = value(operands[0]).shape[1] != value(operands[1]).shape[1]
            options = {
                "is_causal": patterns[mask] == CAUSAL,
                "scale": given["scale"],
                "enable_gqa": is_grouped,
            }
            result = build.call(F.scaled_dot_product_attention, *operands, **options)
        elif _is_bias_for_many_queries(mask, operands[0]):
            continue
        else:
            # A mask that nothing writes is summed up once, where it is made, for all layers.
            if mask not in extents or effects.is_written(mask):
                extents[mask] = _with_extents(mask, call if effects.is_written(mask) else _after(mask))
            scale = 1 / math.sqrt(value(operands[0]).shape[3]) if given["scale"] is None else given["scale"]
            result = build.call(
                "transpose", build.call(ops.attention, *operands, *extents[mask], float(scale)), 1, 2
            )
        _substitute(call, result, effects)
        _erase_with_sources(replaced)


def _is_supported(call: Node, ctx: PassContext) -> bool:
    *tensors, dropout, is_causal, scale, _ = arguments(call, *_SDPA)
    if not all(map(is_tensor, (call, *tensors))) or dropout or is_causal or value(call).requires_grad:
        return False
    query, key, values, mask = examples = [value(each) for each in tensors]
    gpu = ctx.gpu(query.device)
    return (
        gpu is not None
        and not gpus.obstacle(query.device, gpu)
        and all(type(each) is FakeTensor and not each.is_nested for each in examples)
        and query.dim() == key.dim() == values.dim() == 4
        and query.dtype == key.dtype == values.dtype == value(call).dtype in (torch.float16, torch.bfloat16)
        and (scale is None or (isinstance(scale, int | float) and scale > 0))
        and 2 <= mask.dim() <= 4
        and _broadcast_alike(mask.shape[-1], key.shape[2])
        and _broadcast_alike(query.shape[0], key.shape[0], values.shape[0])
        and not any(same([size], [0]) for size in (*query.shape, *key.shape, *values.shape))
        and all(isinstance(size, int) for each in examples[:3] for size in each.shape[1::2])
        and key.shape[1] == values.shape[1]
        and query.shape[1] % key.shape[1] == 0
        and all(width <= _WIDEST_HEAD and width % 8 == 0 for width in (query.shape[3], values.shape[3]))
    )


def _is_bias_for_many_queries(mask: Node, query: Node) -> bool:
    """An additive mask that differs from head to head leaves no tile to skip, and the library is as fast."""
    queries, shape = value(query).shape[2], value(mask).shape
    is_bias = value(mask).dtype != torch.bool and len(shape) > 2 and not same(shape[-3:-2], [1])
    return is_bias and not (isinstance(queries, int) and queries <= _FEW_QUERIES)


def _broadcast_alike(*sizes: Any) -> bool:
    """The call has accepted these sizes, so they are equal unless only some are 1."""
    return len({same([size], [1]) for size in sizes}) == 1


def _before_repeat(heads: Node, use: Node, effects: Effects) -> Node:
    """Keys or values before each of their heads was repeated for a group of queries."""
    steps = [heads]
    if op_name(heads) == "repeat_interleave":
        source, repeats, axis = arguments(heads, "input", "repeats", "dim")
        fits = type(repeats) is int and axis in (1, -3)
    elif op_name(heads) in ("reshape", "flatten") and op_name(wide := operand(heads)) == "expand":
        steps += [wide, operand(wide)]
        if op_name(steps[-1]) not in ("getitem", "unsqueeze") or not is_tensor(source := operand(steps[-1])):
            return heads
        batch, count, *rest = value(source).shape
        fits = (
            has_shape(steps[-1], (batch, count, 1, *rest))
            and are_aliases(steps[-1], source)  # Indexing by a tensor could reorder it.
            and has_shape(wide, (batch, count, value(wide).shape[2], *rest))
            and has_shape(heads, (batch, count * value(wide).shape[2], *rest))
        )
    else:
        return heads
    is_unchanged = fits and effects.can_move([source, *steps], steps[-1], use)
    return source if is_unchanged and isinstance(value(source).shape[1], int) else heads


def _after(mask: Node) -> Node:
    node = mask.next
    while node.op == "placeholder":
        node = node.next
    return node


def _with_extents(mask: Node, anchor: Node) -> list[Node]:
    build = Builder(anchor)
    while value(mask).dim() < 4:
        mask = build.call("unsqueeze", mask, 0)
    return [mask, *build.unpack(ops.mask_extents, mask)]


def _substitute(call: Node, result: Node, effects: Effects) -> None:
    """The result's layout may differ from the library's."""
    is_alike = same(value(result).stride(), value(call).stride())
    if not is_alike and (effects.is_written(call) or not accept_strides_of(call, value(result))):
        build, order = Builder(call), list(value(call).dim_order())
        laid_out = build.call("contiguous", build.call("permute", result, order))
        result = build.call("permute", laid_out, [order.index(axis) for axis in range(4)])
    replace(call, result)


def _erase_with_sources(nodes: list[Node]) -> None:
    for node in nodes:
        if not node.users and node.op.startswith("call") and behaviour_of(node).is_pure:
            sources = node.all_input_nodes
            erase_unused([node])
            nodes += sources
