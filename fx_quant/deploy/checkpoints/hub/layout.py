"""A model's contents in a layout of the Hugging Face hub, under the names that its library saves."""

import json
import re
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from fx_quant._base.fallbacks import Announcer
from fx_quant.config.calibration import effects_of
from fx_quant.deploy.checkpoints.contents import Contents, first_names
from fx_quant.deploy.checkpoints.files import SAVE_ID, Metadata, Tensors
from fx_quant.deploy.checkpoints.hub import gpt_oss, kinds, layers, nvfp4, schemes, skip_lists
from fx_quant.deploy.checkpoints.hub.readers import Table
from fx_quant.deploy.checkpoints.hub.rows import NotRows, Rows, as_rows
from fx_quant.deploy.checkpoints.native import DTYPES, blaming_the_manifest, name_of
from fx_quant.model.extensions import plain_class
from fx_quant.model.libraries import library_of
from fx_quant.model.naming import Names, unwrap
from fx_quant.model.storage import Storage
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.numerics.spec import NVFP4
from fx_quant.recipes import Recipe, tables

# In the order in which they are tried.
HUB_LAYOUTS = schemes.FP8, gpt_oss.MXFP4, schemes.COMPRESSED_TENSORS
# In the files' metadata: the dtype of each compressed weight, if the model mixes dtypes.
_DTYPES = "fx_quant_dtypes"
_KV_SCALE = re.compile(r".*(\.(k|v|q|kv|prob)|_proj\.output)_(scale|zero_point)")


class DoesNotFit(ValueError):
    def __init__(self, layout: str, name: str, obstacle: str) -> None:
        self.reason = f"The {layout} layout cannot hold {name}, which {obstacle}."
        super().__init__(f"{self.reason} The native layout can.")


class OtherRecipe(DoesNotFit):
    """The layout has no words for how the model is compressed."""


@dataclass(frozen=True)
class Packed:
    """What is to be written. The compressed weights are there by the model's names and by the files'."""

    layout: str
    settings: Table
    tensors: Tensors
    metadata: Metadata
    storages: dict[str, Storage]
    stored: dict[str, Storage]


def check_recipes(recipes: dict[str, Recipe], layout: str) -> None:
    for name, recipe in recipes.items():
        held = gpt_oss.RECIPE if layout == gpt_oss.MXFP4 else schemes.nearest_recipe(recipe, layout)
        if schemes.operands_of(recipe) != schemes.operands_of(held):
            how = "with a rotation" if recipe.forward.right.rotation else f"not as {held}"
            raise OtherRecipe(layout, name, f"is compressed as {recipe}, {how}")


def pack(contents: Contents, model: nn.Module, layout: str, *, is_exact: bool = False) -> Packed:
    """Raises `DoesNotFit` if a reader would fail, or if `is_exact` and anything would come back changed."""
    names = Names(model)
    for name, storage in contents.storages.items():
        if obstacle := _obstacle(name, storage, names):
            raise DoesNotFit(layout, name, obstacle)
    check_recipes({name: each.packing.recipe for name, each in contents.storages.items()}, layout)
    if layout == gpt_oss.MXFP4:
        return _pack_stacks(contents, model, names)
    renamed = _renamed(contents, model, layout)
    if whole := [
        each for each in renamed.values() if isinstance(each, Rows) and (each.dim() > 2 or each.is_transposed)
    ]:
        contents = _dequantized(
            contents, {origin for each in whole for origin in each.origins()}, layout, is_exact
        )
        renamed = _renamed(contents, model, layout)
    stored, tensors = _compressed_and_plain(renamed)
    two_levels = {name: each for name, each in stored.items() if each.packing.spec == NVFP4}
    scales, factors, rounded = nvfp4.write(two_levels)
    if rounded and is_exact:
        raise DoesNotFit(layout, rounded[0], "has scales too far apart to share one outer scale exactly")
    metadata = _metadata(stored, tensors) | factors
    recipes = {each.packing.recipe for each in contents.storages.values()}
    for name, storage in stored.items():
        if name.rpartition(".")[2] != "weight":
            raise DoesNotFit(layout, name, "is not stored as a linear's weight")
        if storage.packing.recipe not in recipes:
            raise DoesNotFit(layout, name, "shares its tiles with the weight beside it")
        parts = layers.write(storage, layout, is_exact=is_exact) | scales.get(name, {})
        tensors |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
    skipped, patterns = skip_lists.left_alone(contents, names, renamed), []
    if prefix := getattr(unwrap(model), "base_model_prefix", None):
        patterns = skip_lists.for_other_classes(skipped, [*contents.storages, *stored], prefix)
    is_exponent = layout == schemes.FP8 and all(
        (each.scale.frexp()[0] == 0.5).all() for each in stored.values()
    )
    targets = _targets({**contents.storages, **stored}, layout, prefix or "")
    settings = schemes.describe(targets, layout, skipped, patterns, in_powers_of_two=is_exponent)
    packed = Packed(layout, settings, tensors, metadata, contents.storages, stored)
    if fault := library_of(unwrap(model)).misreading(unwrap(model), packed):
        raise DoesNotFit(layout, *fault)
    return packed


def _pack_stacks(contents: Contents, model: nn.Module, names: Names) -> Packed:
    layout, renamed = gpt_oss.MXFP4, _renamed(contents, model, gpt_oss.MXFP4)
    for owner, weight in names.matrices:
        storage, holder = contents.storages.get(owner.parameter), plain_class(names.modules[owner.name])
        is_expert = holder.__name__ == "GptOssExperts" and weight.dim() == 3
        if not (is_expert and gpt_oss.holds(storage.packing) if storage else not is_expert):
            raise OtherRecipe(
                layout, owner.parameter, "is not as in gpt-oss, where all experts and no other layers are"
            )
    stored, tensors = _compressed_and_plain(renamed)
    metadata = _metadata(stored, tensors)
    tensors |= {name + part: each for name in stored for part, each in gpt_oss.write(stored[name]).items()}
    settings = {
        "quant_method": layout,
        "modules_to_not_convert": skip_lists.left_alone(contents, names, renamed),
    }
    return Packed(layout, settings, tensors, metadata, contents.storages, stored)


def _compressed_and_plain(renamed: Tensors) -> tuple[dict[str, Storage], Tensors]:
    stored = {name: each.stored() for name, each in renamed.items() if isinstance(each, Rows)}
    return stored, {name: each for name, each in renamed.items() if name not in stored and not each.is_meta}


def _written(storage: Storage, layout: str) -> Recipe:
    return schemes.as_written(schemes.nearest_recipe(storage.packing.recipe, layout))


def _targets(storages: dict[str, Storage], layout: str, prefix: str) -> dict[Recipe, list[str]]:
    """The commonest recipe needs none."""
    recipes = {name: _written(each, layout) for name, each in storages.items()}
    (usual, _), *others = Counter(recipes.values()).most_common()
    targets: dict[Recipe, list[str]] = {usual: []}
    for recipe, _ in others:
        own, rest = (
            [name for name in recipes if (recipes[name] == recipe) == wanted] for wanted in (True, False)
        )
        targets[recipe] = skip_lists.targets_for(own, rest, prefix)
    return targets


def _metadata(stored: dict[str, Storage], plain: Tensors) -> Metadata:
    """What the layout's own settings would not tell."""
    metadata = {}
    recipes = {name: each.packing.recipe for name, each in stored.items()}
    own = {
        name: tables.describe(recipes[name])
        for name, each in stored.items()
        if recipes[name] != _written(each, schemes.COMPRESSED_TENSORS)
    }
    if own and len(set(recipes.values())) == 1:
        metadata[layers.RECIPE] = json.dumps(next(iter(own.values())))
    elif own:
        metadata[layers.RECIPES] = json.dumps(own)
    dtypes = {each.dtype for each in stored.values()} | {each.dtype for each in plain.values()}
    if len(dtypes.intersection(FLOAT_DTYPES)) > 1:
        metadata[_DTYPES] = json.dumps({name: name_of(each.dtype) for name, each in stored.items()})
    return metadata


def unpack(tensors: Tensors, metadata: Metadata, settings: Table, dtype: torch.dtype) -> Contents:
    """The names stay those of the files. `dtype` is the likeliest for the compressed weights."""
    reader, found = kinds.reader_for(settings), {}
    for stem in dict.fromkeys(reader.stem_of(name, tensor) for name, tensor in tensors.items()):
        if stem is not None:
            found[stem] = {part: tensors.pop(stem + part) for part in reader.parts if stem + part in tensors}
    is_ours = SAVE_ID in metadata
    if unused := [name for name in tensors if _KV_SCALE.fullmatch(name) and not is_ours]:
        Announcer(strict=False)(
            f"the KV cache stays in the model's precision, so {unused[0]} and its like are not used."
        )
    tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
    layers.check_has_no_codes(tensors, "is not part of a linear that is stored in codes")
    with blaming_the_manifest("model"):
        dtypes = {name: DTYPES[each] for name, each in json.loads(metadata.get(_DTYPES, "{}")).items()}
    usual = _usual_dtype(tensors, dtype)
    storages = {}
    for stem, parts in found.items():
        name, (packing, stored) = reader.name_of(stem), reader.read(stem, parts, metadata)
        packing.check(name, stored)
        storages[name] = Storage(packing, dtypes.get(name, usual), **stored)
    return Contents(tensors, storages, has_own_dtypes=is_ours, has_linears=reader.has_linears)


def _usual_dtype(tensors: Tensors, likeliest: torch.dtype) -> torch.dtype:
    """The layouts do not record a weight's type, so it takes one that its neighbours have."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.numel()
    found = [each for each, _ in sizes.most_common() if each in FLOAT_DTYPES]
    return found[0] if found and likeliest not in found else likeliest


def _obstacle(name: str, storage: Storage, names: Names) -> str | None:
    path, _, attribute = name.rpartition(".")
    if not storage.packing.is_stack and (
        attribute != "weight" or not isinstance(names.modules[path], nn.Linear)
    ):
        return "is not the weight of an nn.Linear"
    if storage.is_reordered:
        return "has reordered groups, which compressed-tensors no longer reads"
    return f"is {effects_of(storage.calibration)[0]}" if storage.calibration else None


def _renamed(contents: Contents, model: nn.Module, layout: str) -> Tensors:
    """A tensor that is stored under another name is there too, on the meta device."""
    first, inner = first_names(contents.tensors), unwrap(model)
    plain = {name: each.detach() for name, each in contents.tensors.items() if name not in contents.transient}
    plain = {name: each if first[name] == name else each.to("meta") for name, each in plain.items()}
    try:
        return library_of(inner).hub_names(inner, plain | as_rows(contents.storages))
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
