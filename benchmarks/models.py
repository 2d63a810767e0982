"""Whole models: compiled bf16, torchao and fx_quant."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks import processes, timing
from benchmarks.variants import VARIANTS, Model
from benchmarks.workloads import WORKLOADS

Row = dict[str, Any]

LARGEST_ERROR_RATIO = 1.1


def _peer_for_error(name: str) -> str:
    return "unfused" if WORKLOADS[name].family == "gpt2" else "torchao"  # torchao converts none of GPT-2.


def _contestants(name: str) -> list[str]:
    return list(dict.fromkeys(["bf16", "torchao", "fx_quant", _peer_for_error(name)]))


def _compile(name: str, variant: str) -> None:
    torch.compiler.reset()
    with torch.no_grad():
        VARIANTS[variant](WORKLOADS[name].model())(WORKLOADS[name].input())
    torch.cuda.empty_cache()


def race(names: Sequence[str], jobs: int) -> Iterator[Row]:
    processes.fill_caches(
        _compile, [(name, variant) for name in names for variant in _contestants(name)], jobs
    )
    for name in names:
        torch.compiler.reset()
        workload, x = WORKLOADS[name], WORKLOADS[name].input()
        models = {variant: VARIANTS[variant](workload.model()) for variant in _contestants(name)}
        with torch.no_grad():
            exact = workload.model().float()(x.float())
            errors = {key: ((model(x) - exact).norm() / exact.norm()).item() for key, model in models.items()}
        times = timing.race({key: [functools.partial(model, x)] for key, model in models.items()})
        peer_error = errors[_peer_for_error(name)]
        yield {
            "workload": name,
            "bf16 µs": times["bf16"],
            "torchao µs": times["torchao"],
            "fx_quant µs": times["fx_quant"],
            "over bf16": times["bf16"] / times["fx_quant"],
            "over torchao": times["torchao"] / times["fx_quant"],
            "error": errors["fx_quant"],
            "peer's error": peer_error,
            "ok": errors["fx_quant"] <= LARGEST_ERROR_RATIO * peer_error,
        }


def profile(names: Sequence[str], variant: str) -> Iterator[Row]:
    for name in names:
        torch.compiler.reset()
        model = VARIANTS[variant](WORKLOADS[name].model())
        for row in time_by_kernel(model, WORKLOADS[name].input()):
            yield {"workload": name, **row}


def time_by_kernel(model: Model, x: torch.Tensor, replays: int = 10) -> Iterator[Row]:
    graph = timing.capture([functools.partial(model, x)])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
    times = defaultdict(list)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name[:70]].append(event.device_time)
    total = sum(map(sum, times.values()))
    for kernel, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        yield {
            "kernel": kernel,
            "launches": len(each) // replays,
            "µs": sum(each) / replays,
            "share": sum(each) / total,
        }
