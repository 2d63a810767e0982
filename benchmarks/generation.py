"""`generate()` on whole language models, against transformers' own static cache and CUDA graphs."""

import copy
import functools
import multiprocessing
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch._inductor.utils import fresh_cache

import fx_quant
from benchmarks.models import kernel_times
from benchmarks.output import Row
from benchmarks.timing import timed
from benchmarks.workloads import QWEN3_30B_A3B

_SHORT, _LONG, _ROUNDS = 16, 272, 2
_PROFILED_STEPS = 8
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
VARIANTS = "fx_quant", "stock", "fx_quant in int4", "fx_quant in bf16", "eager"

Generate = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    config: Any
    batch: int = 1
    prompt: int = 512
    also_samples: bool = False
    variants: Sequence[str] = VARIANTS[:2]

    def model(self) -> Any:
        config = copy.deepcopy(self.config)
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        # An end token is looked for at every step, and never found.
        model.generation_config.update(eos_token_id=config.vocab_size, pad_token_id=0)
        return model

    def inputs(self) -> dict[str, Any]:
        """Left-padded, with lengths spread evenly from the whole prompt down to a quarter of it."""
        padding = torch.linspace(0, 0.75 * self.prompt, self.batch, device="cuda").long()
        mask = (torch.arange(self.prompt, device="cuda") >= padding[:, None]).long()
        return {"input_ids": torch.randint_like(mask, 1, 128000) * mask, "attention_mask": mask}


def llama(width: int, mlp: int, layers: int, *, is_tied: bool = False) -> Any:
    sizes = {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "vocab_size": 128256,
    }
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return transformers.LlamaConfig(
        **sizes, **heads, max_position_embeddings=8192, tie_word_embeddings=is_tied
    )


LLAMA_8B, LLAMA_1B = llama(4096, 14336, 32), llama(2048, 8192, 16, is_tied=True)
CASES = {
    "llama-8b": Case(LLAMA_8B, also_samples=True, variants=VARIANTS),
    "llama-8b-batch-16": Case(LLAMA_8B, batch=16),
    "llama-8b-prompt-7500": Case(LLAMA_8B, prompt=7500),
    "llama-1b": Case(LLAMA_1B, variants=VARIANTS),
    "qwen3-moe-12-layers": Case(transformers.Qwen3MoeConfig(**QWEN3_30B_A3B, num_hidden_layers=12)),
}


def race(names: Sequence[str], variants: Sequence[str] | None) -> Iterator[tuple[list[Row], list[Row]]]:
    """Each case's rows, and our time by kernel. All compile side by side, and are then timed in turn."""
    context = multiprocessing.get_context("spawn")
    chosen = {name: variants or CASES[name].variants for name in names}
    # What a process does once belongs to the first call, so stock's is timed in a new process, as ours is.
    with ProcessPoolExecutor(len(names), context) as pool:
        raced = [name for name in names if "stock" in chosen[name]]
        stocks = dict(zip(raced, pool.map(_first_call_of_stock, raced), strict=True))
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        compiled, turn = manager.Barrier(len(names)), manager.Lock()
        for job in [pool.submit(_measure, *case, stocks, compiled, turn) for case in chosen.items()]:
            yield job.result()


def _first_call_of_stock(name: str) -> float:
    call = _variant("stock", CASES[name].model(), CASES[name].inputs())
    with fresh_cache(delete=False):
        return _seconds(call, _SHORT)


def _measure(
    name: str, variants: Sequence[str], stocks: dict[str, float], compiled: Any, turn: Any
) -> tuple[list[Row], list[Row]]:
    try:
        model, inputs = CASES[name].model(), CASES[name].inputs()
        calls = {variant: _variant(variant, model, inputs) for variant in variants}
        first_calls = {"stock": stocks[name]} if name in stocks else {}
        for variant, call in calls.items():
            with fresh_cache(delete=False):
                seconds = _seconds(call, _SHORT)
                first_calls |= {variant: seconds} if variant == variants[0] else {}
                for tokens in (_SHORT, _LONG) if variant != "eager" else ():
                    call(max_new_tokens=tokens)
    finally:
        compiled.wait()
    with turn:
        modes = {name: {}} | ({f"{name}, sampled": _SAMPLING} if CASES[name].also_samples else {})
        rows = [row for label, options in modes.items() for row in _timed(label, calls, options, first_calls)]
        return rows, list(_time_by_kernel(name, calls["fx_quant"])) if "fx_quant" in calls else []


def _time_by_kernel(name: str, call: Generate) -> Iterator[Row]:
    """For one step of decoding: a longer run's kernels, less those of the prompt."""
    prompt, whole = (
        {row["kernel"]: row for row in kernel_times(functools.partial(call, max_new_tokens=tokens), 1)}
        for tokens in (1, 1 + _PROFILED_STEPS)
    )
    for kernel, row in whole.items():
        step = {
            key: (row[key] - prompt.get(kernel, {}).get(key, 0)) / _PROFILED_STEPS
            for key in ("launches", "µs")
        }
        if step["launches"] >= 1:
            yield {"case": name, "kernel": kernel, **step}


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})


def _variant(name: str, model: Any, inputs: dict[str, Any]) -> Generate:
    twin, options = sharing_weights(model), {}
    if name == "stock":
        length = inputs["input_ids"].shape[1] + _LONG
        options = {"cache_implementation": "static", "max_cache_len": 1 << length.bit_length()}
    elif name != "eager":
        warnings.filterwarnings("ignore", "fx_quant: nothing was rewritten")
        recipes = {"fx_quant": "fp8_rowwise", "fx_quant in int4": "int4", "fx_quant in bf16": None}
        fx_quant.compile(twin, fx_quant.Config(recipe=recipes[name]))
    return lambda **more: twin.generate(**inputs, **options, **more)


def _timed(
    label: str, calls: dict[str, Generate], options: Any, first_calls: dict[str, float]
) -> Iterator[Row]:
    """A token's time is the best long run less the best short one, so that the prompt's is left out."""
    lengths = {name: (1, _SHORT, 2 * _SHORT if name == "eager" else _LONG) for name in calls}
    best = {name: [float("inf")] * 3 for name in calls}
    for _ in range(_ROUNDS):
        for name in random.sample(list(calls), len(calls)):
            # Another variant's reads of the shared weights look like writes, after which steps are captured.
            calls[name](max_new_tokens=_SHORT, **options)
            times = [_seconds(calls[name], tokens, **options) for tokens in lengths[name]]
            best[name] = list(map(min, best[name], times))
    rates = {name: (lengths[name][2] - _SHORT) / (long - short) for name, (_, short, long) in best.items()}
    for name, rate in rates.items():
        yield {
            "case": label,
            "variant": name,
            "steps a second": rate,
            "over stock": rate / rates.get("stock", float("nan")),
            "first token ms": 1000 * best[name][0],
            "first call s": first_calls.get(name, ""),
        }


def _seconds(call: Generate, tokens: int, **options: Any) -> float:
    return timed(lambda: call(max_new_tokens=tokens, **options))[1]
