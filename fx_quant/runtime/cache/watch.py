"""Noticing from the host that a weight has changed. No one signal sees every update, so a stamp joins them.

- The version counter sees ordinary in-place ops, but not those on `.data`.
- A storage's copy-on-write mark serves as a dirty bit: most writes clear it, with no copy.
- Fused CUDA optimizers slip past both, so a hook counts their steps.
- Mapped and shared memory cannot be marked. On a CPU its checksum stands in.

fingerprints.py catches what these miss on a GPU.
"""

import ctypes
import functools
import itertools
import operator
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fx_quant._base.torch_api.tensors import (
    is_marked,
    local_shard,
    read_version,
    storage_address,
    try_to_mark,
    version_of,
)


@dataclass
class _Counts:
    changes: int = 0  # That anyone has noticed, in any weight.
    optimizer_steps: int = 0


counts = _Counts()


class Memory:
    """What is known of one storage. All its tensors share this, as they share the mark."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.writes = 0
        self.is_markable = True
        self.when_freed: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
        weakref.finalize(storage, self._freed).atexit = False

    def count_write(self) -> None:
        self.writes += 1
        counts.changes += 1

    def _freed(self) -> None:
        counts.changes += 1  # Its address will be used again.
        for listener, action in list(self.when_freed.items()):
            action(listener)


_memories: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = weakref.WeakKeyDictionary()


def memory_of(weight: Tensor) -> Memory:
    storage = local_shard(weight).untyped_storage()
    if (memory := _memories.get(storage)) is None:
        memory = _memories[storage] = Memory(storage)
        _watch_optimizers()
    return memory


def stamp(weight: Tensor) -> tuple[Any, ...]:
    """A value that stays equal for as long as `weight` is not seen to change. It starts with its `Memory`."""
    memory, weight, content = memory_of(weight), local_shard(weight), None
    if not is_marked(weight):
        if memory.is_markable:
            memory.count_write()
            memory.is_markable = try_to_mark(weight)
        if weight.is_cpu and not memory.is_markable:
            content = checksum(weight)
    layout = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    return memory, memory.writes, version_of(weight), content, layout


class Snapshot:
    """Tells in a few hundred nanoseconds a weight that no stamp of `weights` can have changed.

    Shapes, strides and dtypes are left out, as Dynamo's guards hold them.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        shards = list(map(local_shard, weights))
        self._is_sharded = any(map(operator.is_not, shards, weights))
        self._has_versions = [not shard.is_inference() for shard in shards]
        self._needs_checksums = any(shard.is_cpu and not is_marked(shard) for shard in shards)
        self._state = self._state_of(weights)

    def holds(self, weights: Sequence[Tensor]) -> bool:
        try:
            return not self._needs_checksums and self._state_of(weights) == self._state
        except RuntimeError:  # An inference tensor has taken a weight's place, and has no version.
            return False

    def _state_of(self, weights: Sequence[Tensor]) -> tuple[object, ...]:
        weights = list(map(local_shard, weights)) if self._is_sharded else weights
        return (
            counts.changes,
            places_of(weights),
            list(map(read_version, itertools.compress(weights, self._has_versions))),
            list(map(is_marked, weights)),
        )


def places_of(weights: Sequence[Tensor]) -> list[list[Any]]:
    return [list(map(storage_address, weights)), list(map(Tensor.storage_offset, weights))]


def forgive_read(weight: Tensor) -> None:
    """Restore the mark after a graph that is known only to read `weight`: some reads clear it too."""
    if memory_of(weight).is_markable and not is_marked(local_shard(weight)):
        try_to_mark(local_shard(weight))


def checksum(weight: Tensor) -> int:
    """A checksum of a CPU tensor's content."""
    dense = weight.detach().contiguous()
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def _count_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return  # A compiled step clears the mark like any other kernel.
    counts.optimizer_steps += 1
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            local = local_shard(parameter)
            is_plain = type(local) in (Tensor, torch.nn.Parameter) and not local.is_sparse
            if parameter.grad is not None and is_plain and (memory := _memories.get(local.untyped_storage())):
                memory.count_write()
