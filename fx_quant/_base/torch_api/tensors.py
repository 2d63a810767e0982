"""Tensors, their storage, and the fake tensors that tracing computes on."""

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for as contiguous_strides
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    is_fake,
    maybe_get_fake_mode,
    unset_fake_temporarily,
)
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

no_torch_function: Any = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
# These three are C functions, so that a warm call can map them over hundreds of weights.
is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Of the storage's first byte. Unlike `data_ptr()`, reading it never counts as a write.
storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
read_version: Callable[[Tensor], int] = operator.attrgetter("_version")


def try_to_mark(tensor: Tensor) -> bool:
    """Set the storage's copy-on-write mark. The clone is dropped, so a later write copies nothing."""
    # Off the stream that the tensor was allocated on, newer versions make a copy instead of a mark.
    streams = [None, torch.cuda.default_stream(tensor.device)] if tensor.is_cuda else [None]
    for stream in streams:
        with (
            contextlib.suppress(RuntimeError),
            torch.cuda.stream(stream) if stream else contextlib.nullcontext(),
        ):
            torch._lazy_clone(tensor.detach())
        if is_marked(tensor):
            return True
    return False


def can_read_marked(tensor: Tensor) -> bool:
    """Newer versions raise if a kernel reads a marked tensor while a CUDA graph is captured."""
    return not tensor.is_cuda or torch.__version__ < (2, 12)  # type: ignore[operator]


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether it is of a subclass that may have no memory of its own, as a DTensor has none."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_own_memory(tensor: Tensor) -> bool:
    """Whether its values lie in its storage, as those of a sparse, meta or lazy tensor do not."""
    is_absent = has_own_dispatch(tensor) or tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    return not is_absent and tensor.layout == torch.strided


def holders_of(tensor: Tensor) -> int:
    """A count that rises while anything else holds the tensor or an alias of it, as autograd does."""
    return tensor._use_count() + torch._C._storage_Use_Count(storage_id(tensor))  # type: ignore[attr-defined]


def current_stream_id(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def storage_id(tensor: Tensor) -> int:
    """A number that aliases share, fake ones included."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int | None:
    """The count of in-place ops on the tensor. Inference tensors keep none."""
    return None if tensor.is_inference() else tensor._version


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def wrapper_like(subclass: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """An instance of `subclass` with the shape, strides and dtype of `like`, and no memory."""
    return Tensor._make_wrapper_subclass(subclass, like.shape, like.stride(), dtype=like.dtype, device=device)


def first_address(tensor: Tensor) -> int:
    """As `data_ptr`, which would count as a write to a marked tensor."""
    return storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def borrowed(first: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A contiguous tensor that starts where `first` does, and does not keep that memory alive."""
    storage = torch._C._construct_storage_from_data_pointer(
        first_address(first), first.device, math.prod(shape) * first.itemsize
    )
    return torch.empty(0, dtype=first.dtype, device=first.device).set_(storage).view(shape)


def alias_at(
    memory: Tensor, start: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """A tensor that begins `start` bytes into `memory`, and that the compiler takes for no view of it."""
    start += int(memory.storage_offset()) * memory.itemsize
    storage = memory.untyped_storage()[start : start + _span(shape, strides) * dtype.itemsize]
    return torch.empty(0, dtype=dtype, device=memory.device).set_(storage, 0, shape, strides)


def extent(tensor: Tensor) -> tuple[int, int]:
    """The address of the tensor's first byte, and the number of bytes up to its last."""
    tensor = local_shard(tensor)
    span = _span(tensor.shape, tensor.stride()) if tensor.numel() else 0
    return first_address(tensor), span * tensor.itemsize


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from the first to the last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_in_a_checkpoint() -> bool:
    """Whether activation checkpointing is taking what autograd saves, in either of its runs."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def outside_any_checkpoint() -> contextlib.AbstractContextManager[Any]:
    if not is_in_a_checkpoint():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1
