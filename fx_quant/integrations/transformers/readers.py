"""What transformers, vLLM and SGLang would get wrong in a folder that has a standard layout.

Each fault is a name and a clause that follows "which". The servers' are known from their source.
"""

import copy
import dis
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from fx_quant._base.torch_api.modules import own_parameters
from fx_quant.deploy.checkpoints.hub import layers, schemes
from fx_quant.deploy.checkpoints.hub.layout import Packed
from fx_quant.integrations.transformers import private
from fx_quant.model.extensions import plain_class
from fx_quant.model.naming import TOWER, Names
from fx_quant.numerics.spec import NVFP4, has_byte_scales

Faults = Iterator[tuple[str, str]]

# The servers run each of these as one layer.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# Before it had this method, transformers' loader cast no tensor that it renamed.
_CASTS_RENAMED_SCALES = hasattr(HfQuantizer, "get_new_dtype")


def faults(model: Any, packed: Packed) -> Faults:
    names = Names(model)
    yield from _in_the_loader(model, packed)
    yield from (_in_fp8_linears if packed.layout == schemes.FP8 else _in_compressed_tensors)(
        model, names, packed
    )
    yield from _in_servers(names, packed)


def _in_the_loader(model: Any, packed: Packed) -> Faults:
    for name, storage in packed.stored.items():
        (outputs, width), (across, along) = storage.packing.shape, storage.packing.recipe.forward.right.tile
        # It infers a tile's size by division.
        is_ragged = any(
            tile and size > tile and size % tile for size, tile in ((outputs, across), (width, along))
        )
        if is_ragged or (across == 1 and width % (along or 1)):
            yield name, f"is {outputs} x {width}, so that transformers would misread its last tile"
    for patterns in private.converted_names(model):
        if not all("experts" in each for each in patterns):
            yield type(model).__name__, "has weights that transformers splits or joins without their scales"


def _in_fp8_linears(model: Any, names: Names, packed: Packed) -> Faults:
    """On a GPU, transformers swaps in modules of its own. Any other gets the bare codes."""
    skipped = [*packed.settings["modules_to_not_convert"], *private.kept_in_fp32(model)]
    for name, storage in packed.storages.items():
        path = name.rpartition(".")[0]
        parent, _, child = path.rpartition(".")
        is_known = (
            child == "experts" if storage.packing.is_stack else plain_class(names.modules[path]) is nn.Linear
        )
        if not is_known or any(re.match(each, path) or path.endswith(each) for each in skipped):
            yield name, "transformers would load without its scales on a GPU"
        if child in _weights_read_by(plain_class(names.modules[parent])):
            yield name, "the model reads directly, so that transformers would give it bare codes on a GPU"


def _in_compressed_tensors(model: Any, names: Names, packed: Packed) -> Faults:
    kind = type(model).__name__
    if model.config.is_encoder_decoder:
        yield kind, "has an encoder that transformers' generate() runs before it is dequantized"
    if any(type(each).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION for each in names.modules.values()):
        yield kind, "has experts that transformers expects apart in this layout"
    recipes = dict.fromkeys(each.packing.recipe for each in packed.storages.values())
    has_stacks = any(each.packing.is_stack for each in packed.storages.values())
    for recipe in recipes:
        weight = recipe.forward.right
        is_fp8_by_row = weight.format == "e4m3" and weight.tile[1] is None
        if (has_stacks and not is_fp8_by_row) or (private.converted_names(model) and weight.format != "e4m3"):
            yield kind, f"has experts that transformers cannot open in a folder of {recipe}"
        if (has_byte_scales(weight) or weight == NVFP4) and model.dtype != torch.bfloat16:
            yield kind, f"is in {model.dtype}, while transformers dequantizes {recipe} to bf16"
    if any(map(schemes.is_packed, recipes)) and not _initializes_without_weights(model, packed):
        yield kind, "has an initializer that transformers cannot run on packed weights"
    for name in () if _CASTS_RENAMED_SCALES else packed.stored:
        scale = packed.tensors[name.removesuffix("weight") + layers.SCALE]
        if (
            name not in packed.storages
            and ".experts." not in name
            and scale.itemsize > 1
            and scale.dtype != model.dtype
        ):
            yield name, "this release of transformers renames, and then cannot run with scales in fp32"


def _in_servers(names: Names, packed: Packed) -> Faults:
    for owner, _ in names.matrices:
        if owner.is_compressed and owner.role == TOWER:
            yield owner.parameter, f"is {TOWER}, whose scales SGLang does not read"
    for name, storage in packed.stored.items():
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        recipe = storage.packing.recipe
        if ".experts." in name and not (recipe.forward.left and recipe.forward.right.format == "e4m3"):
            yield name, f"is an expert, and vLLM or SGLang fails on those in {recipe}"
        fused = next((each for each in _FUSED if layer in each), ())
        siblings = [f"{parent}.{each}.weight" for each in fused]
        for sibling in siblings:
            if sibling in packed.tensors and sibling not in packed.stored:
                yield name, f"vLLM fuses with {sibling}, and refuses as that is left alone"
            if schemes.operands_of(packed.stored.get(sibling, storage).packing.recipe) != schemes.operands_of(
                recipe
            ):
                yield name, f"vLLM fuses with {sibling}, and refuses as that is in another recipe"
        height = recipe.forward.right.tile[0] or 1
        if name in siblings[:-1] and storage.packing.outputs % height:
            yield (
                name,
                f"has {storage.packing.outputs} rows, so that its scales would overrun vLLM's fused layer",
            )


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """The children whose `weight` the class's methods use, other than to initialize it."""
    found: set[str] = set()
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if "init" not in name:
            steps = [each.argval for each in dis.get_instructions(inspect.unwrap(method))]
            found |= {
                child
                for child, attribute, then in zip(steps, steps[1:], steps[2:], strict=False)
                if attribute == "weight" and isinstance(child, str) and then not in ("device", "shape")
            }
    return found


def _initializes_without_weights(model: Any, packed: Packed) -> bool:
    """A packed layer has no `weight` when transformers runs the model's initializer over it."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            blank = plain_class(model)(copy.deepcopy(model.config))
            for name in (
                name for name, each in packed.storages.items() if schemes.is_packed(each.packing.recipe)
            ):
                path, _, attribute = name.rpartition(".")
                del own_parameters(blank.get_submodule(path))[attribute]
            blank.initialize_weights()
    except Exception:  # It is the model's own code.
        return False
    return True
