"""Compiling in other processes."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch._inductor.config
import torch._inductor.runtime.autotune_cache


def fill_caches(compile_one: Callable[..., None], cases: Iterable[tuple[Any, ...]], jobs: int) -> None:
    """Compile each case on `jobs` cores, so that the measuring process finds its code in the disk cache."""
    if jobs > 1:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _share_the_gpu) as pool:
            for future in [pool.submit(compile_one, *case) for case in cases]:
                future.result()


def _share_the_gpu() -> None:
    torch._inductor.config.compile_threads = 1
    # Timings taken on a busy GPU must not be kept: the measuring process tunes for itself.
    torch._inductor.runtime.autotune_cache.AutotuneCache.save = lambda *args, **kwargs: None
