"""Speculative decoding beside plain decoding: its speed at a fixed rate of right guesses, and real rates."""

import functools
import inspect
import json.decoder
import random
import textwrap
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import fx_quant
from benchmarks.generation import LLAMA_8B, Case, llama
from benchmarks.output import Row
from benchmarks.processes import gpu_lock
from benchmarks.timing import timed
from fx_quant.integrations.transformers.speculation import tokens_a_step

_GUESSES, _SHORT, _LONG, _PROMPT, _ROUNDS = 4, 17, 273, 560, 3
_FIRST, _NEVER = 1000, 100_000  # The last token of each prompt, and where tokens that never follow begin.
_TARGET, _DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def counting_model(config: Any, *, errs_every: int | None = None) -> Any:
    """Its layers are random, but its embeddings outweigh them, and its head picks the next number."""
    model = Case(config).model()
    with torch.no_grad():
        embeddings, head = model.get_input_embeddings().weight.normal_(std=100), model.lm_head.weight
        head.copy_(embeddings.roll(1, 0)).div_(100 * config.hidden_size**0.5)
        if errs_every:
            head[_FIRST + 1 :: errs_every] = 0
    return model


def _prompt(tokens: list[int]) -> torch.Tensor:
    filler = range(_NEVER + 1, _NEVER + _PROMPT - len(tokens))
    return torch.tensor([[*filler, *tokens, _FIRST]], device="cuda")


def requests(draft: Any) -> dict[str, dict[str, Any]]:
    new = range(_FIRST + 1, _FIRST + 1 + _LONG)
    mostly_right = [each for start in new[::_GUESSES] for each in (*range(start, start + _GUESSES), _NEVER)]
    wrong, lookup = (
        [each for token in new for each in (token, _NEVER)],
        {"prompt_lookup_num_tokens": _GUESSES},
    )
    draft.generation_config.update(num_assistant_tokens=_GUESSES, assistant_confidence_threshold=0)
    return {
        "plain": {"inputs": _prompt([])},
        "lookup, 3 of 4 right": {"inputs": _prompt(mostly_right), **lookup},
        "llama-1b drafting, 3 of 4 right": {"inputs": _prompt([]), "assistant_model": draft},
        "lookup, no match": {"inputs": _prompt([]), **lookup},
        "lookup, all wrong": {"inputs": _prompt(wrong), **lookup},
    }


def speed() -> Iterator[Row]:
    model, draft = counting_model(LLAMA_8B), counting_model(llama(2048, 8192, 16), errs_every=_GUESSES)
    fx_quant.compile(model, progress=False)
    calls = {name: functools.partial(model.generate, **each) for name, each in requests(draft).items()}
    first = {name: _seconds(call, _LONG) for name, call in calls.items()}
    times, accepted = {name: list[tuple[float, float]]() for name in calls}, {}
    with gpu_lock:
        for _ in range(_ROUNDS):
            for name in random.sample(list(calls), len(calls)):
                times[name].append((_seconds(calls[name], _SHORT), _seconds(calls[name], _LONG)))
                accepted[name] = 1.0 if name == "plain" else tokens_a_step[model]
    best = {name: list(map(min, zip(*each, strict=True))) for name, each in times.items()}
    rates = {name: (_LONG - _SHORT) / (long - short) for name, (short, long) in best.items()}
    for name, rate in rates.items():
        yield {"case": name, "tokens a step": accepted[name], "tokens a second": rate} | {
            "over plain": rate / rates["plain"],
            "whole request, over plain": best["plain"][1] / best[name][1],
            "first call s": first[name],
        }


def _seconds(call: Callable[..., Any], count: int) -> float:
    tokens, seconds = timed(lambda: call(max_new_tokens=count)[0, -count:].tolist())
    if tokens != list(range(_FIRST + 1, _FIRST + 1 + count)):
        raise RuntimeError("The model did not count, so the rate of right guesses is not the one stated.")
    return seconds


def rounding(layers: int) -> Iterator[Row]:
    """How far logits differ between steps of one token and of several, beside the recipe's own error."""
    model, found = Case(llama(4096, 14336, layers)).model(), {}
    tokens = torch.randint(1, _NEVER, (1, 128), device="cuda").repeat(1, 2)[:, :192]

    def repeating(sequence: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, sequence[:, -128, None], 0)

    def logits(**options: Any) -> torch.Tensor:
        wanted = {"max_new_tokens": 64, "return_dict_in_generate": True, "output_logits": True}
        return torch.cat(model.generate(tokens, logits_processor=[repeating], **wanted, **options).logits[1:])

    found["bf16"] = logits()
    found["bf16, several"] = logits(prompt_lookup_num_tokens=_GUESSES)
    fx_quant.compile(model, progress=False)
    found["fp8"], found["fp8, several"] = logits(), logits(prompt_lookup_num_tokens=_GUESSES)
    for first, second in (
        ("bf16, several", "bf16"),
        ("fp8, several", "fp8"),
        ("fp8", "bf16"),
        ("fp8, several", "bf16"),
    ):
        error = (found[first] - found[second]).norm() / found[second].norm()
        yield {"layers": layers, "logits": first, "against": second, "relative error": error.item()}


def _tasks() -> dict[str, list[str]]:
    prose = (" ".join(topics[name].split()[:110]) for name in ("truth", "naming", "exceptions"))
    code = map(inspect.getsource, (json.decoder.JSONDecoder.decode, textwrap.indent, random.Random.shuffle))
    return {
        "rewriting": [f"Correct any mistakes in this text, and give all of it:\n\n{each}" for each in prose],
        "code editing": [f"Add type hints to this code, and give all of it:\n\n{each}" for each in code],
    }


def acceptance() -> Iterator[Row]:
    """Needs no GPU. The models run unquantized, in fp32, so that no tie is broken in two ways."""
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    model, draft, tokenizer = load(_TARGET), load(_DRAFT), transformers.AutoTokenizer.from_pretrained(_TARGET)
    draft.generation_config.update(num_assistant_tokens=_GUESSES, assistant_confidence_threshold=0)
    fx_quant.compile(model, fx_quant.Config(recipe=None), progress=False)
    ways = {"lookup": {"prompt_lookup_num_tokens": _GUESSES}, "draft": {"assistant_model": draft}}
    ways["lookup of 15"] = {"prompt_lookup_num_tokens": 15}
    for task, prompts in _tasks().items():
        chats = ([{"role": "user", "content": each}] for each in prompts)
        asked = [
            tokenizer.apply_chat_template(each, add_generation_prompt=True, return_tensors="pt")
            for each in chats
        ]
        plain = [model.generate(**each, max_new_tokens=96) for each in asked]
        for way, options in ways.items():
            tokens, steps, same = 0, 0.0, 0
            for inputs, expected in zip(asked, plain, strict=True):
                same += torch.equal(model.generate(**inputs, **options, max_new_tokens=96), expected)
                count = expected.shape[1] - inputs["input_ids"].shape[1] - 1
                tokens, steps = tokens + count, steps + count / tokens_a_step[model]
            yield {"task": task, "way": way, "tokens": tokens, "tokens a step": tokens / steps} | {
                "same output": f"{same} of {len(asked)}"
            }
