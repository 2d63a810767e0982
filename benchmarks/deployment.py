"""What compressing saves and centring costs, and what tuning and samples gain."""

import argparse
import copy
import functools
import gc
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import fx_quant
from benchmarks import timing, variants
from benchmarks.output import Row
from benchmarks.recipes import LANGUAGE_MODELS, language_model
from benchmarks.workloads import SMALL_MODELS, WORKLOADS
from fx_quant import Config
from fx_quant.accuracy.probe import Probe
from fx_quant.accuracy.samples import as_samples
from fx_quant.accuracy.tuning import observe
from fx_quant.cli import pretrained, text

COMPRESSION_CASES = [
    ("llama-prefill", "fp8_rowwise"),
    ("llama-1-token", "fp8_rowwise"),
    ("llama-1-token", "nf4"),
]
CENTRED = SMALL_MODELS | {name: WORKLOADS[name] for name in ("llama-prefill", "llama-1-token")}
# The differences are of a percent or two.
_ROUNDS = 61
_BUDGET = 0.01


def compression(name: str, recipe: str) -> Iterator[Row]:
    workload, x = WORKLOADS[name], WORKLOADS[name].input()
    cached = variants.ours(workload.model(), recipe=recipe)
    expected = cached(x)  # Also allocates the libraries' workspaces.
    start, model = _allocated(), workload.model()
    linears = sum(each.weight.nbytes for each in model.modules() if isinstance(each, torch.nn.Linear))
    others = _allocated() - start - linears
    compressed = variants.ours(fx_quant.compress(model, Config(recipe=recipe)), recipe=recipe)
    is_identical = torch.equal(compressed(x), expected)
    share = (_allocated() - start - others) / linears
    times = _race({"cached": cached, "compressed": compressed}, x)
    row = {"workload": name, "recipe": recipe, "allocated, over bf16's": f"{share:.3f}"}
    yield row | {f"{key} µs": each for key, each in times.items()} | {"identical": is_identical}


def centring(name: str, folder: Path) -> Iterator[Row]:
    """With every layer centred and, for a small model, with those that `tuning` chose for the real one."""
    model, x = CENTRED[name].model(), CENTRED[name].input()
    samples = as_samples([x], model)
    probe = Probe(model, Config(select="all"), samples)
    centres = observe(probe, samples, tqdm, has_budget=False, needs_logits=False)[0].centres()
    choices = {"none": {}, "all": {parameter: centre.mean for parameter, centre in centres.items()}}
    if name in SMALL_MODELS:
        tuned = Config.load(tuned_config(folder, name)).means or {}
        choices["tuned"] = {f"base.{parameter.partition('.')[2]}": mean for parameter, mean in tuned.items()}
    configs = {key: {"select": "all", "strict": True, "means": means} for key, means in choices.items()}
    times = _race({key: variants.ours(model, **config) for key, config in configs.items()}, x)
    for key in list(choices)[1:]:
        row = {"workload": name, "centred": f"{key} ({len(choices[key])})", "plain µs": times["none"]}
        yield row | {"centred µs": times[key], "cost": f"{times[key] / times['none'] - 1:+.1%}"}


def tuning(folder: Path) -> Iterator[Row]:
    """The KL on text that `tune` did not see. It needs no GPU, and saves configs for `centring`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in LANGUAGE_MODELS:
        (model, rows), short_name = language_model(name), name.rpartition("/")[2]
        seen, unseen = (_samples(model, pick(rows)) for pick in (text.for_tuning, text.for_testing))
        for recipe, max_kl in (("fp8_rowwise", None), ("fp8_rowwise", _BUDGET), ("int8", None)):
            torch.compiler.reset()
            start = time.perf_counter()
            config = fx_quant.tune(model, seen, Config(recipe=recipe), max_kl, progress=False)
            seconds, kl = time.perf_counter() - start, fx_quant.compare(model, unseen, config).kl
            if (recipe, max_kl) == ("fp8_rowwise", None):
                config.save(tuned_config(folder, short_name))
            row = {"model": short_name, "recipe": recipe, "max_kl": max_kl, "KL": f"{kl:.4f}"}
            row |= {"centred": len(config.means or ()), "balanced": len(config.balances or ())}
            yield row | {"moved": len(config.rules), "seconds": round(seconds)}


def rounding() -> Iterator[Row]:
    """The KL on unseen prose after compressing with no samples, with other prose, and with source code."""
    for name in LANGUAGE_MODELS:
        model, rows = language_model(name)
        code = text.sequences(pretrained.tokenizer(name), path=Path(argparse.__file__))
        kinds = {"none": None, "prose": text.for_tuning(rows, 8), "code": code[:8]}
        for recipe, kind in itertools.product(("int4", "nf4"), kinds):
            torch.compiler.reset()
            start, samples = time.perf_counter(), None if kind == "none" else _samples(model, kinds[kind])
            small = fx_quant.compress(
                copy.deepcopy(model), Config(recipe=recipe, prefill="exact"), samples, progress=False
            )
            seconds = round(time.perf_counter() - start)
            kl = fx_quant.compare(model, _samples(model, text.for_testing(rows)), compressed=small).kl
            row = {"model": name.rpartition("/")[2], "recipe": recipe, "samples": kind}
            yield row | {"KL": f"{kl:.4f}", "seconds": seconds}


def _samples(model: torch.nn.Module, rows: torch.Tensor) -> list[dict[str, Any]]:
    return [pretrained.arguments(model, part) for part in rows.split(2)]


def tuned_config(folder: Path, name: str) -> Path:
    return folder / f"{name}.toml"


def _race(models: dict[str, variants.Model], x: torch.Tensor) -> dict[str, float]:
    for model in models.values():
        model(x)
    return timing.race({key: [functools.partial(model, x)] for key, model in models.items()}, _ROUNDS)


def _allocated() -> int:
    gc.collect()
    return torch.cuda.memory_allocated()
