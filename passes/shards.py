"""Tensor parallelism: run each linear on its rank's own shard, where the other passes can rewrite it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fx_quant._base.torch_api.tensors import contiguous_strides
from fx_quant.graph import Linear
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import replace
from fx_quant.graph.nodes import arguments, value
from fx_quant.graph.weights import prepares_weights

# A graph's arguments are plain values, so a placement travels as its axis, or as one of two words.
Spelled = tuple[int | str, ...]


def localize_shards(gm: GraphModule, ctx: PassContext) -> None:
    """Turn each linear of DTensors into one of plain tensors. Its result keeps the placements that it had."""
    for linear in ctx.linears(gm):
        if _is_distributed(linear.weight) and _is_distributed(linear.input):
            obstacle = _localize(linear)
            if obstacle:
                ctx.leave_alone(linear, obstacle)


def _is_distributed(node: Node) -> bool:
    return hasattr(value(node), "placements")


def _localize(linear: Linear) -> str | None:
    from torch.distributed.tensor import Partial, Replicate, Shard

    node, build = linear.node, Builder(linear.node)
    x, weight, bias = arguments(node, "input", "weight", "bias")
    last, outputs = value(node).dim() - 1, value(node).placements
    # For each mesh axis: the placements of the input, of its gradient and of the weight's gradient.
    plans: list[tuple[Any, Any, Any]] = []
    for held, output in zip(value(weight).placements, outputs, strict=True):
        if held == Shard(0) and output == Shard(last):
            plans.append((Replicate(), Partial(), held))
        elif held == Shard(1) and output == Partial():
            plans.append((Shard(last), Shard(last), held))
        elif held == Replicate() and not output.is_partial() and output != Shard(last):
            plans.append((output, output, held if output == held else Partial()))
        else:
            return f"its weight is placed as {held!r} and its result as {output!r}, which is not rewritten"
    x_layout, x_gradient, weight_gradient = zip(*plans, strict=True)

    reduction = _reduction_of(node) if Partial() in outputs else None
    if bias is not None and Partial() in outputs and reduction is None:
        return "its result is a partial sum that is not reduced at once, so its bias cannot be added"
    local_bias = None
    if bias is not None and reduction is None:
        bias_layout = [Shard(0) if held == Shard(0) else Replicate() for held in value(weight).placements]
        local_bias = build.call(_local, bias, *map(_spelled, (bias_layout, weight_gradient)))
    local_x = build.call(_local, x, *map(_spelled, (x_layout, x_gradient)))
    local_weight = build.call(_local_weight, weight, _spelled(weight_gradient))
    product = build.linear(local_x, local_weight, local_bias)
    replace(node, build.call(_distributed, product, x, weight, _spelled(outputs)))
    if bias is not None and reduction is not None:
        users, after = list(reduction.users), Builder(reduction.next)
        total = after.call(torch.add, reduction, after.call("to", bias, value(reduction).dtype))
        for user in users:
            user.replace_input_with(reduction, total)
    return None


def _reduction_of(node: Node) -> Node | None:
    """The redistribution that sums the ranks' results, if that is all that uses them."""
    (user, *others) = node.users or [node]
    is_redistribution = "redistribute" in getattr(user.target, "__name__", str(user.target))
    if others or not is_redistribution or any(each.is_partial() for each in value(user).placements):
        return None
    return user


def _spelled(placements: Any) -> Spelled:
    return tuple(p.dim if p.is_shard() else "partial" if p.is_partial() else "whole" for p in placements)


def _placements(spelled: Spelled) -> list[Any]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    return [Shard(p) if isinstance(p, int) else Partial() if p == "partial" else Replicate() for p in spelled]


def _local(tensor: Any, layout: Spelled, gradient: Spelled) -> Tensor:
    return _Shard.apply(tensor.redistribute(placements=_placements(layout)), gradient)


@prepares_weights
def _local_weight(weight: Any, gradient: Spelled) -> Tensor:
    return _Shard.apply(weight, gradient)


def _distributed(local: Tensor, x: Any, weight: Any, layout: Spelled) -> Tensor:
    return _whole(local, weight.device_mesh, layout, torch.Size([*x.shape[:-1], weight.shape[0]]))


def _whole(local: Tensor, mesh: Any, layout: Spelled, shape: torch.Size) -> Tensor:
    from torch.distributed.tensor import DTensor

    stride = contiguous_strides(shape)
    return DTensor.from_local(local.contiguous(), mesh, _placements(layout), shape=shape, stride=stride)


class _Shard(torch.autograd.Function):
    """`to_local`, whose own gradient takes shards to be even, and ends up replicated if they are not."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, gradient: Spelled) -> Tensor:
        ctx.whole = tensor.device_mesh, gradient, tensor.shape
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _whole(grads[0], *ctx.whole), None
