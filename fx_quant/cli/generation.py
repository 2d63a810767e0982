"""Timing `generate()`, as it is and after `fx_quant.compile`."""

import copy
import statistics
import time
from typing import Any

import torch
from torch import Tensor

import fx_quant
from fx_quant.config import Config

_MOST_NEW_TOKENS = 128
_WARM_UP_CALLS = 2
_TIMED_CALLS = 3


def race(model: Any, tokens: Tensor, config: Config) -> dict[str, Any]:
    """Greedy generation that ends at the length of `tokens`, which the model is known to take."""
    from fx_quant.integrations.transformers.private import takes_a_static_cache

    new_tokens = min(_MOST_NEW_TOKENS, tokens.shape[1] // 2)
    prompts = tokens[:, :-new_tokens].to(model.device)
    request = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts), "do_sample": False}
    request |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "num_beams": 1, "use_cache": True}
    cache = "static" if takes_a_static_cache(model) else "default"
    stock = {"cache_implementation": "static"} if cache == "static" else {}
    ours = copy.copy(model)  # It lacks what transformers will compile for the original, which runs first.
    seconds = {"bf16": _seconds(model, request | stock)}
    fx_quant.compile(ours, config)
    seconds["fx_quant"] = _seconds(ours, request)
    return {
        "prompt": prompts.shape[1],
        "new_tokens": new_tokens,
        "bf16_cache": cache,
        "tokens_per_second": {name: len(prompts) * new_tokens / each for name, each in seconds.items()},
    }


def summary(found: dict[str, Any]) -> str:
    rates = found["tokens_per_second"]
    return (
        f"generate(): {rates['fx_quant']:.0f} tokens a second against {rates['bf16']:.0f} in bf16 with a "
        f"{found['bf16_cache']} cache, for {found['new_tokens']} new tokens after {found['prompt']}"
    )


def _seconds(model: Any, request: dict[str, Any]) -> float:
    times = []
    for _ in range(_WARM_UP_CALLS + _TIMED_CALLS):
        start = time.perf_counter()
        model.generate(**request, return_dict_in_generate=False).cpu()  # The copy waits for the GPU.
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UP_CALLS:])
