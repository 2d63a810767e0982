"""Racing variants on a GPU."""

import random
import statistics
from collections.abc import Callable, Mapping

import torch

ROUNDS = 11
_MILLISECONDS_PER_ROUND = 10

Call = Callable[[], object]


def race(calls: Mapping[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """Each call's median time in microseconds. All must be warm."""
    slowest = max(_milliseconds(call, 2) for call in calls.values())
    repeats = max(1, round(_MILLISECONDS_PER_ROUND / slowest))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        # The GPU throttles under load, so a fixed order would favour whoever runs first.
        for name in random.sample(list(calls), len(calls)):
            times[name].append(1000 * _milliseconds(calls[name], repeats))
    return {name: statistics.median(samples) for name, samples in times.items()}


def _milliseconds(call: Call, repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats
