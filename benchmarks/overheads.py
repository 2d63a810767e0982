"""What the CPU pays: per call without CUDA graphs, per cold compile, and per layer in the passes."""

import dataclasses
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch.fx import GraphModule

import fx_quant
from benchmarks.generation import CASES
from benchmarks.output import Row
from benchmarks.variants import VARIANTS
from benchmarks.workloads import WORKLOADS, Workload
from fx_quant.cli.timing import ROUNDS

_CALLS = 50


def wall_time() -> Iterator[Row]:
    torch.compiler.reset()
    workload = WORKLOADS["llama-1-token"]
    models = {name: VARIANTS[name](workload.model()) for name in ("bf16", "torchao", "fx_quant")}
    x = workload.input()
    times: dict[str, list[float]] = {name: [] for name in models}
    with torch.no_grad():
        for _ in range(ROUNDS):
            for name in random.sample(list(models), len(models)):
                models[name](x)
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(_CALLS):
                    models[name](x)
                torch.cuda.synchronize()
                times[name].append(1e6 * (time.perf_counter() - start) / _CALLS)
    yield {"workload": "llama-1-token", **{f"{name} µs": statistics.median(t) for name, t in times.items()}}


def requantizing() -> Iterator[Row]:
    """`fx_quant.refresh`, which does what the first call after an update of all the weights does."""
    for name in ("llama-1b", "llama-8b"):
        model, times = CASES[name].model(), []
        fx_quant.compile(model, progress=False)
        with torch.no_grad():
            model(**CASES[name].inputs(), use_cache=False)
        for _ in range(ROUNDS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            fx_quant.refresh(model)
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start))
        billions = sum(each.numel() for each in model.model.layers.parameters()) / 1e9
        yield {"model": name, "billions": billions, "ms a billion": statistics.median(times) / billions}


def cold_compiles(names: Sequence[str]) -> Iterator[Row]:
    """Each compile gets a new process and empty caches. The two variants run side by side."""
    for name in names:
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            peer, ours = pool.map(_cold_compile, [name] * 2, ["torchao", "fx_quant"])
        yield {"workload": name, "torchao s": peer, "fx_quant s": ours, "ratio": ours / peer}


def _cold_compile(name: str, variant: str) -> float:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, torch.no_grad():
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        model, x = WORKLOADS[name].model(), WORKLOADS[name].input()
        start = time.perf_counter()
        VARIANTS[variant](model)(x)
        torch.cuda.synchronize()
        return time.perf_counter() - start


def pass_times() -> Iterator[Row]:
    """Needs no GPU."""
    for layers in (8, 20, 40, 80):
        seconds = _time_in_passes(dataclasses.replace(Workload("llama", 64, 128, 4, 1, 8), layers=layers))
        yield {"layers": layers, "passes s": seconds, "ms per layer": 1000 * seconds / layers}


class _PassesDone(Exception):
    pass


def _time_in_passes(workload: Workload) -> float:
    clock = []

    def start(gm: GraphModule, ctx: Any) -> None:
        clock.append(time.perf_counter())

    def stop(gm: GraphModule, ctx: Any) -> None:
        clock.append(time.perf_counter())
        raise _PassesDone

    torch.compiler.reset()
    backend = fx_quant.backend(passes=[start, *fx_quant.default_passes(), stop])
    try:
        with torch.no_grad():
            torch.compile(workload.model("cpu"), backend=backend)(workload.input("cpu"))
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, _PassesDone):
            raise
    return clock[1] - clock[0]
