"""A model's contents in a layout of the Hugging Face hub, under the names that its library saves."""

import json
from collections import Counter
from dataclasses import replace

import torch
from torch import nn

from fx_quant._base.fallbacks import Announcer
from fx_quant.config.calibration import effects_of
from fx_quant.deploy.checkpoints import hub_layers, schemes, skip_lists
from fx_quant.deploy.checkpoints.contents import Contents, first_names
from fx_quant.deploy.checkpoints.folders import Metadata, Tensors
from fx_quant.deploy.checkpoints.native import blaming_the_manifest
from fx_quant.deploy.checkpoints.rows import NotRows, Rows, as_rows
from fx_quant.deploy.checkpoints.schemes import Settings
from fx_quant.model.libraries import library_of
from fx_quant.model.naming import Names, unwrap
from fx_quant.model.storage import Packing, Storage
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.recipes import Recipe, tables

# In the files' metadata, for the options that the layout has no words for, such as fast_accum.
_RECIPE = "fx_quant_recipe"
_KV_SCALES = {"k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale"}


class DoesNotFit(ValueError):
    def __init__(self, layout: str, name: str, obstacle: str) -> None:
        super().__init__(f"The {layout} layout cannot hold {name}, which {obstacle}. The native layout can.")


def check_recipes(recipes: dict[str, Recipe], layout: str) -> None:
    """The layout holds one recipe, of those that it has words for."""
    held = None
    for name, recipe in recipes.items():
        held = held or schemes.nearest_recipe(recipe, layout)
        if schemes.operands_of(recipe) != schemes.operands_of(held):
            how = "with a rotation" if recipe.forward.right.rotation else f"not as {held}"
            raise DoesNotFit(layout, name, f"is compressed as {recipe}, {how}")


def pack(
    contents: Contents, model: nn.Module, layout: str, *, is_exact: bool
) -> tuple[Tensors, Metadata, Settings]:
    """With `is_exact`, everything comes back bit for bit, or this raises `DoesNotFit`."""
    check_recipes({name: each.packing.recipe for name, each in contents.storages.items()}, layout)
    names, first = Names(model), next(iter(contents.storages.values())).packing.recipe
    recipe = schemes.nearest_recipe(first, layout)
    for name, storage in contents.storages.items():
        obstacle = _obstacle(name, storage, names)
        if obstacle or (is_exact and storage.packing.recipe != first):
            raise DoesNotFit(layout, name, obstacle or "has other options than the first layer")
    renamed = _renamed(contents, model, layout)
    if whole := [
        each for each in renamed.values() if isinstance(each, Rows) and (each.dim() > 2 or each.is_transposed)
    ]:
        contents = _dequantized(
            contents, {origin for each in whole for origin in each.origins()}, layout, is_exact
        )
        renamed = _renamed(contents, model, layout)
    tensors: Tensors = {}
    is_read_by_a_library = bool(library_of(type(unwrap(model))).settings(unwrap(model)))
    for name, tensor in renamed.items():
        if isinstance(tensor, Rows):
            storage = tensor.stored()
            if obstacle := _obstacle_in_the_file(name, storage.packing, recipe, is_read_by_a_library):
                raise DoesNotFit(layout, name, obstacle)
            parts = hub_layers.write(storage, layout, is_exact=is_exact)
            tensors |= {name.removesuffix("weight") + part: stored for part, stored in parts.items()}
        elif not tensor.is_meta:
            tensors[name] = tensor
    is_uniform = all(each.packing.recipe == first for each in contents.storages.values())
    metadata = {_RECIPE: json.dumps(tables.describe(first))} if is_uniform and first != recipe else {}
    skipped, patterns = skip_lists.left_alone(contents, names, renamed), []
    if prefix := getattr(unwrap(model), "base_model_prefix", None):
        quantized = [*contents.storages, *(name for name, each in renamed.items() if isinstance(each, Rows))]
        patterns = skip_lists.for_other_classes(skipped, quantized, prefix)
    return tensors, metadata, schemes.describe(recipe, layout, skipped, patterns)


def unpack(tensors: Tensors, metadata: Metadata, settings: Settings, dtype: torch.dtype) -> Contents:
    """The names stay those of the files. `dtype` is the weights', if no other tensor tells."""
    scheme = schemes.interpret(settings)
    if _RECIPE in metadata:
        with blaming_the_manifest("model"):
            own = tables.resolve_recipe(tables.recipe(json.loads(metadata[_RECIPE])))
        if own is not None and schemes.operands_of(own) == schemes.operands_of(scheme.recipe):
            scheme = replace(scheme, recipe=own)
    layers = {}
    for name in [name for name in tensors if _is_quantized(name, tensors)]:
        layer = name[: name.rfind(".") + 1]
        layers[layer] = {
            part: tensors.pop(layer + part) for part in hub_layers.PARTS if layer + part in tensors
        }
    if stray := next((name for name, each in tensors.items() if each.dtype == torch.float8_e4m3fn), None):
        raise ValueError(f"{stray} is in FP8, but is not the weight of a linear.")
    if unused := [
        name for name in tensors if name.rpartition(".")[2] in _KV_SCALES and tensors[name].numel() == 1
    ]:
        Announcer(strict=False)(
            f"the KV cache stays in the model's precision, so {unused[0]} and its like are not used."
        )
    tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.numel()
    # The layouts do not record a weight's type, so it takes that of its neighbours.
    dtype = next((each for each, _ in sizes.most_common() if each in FLOAT_DTYPES), dtype)
    storages = {
        f"{layer}weight": hub_layers.read(layer, parts, scheme, dtype) for layer, parts in layers.items()
    }
    return Contents(tensors, storages)


def _is_quantized(name: str, tensors: Tensors) -> bool:
    part = name.rpartition(".")[2]
    return part == hub_layers.PACKED or (part == hub_layers.WEIGHT and tensors[name].itemsize == 1)


def _obstacle(name: str, storage: Storage, names: Names) -> str | None:
    path, _, attribute = name.rpartition(".")
    if not storage.packing.is_stack and (
        attribute != "weight" or not isinstance(names.modules[path], nn.Linear)
    ):
        return "is not the weight of an nn.Linear"
    return f"is {effects_of(storage.calibration)[0]}" if storage.calibration else None


def _obstacle_in_the_file(
    name: str, packing: Packing, recipe: Recipe, is_read_by_a_library: bool
) -> str | None:
    if name.rpartition(".")[2] != "weight":
        return "is not stored as a linear's weight"
    if schemes.operands_of(packing.recipe) != schemes.operands_of(recipe):
        return "shares its tiles with the weight beside it"
    across, along = recipe.forward.right.tile
    # transformers infers a tile's size by division, and so misreads a shorter last one.
    is_ragged = any(
        tile and size > tile and size % tile
        for size, tile in zip(packing.shape, (across, along), strict=True)
    )
    if is_read_by_a_library and (is_ragged or (across == 1 and packing.width % (along or 1))):
        return f"is {packing.outputs} x {packing.width}, so that transformers would misread its last tile"
    return None


def _renamed(contents: Contents, model: nn.Module, layout: str) -> Tensors:
    """A tensor that is stored under another name is there too, on the meta device."""
    first, inner = first_names(contents.tensors), unwrap(model)
    plain = {name: each.detach() for name, each in contents.tensors.items() if name not in contents.transient}
    plain = {name: each if first[name] == name else each.to("meta") for name, each in plain.items()}
    try:
        return library_of(type(inner)).hub_names(inner, plain | as_rows(contents.storages))
    except NotRows as error:
        raise DoesNotFit(layout, type(inner).__name__, f"converts its weights: {error}".rstrip(".")) from None


def _dequantized(contents: Contents, stacks: set[Storage], layout: str, is_exact: bool) -> Contents:
    plain = {name: storage for name, storage in contents.storages.items() if storage in stacks}
    others = {name: storage for name, storage in contents.storages.items() if storage not in stacks}
    if is_exact or not others:
        raise DoesNotFit(layout, next(iter(plain)), "the model's library does not store as separate linears")
    Announcer(strict=False)(
        f"the {layout} layout cannot hold these experts, so those such as {next(iter(plain))} are "
        "written dequantized, at their full size. The native layout keeps them compressed."
    )
    values = {name: storage.dequantized().cpu().contiguous() for name, storage in plain.items()}
    return Contents(contents.tensors | values, others, contents.transient)
