"""Turn each selected linear into `quantize`, then `scaled_mm` with the bias inside."""

from collections.abc import Sequence
from dataclasses import replace as replace_fields
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.backward import Backward
from fx_quant.op_arguments import encoding_of, stored_as
from fx_quant.passes.centring import Centrer
from fx_quant.passes.context import Linear, PassContext
from fx_quant.passes.edits import Builder, erase_unused, replace
from fx_quant.passes.effects import Effects
from fx_quant.passes.nodes import arguments, operand, same, value
from fx_quant.passes.selection import rows_of, select
from fx_quant.passes.stored import drop_dequantizing, refuse_writes, stored_operands
from fx_quant.recipes import Recipe
from fx_quant.spec import Spec, fit


def quantize_linears(gm: GraphModule, ctx: PassContext) -> None:
    """Rewrite the linears that the config selects. Those with a common input share one `quantize`."""
    selected, effects = select(ctx.linears(gm), ctx), Effects(gm.graph)
    refuse_writes(gm, effects)
    quantizer, centrer = _Quantizer(effects), Centrer(ctx)
    for linear, recipe in selected:
        assert linear._source is not None
        notes = _rewrite(linear, recipe, quantizer, centrer)
        ctx._record(linear._owner, linear._source, recipe, None, tuple(dict.fromkeys(notes)))
    drop_dequantizing(gm)


class _Quantizer:
    """Quantizes each tensor once per spec and mean, unless it changes in between."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._done: dict[tuple[Node, Spec | torch.dtype, Node | None], list[Node]] = {}

    def __call__(
        self, tensor: Node, spec: Spec | None, use: Node, mean: Node | None = None
    ) -> Sequence[Node | None]:
        """The data and the scales. With no `spec`, the tensor in the dtype of `use`, and None."""
        key, build = (tensor, spec or value(use).dtype, mean), Builder(use)
        if key not in self._done or not self._effects.can_move([tensor], self._done[key][0], use):
            if spec is not None:
                self._done[key] = build.unpack(ops.quantize, tensor, *encoding_of(spec, build.seed), mean)
            elif value(tensor).dtype != value(use).dtype:
                self._done[key] = [build.call("to", tensor, value(use).dtype)]
            else:
                return tensor, None
        return [*self._done[key], None][:2]


def _rewrite(linear: Linear, recipe: Recipe, quantize: _Quantizer, centre: Centrer) -> list[str]:
    """Returns what the report should note."""
    node, build, product = linear.node, Builder(linear.node), recipe.forward
    # Read afresh: an operand that was itself a linear has been replaced since `linear` was made.
    reshaped, weight = arguments(node, "input", "weight")
    x = rows_of(reshaped)
    if value(node).requires_grad and value(x).dim() < value(reshaped).dim():
        x = reshaped  # The weight's gradient is tiled by sequence.
    left, notes = fit(product.left, None, linear.in_features) if product.left else (None, [])
    right, weight_notes = fit(product.right, linear.out_features, linear.in_features)
    stored = stored_operands(weight, right, node)
    if linear._owner.is_compressed and not stored:
        notes.append("a compressed weight is changed before its product, so a second copy is cached")
    mean, bias = centre(linear, recipe, is_as_stored=bool(stored and stored[0] is linear._source))
    operands = *quantize(x, left, node, mean), *(stored or quantize(weight, right, node))
    options = value(node).dtype, product.fast_accum, *stored_as(left), *stored_as(right)
    for_gradients, backward_notes = _for_gradients(linear, x, None if stored else weight, recipe)
    result = build.call(ops.scaled_mm, *operands, bias, *options, *for_gradients)
    if not same(value(result).shape, value(node).shape):
        result = build.call("reshape", result, [*_leading_sizes(reshaped, build), linear.out_features])
    replace(node, result)
    reshapes = []
    while reshaped is not x:
        reshapes.append(reshaped)
        reshaped = operand(reshaped)
    erase_unused(reshapes)
    return notes + weight_notes + backward_notes


def _for_gradients(
    linear: Linear, x: Node, weight: Node | None, recipe: Recipe
) -> tuple[list[Any], list[str]]:
    """The last arguments of `scaled_mm`. The weight's transpose is a node, so that it can be cached.

    A compressed weight is given as None: its transpose is made in each backward pass, and never kept.
    """
    if not value(linear.node).requires_grad:
        return [], []
    needed = replace_fields(recipe, wgrad=recipe.wgrad if linear._is_trained else None)
    sequence = value(x).shape[-2] if value(x).dim() > 1 else 1
    sizes = linear.out_features, linear.in_features, sequence if isinstance(sequence, int) else None
    backward, notes = Backward.fitted(needed, *sizes)
    transposed: list[Node] = []
    if backward.dgrad and weight is not None:
        build = Builder(linear.node)
        encoding = encoding_of(backward.dgrad.right, build.seed)
        transposed = build.unpack(ops.quantize_transposed, weight, 1, False, False, *encoding)
    return [x, weight, str(backward), *transposed], notes


def _leading_sizes(x: Node, build: Builder) -> list[Any]:
    sizes = value(x).shape[:-1]
    if len(sizes) == 1:
        return [-1]
    return [size if isinstance(size, int) else build.call("size", x, axis) for axis, size in enumerate(sizes)]
