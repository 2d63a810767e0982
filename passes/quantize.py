"""Turn each selected linear into `quantize`, then `scaled_mm` with the bias inside."""

from typing import Any

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.passes.context import Linear, PassContext
from fx_quant.passes.edits import Builder, erase_unused, replace
from fx_quant.passes.effects import Effects
from fx_quant.passes.nodes import arguments, operand, same, value
from fx_quant.passes.selection import rows_of, select
from fx_quant.recipes import Product


def quantize_linears(gm: GraphModule, ctx: PassContext) -> None:
    """Rewrite the linears that the config selects. Those with a common input share one `quantize`."""
    selected = select(ctx.linears(gm), ctx)
    quantizer = _Quantizer(Effects(gm.graph))
    for linear, recipe in selected:
        assert linear._source is not None
        _rewrite(linear, recipe.forward, quantizer)
        ctx._record(linear._owner, linear._source, recipe, None)


class _Quantizer:
    """Quantizes each tensor once per format, unless it changes in between."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._done: dict[tuple[Node, str], list[Node]] = {}

    def __call__(self, tensor: Node, format: str, use: Node) -> list[Node]:
        earlier = self._done.get((tensor, format))
        if earlier is None or not self._effects.can_move([tensor], earlier[0], use):
            self._done[tensor, format] = Builder(use).unpack(ops.quantize, tensor, format)
        return self._done[tensor, format]


def _rewrite(linear: Linear, product: Product, quantize: _Quantizer) -> None:
    node, build = linear.node, Builder(linear.node)
    # Read afresh: an operand that was itself a linear has been replaced since `linear` was made.
    reshaped, weight, bias = arguments(node, "input", "weight", "bias")
    x = rows_of(reshaped)
    operands = *quantize(x, product.left.format, node), *quantize(weight, product.right.format, node)
    gradient_edges = (x, weight) if value(node).requires_grad else (None, None)
    result = build.call(
        ops.scaled_mm, *operands, bias, value(node).dtype, product.fast_accum, *gradient_edges
    )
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
