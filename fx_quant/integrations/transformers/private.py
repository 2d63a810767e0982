"""The private and version-dependent parts of transformers that fx_quant uses."""

import contextlib
import inspect
import os
from typing import Any

from transformers import GenerationMixin, dynamic_module_utils

from fx_quant._base import versions

versions.require("transformers")

# The decoding loop for greedy search and sampling, and the step that runs an encoder.
SAMPLE = "_sample"
_ENCODES = (f"_prepare_{kind}encoder_decoder_kwargs_for_generation" for kind in ("text_", ""))
ENCODE = next(name for name in _ENCODES if hasattr(GenerationMixin, name))
BEAM_SEARCH, ASSISTED = "_beam_search", "_assisted_decoding"
# The fast path stands in for these, so it cannot serve a model that has its own.
REPLACED = (SAMPLE, "_prefill", "_update_model_kwargs_for_generation")

CACHE = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


def takes_a_static_cache(model: Any) -> bool:
    return bool(model._can_compile_fullgraph)


def attention_of(model: Any) -> str:
    return model.config.get_text_config(decoder=True)._attn_implementation


def loops_over_experts(experts: Any) -> bool:
    return getattr(getattr(experts, "config", None), "_experts_implementation", "") in ("eager", None)


def as_saved(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Renamed, split and joined as `save_pretrained` does it."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def converted_names(model: Any) -> list[list[str]]:
    """For each split or join that the loader may apply, the patterns of the stored names that it takes."""
    from transformers import conversion_mapping, core_model_loading

    conversions = conversion_mapping.get_model_conversion_mapping(model)
    return [
        each.source_patterns for each in conversions if isinstance(each, core_model_loading.WeightConverter)
    ]


def kept_in_fp32(model: Any) -> list[str]:
    return list(model._keep_in_fp32_modules or ())


def ignore_missing_weights(model: Any) -> None:
    model._keys_to_ignore_on_load_missing = {".*"}


def has_adapter(model: Any) -> bool:
    return bool(model._hf_peft_config_loaded)


def save_own_code(model: Any, folder: Any) -> None:
    """The source files of a model that came with remote code."""
    if model._auto_class is not None and os.path.isdir(folder):
        for each in (model, model.config):
            dynamic_module_utils.custom_object_save(each, folder)


def pad_token(generation_config: Any) -> Any:
    return generation_config._pad_token_tensor


def dropped_mask_length(generation_config: Any) -> int:
    """Newer versions drop a mask of all ones, and keep only its length."""
    return getattr(generation_config, "_mask_length", -1)


def is_the_callers(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def decoding_settings(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Older versions switch experts to another implementation while they decode."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()
