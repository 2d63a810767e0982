"""Each job's wait, cold and on a restart, its rate and its peak memory. Every run has a new process."""

import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from benchmarks.jobs import JOBS
from benchmarks.output import Row
from benchmarks.processes import gpu_lock

_TIMED_SECONDS, _MOST_SECONDS = 1.0, 300
_WARMING_REQUESTS = 4
_COLUMNS = "job", "variant", "wait s", "on a restart s", "tokens a second", "peak GB", "failure"


def race(names: Sequence[str], at_once: int) -> Iterator[Row]:
    """Runs that are side by side share the host while they compile, and take turns to measure their rates."""
    with ThreadPoolExecutor(at_once) as pool:
        yield from pool.map(lambda case: measure(*case), itertools.product(names, ("stock", "fx_quant")))


def measure(name: str, variant: str) -> Row:
    row = dict.fromkeys(_COLUMNS, "") | {"job": name, "variant": variant}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        for is_restart in (False, True):
            context = multiprocessing.get_context("spawn")
            found = context.SimpleQueue()
            process = context.Process(target=_run, args=(name, variant, cache, is_restart, found))
            process.start()
            process.join(_MOST_SECONDS)
            is_unfinished = process.is_alive()
            process.kill()
            while not found.empty():
                row |= found.get()
            if is_unfinished or process.exitcode:
                return row | {"failure": f"unfinished at {_MOST_SECONDS} s" if is_unfinished else "crashed"}
    return row


def _run(name: str, variant: str, cache: str, is_restart: bool, found: Any) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    requests = JOBS[name].start(variant)
    wait = sum(_timed(each)[1] for each in itertools.islice(requests, JOBS[name].first))
    found.put({"on a restart s" if is_restart else "wait s": wait})
    if is_restart:
        return
    for request in itertools.islice(requests, _WARMING_REQUESTS):
        request()
    torch.cuda.reset_peak_memory_stats()
    with gpu_lock:
        tokens, seconds = 0, 0.0
        while seconds < _TIMED_SECONDS:
            count, more = _timed(next(requests))
            tokens, seconds = tokens + count, seconds + more
    found.put({"tokens a second": tokens / seconds, "peak GB": torch.cuda.max_memory_allocated() / 1e9})


def _timed(request: Callable[[], int]) -> tuple[int, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    count = request()
    torch.cuda.synchronize()
    return count, time.perf_counter() - start
