"""Compressed weights that one GEMM reads. They move into one buffer, so there is no copy to refresh."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fx_quant._base.torch_api.tensors import storage_id


def gather(parts: Sequence[Tensor]) -> None:
    """Make the matrices `parts` lie one after another."""
    first = parts[0]
    starts = itertools.accumulate((part.numel() for part in parts[:-1]), initial=first.storage_offset())
    if all(
        part.is_contiguous() and storage_id(part) == storage_id(first) and part.storage_offset() == start
        for part, start in zip(parts, starts, strict=True)
    ):
        return
    with (
        torch.inference_mode(first.is_inference()),
        torch.no_grad(),
        torch.autocast(first.device.type, enabled=False),
    ):
        for part, view in zip(parts, torch.cat(list(parts)).split(list(map(len, parts))), strict=True):
            part.data = view


def geometry(parts: Sequence[Tensor]) -> tuple[tuple[int, int], tuple[int, int]]:
    """The arguments of `as_strided` that widen the first of the gathered `parts` to all of them."""
    width = parts[0].shape[1]
    return (sum(map(len, parts)), width), (width, 1)
