"""Number formats, and the record that says how one operand is quantized."""

from dataclasses import dataclass

import torch

from fx_quant import checks


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype
    largest: float


FORMATS = {
    "e4m3": Format(torch.float8_e4m3fn, 448.0),
    "e5m2": Format(torch.float8_e5m2, 57344.0),
}

ROWWISE = (1, None)

_CHOICES = {"format": FORMATS, "scale": ["fp32"], "remainder": ["whole_axis"], "rounding": ["nearest"]}


@dataclass(frozen=True)
class Spec:
    """How one operand of a product is quantized.

    `tile` is the block that shares a scale, as (across, along) the summed axis. None is the whole axis.
    """

    format: str
    tile: tuple[int | None, int | None] = ROWWISE
    scale: str = "fp32"
    remainder: str = "whole_axis"
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        for field, allowed in _CHOICES.items():
            object.__setattr__(self, field, checks.choice(f"Spec.{field}", getattr(self, field), allowed))
        if not isinstance(self.tile, tuple | list) or tuple(self.tile) != ROWWISE:
            raise ValueError(f"Spec.tile must be {ROWWISE}, one scale per row; got {self.tile!r}.")
        object.__setattr__(self, "tile", ROWWISE)
