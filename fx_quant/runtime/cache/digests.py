"""Noticing any change in a model's tensors, for whoever keeps results that were computed from them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fx_quant._base.torch_api.tensors import extent, has_own_memory, is_marked
from fx_quant.runtime.cache.watch import checksum

_PARTS, _WORDS = 256, 2048


def digest_of(model: nn.Module) -> object:
    """Reads all that the weight cache does not watch, and waits for the GPU."""
    tensors = filter(has_own_memory, (*model.parameters(), *model.buffers()))
    read = [each for each in tensors if not is_marked(each) or each.nbytes != each.untyped_storage().nbytes()]
    gpus = {each.device for each in read if each.is_cuda}
    return (
        [checksum(each) for each in read if each.is_cpu],
        {gpu: _hashes([each for each in read if each.device == gpu]) for gpu in gpus},
    )


def _hashes(tensors: Sequence[Tensor]) -> list[int]:
    from fx_quant.runtime.cache import sampling  # Triton is not installed everywhere.

    with torch.cuda.device(tensors[0].device):
        table = torch.tensor(list(map(extent, tensors)), device="cuda")
        sums = table.new_empty(len(tensors), _PARTS)
        sampling.hash_whole[len(tensors), _PARTS](table, sums, _PARTS, _WORDS)
    return sums.sum(1).tolist()
