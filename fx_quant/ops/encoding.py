"""The ops that quantize a tensor or its transpose, and the one that dequantizes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fx_quant.numerics import quantization, references
from fx_quant.numerics.formats import FORMATS
from fx_quant.ops.arguments import (
    check_activation,
    check_shape,
    checked_operand,
    is_shape_only,
    spec_of,
    stored_spec,
)
from fx_quant.ops.gradients import Gradient
from fx_quant.ops.table import define


def encode(
    x: Tensor,
    format: str,
    tile: Sequence[int] | None,
    scale: str,
    seed: Tensor | None,
    mean: Tensor | None = None,
    rotation: int = 0,
    balance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The last step of every op that quantizes."""
    spec = spec_of(format, tile, scale, rotation)
    quantization.check_quantizable(x)
    if seed is not None and (seed.dtype, seed.shape) != (torch.int64, (1,)):
        raise ValueError(f"seed must be one int64; got {seed.dtype} of shape {tuple(seed.shape)}.")
    check_shape("mean", mean, x.shape[-1:])
    check_shape("balance", balance, x.shape[-1:])
    if is_shape_only(x):
        return quantization.allocate(x, spec)
    data, scales = quantization.encode(quantization.calibrated(x, mean, balance), spec, seed)
    return data, scales


def _without_gradient(ctx: Any, run: Callable[..., Any], **arguments: Any) -> tuple[Tensor, ...]:
    outputs = run(**arguments)
    ctx.mark_non_differentiable(*outputs)
    return outputs


def _refuse_gradient(ctx: Any, run: Callable[..., Any], **arguments: Any) -> Tensor:
    raise ValueError("No gradient flows along quantized data or scales: detach them.")


_NO_GRADIENT = Gradient(_without_gradient)


@define("rows:quantize", _NO_GRADIENT, inlines_input=True)
def quantize(
    x: Tensor,
    format: str = "e4m3",
    tile: Sequence[int] | None = None,
    scale: str = "fp32",
    seed: Tensor | None = None,
    mean: Tensor | None = None,
    rotation: int = 0,
    balance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return encode(x, format, tile, scale, seed, mean, rotation, balance)


@define("rows:quantize_joined", _NO_GRADIENT, inlines_input=True)
def quantize_joined(
    parts: Sequence[Tensor],
    kind: str | None = None,
    activated: Sequence[int] | None = None,
    format: str = "e4m3",
    tile: Sequence[int] | None = None,
    scale: str = "fp32",
    seed: Tensor | None = None,
    mean: Tensor | None = None,
    rotation: int = 0,
    balance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The parts that `activated` numbers first get the activation `kind`."""
    if bool(kind) != bool(activated) or not set(activated or ()) <= set(range(len(parts))):
        raise ValueError(
            f"kind goes with the numbers of the parts that get it; got {kind!r} and {activated}."
        )
    parts = [part.detach() for part in parts]
    if kind:
        check_activation(kind)
        parts = [
            references.activation(x, kind, None) if i in (activated or ()) else x.float()
            for i, x in enumerate(parts)
        ]
    return encode(torch.cat(parts, -1), format, tile, scale, seed, mean, rotation, balance)


@define("blocks:quantize_transposed", _NO_GRADIENT, inlines_input=True)
def quantize_transposed(
    x: Tensor,
    multiple: int,
    per_sequence: bool,
    hadamard: bool,
    format: str,
    tile: Sequence[int] | None,
    scale: str,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    quantization.check_quantizable(x)
    spec = spec_of(format, tile, scale)
    # Padding must complete Hadamard groups and, if it is per sequence, tiles and packed bytes too.
    units = [16 if hadamard else 1, *([spec.tile[1] or 1, 8 // FORMATS[spec.format].bits] * per_sequence)]
    if multiple < 1 or multiple % math.lcm(*units):
        raise ValueError(f"multiple must be a positive multiple of {math.lcm(*units)}; got {multiple}.")
    if not is_shape_only(x):
        return encode(quantization.transposed(x, multiple, per_sequence, hadamard), format, tile, scale, seed)
    split = max(x.dim() - 2, 0) if per_sequence else 0
    padded = (math.prod(x.shape[split:-1]) + multiple - 1) // multiple * multiple
    return encode(x.new_empty(x.shape[-1], math.prod(x.shape[:split]) * padded), format, tile, scale, seed)


@define("blocks:quantize_both", _NO_GRADIENT, inlines_input=True)
def quantize_both(
    x: Tensor,
    multiple: int,
    per_sequence: bool,
    hadamard: bool,
    transposed_format: str,
    transposed_tile: Sequence[int] | None,
    transposed_scale: str,
    transposed_seed: Tensor | None,
    format: str,
    tile: Sequence[int] | None,
    scale: str,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    encoding = transposed_format, transposed_tile, transposed_scale, transposed_seed
    columns: tuple[Tensor, Tensor] = quantize_transposed(x, multiple, per_sequence, hadamard, *encoding)
    return *columns, *encode(x, format, tile, scale, seed)


@define("dequantize:dequantize", Gradient(_refuse_gradient))
def dequantize(
    data: Tensor,
    scale: Tensor,
    width: int,
    dtype: torch.dtype,
    format: str,
    tile: Sequence[int] | None,
    rotation: int = 0,
    balance: Tensor | None = None,
) -> Tensor:
    spec = stored_spec(data.dtype, scale.dtype, format, tile, rotation)
    stored = checked_operand("", data, scale, spec, width)
    check_shape("balance", balance, (width,))
    if is_shape_only(data):
        return data.new_empty((*data.shape[:-1], width), dtype=dtype)
    return quantization.calibrated(stored.dequantize(), balance=balance).to(dtype).contiguous()
