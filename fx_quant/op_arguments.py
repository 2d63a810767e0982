"""Specs as arguments of the ops, whose schemas hold only plain values.

There, 0 stands for a whole axis, no tile means one scale per row, and a last tile may be shorter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fx_quant.formats import FORMATS
from fx_quant.spec import ROWWISE, Spec


def tile_of(spec: Spec) -> tuple[int, ...] | None:
    return None if spec.tile == ROWWISE else tuple(length or 0 for length in spec.tile)


def encoding_of(spec: Any, new_seed: Callable[[], Any]) -> tuple[Any, ...]:
    """The format, tile, scale and seed, as the ops that quantize take them."""
    return spec.format, tile_of(spec), spec.scale, new_seed() if spec.rounding == "stochastic" else None


def stored_as(spec: Spec | None) -> tuple[str | None, tuple[int, ...] | None]:
    """The format and the tile, as `scaled_mm` and `dequantize` take them."""
    return (spec.format, tile_of(spec)) if spec else (None, None)


def spec_of(format: str, tile: Sequence[int] | None, scale: str = "fp32") -> Spec:
    lengths: Any = ROWWISE if tile is None else [int(length) or None for length in tile]
    return Spec(format, lengths, scale, "partial")


def stored_spec(
    data: torch.dtype, scale: torch.dtype, format: str | None, tile: Sequence[int] | None
) -> Spec:
    """What data and scales of these types hold. FP8 data needs no `format`, as its type tells."""
    fitting = [name for name, each in FORMATS.items() if each.dtype == data]
    if format is None and len(fitting) == 1:
        (format,) = fitting
    if format not in fitting or scale not in (torch.float32, torch.uint8):
        raise ValueError(
            "The op takes FP8 data, or 4-bit data as bytes with its format, and fp32 or byte scales; "
            f"got {data} in the format {format!r}, and {scale}."
        )
    return spec_of(format, tile, "e8m0" if scale == torch.uint8 else "fp32")


def summed_length(x: torch.dtype, x_length: Any, weight: torch.dtype, weight_length: Any) -> Any:
    """K, from stored operands. If both are packed, an odd K counts its padding, which is zero."""
    if x != torch.uint8:
        return x_length
    return 2 * x_length if weight == torch.uint8 else weight_length
