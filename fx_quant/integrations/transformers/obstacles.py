"""What keeps the steps of `generate()` from being replayed, where that is known before they run."""

import logging
from typing import Any

from transformers import cache_utils
from transformers.cache_utils import DynamicCache, StaticCache

from fx_quant._base.torch_api.modules import has_forward_hooks
from fx_quant.integrations.transformers import private
from fx_quant.integrations.transformers.step_cache import self_and_cross
from fx_quant.model import reporting
from fx_quant.model.libraries import offloaders_of
from fx_quant.runtime import in_place, replay

log = logging.getLogger("fx_quant")

_KINDS = "Dynamic", "DynamicSlidingWindow", "Static", "StaticSlidingWindow", "LinearAttention", "Dummy"
_HYBRIDS = "Full", "SlidingWindow", "StaticFull", "StaticSlidingWindow"
_LAYERS = {f"{kind}Layer" for kind in (*_KINDS, *(f"LinearAttentionAnd{each}Attention" for each in _HYBRIDS))}


def announce(model: Any, reason: str, subject: str = "generate()") -> None:
    message = f"{subject} runs without CUDA graphs, and so more slowly, because {reason}."
    if replay.can_capture(model.device):
        warn(model, message)
    log.info(message)


def refuse(model: Any, reason: str) -> None:
    """The request runs on transformers' own cache."""
    announce(model, reason)
    announce_exact_cache(model, reason)


def announce_exact_cache(model: Any, reason: str) -> None:
    if (compiler := in_place.compiler_of(model)) is not None and compiler.backend.config.kv_cache != "exact":
        reporting.remember_cache(model, 0)
        compiler.backend.ledger.announce(f"the KV cache stays in the model's precision, because {reason}.")


def warn(model: Any, message: str) -> None:
    if (compiler := in_place.compiler_of(model)) is not None:
        compiler.backend.ledger.announce.warn(message)


def of_request(model: Any, cache: Any, arguments: dict[str, Any]) -> str | None:
    modules, config = list(model.modules()), model.config.get_text_config(decoder=True)
    settings = vars(config) | {name: each for name, each in arguments.items() if each is not None}
    outputs = [
        name for name, each in settings.items() if name.lstrip("_").startswith("output_") and each is True
    ]
    layers = getattr(self_and_cross(cache)[0], "layers", None)
    has_keys = not layers or any(hasattr(each, "update") for each in layers)
    reasons = {
        "it uses no cache of transformers": cache is None,
        "the model is training with checkpoints, which drop the cache": any(
            each.training and vars(each).get("gradient_checkpointing") for each in modules
        ),
        f"{' and '.join(outputs)} is set": any(each != "output_past" for each in outputs),
        # Only causality hides the slots of the cache that are still empty.
        "its attention is not causal": private.looks_ahead(settings),
        f"its attention is {private.attention_of(model)}": private.attention_of(model)
        not in ("sdpa", "eager"),
        # With ALiBi, Falcon claims to, and fails.
        "the model does not support a static cache": (has_keys and not private.takes_a_static_cache(model))
        or settings.get("alibi"),
        "the model is offloaded or spans devices": offloaders_of(*modules),
        "the model has forward hooks": has_forward_hooks(modules),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def of_cache(cache: Any) -> str | None:
    for half in filter(lambda each: each is not None, self_and_cross(cache)):
        if type(half) not in (DynamicCache, StaticCache) or half.offloading:
            return f"its cache is a {type(half).__name__}, or is offloaded"
        for layer in half.layers:
            is_known = type(layer).__name__ in _LAYERS and type(layer).__module__ == cache_utils.__name__
            if not is_known or getattr(vars(layer).get("keys"), "ndim", 4) != 4:
                return f"its cache has a {type(layer).__name__}, which is not updated in place"
            if hasattr(layer, "conv_states") and layer.record_past:
                return "its recurrent layers keep their past states, in order to roll back"
    return None
