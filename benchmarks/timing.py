"""The method: variants race in one process, replayed from CUDA graphs, in shuffled order."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fx_quant.cli import timing
from fx_quant.cli.timing import Call


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), torch.no_grad():
        for call in calls:  # Compiles and tunes, which a capture must not see.
            call()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:  # Or else the case could not hand the GPU on to the next.
            graph.capture_end()
    torch.cuda.synchronize()
    return graph


def race(variants: Mapping[str, Sequence[Call]], rounds: int = timing.ROUNDS) -> dict[str, float]:
    """Each variant's median microseconds per call. A variant is a list of calls that do equal work."""
    times = timing.race({name: capture(calls).replay for name, calls in variants.items()}, rounds)
    return {name: each / len(variants[name]) for name, each in times.items()}


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """The result of one call, and its seconds with the GPU's work included."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start
