"""bitsandbytes' NF4 and FP4: blocks along the flattened weight, whose scales may be quantized too."""

import json
import math

import torch
from torch import Tensor

from fx_quant.deploy.checkpoints.files import Metadata, Tensors
from fx_quant.deploy.checkpoints.hub.readers import Reader, Table, as_bytes, checked, expect
from fx_quant.model.storage import Packing
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.numerics.spec import Spec
from fx_quant.recipes import Product, Recipe

_STATES = {f"weight.quant_state.bitsandbytes__{name}": name for name in ("nf4", "fp4")}
_SCALE, _TABLE, _OUTER_SCALE, _OUTER_TABLE = _TENSORS = [
    f"weight.{nested}{name}" for nested in ("", "nested_") for name in ("absmax", "quant_map")
]


class Blocks(Reader):
    parts = "weight", *_TENSORS, *_STATES
    has_linears = True

    def __init__(self, settings: Table) -> None:
        expect(settings, load_in_8bit=[False, None], bnb_4bit_quant_type=[*_STATES.values(), None])

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        return next((name.removesuffix(part) for part in (_SCALE, *_STATES) if name.endswith(part)), None)

    def read(self, stem: str, parts: Tensors, metadata: Metadata) -> tuple[Packing, Tensors]:
        part = next((each for each in _STATES if each in parts), next(iter(_STATES)))
        state, format = _state(stem + part, checked(stem, parts, part, [torch.uint8], None)), _STATES[part]
        (outputs, width), block = state["shape"], state["blocksize"]
        table = checked(stem, parts, _TABLE, FLOAT_DTYPES, 16)
        if not torch.allclose(table, table.new_tensor(FORMATS[format].values), rtol=0, atol=1e-6):
            raise ValueError(f"{stem}{_TABLE} is not the table of {format}.")
        # The codes may be stored in any dtype, so that FSDP can shard them.
        data = as_bytes(checked(stem, parts, "weight", [torch.uint8, torch.int8, *FLOAT_DTYPES], None, 1).T)
        if width % 2 or block % 2 or 2 * data.numel() != outputs * width:
            raise ValueError(f"{stem}weight does not hold {outputs} rows of {width} codes in whole bytes.")
        scale = _scales(stem, parts, state, -(-outputs * width // block))
        # Where a block runs on into the next row, shorter tiles each get a copy of its scale.
        tile = math.gcd(block, width)
        scale = scale.repeat_interleave(block // tile)[: outputs * width // tile]
        packing = Packing(Recipe(forward=Product(None, Spec(format, (1, tile)))), (outputs, width))
        return packing, {"data": data.view(outputs, -1), "scale": scale.view(outputs, -1)}


def _state(name: str, text: Tensor) -> Table:
    try:
        state = json.loads(bytes(text.tolist()))
        outputs, width = state["shape"]
        sizes = outputs, width, state["blocksize"], state.get("nested_blocksize", 1)
        if all(type(each) is int and 0 < each < 2**31 for each in sizes):
            return (
                state | {"nested_offset": float(state["nested_offset"])}
                if "nested_blocksize" in state
                else state
            )
    except (ValueError, LookupError, TypeError):
        pass
    raise ValueError(f"{name} does not give a matrix's shape and blocksize.")


def _scales(stem: str, parts: Tensors, state: Table, count: int) -> Tensor:
    if "nested_blocksize" not in state:
        return checked(stem, parts, _SCALE, FLOAT_DTYPES, count).float()
    codes, block = checked(stem, parts, _SCALE, [torch.uint8], count), state["nested_blocksize"]
    table = checked(stem, parts, _OUTER_TABLE, [torch.float32], 256)
    outer = checked(stem, parts, _OUTER_SCALE, [torch.float32], -(-count // block))
    return table[codes.int()] * outer[torch.arange(count) // block] + state["nested_offset"]
