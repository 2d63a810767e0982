"""One call of `generate()`, and whether the fast path covers it."""

import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import DynamicCache, GenerationMixin, StaticCache

from fx_quant._base.torch_api.modules import has_forward_hooks, own_buffers, own_parameters
from fx_quant.integrations.transformers import kv_cache, private
from fx_quant.model.libraries import offloaders_of
from fx_quant.runtime.in_place import compiler_of

_KNOWN_ARGUMENTS = {
    private.CACHE,
    "attention_mask",
    "decoder_attention_mask",
    "position_ids",
    "encoder_outputs",
}
_KNOWN_ARGUMENTS |= {"use_cache", "logits_to_keep", "tokenizer"}  # The last is for stop strings.
_WINDOWS = {
    "sliding_window": "create_sliding_window_causal_mask",
    "attention_chunk_size": "create_chunked_causal_mask",
}
_WHISPER = "WhisperForConditionalGeneration"  # It takes positions from the mask.


class NotCovered(Exception):
    """The message says why transformers' own loop must run."""


@dataclass(frozen=True)
class Request:
    tokens: Tensor  # Those of the prompt that the cache does not hold yet.
    cache: Any  # transformers' own, which is filled afterwards if the caller can see it.
    past: int  # The tokens that it holds.
    mask: Tensor | None  # Over those and the new ones.
    positions: Tensor | None
    encoded: Tensor | None
    encoder_mask: Tensor | None
    options: tuple[tuple[str, Any], ...]  # Further arguments of each forward call.


def request_of(model: Any, plain: type, input_ids: Tensor, config: Any, arguments: dict[str, Any]) -> Request:
    """`arguments` are what the decoding loop is given for the model."""
    _check_model(model, plain)
    given = {name: each for name, each in arguments.items() if not _is_unset(name, each)}
    is_seq2seq = model.config.is_encoder_decoder
    if is_seq2seq:
        given.pop("inputs_embeds", None)  # The encoder has used them.
    _require(not config.disable_compile, "disable_compile is set")
    _require(config.prefill_chunk_size is None, "prefill_chunk_size is set")
    _require(not config.is_assistant, "the model is drafting for another")
    _require(
        not (config.output_attentions or config.output_hidden_states),
        "attentions or hidden states are asked for",
    )
    _require(given.get("use_cache") and private.CACHE in given, "it uses no KV cache")
    _require(
        given.keys() <= _KNOWN_ARGUMENTS, f"the model is given {sorted(given.keys() - _KNOWN_ARGUMENTS)}"
    )
    _require(input_ids.device == model.device, "the input is on another device than the model")
    _require(given.get("logits_to_keep", 1) == 1, "logits_to_keep is not 1")
    cache = given[private.CACHE]
    _check_cache(cache, config.max_length)
    _check_windows(model, cache, config.max_length)

    past = int(cache.get_seq_length())
    mask = given.get("decoder_attention_mask" if is_seq2seq else "attention_mask")
    covered = private.dropped_mask_length(config) if mask is None else mask.shape[-1]
    # With a mask as long as the prompt, the prompt starts with the tokens that the cache holds.
    tokens = input_ids[:, past:] if covered == input_ids.shape[1] else input_ids
    positions = given.get("position_ids")
    preparer = _preparer_of(model, plain, config.max_length)
    if preparer == _WHISPER and mask is not None:
        positions = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 0)
    _require(tokens.numel() > 0, "the prompt has no token that the cache lacks")
    _require(
        mask is None or mask.shape == (len(tokens), past + tokens.shape[1]), "the mask has an unusual shape"
    )
    _require(
        positions is None or (positions.dim() == 2 and positions.shape[1] >= tokens.shape[1]),
        "the positions have an unusual shape",
    )
    encoder_mask = given.get("attention_mask") if is_seq2seq else None
    _require(encoder_mask is None or encoder_mask.dim() == 2, "the encoder's mask has an unusual shape")
    encoded = given["encoder_outputs"][0] if is_seq2seq else None
    options = tuple((name, given[name]) for name in ("logits_to_keep", "use_cache") if name in given)
    return Request(tokens, cache, past, mask, positions, encoded, encoder_mask, options)


def _is_unset(name: str, argument: Any) -> bool:
    is_empty = type(argument) is dict and not argument
    return argument is None or is_empty or (argument is False and name.startswith("output_"))


def _check_model(model: Any, plain: type) -> None:
    _require(compiler_of(model) is not None, "this instance has not been compiled")
    _require(not model.training, "the model is in training mode")
    # With ALiBi, Falcon claims to, and fails.
    _require(
        private.takes_a_static_cache(model) and not getattr(model.config, "alibi", False),
        "the model does not support a static cache",
    )
    _require(
        private.attention_of(model) in ("sdpa", "eager"), f"its attention is {private.attention_of(model)}"
    )
    config = model.config.get_text_config(decoder=True)
    # Only causality hides the slots of the cache that are still empty.
    looks_ahead = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    _require(getattr(config, "is_causal", True) and not looks_ahead, "its attention is not causal")
    for name in private.REPLACED:
        _require(
            getattr(plain, name) is getattr(GenerationMixin, name) and name not in vars(model),
            f"the model has its own {name}",
        )
    _require("forward" not in vars(model), "a tool has wrapped the model's forward")
    # A CUDA graph would skip them, and they would see work that the caller did not ask for.
    modules = list(model.modules())
    _require(not (has_forward_hooks(modules) or offloaders_of(*modules)), "the model has forward hooks")
    tables = (table for module in modules for table in (own_parameters(module), own_buffers(module)) if table)
    devices = {each.device for table in tables for each in table.values() if each is not None}
    _require(
        len(devices) == 1 and model.device.type in ("cpu", "cuda"), "the model is offloaded or spans devices"
    )


def _preparer_of(model: Any, plain: Any, max_length: int) -> str:
    """The class that prepares each step's inputs, if what it adds to the usual way is known."""
    name = plain.prepare_inputs_for_generation.__qualname__.partition(".")[0]
    # Gemma 3's method differs from the usual one only for images.
    is_known = name in ("GenerationMixin", _WHISPER, "Gemma3ForConditionalGeneration")
    if name in ("Phi3ForCausalLM", "PhimoeForCausalLM"):  # They drop their cache at this length.
        is_known = max_length <= getattr(model.config, "original_max_position_embeddings", max_length)
    own = vars(model).get("prepare_inputs_for_generation")
    # PEFT puts its own in place, which changes nothing for adapters that add no prompt.
    adapter = getattr(getattr(own, "__self__", None), "active_peft_config", None)
    is_plain = (
        own is None or getattr(own, "__self__", None) is model or (adapter and not adapter.is_prompt_learning)
    )
    _require(is_known and is_plain, "the model prepares its inputs in its own way")
    return name


def _check_cache(cache: Any, max_length: int) -> None:
    own, cross = kv_cache.self_and_cross(cache)
    for half in (own, *([cross] if cross is not None else [])):
        _require(
            type(half) in (DynamicCache, StaticCache) and not half.offloading,
            f"its cache is a {type(half).__name__} or is offloaded",
        )
        for layer in half.layers:
            is_plain = type(layer) in kv_cache.PLAIN_LAYERS and not getattr(layer, "record_past", False)
            _require(is_plain, f"its cache has a {type(layer).__name__}")
    full = [layer.get_max_length() for layer in own.layers if not layer.is_sliding]
    _require(
        all(length < 0 or length >= max_length - 1 for length in full), "its static cache may be too short"
    )


def _check_windows(model: Any, cache: Any, max_length: int) -> None:
    """The fast path leaves windows to the mask. A config may have one that the model's masks ignore."""
    config = model.config.get_text_config(decoder=True)
    for setting, mask in _WINDOWS.items():
        if (window := getattr(config, setting, None)) and window < max_length + int(cache.get_seq_length()):
            sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
            _require(any(hasattr(each, mask) for each in sources), f"its masks ignore its {setting}")


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NotCovered(reason)
