"""Fuse ``[RMSNorm] -> [cat] -> rotary embedding`` into one op.

Inductor reads neighbouring channels one at a time, and fuses little across the `cat` of joint attention.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.tensors import FakeTensor
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_dead, erase_unused, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.matchers.norms import match_norm
from fx_quant.graph.matchers.rotary import Rotary, match_rotary
from fx_quant.graph.nodes import (
    RESHAPES,
    arguments,
    before_casts,
    has_shape,
    is_contiguous,
    is_float_cast,
    is_tensor,
    op_name,
    operand,
    same,
    steps_to,
    value,
)
from fx_quant.numerics.references import FLOAT_DTYPES

_MOST_PARTS = 4
_MOST_CHANNELS = 8192  # Of one token, which the kernel holds in registers.


@dataclass(frozen=True)
class _Part:
    """One stream of tokens, and the RMSNorm that it gets, over `norm_width` channels."""

    x: Node
    weight: Node | None = None
    eps: float = 0.0
    norm_width: int = 0


def fuse_rotary(gm: GraphModule, ctx: PassContext) -> None:
    """On a GPU, for heads laid out as [batch, tokens, heads, width] that turn neighbouring channels."""
    effects = Effects(gm.graph)
    for node in list(gm.graph.nodes):
        rotary = None if dynamo.is_erased(node) else match_rotary(node)
        if not (rotary and ctx.gpu(value(node).device) and _suits_the_kernel(node, rotary)):
            continue
        for parts in (_parts_of(rotary.x), [_Part(rotary.x)]):
            inputs = [*rotary.tables, *(each for part in parts for each in (part.x, part.weight) if each)]
            if _can_fuse(node, rotary, inputs, effects):
                _fuse(node, rotary, parts)
                break


def _suits_the_kernel(node: Node, rotary: Rotary) -> bool:
    if value(node).dim() != 4 or not all(map(is_tensor, rotary.tables)):
        return False
    heads, width = value(node).shape[2:]
    shapes = [(1, *value(table).shape)[-2:] for table in rotary.tables]
    return (
        isinstance(heads, int)
        and isinstance(width, int)
        and 0 < heads * width <= _MOST_CHANNELS
        and value(node).dtype in FLOAT_DTYPES
        and not value(node).requires_grad
        and all(same(shape, (1, width // 2 if rotary.is_per_pair else width)) for shape in shapes)
    )


def _parts_of(x: Node) -> list[_Part]:
    streams, axis = arguments(x, "tensors", "dim") if op_name(x) == "cat" else ((), None)
    is_joined = isinstance(streams, list | tuple) and len(streams) <= _MOST_PARTS and axis in (1, -3)
    if not is_joined or not all(value(each).dim() == 4 for each in streams):
        return [_normed(x)]
    parts = [_normed(before_casts(each)) for each in streams]
    is_alike = len({(part.eps, part.norm_width, part.weight is None) for part in parts}) == 1
    return parts if is_alike else [_Part(each) for each in streams]


def _normed(heads: Node) -> _Part:
    """The norm is either of each head, or of a token's whole row before that is split into heads."""
    batch, tokens, count, width = value(heads).shape
    is_split = (
        op_name(heads) in RESHAPES
        and has_shape(operand(heads), (batch, tokens, count * width))
        and value(operand(heads)).dtype == value(heads).dtype
    )
    norm = match_norm(before_casts(operand(heads)) if is_split else heads)
    if norm is None or norm.centred or isinstance(norm.eps, Node):
        return _Part(heads)
    return _Part(norm.x, norm.weight, norm.eps, int(count * width if is_split else width))


def _can_fuse(node: Node, rotary: Rotary, inputs: list[Node], effects: Effects) -> bool:
    ends: Any = [write.args[2] for write in rotary.writes] or [node]
    steps = sorted({step for end in ends for step in steps_to(end, inputs) if is_tensor(step)})
    is_plain = all(
        type(value(each)) is FakeTensor
        and not value(each).is_nested
        and value(each).dtype in (*FLOAT_DTYPES, torch.complex64)
        for each in inputs
    )
    return is_plain and effects.can_move([*inputs, *steps], steps[0], max((node, *rotary.writes)))


def _fuse(node: Node, rotary: Rotary, parts: list[_Part]) -> None:
    build, like = Builder(max((node, *rotary.writes))), value(node)
    heads = [
        part.x if value(part.x).dim() == 4 else build.call("unflatten", part.x, 2, tuple(like.shape[2:]))
        for part in parts
    ]
    weights, tables = [part.weight for part in parts if part.weight], rotary.cos_and_sin(build)
    # An fp32 result that is only cast is stored in that type at once.
    (cast, *others) = list(node.users) or [node]
    old = cast if not others and is_float_cast(cast) and operand(cast) is node else node
    result = build.call(
        ops.rotary, heads, weights, parts[0].eps, parts[0].norm_width, *tables, value(old).dtype
    )
    steps = [
        source for each in (node, *rotary.writes) for source in each.all_input_nodes if source is not node
    ]
    erase_unused(rotary.writes)
    replace(old, result if is_contiguous(old) else Builder(result.next).laid_out_like(result, value(old)))
    erase_dead([node, *steps])
