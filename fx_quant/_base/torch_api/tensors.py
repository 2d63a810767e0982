"""Tensors, their storage, and the fake tensors that tracing computes on."""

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
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "contiguous_strides",
    "is_fake",
    "maybe_get_fake_mode",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "unset_fake_temporarily",
]

is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
no_torch_function: Any = torch._C._disabled_torch_function_impl


def try_to_mark(tensor: Tensor) -> bool:
    """Set the storage's copy-on-write mark. The clone is dropped, so a later write copies nothing."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def storage_id(tensor: Tensor) -> int:
    """A number that aliases share. Unlike `data_ptr()`, reading it never counts as a write."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int | None:
    """The count of in-place ops on the tensor. Inference tensors keep none."""
    return None if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def wrapper_like(subclass: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """An instance of `subclass` with the shape, strides and dtype of `like`, and no memory."""
    return Tensor._make_wrapper_subclass(subclass, like.shape, like.stride(), dtype=like.dtype, device=device)
