"""The custom ops under ``torch.ops.fx_quant``: their schemas, meanings and shapes.

Run eagerly, on any device, an op is its plain-torch meaning. docs/passes.md lists them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fx_quant import checks, gradients, numerics
from fx_quant.numerics import ACTIVATIONS, Quantized
from fx_quant.spec import FORMATS, Spec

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
def _quantize(x: Tensor, format: str = "e4m3") -> tuple[Tensor, Tensor]:
    spec = Spec(format)
    if not _is_shape_only(x):
        return numerics.quantize(x, spec)
    numerics.check_quantizable(x)
    data = x.new_empty(x.shape, dtype=FORMATS[spec.format].dtype)
    return data, x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


@_op
def _scaled_mm(
    x_data: Tensor,
    x_scale: Tensor,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool = True,
    x: Tensor | None = None,
    weight: Tensor | None = None,
) -> Tensor:
    if weight_data.dim() != 2 or x_data.dim() == 0:
        raise ValueError(f"scaled_mm takes [..., K] and [N, K]; got {x_data.shape} and {weight_data.shape}.")
    outputs, width = weight_data.shape
    rows = x_data.shape[:-1]
    _check_shape("x_data", x_data, (*rows, width))
    _check_shape("x_scale", x_scale, (*rows, 1))
    _check_shape("weight_scale", weight_scale, (outputs, 1))
    _check_shape("bias", bias, (outputs,))
    for data, scale in ((x_data, x_scale), (weight_data, weight_scale)):
        if data.dtype not in [format.dtype for format in FORMATS.values()] or scale.dtype != torch.float32:
            raise ValueError(f"scaled_mm takes FP8 data and fp32 scales; got {data.dtype} and {scale.dtype}.")
    if _is_shape_only(x_data):
        return x_data.new_empty((*rows, outputs), dtype=out_dtype)
    operands = Quantized(x_data, x_scale), Quantized(weight_data, weight_scale)
    return numerics.scaled_mm(*operands, bias, out_dtype).contiguous()


@_op
def _layernorm_fp8(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    format: str = "e4m3",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _norm_fp8(x, weight, bias, eps, residual, format, out_dtype, centred=True)


@_op
def _rmsnorm_fp8(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    format: str = "e4m3",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _norm_fp8(x, weight, bias, eps, residual, format, out_dtype, centred=False)


@_op
def _activation_fp8(
    x: Tensor,
    kind: str,
    multiplier: Tensor | None = None,
    format: str = "e4m3",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if kind not in ACTIVATIONS:
        raise ValueError(f"kind must be one of {list(ACTIVATIONS)}.{checks.suggestion(kind, ACTIVATIONS)}")
    _check_shape("multiplier", multiplier, x.shape)
    activated = x.new_empty(x.shape) if _is_shape_only(x) else numerics.activation(x, kind, multiplier)
    return *_quantize(activated, format), activated.to(out_dtype or x.dtype).contiguous()


def _norm_fp8(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    format: str,
    out_dtype: torch.dtype | None,
    *,
    centred: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_shape("weight", weight, x.shape[-1:])
    _check_shape("bias", bias, x.shape[-1:])
    _check_shape("residual", residual, x.shape)
    if _is_shape_only(x):
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        total, normed = x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape)
    else:
        total = (x.clone() if residual is None else x + residual).contiguous()
        normed = numerics.norm(total, weight, bias, eps, centred=centred)
    return *_quantize(normed, format), normed.to(out_dtype or total.dtype), total


def _check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(tensor.shape)}.")


quantize = torch.ops.fx_quant.quantize.default
scaled_mm = torch.ops.fx_quant.scaled_mm.default
layernorm_fp8 = torch.ops.fx_quant.layernorm_fp8.default
rmsnorm_fp8 = torch.ops.fx_quant.rmsnorm_fp8.default
activation_fp8 = torch.ops.fx_quant.activation_fp8.default

gradients.register(_library, quantize, gradients.Quantize)
gradients.register(_library, scaled_mm, gradients.ScaledMM)
gradients.register(_library, layernorm_fp8, gradients.Norm)
gradients.register(_library, rmsnorm_fp8, gradients.Norm)
gradients.register(_library, activation_fp8, gradients.Activation)
