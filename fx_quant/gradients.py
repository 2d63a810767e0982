"""Gradients of the custom ops.

Autograd would cast a gradient on an FP8 edge to unscaled FP8, which flushes small ones to zero. So FP8
outputs are not differentiable, and gradients take a 16- or 32-bit edge beside them: `scaled_mm` is told
the `x` and `weight` that its operands stand for, and each fused op also returns its unquantized result.
The forward pass never reads those edges, so they are only stored if the backward pass needs them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import Function

from fx_quant import numerics, torch_compat
from fx_quant.backward import Backward

Gradients = tuple[Tensor | None, ...]


def register(library: torch.library.Library, op: OpOverload, function: type[Function]) -> None:
    defaults = [argument.default_value for argument in op._schema.arguments]

    def differentiate(*args: Any) -> Any:
        # The dispatcher drops trailing arguments that equal their defaults.
        args = (*args, *defaults[len(args) :])
        if torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return function.apply(op, *args)
        return torch_compat.call_below_autograd(op, *args)

    library.impl(op, differentiate, "Autograd")


class Quantize(Function):
    @staticmethod
    def forward(ctx: Any, op: OpOverload, *args: Any) -> tuple[Tensor, ...]:
        outputs = torch_compat.call_below_autograd(op, *args)
        ctx.mark_non_differentiable(*outputs)
        return outputs


class Dequantize(Function):
    @staticmethod
    def forward(ctx: Any, op: OpOverload, *args: Any) -> Tensor:
        raise ValueError("No gradient flows along quantized data or scales: detach them.")


class ScaledMM(Function):
    """Straight-through: the gradients are a linear's, each in the precision that `backward` gives it."""

    @staticmethod
    def forward(ctx: Any, op: OpOverload, *args: Any) -> Tensor:
        *operands, x, weight, text, transposed_data, transposed_scale = args
        if x is None and weight is not None:
            raise ValueError("scaled_mm needs x as well as weight to compute gradients.")
        is_weight_only = operands[1] is None
        stored = operands[2:4] if is_weight_only and x is not None else operands[:4]
        if any(operand is not None and operand.requires_grad for operand in stored):
            raise ValueError("No gradient flows along FP8 data or scales: pass x and weight to scaled_mm.")
        needs_x, needs_weight = ctx.needs_input_grad[12:14]
        ctx.products = products = Backward() if x is None or _is_empty(x) else Backward.parse(text)
        ctx.weight_stored_as = None

        # Each is a 16-bit tensor and None, or quantized data and scales.
        kept_x: tuple[Any, ...] = None, None
        kept_weight = kept_x
        if needs_weight:
            kept_x = products.transposed_input(x) if products.wgrad else (x, None)
        if needs_x and products.dgrad and weight is not None:
            if transposed_data is None or transposed_scale is None:
                raise ValueError("scaled_mm needs the weight's quantized transpose for a quantized dgrad.")
            kept_weight = transposed_data, transposed_scale
        elif needs_x and (is_weight_only or weight is None):  # A compressed weight has only its stored form.
            kept_weight, ctx.weight_stored_as = tuple(operands[2:4]), (x.shape[-1], *operands[9:11])
        elif needs_x:
            kept_weight = weight, None
        ctx.save_for_backward(*kept_x, *kept_weight)
        return torch_compat.call_below_autograd(op, *operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        (grad,), (x, x_scale, weight, weight_scale) = grads, ctx.saved_tensors
        if torch.is_grad_enabled() and (x_scale is not None or weight_scale is not None):
            raise RuntimeError("fx_quant does not support double backward through a quantized linear.")
        if ctx.weight_stored_as:
            width, *how = ctx.weight_stored_as
            weight = torch.ops.fx_quant.dequantize(weight, weight_scale, width, grad.dtype, *how)
            weight, weight_scale = (
                ctx.products.transposed_weight(weight) if ctx.products.dgrad else (weight, None)
            )
        d_x, d_weight = ctx.products.products(
            grad,
            None if weight_scale is None else (weight, weight_scale),
            None if x_scale is None else (x, x_scale),
        )
        rows = grad.reshape(-1, grad.shape[-1])
        with torch.autocast(grad.device.type, enabled=False):
            if d_x is None and weight is not None:
                d_x = grad @ weight.to(grad.dtype)
            if d_weight is None and x is not None:
                d_weight = rows.T @ x.reshape(-1, x.shape[-1]).to(grad.dtype)
            d_bias = rows.sum(0) if ctx.needs_input_grad[5] else None
        return _by_position(ctx, {4: d_bias, 11: d_x, 12: d_weight})


class Norm(Function):
    @staticmethod
    def forward(ctx: Any, op: OpOverload, *args: Any) -> tuple[Tensor, ...]:
        x, weight, bias, ctx.eps, residual, *_ = args
        outputs = _call_row_op(ctx, op, *args)
        ctx.centred = op is torch.ops.fx_quant.layernorm_fp8.default
        ctx.save_for_backward(x if residual is None else outputs[3], weight, bias)
        needs_x, needs_residual = ctx.needs_input_grad[1], ctx.needs_input_grad[5]
        if not (needs_x or needs_residual):
            ctx.mark_non_differentiable(*outputs[:2], outputs[3])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        def meaning(total: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return numerics.norm(total, weight, bias, ctx.eps, centred=ctx.centred)

        *_, d_normed, d_total = grads
        d_x, d_weight, d_bias = _pull_back(meaning, ctx.saved_tensors, d_normed)
        if d_total is not None:
            d_x = d_total if d_x is None else d_x + d_total
        return _by_position(ctx, {0: d_x, 1: d_weight, 2: d_bias, 4: d_x})


class Activation(Function):
    @staticmethod
    def forward(ctx: Any, op: OpOverload, *args: Any) -> tuple[Tensor, ...]:
        x, ctx.kind, multiplier, *_ = args
        ctx.save_for_backward(x, multiplier)
        return _call_row_op(ctx, op, *args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        def meaning(x: Tensor, multiplier: Tensor | None) -> Tensor:
            return numerics.activation(x, ctx.kind, multiplier)

        d_x, d_multiplier = _pull_back(meaning, ctx.saved_tensors, grads[-1])
        return _by_position(ctx, {0: d_x, 2: d_multiplier})


def _by_position(ctx: Any, gradients: dict[int, Tensor | None]) -> Gradients:
    """A gradient for each input of the Function, from those of the op's arguments."""
    return tuple(gradients.get(i) if needed else None for i, needed in enumerate(ctx.needs_input_grad, -1))


def _is_empty(x: Tensor) -> bool:
    return isinstance(count := x.numel(), int) and count == 0


def _call_row_op(ctx: Any, op: OpOverload, *args: Any) -> tuple[Tensor, ...]:
    outputs = torch_compat.call_below_autograd(op, *args)
    ctx.mark_non_differentiable(*outputs[:2])
    ctx.set_materialize_grads(False)
    return outputs


def _pull_back(
    meaning: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor | None
) -> Gradients:
    """The gradient of each input that is not None, by differentiating the op's meaning."""
    if grad is None:
        return (None,) * len(inputs)
    present = {index: tensor for index, tensor in enumerate(inputs) if tensor is not None}
    vjp = torch.func.vjp(lambda given: meaning(*map(given.get, range(len(inputs)))), present)[1]
    (found,) = vjp(grad.float())
    return tuple(map(found.get, range(len(inputs))))
