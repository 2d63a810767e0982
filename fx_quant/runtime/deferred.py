"""Logits that are computed only if something reads them, so that an eager loss can fuse with the head."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fx_quant._base.torch_api.modules import has_any_hooks
from fx_quant._base.torch_api.tensors import (
    is_in_a_checkpoint,
    outside_any_checkpoint,
    tree_leaves,
    tree_map_only,
    without_torch_function,
    wrapper_like,
)
from fx_quant.graph.matchers import logits
from fx_quant.graph.matchers.logits import Logits
from fx_quant.graph.nodes import CASTS, function_name

# What a tensor tells without its values.
_FACTS = {
    "shape",
    "size",
    "dim",
    "ndim",
    "numel",
    "len",
    "dtype",
    "device",
    "layout",
    "stride",
    "element_size",
}
_FACTS |= {"is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_floating_point", "is_complex"}
_FACTS |= {"is_contiguous", "requires_grad", "grad_fn", "is_leaf"}
_OBSERVERS = Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad
_BYPASSED = (
    "The loss was computed together with the head, so its gradient does not pass through these logits. "
    "To observe that gradient, call the model without labels and compute the loss from its logits."
)


def can_defer(head: nn.Module, args: Any) -> bool:
    return (
        type(head) is nn.Linear
        and torch.is_grad_enabled()
        and not is_in_a_checkpoint()  # Its second run is outside the model's call, and would not fuse.
        and [type(each) for each in (*args, head.weight)] == [Tensor, nn.Parameter]
        and (args[0].requires_grad or head.weight.requires_grad)
        and args[0].shape[-1:] == head.weight.shape[1:]
        and (args[0].dtype == head.weight.dtype or torch.is_autocast_enabled(args[0].device.type))
        and logits.is_worth_fusing(head.weight)
        and not ("forward" in vars(head) or has_any_hooks(head))
    )


class Product:
    """One call of a head, and the `Deferred` tensors that have come from it."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.device, is_cast = x.device, torch.is_autocast_enabled(x.device.type)
        self.dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
        # With views, a gradient for these is the head's alone, even if its weight is tied.
        views = (each if each is None else each.view_as(each) for each in (weight, bias))
        self.operands: list[Any] = [x.to(self.dtype, copy=True), *views]
        self.is_fused = self.is_read = False
        self.values: weakref.WeakSet[_Value] = weakref.WeakSet()

    def deferred(self) -> Tensor:
        x, weight, _ = self.operands
        geometry = torch.empty(*x.shape[:-1], len(weight), dtype=self.dtype, device="meta")
        return _Value(self, Logits(), geometry, self._compute).deferred()

    def settle(self, result: Any) -> Any:
        """What the model returns for `result`."""
        if not self.is_fused:
            self.read()  # Also those that the model keeps, or returns in a class of its own.
            return computed(result)
        # An optimizer may change the weights before anything reads them.
        if self.values and not self.is_read:
            self.operands[1:] = (
                each if each is None else each.to(self.dtype, copy=True) for each in self.operands[1:]
            )
        return result

    def read(self) -> None:
        """All are computed at once, since what reads one may also write to it."""
        self.is_read = True
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
            outside_any_checkpoint(),  # Its second run would find them computed.
        ):
            for value in list(self.values):
                value.tensor  # noqa: B018

    def _compute(self) -> Tensor:
        x, weight, bias = self.operands
        return F.linear(x, weight.to(self.dtype), None if bias is None else bias.to(self.dtype))


class _Value:
    """What a `Deferred` stands for."""

    def __init__(
        self, product: Product, made: Logits, geometry: Tensor, compute: Callable[[], Tensor]
    ) -> None:
        self.product, self.made, self.geometry, self._compute = product, made, geometry, compute
        self.hooks: list[Callable[..., Any]] = []
        product.values.add(self)

    @functools.cached_property
    def tensor(self) -> Tensor:
        tensor = self._compute()
        for hook in self.hooks:
            tensor.register_hook(hook)
        return tensor

    def deferred(self) -> Tensor:
        return _Linked.apply(self, *self.product.operands)

    def after(self, name: str, function: Callable[..., Any], others: Any, kwargs: Any) -> Tensor | None:
        """The result of one more op, if that can be deferred too."""
        is_cast = name in CASTS
        if kwargs.keys() - {"dtype", "device"} or any(isinstance(x, Tensor) for x in tree_leaves(others)):
            return None
        # A cast may name a device, to which a meta tensor could not be copied.
        before = self.geometry.new_empty(0, device=self.product.device) if is_cast else self.geometry
        after = function(before, *others, **kwargs)
        if not isinstance(after, Tensor) or not (made := self.made.after(name, others, before, after)):
            return None
        geometry = self.geometry.to(after.dtype) if is_cast else after
        return _Value(
            self.product, made, geometry, lambda: function(self.tensor, *others, **kwargs)
        ).deferred()

    def loss(self, tensor: Tensor, given: dict[str, Any]) -> Tensor | None:
        if type(given["target"]) is not Tensor or not self.made.can_fuse(tensor, given):
            return None
        product, options = self.product, logits.options_of(self.made, given)
        x, weight, bias = product.operands
        loss = logits.fused_loss(x, weight, bias, given["target"], dtype=product.dtype, **options)
        product.is_fused = True
        return loss if torch.is_autocast_enabled(product.device.type) else loss.to(self.geometry.dtype)


class _Linked(torch.autograd.Function):
    """Gives a `Deferred` its place in the autograd graph, for code that torch does not let it intercept."""

    @staticmethod
    def forward(ctx: Any, value: _Value, *operands: Any) -> Tensor:
        tensor = wrapper_like(Deferred, value.geometry, value.product.device)
        ctx.value = tensor.value = value
        ctx.operands = operands
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        ctx.value.product.read()
        needed = list(itertools.compress(ctx.operands, ctx.needs_input_grad[1:]))
        found = iter(torch.autograd.grad(ctx.value.tensor, needed, grads, retain_graph=True))
        return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)


class Deferred(Tensor):
    """Stays as it is through casts, reshapes, slices and soft-capping. Any other op gets a plain tensor."""

    value: _Value

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, first = kwargs or {}, function_name(func), args[0] if args else None
        if func is Tensor.register_hook and _is_from_fsdp(args[1]):
            if not args[0].value.product.is_read:
                args[0].value.hooks.append(args[1])
                return _as_it_is(func, args, kwargs)
        elif func in _OBSERVERS:
            observed = tree_leaves(args[1] if func is torch.autograd.grad else first)
            if any(isinstance(each, cls) and each.value.product.is_fused for each in observed):
                raise RuntimeError(_BYPASSED)
        elif isinstance(first, cls) and not first.value.product.is_read:
            if name in _FACTS:
                return _as_it_is(func, args, kwargs)
            if (result := _without_reading(name, func, args, kwargs)) is not None:
                return result
        return func(*computed(args), **computed(kwargs))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*computed(args), **computed(kwargs or {}))


def computed(tree: Any) -> Any:
    """With a plain tensor in the place of each `Deferred`."""

    def plain(tensor: Deferred) -> Tensor:
        tensor.value.product.read()
        return tensor.value.tensor

    has_any = any(isinstance(each, Deferred) for each in tree_leaves(tree))
    return tree_map_only(Deferred, plain, tree) if has_any else tree


def _without_reading(name: str, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    if not torch.is_grad_enabled() or is_in_a_checkpoint():
        return None
    if function is F.cross_entropy:
        given = logits.CROSS_ENTROPY | dict(zip(logits.CROSS_ENTROPY, args, strict=False)) | kwargs
        return args[0].value.loss(args[0], given)
    name = "mul" if name == "rmul" else name
    return args[0].value.after(name, function, args[1:], kwargs) if name in logits.STEPS else None


def _as_it_is(function: Any, args: Any, kwargs: Any) -> Any:
    with without_torch_function():
        return function(*args, **kwargs)


def _is_from_fsdp(hook: Any) -> bool:
    """It hooks every output, only to learn when the backward pass begins."""
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed.")
