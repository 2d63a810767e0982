"""Decoding with the 8-bit KV cache, beside the same model with its 16-bit one."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import fx_quant
from benchmarks.generation import LLAMA_8B, Case, sharing_weights
from benchmarks.output import Row
from benchmarks.timing import timed

_CASES = (1, 512, 5), (8, 16_000, 1)  # Sequences, their tokens, and the rounds to take the best of.
_CACHES = "exact", "8bit"
_SHORT, _LONG = 16, 272


def race() -> Iterator[Row]:
    model = Case(LLAMA_8B).model()
    models = {cache: sharing_weights(model) for cache in _CACHES}
    for cache, twin in models.items():
        fx_quant.compile(twin, fx_quant.Config(kv_cache=cache), progress=False)
    for case in _CASES:
        yield from _compared(models, *case)


def _compared(models: dict[str, Any], sequences: int, tokens: int, rounds: int) -> Iterator[Row]:
    """A step's time is a long run less a short one, so that the prompt's is left out."""
    prompts, rows = torch.randint(1, 1000, (sequences, tokens), device="cuda"), {}
    for cache, model in models.items():
        generate = functools.partial(model.generate, prompts, attention_mask=torch.ones_like(prompts))
        memory = _memory_of(generate)
        short, long = (
            min(timed(functools.partial(generate, max_new_tokens=new))[1] for _ in range(rounds))
            for new in (_SHORT, _LONG)
        )
        rows[cache] = {"step µs": 1e6 * (long - short) / (_LONG - _SHORT), **memory}
    for cache, row in rows.items():
        speed = rows["exact"]["step µs"] / row["step µs"]
        yield {"sequences": sequences, "tokens": tokens, "cache": cache, **row, "over exact": speed}


def _memory_of(generate: Any) -> Row:
    """What a request holds while it decodes, and at most, beyond what stays allocated after it."""
    held = []

    def look(tokens: torch.Tensor, scores: Any) -> bool:
        held.append(torch.cuda.memory_allocated())
        return len(held) == _SHORT

    torch.cuda.reset_peak_memory_stats()
    generate(max_new_tokens=_LONG, stopping_criteria=[look])
    peak, after = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    return {"decoding GB": (held[-1] - after) / 1e9, "peak GB": (peak - after) / 1e9}
