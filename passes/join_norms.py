"""Normalize token streams after they are joined, not before.

Joint attention normalizes the text's and the image's queries apart, joins them and applies a rotary
embedding. Inductor fuses little across that `cat`, so it reads the rows three times. With the `cat`
first, all of it is one pass.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fx_quant._base.torch_api.inductor import inductor_prims
from fx_quant._base.torch_api.tensors import FakeTensor
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_dead, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import arguments, is_contiguous, is_tensor, op_name, steps_to, value
from fx_quant.graph.norms import Norm, match_norm


def join_norms(gm: GraphModule, ctx: PassContext) -> None:
    """On a GPU, turn a `cat` of RMSNorms into one RMSNorm, in which each token takes its own weight."""
    effects = Effects(gm.graph)
    for whole in [node for node in gm.graph.nodes if op_name(node) == "cat" and is_tensor(node)]:
        parts, axis = arguments(whole, "tensors", "dim", dim=0)
        if not (ctx.gpu(value(whole).device) and _joins_rows(whole, parts, axis)):
            continue
        norms = [norm for part in parts if (norm := _movable_norm(part, whole, effects))]
        if len(norms) == len(parts) and len({(norm.eps, norm.weight is None) for norm in norms}) == 1:
            replace(whole, _joined(whole, norms, axis % value(whole).dim()))
            erase_dead(parts)


def _joins_rows(whole: Node, parts: Any, axis: Any) -> bool:
    return (
        isinstance(parts, list | tuple)
        and len(parts) > 1
        and isinstance(axis, int)
        and axis not in (-1, value(whole).dim() - 1)
        and whole.kwargs.keys() <= {"tensors", "dim"}
        and is_contiguous(whole)
        and not value(whole).requires_grad
    )


def _movable_norm(part: Node, whole: Node, effects: Effects) -> Norm | None:
    norm = match_norm(part)
    if norm is None or norm.centred or len(part.users) > 1 or value(part).dim() != value(whole).dim():
        return None
    if any(type(value(each)) is not FakeTensor for each in (norm.x, part)) or value(part).is_nested:
        return None
    inputs = [norm.x, norm.weight, norm.eps]
    steps = steps_to(part, inputs)
    return norm if effects.can_move([*inputs, *steps], steps[0], whole) else None


def _joined(whole: Node, norms: Sequence[Norm], axis: int) -> Node:
    build = Builder(whole)
    x = build.call("float", build.call(torch.cat, [norm.x for norm in norms], axis))
    result = build.call(F.rms_norm, x, [build.size(x, -1)], None, norms[0].eps)
    if norms[0].weight is not None:
        result = build.call("mul", result, _weight_of_each_token(build, x, norms, axis))
    return build.call("contiguous", build.call("to", result, value(whole).dtype))


def _weight_of_each_token(build: Builder, x: Node, norms: Sequence[Norm], axis: int) -> Node:
    # In a buffer of their own, because Inductor stores any result that reads more than four tensors.
    table = build.call(torch.stack, [norm.weight for norm in norms])
    table = build.call(inductor_prims.force_stride_order, table, build.call("stride", table))
    place, is_past = build.arange(build.size(x, axis)), []
    for norm in norms[:-1]:
        place = build.call("sub", place, build.size(norm.x, axis))
        is_past.append(build.call("long", build.call("ge", place, 0)))
    stream = functools.reduce(functools.partial(build.call, "add"), is_past)
    for _ in range(axis + 2, value(x).dim()):
        stream = build.call("unsqueeze", stream, -1)
    return build.call(operator.getitem, table, stream)
