"""Errors for the options and models with which continuous batching would silently differ from generate()."""

from collections.abc import Callable
from typing import Any

from fx_quant.integrations.transformers import private

# Each needs a request's earlier tokens, its text or more than one sequence.
_OPTIONS = ["bad_words_ids", "begin_suppress_tokens", "constraints", "dola_layers", "force_words_ids"]
_OPTIONS += ["exponential_decay_length_penalty", "max_time", "min_length", "min_new_tokens", "penalty_alpha"]
_OPTIONS += ["no_repeat_ngram_size", "stop_strings", "token_healing", "watermarking_config"]
_IDLE = {"num_beams": 1, "guidance_scale": 1, "forced_bos_token_id": None, "forced_eos_token_id": None}
_ENTRY_POINTS = "generate_batch", "continuous_batching_context_manager", "init_continuous_batching"


def check(model: Any, config: Any) -> None:
    names = [name for name in _OPTIONS if getattr(config, name, None)]
    names += [name for name, idle in _IDLE.items() if getattr(config, name) not in (None, idle)]
    names += ["sequence_bias" for tokens, _ in _pairs(config.sequence_bias) if len(tokens) > 1][:1]
    if names:
        raise _refusal(f"it does not apply {' or '.join(names)} of the GenerationConfig")
    if private.counts_from_the_end(model):
        raise _refusal("it would not start an activated LoRA at its tokens")
    if private.scales_by_place(model):
        raise _refusal("this model scales its queries by their place in a call, and not by their position")


def members_of_a_wrapper(plain: Any) -> dict[str, Any]:
    """PEFT hands these calls on to the model that it wraps, which knows of no virtual tokens."""

    def guarded(name: str) -> Callable[..., Any]:
        def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            if wrapper.active_peft_config.is_prompt_learning:
                raise _refusal("it would leave out the adapter's virtual tokens")
            return plain.__getattr__(wrapper, name)(*args, **kwargs)

        return call

    return {name: guarded(name) for name in _ENTRY_POINTS}


def _pairs(biases: Any) -> Any:
    return biases.items() if isinstance(biases, dict) else biases or ()


def _refusal(reason: str) -> ValueError:
    return ValueError(f"Continuous batching cannot serve this, because {reason}. generate() can.")
