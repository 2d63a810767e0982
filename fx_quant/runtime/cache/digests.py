"""Noticing a change in the tensors that the weight cache does not watch, for whoever keeps their results."""

import torch
from torch import Tensor, nn

from fx_quant._base.torch_api.tensors import has_own_dispatch, is_marked
from fx_quant.model.storage import Storage

# A prime, so that swapping two rows of a weight changes the sums.
_WORDS = 1021


def digest_of_unwatched(model: nn.Module) -> bytes:
    """Reads all their bytes, and waits for the GPU. A write to a compressed weight shows in its module."""
    storages = dict.fromkeys(
        tensor.untyped_storage()
        for module in model.modules()
        if not isinstance(module, Storage)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if not (has_own_dispatch(tensor) or tensor.is_sparse or is_marked(tensor))
    )
    parts = [part for storage in storages for part in _folded(storage)]
    by_device = ([part for part in parts if part.device == each] for each in {part.device for part in parts})
    return b"".join(torch.cat(each).cpu().numpy().tobytes() for each in by_device)


def _folded(storage: torch.UntypedStorage) -> tuple[Tensor, Tensor]:
    """The sums of its columns, when laid out in rows of `_WORDS`, and the bytes that are left over."""
    memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    end = len(memory) - len(memory) % (8 * _WORDS)
    return memory[:end].view(torch.int64).view(-1, _WORDS).sum(0).view(torch.uint8), memory[end:]
