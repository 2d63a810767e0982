"""Turn each selected linear into `quantize`, then `scaled_mm` with the bias inside."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.op_arguments import stored_as, tile_of
from fx_quant.passes.context import Linear, PassContext
from fx_quant.passes.edits import Builder, erase_unused, replace
from fx_quant.passes.effects import Effects
from fx_quant.passes.nodes import arguments, operand, same, value
from fx_quant.passes.selection import rows_of, select
from fx_quant.recipes import Product
from fx_quant.spec import Spec, fit


def quantize_linears(gm: GraphModule, ctx: PassContext) -> None:
    """Rewrite the linears that the config selects. Those with a common input share one `quantize`."""
    selected = select(ctx.linears(gm), ctx)
    quantizer = _Quantizer(Effects(gm.graph))
    for linear, recipe in selected:
        assert linear._source is not None
        left, right, notes = _fitted(recipe.forward, linear)
        _rewrite(linear, left, right, bool(recipe.forward.fast_accum), quantizer)
        ctx._record(linear._owner, linear._source, recipe, None, notes)


def _fitted(product: Product, linear: Linear) -> tuple[Spec | None, Spec, tuple[str, ...]]:
    left, left_notes = fit(product.left, None, linear.in_features) if product.left else (None, [])
    right, right_notes = fit(product.right, linear.out_features, linear.in_features)
    return left, right, tuple(dict.fromkeys(left_notes + right_notes))


class _Quantizer:
    """Quantizes each tensor once per spec, unless it changes in between."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._done: dict[tuple[Node, Spec | torch.dtype], list[Node]] = {}

    def __call__(self, tensor: Node, spec: Spec | None, use: Node) -> Sequence[Node | None]:
        """The data and the scales. With no `spec`, the tensor in the dtype of `use`, and None."""
        key, build = (tensor, spec or value(use).dtype), Builder(use)
        if key not in self._done or not self._effects.can_move([tensor], self._done[key][0], use):
            if spec is not None:
                seed = build.seed() if spec.rounding == "stochastic" else None
                self._done[key] = build.unpack(
                    ops.quantize, tensor, spec.format, tile_of(spec), spec.scale, seed
                )
            elif value(tensor).dtype != value(use).dtype:
                self._done[key] = [build.call("to", tensor, value(use).dtype)]
            else:
                return tensor, None
        return [*self._done[key], None][:2]


def _rewrite(linear: Linear, left: Spec | None, right: Spec, fast_accum: bool, quantize: _Quantizer) -> None:
    node, build = linear.node, Builder(linear.node)
    # Read afresh: an operand that was itself a linear has been replaced since `linear` was made.
    reshaped, weight, bias = arguments(node, "input", "weight", "bias")
    x = rows_of(reshaped)
    operands = *quantize(x, left, node), *quantize(weight, right, node)
    options = value(node).dtype, fast_accum, *stored_as(left), *stored_as(right)
    gradient_edges = (x, weight) if value(node).requires_grad else (None, None)
    result = build.call(ops.scaled_mm, *operands, bias, *options, *gradient_edges)
    if not same(value(result).shape, value(node).shape):
        result = build.call("reshape", result, [*_leading_sizes(reshaped, build), linear.out_features])
    replace(node, result)
    reshapes = []
    while reshaped is not x:
        reshapes.append(reshaped)
        reshaped = operand(reshaped)
    erase_unused(reshapes)


def _leading_sizes(x: Node, build: Builder) -> list[Any]:
    sizes = value(x).shape[:-1]
    if len(sizes) == 1:
        return [-1]
    return [size if isinstance(size, int) else build.call("size", x, axis) for axis, size in enumerate(sizes)]
