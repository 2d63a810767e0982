"""Whole models: compiled bf16, torchao and fx_quant."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import torch

import fx_quant
from benchmarks import timing
from benchmarks.output import Row
from benchmarks.variants import VARIANTS, Model
from benchmarks.workloads import WORKLOADS
from fx_quant.cli.timing import race as race_calls

LARGEST_ERROR_RATIO = 1.1


def race(name: str) -> Iterator[Row]:
    workload, x = WORKLOADS[name], WORKLOADS[name].input()
    peer_for_error = "unfused" if workload.family == "gpt2" else "torchao"  # torchao converts none of GPT-2.
    contestants = dict.fromkeys(["bf16", "torchao", "fx_quant", peer_for_error])
    models = {variant: VARIANTS[variant](workload.model()) for variant in contestants}
    exact = workload.model().float()(x.float())
    errors = {key: ((model(x) - exact).norm() / exact.norm()).item() for key, model in models.items()}
    times = timing.race({key: [functools.partial(model, x)] for key, model in models.items()})
    yield {
        "workload": name,
        "bf16 µs": times["bf16"],
        "torchao µs": times["torchao"],
        "fx_quant µs": times["fx_quant"],
        "over bf16": times["bf16"] / times["fx_quant"],
        "over torchao": times["torchao"] / times["fx_quant"],
        "error": errors["fx_quant"],
        "peer's error": errors[peer_for_error],
        "ok": errors["fx_quant"] <= LARGEST_ERROR_RATIO * errors[peer_for_error],
    }


def by_block(name: str) -> Iterator[Row]:
    workload = WORKLOADS[name]
    whole, cut, x = VARIANTS["fx_quant"](workload.model()), workload.model(), workload.input()
    fx_quant.compile(cut, progress=False)
    calls = {"whole µs": lambda: whole(x), "by block µs": lambda: cut(x)}
    for call in calls.values():
        call()
    ways = {"called": race_calls(calls), "replayed": timing.race({k: [c] for k, c in calls.items()})}
    for way, times in ways.items():
        yield {"workload": name, "way": way, **times, "speed": times["whole µs"] / times["by block µs"]}


def profile(name: str, variant: str) -> Iterator[Row]:
    model = VARIANTS[variant](WORKLOADS[name].model())
    for row in time_by_kernel(model, WORKLOADS[name].input()):
        yield {"workload": name, **row}


def time_by_kernel(model: Model, x: torch.Tensor) -> Iterator[Row]:
    return kernel_times(timing.capture([functools.partial(model, x)]).replay)


def kernel_times(call: timing.Call, replays: int = 10) -> Iterator[Row]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(replays):
            call()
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
