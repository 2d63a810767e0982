"""Noticing from the host that a weight has changed. No one signal sees every update, so a stamp joins them.

- The version counter sees ordinary in-place ops, but not those on `.data`.
- A storage's copy-on-write mark serves as a dirty bit: most writes clear it, with no copy.
- Fused CUDA optimizers slip past both, so a hook counts their steps.

What these miss, a checksum catches on a CPU, and fingerprints.py on a GPU.
"""

import ctypes
import functools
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
    can_read_marked,
    extent,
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
    memory, weight = memory_of(weight), local_shard(weight)
    if memory.is_markable and not is_marked(weight):
        memory.count_write()
        memory.is_markable = try_to_mark(weight)
    content = checksum(weight) if weight.is_cpu else None
    layout = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    return memory, memory.writes, version_of(weight), content, layout


class Snapshot:
    """Tells, in a few C calls a weight, that a call brings the same weights and that none has changed.

    It holds shapes and strides too: torch 2.11 skips a parameter's guards when only its `.data` is replaced.
    """

    def __init__(self, args: Sequence[Any], weights: Sequence[int], copied: Sequence[int]) -> None:
        """Of the arguments at `weights`, only those at `copied` have a content that matters."""
        shards = {position: local_shard(args[position]) for position in weights}
        for position in weights:
            memory_of(args[position])  # So that freeing it counts as a change.
        self._sharded = [position for position in weights if shards[position] is not args[position]]
        # `data_ptr` is the quickest, and would look like a write only where there is a copy to refresh.
        self._others, self._copied = picker(sorted({*weights} - {*copied})), picker(copied)
        self._in_buffers = picker(
            [i for i in copied if shards[i].nbytes != shards[i].untyped_storage().nbytes()]
        )
        self._versioned = picker([position for position in copied if not shards[position].is_inference()])
        self._on_cpu = picker([position for position in copied if shards[position].is_cpu])
        self._state = self._state_of(args)

    def holds(self, args: Sequence[Any]) -> bool:
        try:
            return self._state_of(args) == self._state
        except RuntimeError:  # An inference tensor has taken a weight's place, and has no version.
            return False

    def _state_of(self, args: Sequence[Any]) -> tuple[object, ...]:
        if self._sharded:
            args = [local_shard(arg) for arg in args]
        return (
            counts.changes,
            list(map(Tensor.data_ptr, self._others(args))),
            list(map(storage_address, self._copied(args))),
            list(map(Tensor.storage_offset, self._in_buffers(args))),
            list(map(Tensor.size, self._copied(args))),
            list(map(Tensor.stride, self._copied(args))),
            list(map(read_version, self._versioned(args))),
            list(map(is_marked, self._copied(args))),
            list(map(checksum, self._on_cpu(args))),
        )


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`operator.itemgetter`, which is fast, but for giving a sequence whatever the number of positions."""
    return (
        operator.itemgetter(*positions) if len(positions) > 1 else lambda args: [args[i] for i in positions]
    )


def mark_again(weight: Tensor) -> None:
    """Restore the mark after a graph that is known only to read `weight`: some reads clear it too."""
    if memory_of(weight).is_markable and not is_marked(local_shard(weight)):
        try_to_mark(local_shard(weight))


def unmark(weight: Tensor) -> None:
    """For a capture that will read `weight`, which newer versions of torch refuse while it is marked."""
    local_shard(weight).data_ptr()


def let_captures_read(weight: Tensor) -> None:
    """Do without its mark, where torch refuses to capture a read of a marked tensor."""
    if not can_read_marked(weight):
        memory_of(weight).is_markable = False
        unmark(weight)


def checksum(weight: Tensor) -> int:
    """Of the memory that a CPU tensor spans."""
    start, length = extent(weight)
    return zlib.crc32((ctypes.c_char * length).from_address(start))


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def _count_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return  # A compiled step clears the mark like any other kernel.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            local = local_shard(parameter)
            is_plain = type(local) in (Tensor, torch.nn.Parameter) and local.layout == torch.strided
            if parameter.grad is not None and is_plain and (memory := _memories.get(local.untyped_storage())):
                memory.count_write()
