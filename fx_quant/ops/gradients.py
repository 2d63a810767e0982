"""How an op's gradient is written.

Autograd would cast a gradient on an FP8 edge to unscaled FP8, which flushes small ones to zero. So FP8
outputs are not differentiable, and gradients take a 16- or 32-bit edge beside them: `scaled_mm` is told
the `x` and `weight` that its operands stand for, and each fused op also returns its unquantized result.
The forward pass never reads those edges, so they are only stored if the backward pass needs them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fx_quant._base.torch_api.operators import OpOverload, call_below_autograd
from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.ops.arguments import by_name

Gradients = dict[str, Tensor | None]


@dataclass(frozen=True)
class Gradient:
    """The forward and backward passes of an op, with arguments and gradients by name.

    ``forward(ctx, run, **arguments)`` calls ``run(**arguments)`` for the op's results. `ctx.needs` holds
    the names of the arguments that need a gradient.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Gradients] = lambda ctx, *grads: {}


def refuse_gradient(what: str, advice: str = "Call it under torch.no_grad().") -> Gradient:
    def forward(ctx: Any, run: Callable[..., Any], **arguments: Any) -> Tensor:
        raise ValueError(f"fx_quant's {what} has no gradient. {advice}")

    return Gradient(forward)


def autograd_kernel(op: OpOverload, gradient: Gradient) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        if torch.is_grad_enabled() and any(
            isinstance(arg, Tensor) and arg.requires_grad for arg in tree_leaves(args)
        ):
            # The dispatcher drops trailing arguments that equal their defaults.
            return _Differentiated.apply(op, gradient, *by_name(op, args).values())
        return call_below_autograd(op, *args)

    return kernel


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: OpOverload, gradient: Gradient, *args: Any) -> Any:
        arguments = by_name(op, args)
        ctx.gradient, ctx.names = gradient, list(arguments)
        ctx.needs = {name for name, needed in zip(arguments, ctx.needs_input_grad[2:], strict=True) if needed}
        return gradient.forward(ctx, lambda **given: call_below_autograd(op, **given), **arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        found = ctx.gradient.backward(ctx, *grads)
        return None, None, *(found.get(name) if name in ctx.needs else None for name in ctx.names)


def pull_back(reference: Callable[..., Tensor], grad: Tensor | None, **inputs: Tensor | None) -> Gradients:
    """The gradient of each input that is not None, by differentiating ``reference(**inputs)``."""
    if grad is None:
        return {}
    # Not `torch.func.vjp`, which refuses to run inside an eager checkpoint.
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items() if tensor is not None}
    with torch.enable_grad():
        result = reference(**inputs | leaves)
    return dict(zip(leaves, torch.autograd.grad(result, list(leaves.values()), grad.float()), strict=True))
