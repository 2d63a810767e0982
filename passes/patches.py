"""Run a patch embedding as the matrix product that it is. cuDNN is slow on three channels."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fx_quant.graph.builder import Builder
from fx_quant.graph.context import LEFT_ALONE, PassContext
from fx_quant.graph.edits import replace
from fx_quant.graph.matchers.linears import CONVOLUTION
from fx_quant.graph.nodes import arguments, is_contiguous, is_tensor, op_name, value


def unfold_patches(gm: GraphModule, ctx: PassContext) -> None:
    """On a GPU, turn each 16-bit convolution over patches that tile an image or a video into a product."""
    for node in [
        node for node in gm.graph.nodes if op_name(node) in ("conv2d", "conv3d") and is_tensor(node)
    ]:
        if ctx.gpu(value(node).device) and _embeds_patches(node):
            _unfold(node)


def _embeds_patches(node: Node) -> bool:
    given = arguments(node, *CONVOLUTION, stride=1, padding=0, dilation=1, groups=1)
    image, weight, _, stride, padding, dilation, groups = given
    patch, sides = tuple(value(weight).shape[2:]), tuple(value(image).shape[2:])

    def on_each_axis(setting: Any) -> tuple[Any, ...]:
        return tuple(setting) if isinstance(setting, list | tuple) else (setting,) * len(patch)

    return (
        len(sides) == len(patch)
        and value(image).dtype == value(node).dtype in (torch.float16, torch.bfloat16)
        and is_contiguous(node)
        and all(isinstance(length, int) for length in patch)
        and (on_each_axis(stride), set(on_each_axis(dilation)), groups) == (patch, {1}, 1)
        and set(on_each_axis(padding)) <= {0, "valid"}
        and set(patch) != {1}
    )


def _unfold(node: Node) -> None:
    grid, weight, bias = arguments(node, *CONVOLUTION[:3])
    build, patch = Builder(node), value(weight).shape[2:]
    for axis, length in enumerate(patch, 2):  # As a convolution does, it drops a remainder.
        grid = build.call("unfold", grid, axis, length, length)
    patches = build.call("flatten", build.call("movedim", grid, 1, 1 + len(patch)), 1 + len(patch))
    product = build.linear(patches, build.call("flatten", weight, 1), bias)
    product.meta[LEFT_ALONE] = True  # The model has no such linear, so the report lists none.
    replace(node, build.call("contiguous", build.call("movedim", product, -1, 1)))
