"""Each job's wait, cold and on a restart, its rate and its peak memory. Every run has a new process."""

import functools
import itertools
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._dynamo.utils import counters

from benchmarks.jobs import JOBS, Requests
from benchmarks.output import Row
from benchmarks.processes import gpu_lock
from benchmarks.timing import timed

_MOST_SECONDS, _MOST_TIMED_SECONDS = 300, 4
_WARMING_REQUESTS, _TIMED_REQUESTS = 4, 26
_WAITS = "first request s", "wait s", "on a restart s"
_COLUMNS = "job", "variant", *_WAITS, "later graphs", "tokens a second", "peak GB", "failure"


def race(names: Sequence[str], at_once: int) -> Iterator[Row]:
    """Runs that are side by side share the host while they compile, and take turns to measure their rates."""
    with ThreadPoolExecutor(at_once) as pool:
        cases = [(name, variant) for name in names for variant in JOBS[name].contestants]
        yield from pool.map(lambda case: measure(*case), cases)


def measure(name: str, variant: str) -> Row:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        row = dict.fromkeys(_COLUMNS, "") | in_a_process(cold, name, variant, cache)
        if not row["failure"]:
            row |= in_a_process(restart, name, variant, cache)
    return row | {"job": name, "variant": variant}


def in_a_process(run: Callable[[str, str], Iterator[Row]], name: str, variant: str, cache: str) -> Row:
    context, row = multiprocessing.get_context("spawn"), {}
    found = context.SimpleQueue()
    process = context.Process(target=_report, args=(functools.partial(run, name, variant), cache, found))
    process.start()
    process.join(_MOST_SECONDS)
    if process.is_alive() or process.exitcode:
        row["failure"] = f"unfinished at {_MOST_SECONDS} s" if process.is_alive() else "crashed"
    process.kill()
    while not found.empty():
        row |= found.get()
    return row


def cold(name: str, variant: str) -> Iterator[Row]:
    requests, waits = _started(name, variant)
    yield {"first request s": waits[0], "wait s": sum(waits)}
    graphs, tokens, seconds = counters["stats"]["unique_graphs"], 0, 0.0
    with gpu_lock:
        for request in itertools.islice(requests, _WARMING_REQUESTS):
            request()
        torch.cuda.reset_peak_memory_stats()
        for request in itertools.islice(requests, _TIMED_REQUESTS):
            count, more = timed(request)
            tokens, seconds = tokens + count, seconds + more
            if seconds > _MOST_TIMED_SECONDS:
                break
    yield {
        "later graphs": counters["stats"]["unique_graphs"] - graphs,
        "tokens a second": tokens / seconds,
        "peak GB": torch.cuda.max_memory_allocated() / 1e9,
    }


def restart(name: str, variant: str) -> Iterator[Row]:
    yield {"on a restart s": sum(_started(name, variant)[1])}


def _report(run: Callable[[], Iterator[Row]], cache: str, found: Any) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    for row in run():
        found.put(row)


def _started(name: str, variant: str) -> tuple[Requests, list[float]]:
    """The later requests, and the time of each of the first. The call that compiles the model counts too."""
    job = JOBS[name]
    requests, setup = timed(functools.partial(job.start, job.model(), variant))
    first, *others = (timed(each)[1] for each in itertools.islice(requests, job.first))
    return requests, [setup + first, *others]
