"""The private and version-dependent parts of transformers that fx_quant uses."""

import contextlib
import copy
import inspect
import os
from collections.abc import Iterator
from typing import Any

from transformers import GenerationMixin, dynamic_module_utils
from transformers.generation import GenerationMode
from transformers.utils import output_capturing

from fx_quant._base import versions
from fx_quant.integrations.transformers.step_cache import self_and_cross
from fx_quant.model.extensions import plain_class

versions.require("transformers")

# The decoding loops that we have our own for, and the step that runs an encoder.
SAMPLE, ASSISTED = "_sample", "_assisted_decoding"
_ENCODES = (f"_prepare_{kind}encoder_decoder_kwargs_for_generation" for kind in ("text_", ""))
ENCODE = next(name for name in _ENCODES if hasattr(GenerationMixin, name))
APPLY = "_apply"  # What `to`, `cpu` and their kin call.
LOOPS = SAMPLE, "_beam_search", ASSISTED
_PREPARING = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_TOKENS = "decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds"
TOKEN_TYPES = {"token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"}

CACHE = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


def tokens_in(inputs: dict[str, Any]) -> Any:
    """The new tokens among a model's inputs, or their embeddings."""
    for name in _TOKENS:
        if inputs.get(name) is not None:
            return inputs[name]
    return None


def prefill(model: Any, prompt: Any, config: Any, arguments: dict[str, Any]) -> Any:
    return model._prefill(prompt, config, arguments, is_first_iteration=not config.is_assistant)


def update_arguments(model: Any, outputs: Any, arguments: dict[str, Any], count: int) -> dict[str, Any]:
    options = {"is_encoder_decoder": model.config.is_encoder_decoder} | (
        {"num_new_tokens": count} if count > 1 else {}
    )
    return model._update_model_kwargs_for_generation(outputs, arguments, **options)


def new_cache(model: Any, config: Any, arguments: dict[str, Any]) -> Any:
    """It is also put in `arguments`."""
    config = copy.copy(config)
    config.cache_implementation = config.is_assistant = None
    model._prepare_cache_for_generation(config, arguments, GenerationMode.GREEDY_SEARCH, 1, 0)
    return arguments.get(CACHE)


def candidate_generator(
    model: Any, prompt: Any, config: Any, processors: Any, arguments: dict[str, Any], options: dict[str, Any]
) -> Any:
    """It guesses the likeliest tokens, which are also those that sampling most often draws."""
    config = copy.copy(config)
    config.do_sample, config.cache_implementation = False, None
    for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"):
        setattr(config, name, None)
    return model._get_candidate_generator(
        generation_config=config,
        input_ids=prompt,
        logits_processor=processors,
        model_kwargs=arguments,
        **options,
    )


def most_guesses(generator: Any, limit: int) -> int:
    schedule = getattr(
        getattr(generator, "assistant_generation_config", None), "num_assistant_tokens_schedule", ""
    )
    names = "num_output_tokens", "num_mtp_layers", "block_size", "num_assistant_tokens"
    count = next(filter(None, (getattr(generator, name, None) for name in names)), limit)
    return limit if "heuristic" in (schedule or "") else min(int(count), limit)


def keep_schedule(generator: Any) -> None:
    """With this schedule, the next request starts from the number of guesses that this one reached."""
    config = getattr(getattr(generator, "assistant_model", None), "generation_config", None)
    if getattr(config, "num_assistant_tokens_schedule", None) == "heuristic":
        config.num_assistant_tokens = generator.num_assistant_tokens  # type: ignore[union-attr]


def record_past(cache: Any, count: int) -> None:
    """Have `cache` keep what it needs to remove its last `count` tokens."""
    keeps_states = inspect.signature(cache.activate_past_recording).parameters
    cache.activate_past_recording(**{"recurrent_states_to_keep": count} if keeps_states else {})
    if not getattr(cache, "is_croppable", True):
        raise ValueError("Assisted decoding needs a cache that can be cropped, and this model's cannot.")


@contextlib.contextmanager
def restoring_records(cache: Any) -> Iterator[None]:
    """A layer that went on recording would hold every later token."""
    layers = self_and_cross(cache)[0].layers
    names = "record_past", "recurrent_states_to_keep"
    earlier = [{name: vars(each).get(name, 0) for name in names} for each in layers]
    try:
        yield
    finally:
        for layer, state in zip(layers, earlier, strict=False):
            vars(layer).update({name: each for name, each in state.items() if name in vars(layer)})


def rotary_switches(config: Any) -> list[int]:
    """The lengths after which a model may turn to other rotary frequencies."""
    tables = vars(config), getattr(config, "rope_parameters", None) or {}
    return [length for each in tables if (length := each.get("original_max_position_embeddings"))]


def has_own_code_between_steps(model: Any, loop: Any) -> bool:
    functions = loop, *(getattr(model, name) for name in _PREPARING)
    return not all(
        getattr(each, "__module__", "").startswith(("transformers.", "peft.")) for each in functions
    )


def counts_from_the_end(model: Any) -> bool:
    """An activated LoRA applies to a call's last few tokens, however many the call has."""
    configs = getattr(model, "peft_config", {}).values()
    return any(getattr(each, "alora_invocation_tokens", None) for each in configs)


def scales_by_place(model: Any) -> bool:
    """Llama 4's layers with no rotary embedding count from the length of the cache."""
    return any(vars(each).get("attn_temperature_tuning") and not each.use_rope for each in model.modules())


def prepares_as_usual(model: Any) -> bool:
    methods = (
        (getattr(getattr(model, name), "__func__", None), getattr(GenerationMixin, name))
        for name in _PREPARING
    )
    return all(own is usual for own, usual in methods) and not model.is_remote_code()


def declares_a_static_cache(model: Any) -> bool:
    """A model with towers says no for their sake, and leaves the cache to its language model."""
    return any(getattr(each, "_can_compile_fullgraph", False) for each in (model, model.get_decoder()))


def takes_a_static_cache(model: Any) -> bool:
    """Whether it says so, or leaves both masks and attention to transformers' shared functions."""
    names = vars(inspect.getmodule(plain_class(model.get_decoder())) or object)
    return declares_a_static_cache(model) or {"create_causal_mask", "ALL_ATTENTION_FUNCTIONS"} <= names.keys()


def looks_ahead(settings: dict[str, Any]) -> bool:
    return settings.get("use_bidirectional_attention") in (True, "all") or not settings.get("is_causal", True)


def is_sharded(model: Any) -> bool:
    return getattr(model, "_device_mesh", None) is not None


def attention_of(model: Any) -> str:
    return attention_in(model.config.get_text_config(decoder=True))


def attention_in(config: Any) -> str:
    return config._attn_implementation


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


def collected_outputs() -> tuple[str, ...]:
    """Such as "attentions", during a call that asks for them."""
    return tuple(output_capturing._active_collector.get() or ())


def is_collecting_hook(hook: Any) -> bool:
    return getattr(hook, "__globals__", None) is vars(output_capturing)


def pad_token(generation_config: Any) -> Any:
    return generation_config._pad_token_tensor


def is_the_callers(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def decoding_settings(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Older versions switch experts to another implementation while they decode."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()
