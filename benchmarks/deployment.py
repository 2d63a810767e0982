"""What compressing saves and centring costs, and what tuning gains."""

import functools
import gc
import time
from collections.abc import Iterator

import torch

import fx_quant
from benchmarks import timing, variants
from benchmarks.output import Row
from benchmarks.recipes import LANGUAGE_MODELS, language_model
from benchmarks.workloads import SMALL_MODELS, WORKLOADS
from fx_quant import Config
from fx_quant.cli import pretrained, text

COMPRESSION_CASES = [
    ("llama-prefill", "fp8_rowwise"),
    ("llama-1-token", "fp8_rowwise"),
    ("llama-1-token", "nf4"),
]
_CENTRED = SMALL_MODELS | {name: WORKLOADS[name] for name in ("gpt2-large", "llama-prefill", "llama-1-token")}
CENTRING_CASES = [(name,) for name in _CENTRED]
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


def centring(name: str) -> Iterator[Row]:
    model, x = _CENTRED[name].model(), _CENTRED[name].input()
    means = fx_quant.tune(model, [x], Config(select="all")).means
    models = {
        "plain": variants.ours(model, select="all"),
        "centred": variants.ours(model, select="all", means=means),
    }
    times = _race(models, x)
    row = {"workload": name} | {f"{key} µs": each for key, each in times.items()}
    yield row | {"cost": f"{times['centred'] / times['plain'] - 1:+.1%}"}


def tuning() -> Iterator[Row]:
    """The KL on text that `tune` did not see. It needs no GPU."""
    for name in LANGUAGE_MODELS:
        model, rows = language_model(name)
        seen, unseen = (
            [pretrained.arguments(model, part) for part in pick(rows).split(2)]
            for pick in (text.for_tuning, text.for_testing)
        )
        for label, max_kl in (("no", None), ("centred", None), (f"max_kl={_BUDGET}", _BUDGET)):
            torch.compiler.reset()
            start = time.perf_counter()
            config = Config() if label == "no" else fx_quant.tune(model, seen, max_kl=max_kl)
            seconds, kl = time.perf_counter() - start, fx_quant.compare(model, unseen, config).kl
            row = {"model": name.rpartition("/")[2], "tuned": label, "KL": f"{kl:.4f}"}
            yield row | {"layers moved": len(config.rules), "seconds": round(seconds)}


def _race(models: dict[str, variants.Model], x: torch.Tensor) -> dict[str, float]:
    for model in models.values():
        model(x)
    return timing.race({key: [functools.partial(model, x)] for key, model in models.items()}, _ROUNDS)


def _allocated() -> int:
    gc.collect()
    return torch.cuda.memory_allocated()
