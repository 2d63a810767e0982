"""Centring: W x + b is W (x - mean) + (W mean + b), and x - mean loses less to rounding."""

import torch
from torch import Tensor
from torch.fx import Node

from fx_quant import numerics
from fx_quant.choice import mean_for
from fx_quant.means import content_of
from fx_quant.passes.context import Linear, PassContext
from fx_quant.passes.edits import Builder
from fx_quant.passes.nodes import arguments, value
from fx_quant.passes.weights import AHEAD, ORIGIN, Origin, prepares_weights
from fx_quant.recipes import Recipe

prepares_weights(numerics.response_to)


class Centrer:
    """Brings means into one graph. Equal ones become one node, so that siblings still share a quantize."""

    def __init__(self, ctx: PassContext) -> None:
        self._ctx = ctx
        self._means: dict[str, Node] = {}

    def __call__(
        self, linear: Linear, recipe: Recipe, *, is_as_stored: bool
    ) -> tuple[Node | None, Node | None]:
        """The mean, if the layer has one, and the bias to go with it.

        `is_as_stored` says that the weight is the whole of a compressed one.
        """
        node, build = linear.node, Builder(linear.node)
        _, weight, bias = arguments(node, "input", "weight", "bias")
        vector, known_offset = self._find(linear, recipe)
        if vector is None:
            return None, bias
        content = content_of(vector)
        if content not in self._means:
            self._means[content] = self._given(vector, node)
        mean = self._means[content]
        if known_offset is not None and is_as_stored:
            offset = self._given(known_offset, node)
        else:
            offset = build.call(numerics.response_to, mean, weight)
            offset.meta[AHEAD] = not (value(node).requires_grad and linear._is_trained)
        # In the result's own type, which is all that the library's GEMM takes.
        return mean, build.call(
            "to", offset if bias is None else build.call(torch.add, offset, bias), value(node).dtype
        )

    def _find(self, linear: Linear, recipe: Recipe) -> tuple[Tensor | None, Tensor | None]:
        ctx, parameter = self._ctx, linear._owner.parameter
        mean, offset = mean_for(ctx.config, linear._owner, recipe), None
        storage = ctx._storages.get(parameter) if recipe.forward.left else None
        if (
            storage
            and storage.mean is not None
            and (mean is None or content_of(mean) == content_of(storage.mean))
        ):
            mean, offset = storage.mean, storage.offset
        if mean is not None and len(mean) != linear.in_features:
            ctx._fallbacks.append(
                f"the mean for {parameter} has {len(mean)} values and its input has {linear.in_features}, so "
                "it is not centred."
            )
            return None, None
        return mean, offset

    def _given(self, tensor: Tensor, use: Node) -> Node:
        """A tensor that Dynamo never saw. Hoisting makes it an input, so no compiled code holds it."""
        build, position = Builder(use), len(self._ctx._arguments)
        self._ctx._arguments.append(tensor)
        constant = build.constant(f"fx_quant_given_{position}", tensor)
        constant.meta[ORIGIN] = Origin(position, ())
        node = build.call(_onto, constant, value(use).device)
        node.meta[AHEAD] = True
        return node


@prepares_weights
def _onto(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device)
