"""The ops that quantize a tensor or its transpose, and the one that dequantizes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fx_quant.numerics import quantization, references
from fx_quant.numerics.formats import FORMATS
from fx_quant.ops.arguments import (
    ENCODING,
    Encoding,
    Operand,
    check_activation,
    check_shape,
    checked_operand,
    is_shape_only,
    stored_spec,
)
from fx_quant.ops.gradients import Gradient, refuse_gradient
from fx_quant.ops.table import define

_TRANSPOSING = "Tensor x, SymInt multiple, bool per_sequence, bool hadamard"
_BARE_ENCODING = "str {0}format, SymInt[]? {0}tile, str {0}scale, Tensor? {0}seed"


def encode(x: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """The last step of every op that quantizes."""
    quantization.check_quantizable(x)
    if (seed := encoding.seed) is not None and (seed.dtype, seed.shape) != (torch.int64, (1,)):
        raise ValueError(f"seed must be one int64; got {seed.dtype} of shape {tuple(seed.shape)}.")
    check_shape("mean", encoding.mean, x.shape[-1:])
    check_shape("balance", encoding.balance, x.shape[-1:])
    if is_shape_only(x):
        return quantization.allocate(x, encoding.spec)
    data, scales = quantization.encode(
        quantization.calibrated(x, encoding.mean, encoding.balance), encoding.spec, seed
    )
    return data, scales


def _without_gradient(ctx: Any, run: Callable[..., Any], **arguments: Any) -> tuple[Tensor, ...]:
    outputs = run(**arguments)
    ctx.mark_non_differentiable(*outputs)
    return outputs


def _quantizing(signature: str, results: int = 2) -> Callable[[Callable[..., Any]], Any]:
    schema = f"{signature} -> ({', '.join(['Tensor'] * results)})"
    return define(Gradient(_without_gradient), schema, inlines_input=True)


quantize = _quantizing(f"quantize(Tensor x, {ENCODING})")(encode)


@_quantizing(f"quantize_joined(Tensor[] parts, str? kind=None, SymInt[]? activated=None, {ENCODING})")
def quantize_joined(
    parts: Sequence[Tensor], kind: str | None, activated: Sequence[int] | None, encoding: Encoding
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
    return encode(torch.cat(parts, -1), encoding)


def _transposed(
    x: Tensor,
    multiple: int,
    per_sequence: bool,
    hadamard: bool,
    encoding: Encoding,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """With `rows`, of the matrix that has these rows of `x`, and zeros for a negative one."""
    quantization.check_quantizable(x)
    if rows is not None:
        if (x.dim(), rows.dim()) != (2, 1):
            raise ValueError(f"rows must list rows of a matrix; got {rows.shape} for {x.shape}.")
        x = x[rows].where(rows[:, None] >= 0, 0)
    spec = encoding.spec
    # Padding must complete Hadamard groups and, if it is per sequence, tiles and packed bytes too.
    units = [16 if hadamard else 1, *([spec.tile[1] or 1, 8 // FORMATS[spec.format].bits] * per_sequence)]
    if multiple < 1 or multiple % math.lcm(*units):
        raise ValueError(f"multiple must be a positive multiple of {math.lcm(*units)}; got {multiple}.")
    if not is_shape_only(x):
        return encode(quantization.transposed(x, multiple, per_sequence, hadamard), encoding)
    split = max(x.dim() - 2, 0) if per_sequence else 0
    padded = (math.prod(x.shape[split:-1]) + multiple - 1) // multiple * multiple
    return encode(x.new_empty(x.shape[-1], math.prod(x.shape[:split]) * padded), encoding)


quantize_transposed = _quantizing(
    f"quantize_transposed({_TRANSPOSING}, {_BARE_ENCODING.format('')}, Tensor? rows=None)"
)(_transposed)


@_quantizing(
    f"quantize_both({_TRANSPOSING}, {', '.join(map(_BARE_ENCODING.format, ['transposed_', '']))})", 4
)
def quantize_both(
    x: Tensor,
    multiple: int,
    per_sequence: bool,
    hadamard: bool,
    transposed_encoding: Encoding,
    encoding: Encoding,
) -> tuple[Tensor, ...]:
    return *_transposed(x, multiple, per_sequence, hadamard, transposed_encoding), *encode(x, encoding)


@define(refuse_gradient("side_by_side"))
def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """A concatenation along the last axis, into which Inductor computes its parts."""
    return torch.cat(list(parts), -1).contiguous()


@define(refuse_gradient("dequantize", "No gradient flows along quantized data or scales: detach them."))
def dequantize(
    data: Tensor,
    scale: Tensor,
    width: int,
    dtype: torch.dtype,
    format: str,
    tile: Sequence[int] | None,
    rotation: int = 0,
    balance: Tensor | None = None,
    order: Tensor | None = None,
) -> Tensor:
    """`order` gives each stored column's place in its matrix."""
    spec = stored_spec(data.dtype, scale.dtype, format, tile, rotation)
    stored = checked_operand("", Operand(data, scale, spec), width)
    check_shape("balance", balance, (width,))
    check_shape("order", order, (*data.shape[:-2], width))
    if is_shape_only(data):
        return data.new_empty((*data.shape[:-1], width), dtype=dtype)
    values = quantization.calibrated(stored.dequantize(), balance=balance).to(dtype).contiguous()
    return values if order is None else values.scatter(-1, order[..., None, :].expand_as(values), values)
