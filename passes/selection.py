"""Which linears get which recipe. The answer never depends on the batch size of a call."""

from collections import defaultdict

import torch
from torch.fx import Node

from fx_quant.choice import Choice, choose
from fx_quant.numerics import FLOAT_DTYPES
from fx_quant.passes import costs
from fx_quant.passes.activations import match_activation
from fx_quant.passes.context import Linear, PassContext
from fx_quant.passes.nodes import (
    RESHAPES,
    before_casts,
    has_shape,
    is_contiguous,
    op_name,
    operand,
    same,
    value,
)
from fx_quant.passes.norms import match_norm
from fx_quant.recipes import Product, Recipe


def select(linears: list[Linear], ctx: PassContext) -> list[tuple[Linear, Recipe]]:
    """The linears to rewrite. The others are left alone, each with its reason."""
    recipes: dict[Linear, Recipe] = {}
    optional: dict[tuple[Node, Recipe], list[Linear]] = defaultdict(list)
    for linear in linears:
        choice = _choose(linear, ctx)
        if choice.recipe is None:
            ctx.leave_alone(linear, choice.reason)
        elif obstacle := _device_obstacle(linear, choice.recipe, ctx) or _obstacle(linear):
            ctx.leave_alone(linear, obstacle)
        else:
            recipes[linear] = choice.recipe
            if choice.is_optional:
                optional[rows_of(linear.input), choice.recipe].append(linear)
    for (source, recipe), siblings in optional.items():
        if objection := _speed_objection(source, siblings, recipe.forward, ctx):
            for linear in siblings:
                ctx.leave_alone(linear, objection)
                del recipes[linear]
    return list(recipes.items())


def _choose(linear: Linear, ctx: PassContext) -> Choice:
    storage = ctx._storages.get(linear._owner.parameter)
    if ctx._follows_storage and ctx._storages:
        return Choice(storage.packing.recipe) if storage else Choice(None, "it is not compressed")
    choice = choose(ctx.config, linear._owner)
    if storage and choice.recipe and storage.packing.spec_under(choice.recipe) != storage.packing.spec:
        ctx._fallbacks.append(
            f"weights that are compressed as {storage.packing.recipe} run as that, and not as "
            f"{choice.recipe}. Give the config that compressed them, or none."
        )
        return Choice(storage.packing.recipe)
    return choice


def rows_of(x: Node) -> Node:
    """`x` before any reshapes that keep its rows as they are."""
    while op_name(x) in RESHAPES:
        source = operand(x)
        keeps_rows = same(value(source).shape[-1:], value(x).shape[-1:])
        if not (keeps_rows and is_contiguous(source) and value(source).dtype == value(x).dtype):
            break
        x = source
    return x


def _device_obstacle(linear: Linear, recipe: Recipe, ctx: PassContext) -> str | None:
    device = value(linear.node).device
    card = ctx._card(device)
    if card is None and device.type != "cpu":
        obstacle = f"the device {device.type!r} is not supported"
    elif card is not None and card.capability < 80:
        obstacle = f"{card.name} is not supported (the oldest is sm80)"
    elif card is not None and not card.has_fp8 and costs.needs_fp8_units(recipe.forward):
        obstacle = f"{card.name} has no FP8 units (they start with sm89; weight-only recipes need none)"
    else:
        return None
    ctx._fallbacks.append(f"{obstacle}, so its linears keep the model's own precision.")
    return obstacle


def _obstacle(linear: Linear) -> str | None:
    x, weight, result = value(linear.input), value(linear.weight), value(linear.node)
    if any(type(t) is not torch._subclasses.FakeTensor or t.layout != torch.strided for t in (x, weight)):
        return "its input or weight is sparse, nested or a tensor subclass"
    if linear._source is None:
        return "its weight is not a parameter or buffer, or is computed from one in an unknown way"
    if any(tensor.dtype not in FLOAT_DTYPES for tensor in (x, weight, result)):
        return f"it computes in {result.dtype}"
    if weight.dim() != 2 or weight.numel() == 0:
        return "its weight is empty or not a matrix"
    if linear.bias is not None and not has_shape(linear.bias, weight.shape[:1]):
        return "its bias is not one value per output"
    return None


def _speed_objection(source: Node, siblings: list[Linear], product: Product, ctx: PassContext) -> str | None:
    card = ctx._planned_card(value(source).device)
    if card is None:
        return None  # A CPU previews accuracy, so nothing is left out for speed.
    producer, outputs = before_casts(source), [linear.out_features for linear in siblings]
    fused = bool(match_norm(producer) or match_activation(producer))
    return costs.objection(card, product, ctx.config.tokens, siblings[0].in_features, outputs, fused=fused)
