"""Timing `generate()` and `generate_batch`, as they are and after `fx_quant.compile`."""

import copy
import statistics
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fx_quant
from fx_quant.config import Config

_MOST_NEW_TOKENS = 128
_WARM_UP_CALLS = 2
_TIMED_CALLS = 3


class Guessing(NamedTuple):
    prompt: Tensor  # Of real text, since random tokens cannot be guessed.
    options: dict[str, Any]


def new_tokens_in(length: int) -> int:
    return min(_MOST_NEW_TOKENS, length // 2)


def race(model: Any, tokens: Tensor, config: Config, guessing: Guessing | None = None) -> dict[str, Any]:
    """Greedy generation that ends at the length of `tokens`, which the model is known to take."""
    from fx_quant.integrations.transformers.private import takes_a_static_cache

    new_tokens = new_tokens_in(tokens.shape[1])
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
    } | ({} if guessing is None else {"speculation": _speculation(ours, request, guessing)})


def race_requests(model: Any, count: int, length: int, config: Config) -> dict[str, Any]:
    """Greedy `generate_batch`, on new random prompts in each call, so that none finds its prefix cached."""
    from transformers import GenerationConfig

    new_tokens, vocabulary = new_tokens_in(length), model.get_input_embeddings().num_embeddings
    lengths = torch.linspace(max((length - new_tokens) // 4, 1), length - new_tokens, count).long().tolist()
    request = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)

    def rate() -> float:
        prompts, start = (
            [torch.randint(vocabulary, (each,)).tolist() for each in lengths],
            time.perf_counter(),
        )
        results = model.generate_batch(prompts, request).values()
        if failure := next((each.error for each in results if each.error), None):
            raise RuntimeError(f"generate_batch failed: {failure}")
        return sum(len(each.generated_tokens) for each in results) / (time.perf_counter() - start)

    rates = {"bf16": max(rate(), rate())}
    fx_quant.compile(model, config)
    rates["fx_quant"] = max(rate(), rate())
    return {
        "requests": count,
        "prompts": [lengths[0], lengths[-1]],
        "new_tokens": new_tokens,
        "tokens_per_second": rates,
    }


def summary_of_requests(found: dict[str, Any]) -> str:
    rates, (shortest, longest) = found["tokens_per_second"], found["prompts"]
    return (
        f"generate_batch(): {rates['fx_quant']:.0f} tokens a second against {rates['bf16']:.0f} in bf16, for "
        f"{found['requests']} requests of {found['new_tokens']} new tokens after {shortest} to {longest}"
    )


def _speculation(model: Any, request: dict[str, Any], guessing: Guessing) -> dict[str, Any]:
    from fx_quant.integrations.transformers.speculation import tokens_a_step

    prompt = guessing.prompt.to(model.device)
    request = request | {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    ways = {"plain": request, "guessing": request | guessing.options}
    rates = {name: request["max_new_tokens"] / _seconds(model, each) for name, each in ways.items()}
    return {"tokens_per_second": rates, "tokens_per_step": tokens_a_step.get(model)}


def summary(found: dict[str, Any]) -> str:
    rates = found["tokens_per_second"]
    text = (
        f"generate(): {rates['fx_quant']:.0f} tokens a second against {rates['bf16']:.0f} in bf16 with a "
        f"{found['bf16_cache']} cache, for {found['new_tokens']} new tokens after {found['prompt']}"
    )
    if "speculation" not in found:
        return text
    rates, accepted = (found["speculation"][name] for name in ("tokens_per_second", "tokens_per_step"))
    text += f"\nWith guesses, for one sequence: {rates['guessing']:.0f} tokens a second"
    text += f" against {rates['plain']:.0f} without"
    return text if accepted is None else f"{text}, and {accepted:.2f} tokens a step"


def _seconds(model: Any, request: dict[str, Any]) -> float:
    times = []
    for _ in range(_WARM_UP_CALLS + _TIMED_CALLS):
        start = time.perf_counter()
        model.generate(**request, return_dict_in_generate=False).cpu()  # The copy waits for the GPU.
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UP_CALLS:])
