"""The `quantization_config` of checkpoints that keep a `weight_scale`, and the recipes that it stands for."""

import re
from dataclasses import dataclass
from typing import Any

from fx_quant import recipes
from fx_quant.deploy.checkpoints.files import CONFIG
from fx_quant.deploy.checkpoints.hub.readers import Table, expect
from fx_quant.model.reporting import DYNAMIC_INPUT_SCALES, EXACT_INPUT, UNBOUNDED_INPUT
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.spec import NVFP4, Spec, has_byte_scales, is_integer
from fx_quant.recipes import Product, Recipe

# The keys of config.json that may hold the settings. llm-compressor wrote the second in 2024.
SETTINGS, _ = KEYS = "quantization_config", "compression_config"
FP8, COMPRESSED_TENSORS = "fp8", "compressed-tensors"
BLOCK = 128

_ANY = "Linear"
_BY_GROUP = "group", "dynamic", True  # The values of `actorder` with which layers have a `weight_g_idx`.
_MIXED = "mixed-precision"
_FORMATS = [
    f"{kind}-quantized" for kind in ("float", "naive", "int", "mxfp8", "pack", "nvfp4-pack", "mxfp4-pack")
]
# What the library takes for a key that is left out.
_DEFAULTS = {"symmetric": True, "dynamic": False, "group_size": None, "block_structure": None}


@dataclass(frozen=True)
class Scheme:
    recipe: Recipe
    notes: tuple[str, ...] = ()
    allows_exponents: bool = False  # Whether a scale of one byte is a power of two, whatever the recipe.
    has_zero_points: bool = False
    has_g_idx: bool = False


# By target: a layer's name, a regular expression after "re:", or a class.
Schemes = dict[str, Scheme]


def scheme_for(layer: str, schemes: Schemes) -> Scheme:
    """As in the library, a name goes before a regular expression, and that before a class."""
    patterns = sorted(each for each in schemes if each.startswith("re:"))
    matches = [layer, *(each for each in patterns if re.match(each.removeprefix("re:"), layer)), _ANY]
    if found := next((schemes[each] for each in matches if each in schemes), None):
        return found
    # The files may name layers otherwise than the model did.
    if len({each.recipe for each in schemes.values()}) > 1:
        raise ValueError(f"{layer} is quantized, but none of the config_groups in {CONFIG} targets it.")
    return max(schemes.values(), key=lambda each: (each.has_zero_points, each.has_g_idx))


def settings_in(config: Table) -> Any:
    """None if config.json has none."""
    places = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    found = next((each[key] for key in KEYS for each in places if each.get(key)), None)
    if not isinstance(found, dict) or found.get("quant_method") not in (None, "sparseml", COMPRESSED_TENSORS):
        return found
    if "load_in_4bit" in found:  # Older releases of transformers named no method for bitsandbytes.
        return found | {"quant_method": "bitsandbytes"}
    if "config_groups" in found and "quant_algo" in found:
        return found | {"quant_method": "modelopt"}
    if "config_groups" in found:  # The first releases of compressed-tensors had another name, or none.
        return found | {"quant_method": COMPRESSED_TENSORS}
    # A model that is only pruned has plain weights, or lacks them.
    return None if "sparsity_config" in found and not any(SETTINGS in each for each in places) else found


def without_settings(config: Table) -> Table:
    kept = {key: value for key, value in config.items() if key not in KEYS}
    text = kept.get("text_config")
    return kept | {"text_config": without_settings(text)} if isinstance(text, dict) else kept


def nearest_recipe(recipe: Recipe, layout: str) -> Recipe:
    """The recipe with the same operands if the layout has one, and else the layout's usual recipe."""
    options = [recipes.fp8_blockwise()] if layout == FP8 else _standard(recipe.forward.right.tile[1])
    return next((each for each in options if operands_of(each) == operands_of(recipe)), options[0])


def as_written(recipe: Recipe) -> Recipe:
    """One scale a tensor is written for each row, or vLLM would round fused layers again to share one."""
    is_tensorwise = operands_of(recipe) == operands_of(recipes.fp8_tensorwise())
    return recipes.fp8_rowwise() if is_tensorwise else recipe


def operands_of(recipe: Recipe) -> tuple[Spec | None, Spec]:
    return recipe.forward.left, recipe.forward.right


def is_packed(recipe: Recipe) -> bool:
    """Whether the layout keeps the codes under another name than `weight`."""
    weight = recipe.forward.right
    return FORMATS[weight.format].bits == 4 or (is_integer(weight) and recipe.forward.left is None)


def describe(
    targets: dict[Recipe, list[str]],
    layout: str,
    left_alone: list[str],
    patterns: list[str],
    *,
    in_powers_of_two: bool,
) -> Table:
    """A recipe with no `targets` is for all other layers. `patterns` match more that are left alone."""
    if layout == FP8:
        own = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
        own |= {"scale_fmt": "ue8m0"} if in_powers_of_two else {}
        # vLLM reads the second list, and takes no patterns.
        return {
            "quant_method": layout,
            **own,
            "modules_to_not_convert": [*left_alone, *patterns],
            "ignored_layers": left_alone,
        }
    groups = [{"targets": each or [_ANY]} | _group_for(recipe) for recipe, each in targets.items()]
    formats = {each["format"] for each in groups}
    return {
        "quant_method": layout,
        "format": formats.pop() if len(formats) == 1 else _MIXED,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": each for index, each in enumerate(groups)},
        "ignore": [*left_alone, *(f"re:{each}" for each in patterns)],
    }


def _group_for(recipe: Recipe) -> Table:
    inputs, weight = operands_of(recipe)
    if weight.format == "e2m1":
        kind = "nvfp4-pack" if weight == NVFP4 else "mxfp4-pack"
    elif is_packed(recipe):
        kind = "pack"
    else:
        kind = "mxfp8" if has_byte_scales(weight) else _arguments(weight)["type"]
    group = {"weights": _arguments(weight), "input_activations": inputs and _arguments(inputs, is_input=True)}
    return {"format": f"{kind}-quantized", **group}


def of_fp8(settings: Table) -> Schemes:
    expect(settings, fmt=["e4m3", "float8_e4m3fn", None], scale_fmt=["float", "ue8m0", None])
    expect(settings, weight_block_size=[[BLOCK, BLOCK], None])
    if settings.get("weight_block_size"):
        expect(settings, activation_scheme=["dynamic", None])
        return {_ANY: Scheme(recipes.fp8_blockwise(), allows_exponents=settings.get("scale_fmt") == "ue8m0")}
    expect(settings, activation_scheme=["dynamic", "static", None])
    is_static = settings.get("activation_scheme") == "static"
    return {_ANY: Scheme(recipes.fp8_rowwise(), (DYNAMIC_INPUT_SCALES,) * is_static)}


def of_fbgemm(settings: Table) -> Schemes:
    return {_ANY: Scheme(recipes.fp8_rowwise(), (UNBOUNDED_INPUT,))}


def of_model_optimizer(settings: Table) -> Schemes:
    known = {
        "FP8": Scheme(recipes.fp8_rowwise(), (DYNAMIC_INPUT_SCALES,)),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme(recipes.fp8_rowwise()),
        "NVFP4": Scheme(recipes.nvfp4(), (EXACT_INPUT,)),
        "W4A16_NVFP4": Scheme(recipes.nvfp4()),
    }
    settings = settings.get("quantization", settings)
    expect(settings, quant_algo=[*known, "MIXED_PRECISION"])
    by_layer = {_ANY: settings} if settings["quant_algo"] in known else settings.get("quantized_layers")
    if not isinstance(by_layer, dict) or not by_layer:
        raise ValueError(f"{CONFIG} has MIXED_PRECISION for quant_algo, and no quantized_layers.")
    for each in by_layer.values():
        expect(each, quant_algo=list(known), pre_quant_scale=[False, None])
        expect(each, **{"group_size": [NVFP4.tile[1], None]} if "NVFP4" in each["quant_algo"] else {})
    return {layer: known[each["quant_algo"]] for layer, each in by_layer.items()}


def of_compressed_tensors(settings: Table) -> Schemes:
    expect(settings, format=[*_FORMATS, _MIXED], transform_config=[None, {}])
    if sparsity := settings.get("sparsity_config"):
        expect(
            {"sparsity_config": isinstance(sparsity, dict) and sparsity.get("format")},
            sparsity_config=["dense"],
        )
    table = settings.get("config_groups")
    groups = (
        [each for each in table.values() if not _is_for_the_kv_cache(each)] if isinstance(table, dict) else []
    )
    if not groups:
        raise ValueError(f"{CONFIG} has no config_groups for weights.")
    found: Schemes = {}
    for scheme, group in zip(list(map(_scheme_of, groups)), groups, strict=True):
        for target in map(str, group.get("targets") or [_ANY]):
            _check_pattern(target)
            if found.setdefault(target, scheme) != scheme:
                raise ValueError(f"{CONFIG} has config_groups that quantize {target} in two ways.")
    return found


def _check_pattern(target: str) -> None:
    try:
        re.compile(target.removeprefix("re:") if target.startswith("re:") else "")
    except re.error as error:
        raise ValueError(
            f"{CONFIG} has the target {target!r}, which is no regular expression: {error}."
        ) from None


def _is_for_the_kv_cache(group: Any) -> bool:
    return isinstance(group, dict) and not group.get("weights") and bool(group.get("output_activations"))


def _standard(group_size: Any) -> list[Recipe]:
    both = [recipes.fp8_rowwise(), recipes.fp8_tensorwise(), recipes.fp8_blockwise(), recipes.mxfp8()]
    both += [recipes.int8(rotation=None), recipes.mxfp4()]
    is_usable = type(group_size) is int and group_size > 0 and group_size % 32 == 0
    weights = [each.forward.right for each in both]
    weights += [recipes.int4(tile_size=group_size if is_usable else BLOCK).forward.right, Spec("int4"), NVFP4]
    return [*both, *(Recipe(forward=Product(None, each)) for each in weights)]


def _arguments(spec: Spec, *, is_input: bool = False) -> Table:
    format, (across, along) = FORMATS[spec.format], spec.tile
    if along is None:
        shape: Table = {"strategy": "tensor" if across is None else "token" if is_input else "channel"}
    elif across == 1:
        shape = {"strategy": "tensor_group" if spec == NVFP4 else "group", "group_size": along}
    else:
        shape = {"strategy": "block", "block_structure": [across, along]}
    kind = {"num_bits": format.bits, "type": "int" if is_integer(spec) else "float"}
    scales = {"scale_dtype": "torch.uint8"} if has_byte_scales(spec) else {}
    scales |= {"scale_dtype": "torch.float8_e4m3fn"} if spec == NVFP4 else {}
    return kind | {"symmetric": not format.has_zero_point} | shape | {"dynamic": is_input} | scales


def _scheme_of(group: Any) -> Scheme:
    orders = [None, False, "weight", "static", *_BY_GROUP]
    expect(group.get("weights") if isinstance(group, dict) else group, actorder=orders)
    expect(group, format=[*_FORMATS, None])
    weight = _DEFAULTS | group["weights"]
    inputs, notes = group.get("input_activations"), tuple[str, ...]()
    layout = {
        "has_zero_points": weight["symmetric"] is False,
        "has_g_idx": weight.get("actorder") in _BY_GROUP,
    }
    if inputs is not None and weight.get("strategy") == "tensor_group":
        expect(inputs, type=["float"], num_bits=[4])
        inputs, notes = None, (EXACT_INPUT,)
    if inputs is not None:
        expect(inputs, type=[weight.get("type")])
        inputs = _DEFAULTS | inputs
    is_static = inputs is not None and inputs.get("strategy") == "tensor" and inputs["dynamic"] is False
    is_tensorwise = inputs is not None and inputs.get("strategy") == "tensor" and not is_static
    # A weight's one scale is repeated for each row, so that it merges with its siblings' exactly.
    weight |= {"strategy": "channel"} if weight.get("strategy") == "tensor" and not is_tensorwise else {}
    weight |= {"symmetric": False} if (weight.get("num_bits"), weight.get("type")) == (4, "int") else {}
    options = [each for each in _standard(weight["group_size"]) if bool(each.forward.left) == bool(inputs)]
    options = _matching(options, weight, lambda each: _arguments(each.forward.right))
    if inputs is not None and is_static:
        expect(inputs, num_bits=[8])
    elif inputs is not None:
        options = _matching(options, inputs, lambda each: _arguments(each.forward.left, is_input=True))
    return Scheme(options[0], (DYNAMIC_INPUT_SCALES,) if is_static else notes, **layout)


def _matching(options: list[Recipe], found: Table, arguments: Any) -> list[Recipe]:
    """Narrowed key by key, so that an error names the first setting that no recipe has."""
    for key in ("type", "num_bits", "strategy", "group_size", "block_structure", "symmetric", "dynamic"):
        values = [(_DEFAULTS | arguments(each))[key] for each in options]
        if key != "group_size" or found["strategy"] in ("group", "tensor_group"):
            expect(found, **{key: values})
            options = [each for each, value in zip(options, values, strict=True) if value == found[key]]
    return options
