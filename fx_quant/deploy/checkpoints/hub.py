"""The two FP8 layouts of the Hugging Face hub, which config.json's `quantization_config` tells apart."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant import recipes
from fx_quant._base.fallbacks import Announcer
from fx_quant.config.calibration import effects_of
from fx_quant.deploy.checkpoints.contents import Contents, first_names
from fx_quant.deploy.checkpoints.folders import Tensors
from fx_quant.deploy.checkpoints.ownership import CONFIG
from fx_quant.model.naming import Names
from fx_quant.model.storage import Packing, Storage
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.numerics.scales import SMALLEST_SCALE
from fx_quant.recipes import Recipe

SETTINGS = "quantization_config"

# For each `quant_method`, the suffix that turns a weight's name into its scale's name.
_SCALE_SUFFIXES = {"compressed-tensors": "_scale", "fp8": "_scale_inv"}
LAYOUTS = tuple(_SCALE_SUFFIXES)

_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_PER_CHANNEL = _FLOAT8 | {"strategy": "channel", "dynamic": False}
_PER_TOKEN = _FLOAT8 | {"strategy": "token", "dynamic": True}
_BLOCK = [128, 128]

Settings = dict[str, Any]


def pack(contents: Contents, model: nn.Module, layout: str) -> tuple[Tensors, Settings]:
    names, contents = Names(model), _with_plain_experts(contents, layout)
    first = first_names(contents.tensors)
    kept = [name for name in contents.tensors if first[name] == name and name not in contents.transient]
    tensors = {name: contents.tensors[name] for name in kept}
    # Not only nn.Linears: a loader would take stacked experts to be quantized too.
    linears = [owner for owner, _ in names.matrices if owner.is_linear]
    left_alone = list(dict.fromkeys(each.name for each in linears if each.parameter not in contents.storages))
    quantizes_inputs = next(iter(contents.storages.values())).packing.recipe.forward.left is not None
    settings = _settings(layout, left_alone, quantizes_inputs=quantizes_inputs)
    recipe = _recipe(settings)
    for name, storage in contents.storages.items():
        path, _, attribute = name.rpartition(".")
        if attribute != "weight" or not isinstance(names.modules[path], nn.Linear):
            obstacle = "is not the weight of an nn.Linear"
        elif _operands(storage.packing.recipe) != _operands(recipe):
            obstacle = f"is compressed as {storage.packing.recipe}, not as {recipe}"
        elif storage.calibration:
            obstacle = f"is {effects_of(storage.calibration)[0]}"
        else:
            scale = storage.scale if layout == "fp8" else _narrowed(storage.scale, storage.dtype)
            tensors |= {name: storage.data, name + _SCALE_SUFFIXES[layout]: scale}
            continue
        raise ValueError(f"The {layout} layout cannot hold {name}, which {obstacle}. The native layout can.")
    return tensors, settings


def _with_plain_experts(contents: Contents, layout: str) -> Contents:
    stacks = {name: storage for name, storage in contents.storages.items() if storage.packing.is_stack}
    others = {name: storage for name, storage in contents.storages.items() if name not in stacks}
    if not others:
        raise ValueError(f"The {layout} layout cannot hold compressed experts. The native layout can.")
    if stacks:
        Announcer(strict=False)(
            f"the {layout} layout cannot hold compressed experts, so those such as {next(iter(stacks))} are "
            "written dequantized, at their full size. The native layout keeps them compressed."
        )
    plain = {name: storage.dequantized().cpu().contiguous() for name, storage in stacks.items()}
    return Contents(contents.tensors | plain, others, contents.transient)


def unpack(tensors: Tensors, config: Settings, model: nn.Module) -> Contents:
    settings = config.get(SETTINGS)
    if not isinstance(settings, dict):
        raise ValueError(f"{CONFIG} has no {SETTINGS}. Load such a model as usual, and compress it.")
    recipe, suffix = _recipe(settings), _SCALE_SUFFIXES[settings["quant_method"]]
    codes = {name: tensors.pop(name) for name in list(tensors) if tensors[name].dtype == torch.float8_e4m3fn}
    scales = {name: tensors.pop(name + suffix, None) for name in codes}
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.numel()
    # The layouts do not record a weight's type, so it takes that of its neighbours, or else the model's.
    dtypes = [dtype for dtype, _ in sizes.most_common()] + [weight.dtype for weight in model.parameters()]
    dtype = next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), torch.float32)
    storages = {}
    for name, data in codes.items():
        scale = scales[name]
        if scale is None or scale.dtype not in FLOAT_DTYPES or data.dim() != 2:
            raise ValueError(f"{name} is in FP8, but is no matrix with a floating-point {name}{suffix}.")
        packing, parts = (
            Packing(recipe, (data.shape[0], data.shape[1])),
            {"data": data, "scale": scale.float()},
        )
        packing.check(name, parts)
        storages[name] = Storage(packing, dtype, **parts)
    return Contents(tensors, storages)


def _settings(layout: str, left_alone: list[str], *, quantizes_inputs: bool) -> Settings:
    if layout == "fp8":
        own = {
            "activation_scheme": "dynamic",
            "weight_block_size": _BLOCK,
            "modules_to_not_convert": left_alone,
        }
        return {"quant_method": layout, "fmt": "e4m3", **own}
    inputs = _PER_TOKEN if quantizes_inputs else None
    return {
        "quant_method": layout,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": _PER_CHANNEL, "input_activations": inputs}
        },
        "ignore": left_alone,
    }


def _recipe(settings: Settings) -> Recipe:
    """Reject any setting that fx_quant does not implement, such as static input scales."""
    _expect(settings, quant_method=LAYOUTS)
    if settings["quant_method"] == "fp8":
        _expect(settings, weight_block_size=[_BLOCK], activation_scheme=["dynamic", None])
        _expect(settings, fmt=["e4m3", None], scale_fmt=["float", None])
        return recipes.fp8_blockwise()
    _expect(settings, format=["float-quantized", "naive-quantized"], kv_cache_scheme=[None])
    _expect(settings, sparsity_config=[None, {}], transform_config=[None, {}])
    groups = settings.get("config_groups")
    groups = list(groups.values()) if isinstance(groups, dict) else []
    for group in groups:
        _expect(group, output_activations=[None])
        _expect(group.get("weights"), **{key: [value] for key, value in _PER_CHANNEL.items()})
        if group.get("input_activations"):
            _expect(group["input_activations"], **{key: [value] for key, value in _PER_TOKEN.items()})
    kinds = {bool(group.get("input_activations")) for group in groups}
    if len(kinds) != 1:
        raise ValueError(f"{CONFIG} must have config_groups that all quantize alike.")
    return recipes.fp8_rowwise() if kinds.pop() else recipes.fp8_weight_only()


def _expect(table: Any, **allowed: Any) -> None:
    for key, values in allowed.items():
        found = table.get(key) if isinstance(table, dict) else table
        if not isinstance(table, dict) or found not in values:
            options = " or ".join(map(repr, values))
            raise ValueError(f"{CONFIG} has {found!r} for {key}, and fx_quant reads only {options}.")


def _operands(recipe: Recipe) -> tuple[object, object]:
    return recipe.forward.left, recipe.forward.right


def _narrowed(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """In the model's type, as the layout asks, unless fp16 would flush a row's scale towards zero."""
    is_tiny = (scale < torch.finfo(dtype).tiny / 8) & (scale > SMALLEST_SCALE)
    return scale if is_tiny.any() else scale.to(dtype)
