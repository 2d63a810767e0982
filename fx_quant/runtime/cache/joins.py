"""Compressed weights that one GEMM reads. They move into one buffer, so there is no copy to refresh."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fx_quant._base.torch_api.tensors import borrowed, storage_id


def joined(parts: Sequence[Tensor]) -> Tensor:
    """The matrices `parts` as one, which is valid for as long as they stay where they now lie.

    It does not own the buffer, or an offloaded model's memory would stay on the GPU.
    """
    if not _are_adjacent(parts):
        region = torch.autocast(parts[0].device.type, enabled=False)
        with torch.inference_mode(parts[0].is_inference()), torch.no_grad(), region:
            for part, view in zip(parts, torch.cat(list(parts)).split(list(map(len, parts))), strict=True):
                part.data = view
    with torch.inference_mode(False):
        return borrowed(parts[0], (sum(map(len, parts)), parts[0].shape[1]))


def _are_adjacent(parts: Sequence[Tensor]) -> bool:
    starts = itertools.accumulate((part.numel() for part in parts[:-1]), initial=parts[0].storage_offset())
    return all(
        part.is_contiguous() and storage_id(part) == storage_id(parts[0]) and part.storage_offset() == start
        for part, start in zip(parts, starts, strict=True)
    )
