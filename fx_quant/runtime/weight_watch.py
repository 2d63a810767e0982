"""Noticing that a weight has changed. No one signal sees every update, so a stamp combines them.

- The version counter sees ordinary in-place ops, but not those on `.data`.
- A storage's copy-on-write mark serves as a dirty bit: any write clears it, with no copy.
- Fused CUDA optimizers slip past both, so a hook counts their steps.
- Mapped and shared memory cannot be marked. On a CPU its checksum stands in.
"""

import ctypes
import functools
import weakref
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fx_quant._base.torch_api.tensors import is_marked, local_shard, try_to_mark, version_of


class _Writes:
    """The writes seen on one storage. All its tensors share this, as they share the mark."""

    def __init__(self) -> None:
        self.count = 0
        self.markable = True


_writes: weakref.WeakKeyDictionary[torch.UntypedStorage, _Writes] = weakref.WeakKeyDictionary()


def stamp(weight: Tensor) -> tuple[Any, ...]:
    """A value that stays equal for as long as `weight` has not changed."""
    weight = local_shard(weight)
    storage = weight.untyped_storage()
    writes = _writes.get(storage)
    if writes is None:
        writes = _writes[storage] = _Writes()
        _watch_optimizers()
    content = None
    if not is_marked(weight):
        writes.markable = writes.markable and try_to_mark(weight)
        if weight.is_cpu and not writes.markable:
            content = checksum(weight)
        else:
            writes.count += 1
    version = version_of(weight)
    layout = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    return writes, writes.count, version, content, layout


def forgive_read(weight: Tensor) -> None:
    """Restore the mark after a graph that is known only to read `weight`: some reads clear it too."""
    weight = local_shard(weight)
    writes = _writes.get(weight.untyped_storage())
    if writes is not None and writes.markable:
        try_to_mark(weight)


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
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            local = local_shard(parameter)
            if parameter.grad is not None and type(local) in (Tensor, torch.nn.Parameter):
                writes = _writes.get(local.untyped_storage()) if not local.is_sparse else None
                if writes is not None:
                    writes.count += 1
