"""Norms and activations that also quantize their result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_quant._base import checks
from fx_quant.numerics import references
from fx_quant.numerics.references import ACTIVATIONS
from fx_quant.ops.arguments import (
    check_shape,
    is_shape_only,
)
from fx_quant.ops.encoding import encode
from fx_quant.ops.gradients import Gradient, Gradients, pull_back
from fx_quant.ops.table import define


def _norm_gradient(*, centred: bool) -> Gradient:
    def forward(ctx: Any, run: Callable[..., Any], **given: Any) -> tuple[Tensor, ...]:
        data, scale, _, total = outputs = run(**given)
        ctx.eps = given["eps"]
        ctx.save_for_backward(
            given["x"] if given["residual"] is None else total, given["weight"], given["bias"]
        )
        ctx.mark_non_differentiable(data, scale, *([] if ctx.needs & {"x", "residual"} else [total]))
        ctx.set_materialize_grads(False)
        return outputs

    def backward(
        ctx: Any, _data: None, _scale: None, d_normed: Tensor | None, d_total: Tensor | None
    ) -> Gradients:
        total, weight, bias = ctx.saved_tensors
        norm = functools.partial(references.norm, eps=ctx.eps, centred=centred)
        found = pull_back(norm, d_normed, x=total, weight=weight, bias=bias)
        d_x = found.get("x")
        if d_total is not None:
            d_x = d_total if d_x is None else d_x + d_total
        return found | {"x": d_x, "residual": d_x}

    return Gradient(forward, backward)


def _activation_forward(ctx: Any, run: Callable[..., Any], **given: Any) -> tuple[Tensor, ...]:
    data, scale, _ = outputs = run(**given)
    ctx.kind = given["kind"]
    ctx.save_for_backward(given["x"], given["multiplier"])
    ctx.mark_non_differentiable(data, scale)
    ctx.set_materialize_grads(False)
    return outputs


def _activation_backward(ctx: Any, _data: None, _scale: None, d_activated: Tensor | None) -> Gradients:
    x, multiplier = ctx.saved_tensors
    activation = functools.partial(references.activation, kind=ctx.kind)
    return pull_back(activation, d_activated, x=x, multiplier=multiplier)


@define("rows:layernorm", _norm_gradient(centred=True), inlines_input=True)
def layernorm_fp8(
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
    rotation: int = 0,
    balance: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    normed, total = _norm(x, weight, bias, eps, residual, centred=True)
    encoded = encode(normed, format, tile, scale, seed, mean, rotation, balance)
    return *encoded, normed.to(out_dtype or total.dtype), total


@define("rows:rmsnorm", _norm_gradient(centred=False), inlines_input=True)
def rmsnorm_fp8(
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
    rotation: int = 0,
    balance: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    normed, total = _norm(x, weight, bias, eps, residual, centred=False)
    encoded = encode(normed, format, tile, scale, seed, mean, rotation, balance)
    return *encoded, normed.to(out_dtype or total.dtype), total


@define("rows:activation", Gradient(_activation_forward, _activation_backward), inlines_input=True)
def activation_fp8(
    x: Tensor,
    kind: str,
    multiplier: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    format: str = "e4m3",
    tile: Sequence[int] | None = None,
    scale: str = "fp32",
    seed: Tensor | None = None,
    mean: Tensor | None = None,
    rotation: int = 0,
    balance: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if kind not in ACTIVATIONS:
        raise ValueError(f"kind must be one of {list(ACTIVATIONS)}.{checks.suggestion(kind, ACTIVATIONS)}")
    check_shape("multiplier", multiplier, x.shape)
    activated = x.new_empty(x.shape) if is_shape_only(x) else references.activation(x, kind, multiplier)
    result = activated.to(out_dtype or x.dtype).contiguous()
    return *encode(activated, format, tile, scale, seed, mean, rotation, balance), result


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    *,
    centred: bool,
) -> tuple[Tensor, Tensor]:
    for name, term in (("weight", weight), ("bias", bias)):
        if term is not None:  # It is broadcast, so a modulation may differ by sample or by token.
            sizes = zip(term.shape[::-1], x.shape[::-1], strict=False)
            check_shape(
                name, term, tuple(1 if statically_known_true(own == 1) else size for own, size in sizes)[::-1]
            )
    check_shape("residual", residual, x.shape)
    if is_shape_only(x):
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        return x.new_empty(x.shape), x.new_empty(x.shape, dtype=dtype)
    total = (x.clone() if residual is None else x + residual).contiguous()
    return references.norm(total, weight, bias, eps, centred=centred), total
