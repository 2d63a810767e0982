"""Which layers get which recipe. The answer never depends on the batch size of a call."""

import functools
from collections import defaultdict
from collections.abc import Hashable

from fx_quant._base import gpus
from fx_quant.graph import Linear, PassContext, match_activation
from fx_quant.graph.matchers.experts import Experts
from fx_quant.graph.matchers.linears import Convolution
from fx_quant.graph.matchers.norms import match_modulated
from fx_quant.graph.nodes import before_casts, value
from fx_quant.model import costs
from fx_quant.model.choice import Choice, choose
from fx_quant.model.naming import Owner
from fx_quant.numerics.methods import method_for
from fx_quant.recipes import Recipe


def select(layers: list[Linear], ctx: PassContext) -> list[tuple[Linear, Recipe]]:
    """The layers to rewrite, which are of one kind. The others are left alone, each with its reason."""
    recipes: dict[Linear, Recipe] = {}
    optional: dict[tuple[Hashable, Recipe], list[Linear]] = defaultdict(list)
    for layer in layers:
        choice = _choose(layer, ctx)
        if choice.recipe is None:
            ctx.leave_alone(layer, choice.reason)
        elif obstacle := _device_obstacle(layer, choice.recipe, ctx) or layer.obstacle():
            ctx.leave_alone(layer, obstacle)
        else:
            recipes[layer] = choice.recipe
            if choice.is_optional:
                optional[layer.family, choice.recipe].append(layer)
    for (_, recipe), family in optional.items():
        # A CPU previews accuracy, so there nothing is left out for speed.
        gpu = ctx.planned_gpu(value(family[0].node).device)
        if gpu and (reason := _why_no_gain(family, recipe, gpu, ctx.config.tokens)):
            for layer in family:
                ctx.leave_alone(layer, reason)
                del recipes[layer]
    return list(recipes.items())


def _why_no_gain(family: list[Linear], recipe: Recipe, gpu: gpus.Gpu, tokens: int | None) -> str | None:
    first, outputs = family[0], [layer.out_features for layer in family]
    why = functools.partial(costs.why_no_gain, gpu, recipe.forward, tokens)
    if isinstance(first, Experts):
        return next(
            filter(None, (why(each.in_features, [each.out_features], fused=True) for each in family)), None
        )
    if isinstance(first, Convolution):
        moved = 0 if value(first.input).stride(1) == 1 else first.in_features + sum(outputs)
        return why(first.in_features, outputs, fused=False, moved=moved)
    producer = before_casts(first.family)
    return why(
        first.in_features, outputs, fused=bool(match_modulated(producer) or match_activation(producer))
    )


def _choose(layer: Linear, ctx: PassContext) -> Choice:
    storage = ctx.storages.get(layer.owner.parameter)
    if ctx.follows_storage and ctx.storages:
        return Choice(storage.packing.recipe) if storage else _uncompressed(layer.owner, ctx)
    choice = choose(ctx.config, layer.owner)
    if storage and choice.recipe and storage.packing.spec_under(choice.recipe) != storage.packing.spec:
        ctx.fallbacks.append(
            f"weights that are compressed as {storage.packing.recipe} run as that, and not as "
            f"{choice.recipe}. Give the config that compressed them, or none."
        )
        return Choice(storage.packing.recipe)
    return choice


def _uncompressed(owner: Owner, ctx: PassContext) -> Choice:
    # By default, `compress` would have left a head, a router or an adapter alone too.
    if owner.is_late and owner.is_linear and not owner.role and not owner.is_adapter:
        ctx.fallbacks.append(
            f"linears such as {owner.name.rpartition('.')[2]!r} were added after the model was compressed, "
            "so they keep the model's own precision. Add them before fx_quant.compress, or call it again."
        )
        return Choice(None, "it was added after the model was compressed")
    return Choice(None, "it is not compressed")


def _device_obstacle(layer: Linear, recipe: Recipe, ctx: PassContext) -> str | None:
    device = value(layer.node).device
    method = method_for(recipe.forward.left, recipe.forward.right)
    if obstacle := gpus.obstacle(device, ctx.gpu(device), needs_fp8_units=method.needs_fp8_units):
        ctx.fallbacks.append(f"{obstacle}, so its linears keep the model's own precision.")
    return obstacle
