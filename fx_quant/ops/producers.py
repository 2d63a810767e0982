"""Norms and activations that also quantize their result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fx_quant._base.torch_api.operators import OpOverload
from fx_quant.numerics import references
from fx_quant.ops.arguments import (
    ENCODING,
    Encoding,
    check_activation,
    check_broadcast,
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


def _define_norm(name: str, *, centred: bool) -> OpOverload:
    def norm(
        x: Tensor, weight: Any, bias: Any, eps: float, residual: Any, out_dtype: Any, encoding: Encoding
    ) -> tuple[Tensor, ...]:
        # A modulation may differ by sample or by token.
        check_broadcast("weight", weight, x.shape)
        check_broadcast("bias", bias, x.shape)
        check_shape("residual", residual, x.shape)
        if is_shape_only(x):
            dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
            normed, total = x.new_empty(x.shape), x.new_empty(x.shape, dtype=dtype)
        else:
            total = (x.clone() if residual is None else x + residual).contiguous()
            normed = references.norm(total, weight, bias, eps, centred=centred)
        return *encode(normed, encoding), normed.to(out_dtype or total.dtype), total

    schema = (
        f"{name}(Tensor x, Tensor? weight, Tensor? bias, float eps, Tensor? residual=None, "
        f"ScalarType? out_dtype=None, {ENCODING}) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    return define(_norm_gradient(centred=centred), schema, inlines_input=True)(norm)


layernorm_fp8 = _define_norm("layernorm_fp8", centred=True)
rmsnorm_fp8 = _define_norm("rmsnorm_fp8", centred=False)


@define(
    Gradient(_activation_forward, _activation_backward),
    f"activation_fp8(Tensor x, str kind, Tensor? multiplier=None, ScalarType? out_dtype=None, {ENCODING})"
    " -> (Tensor, Tensor, Tensor)",
    inlines_input=True,
)
def activation_fp8(
    x: Tensor, kind: str, multiplier: Tensor | None, out_dtype: torch.dtype | None, encoding: Encoding
) -> tuple[Tensor, ...]:
    check_activation(kind)
    check_shape("multiplier", multiplier, x.shape)
    activated = x.new_empty(x.shape) if is_shape_only(x) else references.activation(x, kind, multiplier)
    return *encode(activated, encoding), activated.to(out_dtype or x.dtype).contiguous()
