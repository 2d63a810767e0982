"""The method: variants race in one process, replayed from CUDA graphs, in shuffled order."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

ROUNDS = 11
_MILLISECONDS_PER_ROUND = 10

Call = Callable[[], object]


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), torch.no_grad():
        for call in calls:  # Compiles and tunes, which a capture must not see.
            call()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph


def race(variants: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """Each variant's median microseconds per call. A variant is a list of calls that do equal work."""
    graphs = {name: capture(calls) for name, calls in variants.items()}
    slowest = max(milliseconds(graph.replay, 2) for graph in graphs.values())
    replays = max(1, round(_MILLISECONDS_PER_ROUND / slowest))
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(ROUNDS):
        # The card throttles under load, so a fixed order would favour whoever runs first.
        for name in random.sample(list(graphs), len(graphs)):
            times[name].append(1000 * milliseconds(graphs[name].replay, replays) / len(variants[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def milliseconds(call: Call, replays: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    for _ in range(replays):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / replays
