"""gpt-oss's MXFP4: whole stacks of experts, in blocks of 32 codes with an exponent each."""

import torch
from torch import Tensor

from fx_quant import recipes
from fx_quant.deploy.checkpoints.files import Metadata, Tensors
from fx_quant.deploy.checkpoints.hub.readers import Reader, Table, checked
from fx_quant.model.storage import Packing, Storage

MXFP4 = "mxfp4"
RECIPE = recipes.mxfp4_weight_only()
_BLOCKS, _SCALES, _BLOCK_BYTES = "_blocks", "_scales", 16


class Stacks(Reader):
    parts = _BLOCKS, _SCALES

    def __init__(self, settings: Table) -> None:
        """Its settings only tell transformers how to run it."""

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        return name.removesuffix(_BLOCKS) if name.endswith(_BLOCKS) else None

    def name_of(self, stem: str) -> str:
        return stem

    def read(self, stem: str, parts: Tensors, metadata: Metadata) -> tuple[Packing, Tensors]:
        blocks = checked(stem, parts, _BLOCKS, [torch.uint8], None, None, None, _BLOCK_BYTES)
        scale = checked(stem, parts, _SCALES, [torch.uint8, torch.float8_e8m0fnu], *blocks.shape[:3])
        data = blocks.flatten(2)
        packing = Packing(RECIPE, (len(data), 2 * data.shape[2], data.shape[1]), is_transposed=True)
        return packing, {"data": data, "scale": scale.view(torch.uint8)}


def holds(packing: Packing) -> bool:
    is_in_blocks = packing.width % (2 * _BLOCK_BYTES) == 0
    return packing.recipe == RECIPE and packing.is_stack and packing.is_transposed and is_in_blocks


def write(storage: Storage) -> Tensors:
    return {_BLOCKS: storage.data.unflatten(2, (-1, _BLOCK_BYTES)), _SCALES: storage.scale}
