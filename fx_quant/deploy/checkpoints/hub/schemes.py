"""The `quantization_config` in a hub checkpoint's config.json, and the recipe that it stands for."""

import re
from dataclasses import dataclass, replace
from typing import Any

from fx_quant import recipes
from fx_quant.deploy.checkpoints.files import CONFIG
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.spec import Spec, has_byte_scales, is_integer
from fx_quant.recipes import Product, Recipe

# The keys of config.json that may hold the settings. llm-compressor wrote the second in 2024.
SETTINGS, _ = KEYS = "quantization_config", "compression_config"
LAYOUTS = FP8, COMPRESSED_TENSORS = "fp8", "compressed-tensors"  # In the order in which they are tried.
BLOCK = 128

_MODELOPT = "modelopt"
_PACKED = "pack-quantized"
_FORMATS = ["float-quantized", "naive-quantized", "int-quantized", "mxfp8-quantized", _PACKED]
# What the library takes for a key that is left out.
_DEFAULTS = {"symmetric": True, "dynamic": False, "group_size": None, "block_structure": None}

Table = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    recipe: Recipe
    has_static_inputs: bool = False
    allows_exponents: bool = False  # Whether a scale of one byte is a power of two, whatever the recipe.
    # The targets of each config group, and whether it stores zero points.
    targets: tuple[tuple[str, bool], ...] = ()

    def has_zero_points(self, layer: str) -> bool:
        """A group that names the layer takes priority over one that names its class."""
        by_name = [
            stores
            for target, stores in self.targets
            if target == layer or (target.startswith("re:") and re.match(target.removeprefix("re:"), layer))
        ]
        by_class = [stores for target, stores in self.targets if target == "Linear"]
        return any(by_name or by_class or (stores for _, stores in self.targets))


def settings_in(config: Table) -> Any:
    """None if config.json has none."""
    places = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    found = next((each[key] for key in KEYS for each in places if each.get(key)), None)
    if not isinstance(found, dict) or found.get("quant_method") not in (None, "sparseml", COMPRESSED_TENSORS):
        return found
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
    """Whether the layout keeps the codes in int32 words."""
    return is_integer(recipe.forward.right) and recipe.forward.left is None


def describe(
    recipe: Recipe, layout: str, left_alone: list[str], patterns: list[str], *, in_powers_of_two: bool
) -> Table:
    """`patterns` are regular expressions for more layers that are left alone."""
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
    inputs, weight = operands_of(recipe)
    kind = "mxfp8" if has_byte_scales(weight) else _arguments(weight)["type"]
    group = {"weights": _arguments(weight), "input_activations": inputs and _arguments(inputs, is_input=True)}
    format = _PACKED if is_packed(recipe) else f"{kind}-quantized"
    return {
        "quant_method": layout,
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": format, **group}},
        "ignore": [*left_alone, *(f"re:{each}" for each in patterns)],
    }


def interpret(settings: Any) -> Scheme:
    """Raises for any setting that fx_quant would misread."""
    _expect(settings, quant_method=[*LAYOUTS, _MODELOPT])
    if settings["quant_method"] == _MODELOPT:
        _expect(settings.get("quantization", settings), quant_algo=["FP8"])
        return Scheme(recipes.fp8_rowwise(), has_static_inputs=True)
    if settings["quant_method"] == FP8:
        _expect(settings, fmt=["e4m3", "float8_e4m3fn", None], scale_fmt=["float", "ue8m0", None])
        _expect(settings, weight_block_size=[[BLOCK, BLOCK], None])
        if settings.get("weight_block_size"):
            _expect(settings, activation_scheme=["dynamic", None])
            return Scheme(recipes.fp8_blockwise(), allows_exponents=settings.get("scale_fmt") == "ue8m0")
        _expect(settings, activation_scheme=["dynamic", "static", None])
        return Scheme(recipes.fp8_rowwise(), settings.get("activation_scheme") == "static")
    _expect(settings, format=_FORMATS, transform_config=[None, {}])
    if sparsity := settings.get("sparsity_config"):
        _expect(
            {"sparsity_config": isinstance(sparsity, dict) and sparsity.get("format")},
            sparsity_config=["dense"],
        )
    table = settings.get("config_groups")
    groups = (
        [each for each in table.values() if not _is_for_the_kv_cache(each)] if isinstance(table, dict) else []
    )
    schemes = set(map(_scheme_of, groups))
    if len(schemes) != 1:
        raise ValueError(f"{CONFIG} must have config_groups that all quantize alike.")
    targets = (
        (str(target), group["weights"].get("symmetric") is False)
        for group in groups
        for target in group.get("targets") or ["Linear"]
    )
    return replace(schemes.pop(), targets=tuple(targets))


def _is_for_the_kv_cache(group: Any) -> bool:
    return isinstance(group, dict) and not group.get("weights") and bool(group.get("output_activations"))


def _standard(group_size: Any) -> list[Recipe]:
    both = [recipes.fp8_rowwise(), recipes.fp8_tensorwise(), recipes.fp8_blockwise(), recipes.mxfp8()]
    both.append(recipes.int8(rotation=None))
    is_usable = type(group_size) is int and group_size > 0 and group_size % 32 == 0
    weights = [each.forward.right for each in both]
    weights += [recipes.int4(tile_size=group_size if is_usable else BLOCK).forward.right, Spec("int4")]
    return [*both, *(Recipe(forward=Product(None, each)) for each in weights)]


def _arguments(spec: Spec, *, is_input: bool = False) -> Table:
    format, (across, along) = FORMATS[spec.format], spec.tile
    if along is None:
        shape: Table = {"strategy": "tensor" if across is None else "token" if is_input else "channel"}
    elif across == 1:
        shape = {"strategy": "group", "group_size": along}
    else:
        shape = {"strategy": "block", "block_structure": [across, along]}
    kind = {"num_bits": format.bits, "type": "int" if is_integer(spec) else "float"}
    scales = {"scale_dtype": "torch.uint8"} if has_byte_scales(spec) else {}
    return kind | {"symmetric": not format.has_zero_point} | shape | {"dynamic": is_input} | scales


def _scheme_of(group: Any) -> Scheme:
    _expect(
        group.get("weights") if isinstance(group, dict) else group, actorder=[None, False, "weight", "static"]
    )
    weight = _DEFAULTS | group["weights"]
    inputs = group.get("input_activations")
    if inputs is not None:
        _expect(inputs, type=[weight.get("type")])
        inputs = _DEFAULTS | inputs
    is_static = inputs is not None and inputs.get("strategy") == "tensor" and inputs["dynamic"] is False
    is_tensorwise = inputs is not None and inputs.get("strategy") == "tensor" and not is_static
    # A weight's one scale is repeated for each row, so that it merges with its siblings' exactly.
    weight |= {"strategy": "channel"} if weight.get("strategy") == "tensor" and not is_tensorwise else {}
    weight |= {"symmetric": False} if weight.get("num_bits") == 4 else {}
    options = [each for each in _standard(weight["group_size"]) if bool(each.forward.left) == bool(inputs)]
    options = _matching(options, weight, lambda each: _arguments(each.forward.right))
    if inputs is not None and is_static:
        _expect(inputs, num_bits=[8])
    elif inputs is not None:
        options = _matching(options, inputs, lambda each: _arguments(each.forward.left, is_input=True))
    return Scheme(options[0], is_static)


def _matching(options: list[Recipe], found: Table, arguments: Any) -> list[Recipe]:
    """Narrowed key by key, so that an error names the first setting that no recipe has."""
    for key in ("type", "num_bits", "strategy", "group_size", "block_structure", "symmetric", "dynamic"):
        values = [(_DEFAULTS | arguments(each))[key] for each in options]
        if key != "group_size" or found["strategy"] == "group":
            _expect(found, **{key: values})
            options = [each for each, value in zip(options, values, strict=True) if value == found[key]]
    return options


def _expect(table: Any, **allowed: Any) -> None:
    for key, values in allowed.items():
        found = table.get(key) if isinstance(table, dict) else table
        if not isinstance(table, dict) or found not in values:
            options = " or ".join(dict.fromkeys(map(repr, values)))
            raise ValueError(f"{CONFIG} has {found!r} for {key}, and fx_quant reads only {options}.")
