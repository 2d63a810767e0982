"""GPTQ and AWQ, as AutoRound writes them too: 4-bit integers in words, with a zero point for each group."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fx_quant.deploy.checkpoints.files import CONFIG, Metadata, Tensors
from fx_quant.deploy.checkpoints.hub.readers import (
    Reader,
    Table,
    as_bytes,
    checked,
    expect,
    nibbles_of,
    reordered,
)
from fx_quant.model.storage import Packing
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.numerics.scales import ZERO_POINT, join_zero_point
from fx_quant.numerics.spec import Spec
from fx_quant.recipes import Product, Recipe

_WORDS = (torch.int32,)
# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_ONES = 0x11111111


@dataclass(frozen=True)
class Groups(Reader):
    sizes: list[int]  # The usual group's first, and then any that some layers have. -1 is a whole row.
    is_awq: bool = False
    needs_g_idx: bool = False
    # GPTQ's first format stores zero points less 1. GPTQModel subtracts from whole words, so that 0 borrows.
    subtracts_from: str | None = None
    parts = "qweight", "qzeros", "scales", "g_idx"
    has_linears = True

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        if name.endswith(".scales") and tensor.dim() == 1:
            raise ValueError(f"{name} is one of AWQ's scaled activations, which fx_quant does not apply.")
        return name.removesuffix("qweight") if name.rpartition(".")[2] == "qweight" else None

    def read(self, stem: str, parts: Tensors, metadata: Metadata) -> tuple[Packing, Tensors]:
        words = checked(stem, parts, "qweight", _WORDS, None, None)
        data = _turned(words) if self.is_awq else as_bytes(words.T)
        outputs, width = len(data), len(words) if self.is_awq else 8 * len(words)
        scale = checked(stem, parts, "scales", FLOAT_DTYPES, None, outputs)
        sizes = (each if each > 0 else width for each in self.sizes)
        size = next((each for each in sizes if -(-width // each) == len(scale)), None)
        if size is None:
            raise ValueError(
                f"{stem}scales has {len(scale)} groups of {width} inputs, which group_size does not give."
            )
        zeros = self._zero_points(checked(stem, parts, "qzeros", _WORDS, len(scale), -(-outputs // 8)))
        stored = {"data": data}
        if "g_idx" in parts or self.needs_g_idx:
            groups = checked(stem, parts, "g_idx", (torch.int32, torch.int64), width)
            stored = reordered(data, groups, size, f"{stem}g_idx")
        spec = Spec("int4", (1, size if size in self.sizes else None))
        scale = join_zero_point(scale, zeros[:, :outputs]).T.contiguous()
        return Packing(Recipe(forward=Product(None, spec)), (outputs, width)), stored | {"scale": scale}

    def _zero_points(self, words: Tensor) -> Tensor:
        zeros = nibbles_of(words + _ONES if self.subtracts_from == "words" else words)
        if self.is_awq:
            return zeros.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
        return zeros + 1 & ZERO_POINT if self.subtracts_from == "nibbles" else zeros


def awq(settings: Table) -> Groups:
    settings = {key: each.lower() if isinstance(each, str) else each for key, each in settings.items()}
    settings = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size", 128)} | settings
    expect(settings, version=["gemm", None], format=["gemm", None])
    if settings.get("backend") == "llm-awq":
        expect(settings, backend=["autoawq"])
    return Groups(_sizes(settings, "dynamic"), is_awq=True)


def gptq(settings: Table) -> Groups:
    versions = ["gptq", "gptq_v2", None]
    expect(settings, checkpoint_format=versions, format=versions, pack_dtype=["int32", None])
    expect(settings, is_marlin_format=[False, None], adapter=[None], rotation=[None])
    is_second = (settings.get("checkpoint_format") or settings.get("format")) == "gptq_v2"
    subtracts_from = "words" if "gptqmodel" in str(settings.get("meta")).lower() else "nibbles"
    return Groups(
        _sizes(settings, "dynamic"),
        False,
        bool(settings.get("desc_act")),
        None if is_second else subtracts_from,
    )


def auto_round(settings: Table) -> Groups:
    packings = ["auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:gptqmodel", "auto_round"]
    expect(
        settings, packing_format=packings, data_type=["int", "int_sym", "int_asym", None], act_bits=[16, None]
    )
    expect(settings, rotation_config=[None], hadamard_config=[None])
    packing = settings["packing_format"]
    subtracts_from = "nibbles" if packing == packings[0] else None
    return Groups(_sizes(settings, "extra_config"), packing == packings[1], False, subtracts_from)


def _sizes(settings: Table, exceptions: str) -> list[int]:
    """`exceptions` is the key of the settings that some layers have of their own."""
    expect(settings, bits=[4])
    own: Any = settings.get(exceptions) or {}
    layers = [each for each in own.values() if isinstance(each, dict)] if isinstance(own, dict) else [own]
    for layer in layers:
        expect(layer, bits=[4, 16, 32, None])
    sizes = [
        settings.get("group_size", 128),
        *(each["group_size"] for each in layers if "group_size" in each),
    ]
    for size in sizes:
        if type(size) is not int or not (size == -1 or (size > 0 and size % 2 == 0)):
            raise ValueError(f"{CONFIG} has {size!r} for group_size, which must be -1 or an even length.")
    return sizes


def _turned(words: Tensor) -> Tensor:
    """AWQ's [K, N / 8], as a row of bytes for each output."""
    rows = torch.nn.functional.pad(as_bytes(words), (0, 0, 0, len(words) % 2))
    earlier, later = rows[::2], rows[1::2]
    by_nibble = torch.stack([(earlier & 15 | later << 4).T, (earlier >> 4 | later & 0xF0).T], 1)
    return by_nibble.reshape(-1, 8, len(earlier))[:, _AWQ_PLACES].flatten(0, 1)
