"""Compiling on many cores, while only one case at a time has the GPU."""

import contextlib
import functools
import gc
import multiprocessing
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from filelock import FileLock

from benchmarks.output import Row

Measure = Callable[..., Iterable[Row]]

# A file, so that several benchmark commands can run side by side too. A backward pass compiles on a thread
# of its own, so the lock belongs to the process.
gpu_lock = FileLock(Path(tempfile.gettempdir()) / "fx_quant_benchmarks.lock", thread_local=False)


def in_turn(measure: Measure, cases: Iterable[tuple[Any, ...]], jobs: int) -> Iterator[Row]:
    """The rows of ``measure(*case)`` for each case. A case's variants always share one process."""
    run = functools.partial(_run, measure)
    if jobs == 1:
        yield from (row for case in cases for row in run(case))
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _keep_to_one_core) as pool:
        yield from (row for rows in pool.map(run, cases) for row in rows)


def _run(measure: Measure, case: tuple[Any, ...]) -> list[Row]:
    torch.compiler.reset()
    _take_turn()
    try:
        with torch.no_grad():
            return list(measure(*case))
    finally:
        torch.compiler.reset()
        gc.collect()
        _hand_over()


@contextlib.contextmanager
def while_compiling() -> Iterator[None]:
    """For a compile that does not go through Dynamo."""
    torch._dynamo.callback_handler.clear()
    _hand_over()
    try:
        yield
    finally:
        _take_turn()


def _take_turn() -> None:
    # The GPU is held throughout, Inductor's tuning on a first call included, except while compiling.
    torch._dynamo.on_compile_start(lambda _: _hand_over())
    torch._dynamo.on_compile_end(lambda _: gpu_lock.acquire())
    gpu_lock.acquire()


def _hand_over() -> None:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    gpu_lock.release()


def _keep_to_one_core() -> None:
    torch._inductor.config.compile_threads = 1
    torch.set_num_threads(1)
