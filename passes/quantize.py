"""Turn each selected linear into `quantize`, then `scaled_mm` with the bias inside."""

import dataclasses
import math
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_quant import ops
from fx_quant._base.gpus import GPUS
from fx_quant._base.torch_api.inductor import inductor_prims
from fx_quant.graph import Builder, Linear, PassContext, Quantizer
from fx_quant.graph.builder import tracing_on
from fx_quant.graph.context import NOTES
from fx_quant.graph.edits import erase_unused, replace
from fx_quant.graph.matchers.linears import Convolution
from fx_quant.graph.nodes import is_contiguous, operand, rows_of, same, value
from fx_quant.graph.stored import drop_dequantizing
from fx_quant.model.reporting import IN_PREFILL
from fx_quant.numerics.prefill import PREFILLS, prefill_for
from fx_quant.ops.arguments import encoding_of
from fx_quant.ops.backward import UNPADDED, Backward
from fx_quant.recipes import Recipe


def quantize_linears(gm: GraphModule, ctx: PassContext) -> None:
    """Rewrite the linears that the config selects. Those with a common input share one `quantize`."""
    selected = select_linears(gm, ctx)
    quantizer = Quantizer(gm, ctx)
    for linear, recipe in selected:
        _rewrite(linear, recipe, quantizer, ctx)
    drop_dequantizing(gm)


def select_linears(gm: GraphModule, ctx: PassContext) -> list[tuple[Linear, Recipe]]:
    """With the selected convolutions turned into linears."""
    convolutions, linears = ctx.select(gm, Convolution), ctx.select(gm)
    return [*((_as_linear(layer), recipe) for layer, recipe in convolutions), *linears]


def _as_linear(layer: Convolution) -> Linear:
    build, like = Builder(layer.node), value(layer.node)
    rows = build.call("movedim", layer.input, 1, -1)
    if not is_contiguous(rows):
        rows = build.call("contiguous", rows)
        if not like.requires_grad and like.is_cuda:  # A row kernel would read each channel from afar.
            rows = build.call(inductor_prims.force_stride_order, rows, build.call("stride", rows))
    operands = rows, build.call("flatten", layer.weight, 1), layer.bias
    linear = build.linear(*operands)
    replace(layer.node, build.laid_out_like(build.call("movedim", linear, -1, 1), like))
    return Linear(linear, layer.owner, layer.source, operands)


def _rewrite(linear: Linear, recipe: Recipe, quantizer: Quantizer, ctx: PassContext) -> None:
    node, build, reshaped = linear.node, Builder(linear.node), linear.input
    x = rows_of(reshaped)
    if linear.needs_gradient and value(x).dim() < value(reshaped).dim():
        x = reshaped  # The weight's gradient is tiled by sequence.
    given = quantizer.arguments(linear, recipe, x)
    given["prefill"] = _prefill(linear, recipe, ctx)
    if linear.needs_gradient:
        given |= _for_gradients(linear, x, recipe, is_stored="weight" not in given)
    result = build.call(ops.scaled_mm, **given)
    if not same(value(result).shape, value(node).shape):
        with tracing_on(value(node)):  # Writes to the reshaped result are writes to this one.
            result.meta["example_value"] = value(node).detach().reshape(value(result).shape)
        axes = range(value(reshaped).dim() - 1)
        sizes = [-1] if len(axes) == 1 else [build.size(reshaped, axis) for axis in axes]
        result = build.call("reshape", result, [*sizes, linear.out_features])
    ctx.rewrite_unchecked(linear, result, recipe)
    reshapes = []
    while reshaped is not x:
        reshapes.append(reshaped)
        reshaped = operand(reshaped)
    erase_unused(reshapes)


def _prefill(linear: Linear, recipe: Recipe, ctx: PassContext) -> str | None:
    gpu = ctx.planned_gpu(value(linear.node).device) or GPUS["sm90"]  # A CPU previews that one's accuracy.
    name = prefill_for(*linear.fit(recipe)[0], gpu) if ctx.config.prefill == "auto" else None
    rows = math.prod(value(linear.node).shape[:-1])
    if name is None or statically_known_true(rows < PREFILLS[name].least_rows):
        return None
    linear.node.meta[NOTES].append(IN_PREFILL[name])
    return name


def backward_of(layer: Linear, recipe: Recipe, sequence: int | None) -> Backward:
    needed = dataclasses.replace(recipe, wgrad=recipe.wgrad if layer.is_trained else None)
    backward, notes = Backward.fitted(needed, layer.out_features, layer.in_features, sequence)
    layer.node.meta[NOTES] += notes
    return backward


def _for_gradients(linear: Linear, x: Node, recipe: Recipe, *, is_stored: bool) -> dict[str, Any]:
    """The weight's transpose is a node, so that it can be cached.

    That of a compressed weight is made in each backward pass instead, and never kept.
    """
    sequence = value(x).shape[-2] if value(x).dim() > 1 else 1
    backward = backward_of(linear, recipe, sequence if isinstance(sequence, int) else None)
    given: dict[str, Any] = {"backward": str(backward)}
    if backward.dgrad and not is_stored:
        build = Builder(linear.node)
        encoding = encoding_of(backward.dgrad.right, build.seed)
        transposed = build.unpack(ops.quantize_transposed, linear.weight, **UNPADDED, **encoding)
        given["transposed_data"], given["transposed_scale"] = transposed
    return given
