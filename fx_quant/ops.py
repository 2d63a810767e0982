"""The custom ops under ``torch.ops.fx_quant``: their schemas, meanings and shapes.

Run eagerly, on any device, an op is its plain-torch meaning. docs/passes.md lists them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fx_quant import checks, gradients, numerics, quantization
from fx_quant.formats import FORMATS, stored_length
from fx_quant.numerics import ACTIVATIONS
from fx_quant.op_arguments import spec_of, stored_spec, summed_length
from fx_quant.quantization import Quantized

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fx_quant", "DEF")

# Kernels read any strides, so Inductor need not copy an operand to match eager's.
_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)


def _op(meaning: Function) -> Function:
    """Register `meaning` as an op. Run on fake tensors, the same function gives its shapes."""
    name = meaning.__name__.removeprefix("_")
    _library.define(torch.library.infer_schema(meaning, mutates_args=(), op_name=name), tags=_TAGS)
    _library.impl(name, meaning, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fx_quant::{name}", meaning, lib=_library)
    return meaning


def _is_shape_only(x: Tensor) -> bool:
    return x.is_meta or isinstance(x, torch._subclasses.FakeTensor)


@_op
def _quantize(
    x: Tensor,
    format: str = "e4m3",
    tile: Sequence[int] | None = None,
    scale: str = "fp32",
    seed: Tensor | None = None,
    mean: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    spec = spec_of(format, tile, scale)
    quantization.check_quantizable(x)
    if seed is not None and (seed.dtype, seed.shape) != (torch.int64, (1,)):
        raise ValueError(f"seed must be one int64; got {seed.dtype} of shape {tuple(seed.shape)}.")
    _check_shape("mean", mean, x.shape[-1:])
    if _is_shape_only(x):
        return quantization.allocate(x, spec)
    data, scales = quantization.encode(x if mean is None else x.float() - mean.float(), spec, seed)
    return data, scales


@_op
def _quantize_transposed(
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
    # What the last sequence's padding must hold whole: Hadamard groups, and tiles and bytes of the others.
    units = [16 if hadamard else 1, *([spec.tile[1] or 1, 8 // FORMATS[spec.format].bits] * per_sequence)]
    if multiple < 1 or multiple % math.lcm(*units):
        raise ValueError(f"multiple must be a positive multiple of {math.lcm(*units)}; got {multiple}.")
    if not _is_shape_only(x):
        return _quantize(
            quantization.transposed(x, multiple, per_sequence, hadamard), format, tile, scale, seed
        )
    split = max(x.dim() - 2, 0) if per_sequence else 0
    padded = (math.prod(x.shape[split:-1]) + multiple - 1) // multiple * multiple
    return _quantize(x.new_empty(x.shape[-1], math.prod(x.shape[:split]) * padded), format, tile, scale, seed)


@_op
def _quantize_both(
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
    columns = _quantize_transposed(x, multiple, per_sequence, hadamard, *encoding)
    return *columns, *_quantize(x, format, tile, scale, seed)


@_op
def _dequantize(
    data: Tensor, scale: Tensor, width: int, dtype: torch.dtype, format: str, tile: Sequence[int] | None
) -> Tensor:
    stored = _stored("", data, scale, width, format, tile)
    if _is_shape_only(data):
        return data.new_empty((*data.shape[:-1], width), dtype=dtype)
    return stored.dequantize().to(dtype).contiguous()


@_op
def _scaled_mm(
    x_data: Tensor,
    x_scale: Tensor | None,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool = True,
    x_format: str | None = None,
    x_tile: Sequence[int] | None = None,
    weight_format: str | None = None,
    weight_tile: Sequence[int] | None = None,
    x: Tensor | None = None,
    weight: Tensor | None = None,
    backward: str = "{}",
    transposed_data: Tensor | None = None,
    transposed_scale: Tensor | None = None,
) -> Tensor:
    if weight_data.dim() != 2 or x_data.dim() == 0:
        raise ValueError(f"scaled_mm takes [..., K] and [N, K]; got {x_data.shape} and {weight_data.shape}.")
    if x_scale is None and x_data.dtype != out_dtype:
        raise ValueError(
            f"With no x_scale, x_data must be {out_dtype}, as the result is; got {x_data.dtype}."
        )
    width = summed_length(x_data.dtype, x_data.shape[-1], weight_data.dtype, weight_data.shape[-1])
    right = _stored("weight_", weight_data, weight_scale, width, weight_format, weight_tile)
    left = x_data if x_scale is None else _stored("x_", x_data, x_scale, width, x_format, x_tile)
    _check_shape("bias", bias, weight_data.shape[:1])
    if _is_shape_only(x_data):
        return x_data.new_empty((*x_data.shape[:-1], len(weight_data)), dtype=out_dtype)
    return numerics.scaled_mm(left, right, bias, out_dtype).contiguous()


@_op
def _layernorm_fp8(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    format: str = "e4m3",
    tile: Sequence[int] | None = None,
    scale: str = "fp32",
    seed: Tensor | None = None,
    mean: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    normed, total = _norm(x, weight, bias, eps, residual, centred=True)
    return *_quantize(normed, format, tile, scale, seed, mean), normed.to(out_dtype or total.dtype), total


@_op
def _rmsnorm_fp8(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    format: str = "e4m3",
    tile: Sequence[int] | None = None,
    scale: str = "fp32",
    seed: Tensor | None = None,
    mean: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    normed, total = _norm(x, weight, bias, eps, residual, centred=False)
    return *_quantize(normed, format, tile, scale, seed, mean), normed.to(out_dtype or total.dtype), total


@_op
def _activation_fp8(
    x: Tensor,
    kind: str,
    multiplier: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    format: str = "e4m3",
    tile: Sequence[int] | None = None,
    scale: str = "fp32",
    seed: Tensor | None = None,
    mean: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if kind not in ACTIVATIONS:
        raise ValueError(f"kind must be one of {list(ACTIVATIONS)}.{checks.suggestion(kind, ACTIVATIONS)}")
    _check_shape("multiplier", multiplier, x.shape)
    activated = x.new_empty(x.shape) if _is_shape_only(x) else numerics.activation(x, kind, multiplier)
    result = activated.to(out_dtype or x.dtype).contiguous()
    return *_quantize(activated, format, tile, scale, seed, mean), result


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    *,
    centred: bool,
) -> tuple[Tensor, Tensor]:
    _check_shape("weight", weight, x.shape[-1:])
    _check_shape("bias", bias, x.shape[-1:])
    _check_shape("residual", residual, x.shape)
    if _is_shape_only(x):
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        return x.new_empty(x.shape), x.new_empty(x.shape, dtype=dtype)
    total = (x.clone() if residual is None else x + residual).contiguous()
    return numerics.norm(total, weight, bias, eps, centred=centred), total


def _stored(
    prefix: str, data: Tensor, scale: Tensor, width: int, format: str | None, tile: Sequence[int] | None
) -> Quantized:
    spec = stored_spec(data.dtype, scale.dtype, format, tile)
    _check_shape(f"{prefix}data", data, (*data.shape[:-1], stored_length(FORMATS[spec.format], width)))
    _check_shape(f"{prefix}scale", scale, quantization.scale_shape((*data.shape[:-1], width), spec.tile))
    return Quantized(data, scale, spec, width)


def _check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(tensor.shape)}.")


quantize = torch.ops.fx_quant.quantize.default
quantize_transposed = torch.ops.fx_quant.quantize_transposed.default
quantize_both = torch.ops.fx_quant.quantize_both.default
dequantize = torch.ops.fx_quant.dequantize.default
scaled_mm = torch.ops.fx_quant.scaled_mm.default
layernorm_fp8 = torch.ops.fx_quant.layernorm_fp8.default
rmsnorm_fp8 = torch.ops.fx_quant.rmsnorm_fp8.default
activation_fp8 = torch.ops.fx_quant.activation_fp8.default

gradients.register(_library, quantize, gradients.Quantize)
gradients.register(_library, quantize_transposed, gradients.Quantize)
gradients.register(_library, quantize_both, gradients.Quantize)
gradients.register(_library, dequantize, gradients.Dequantize)
gradients.register(_library, scaled_mm, gradients.ScaledMM)
gradients.register(_library, layernorm_fp8, gradients.Norm)
gradients.register(_library, rmsnorm_fp8, gradients.Norm)
gradients.register(_library, activation_fp8, gradients.Activation)
