"""The eager code between a model's compiled regions."""

import contextlib
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.operators import pop_function_mode, top_function_mode
from fx_quant.graph.nodes import CASTS, VIEWS
from fx_quant.model.read_only import ReadOnly
from fx_quant.model.storage import Storage
from fx_quant.runtime.replay import Trace, flat

_PRODUCTS = {"linear", "conv1d", "conv2d", "conv3d", "einsum", "mm", "addmm", "matmul"}
_PREPARING = CASTS | VIEWS | {"data", "clone", "cat", "add", "radd", "sub", "mul", "rmul", "div", "neg"}
_IN_PLACE = re.compile(r".*[^_]_|__i\w+__|__setitem__")
_FACTS = int, float, torch.Size, torch.dtype, torch.device
_OBSERVERS = Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad
_BYPASSED = (
    "A compiled product has made this weight again from its parameters, so no gradient reaches it. "
    "Call register_hook() or retain_grad() on it before the product, which then runs in its own precision."
)


@dataclass(frozen=True)
class Weight:
    """How an operand was made from parameters. A graph makes it again, so that the passes can see that."""

    function: Callable[..., Any] | str  # Or the name of a tensor's method.
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def made(self) -> Any:
        if not isinstance(self.function, str):
            return multiply(self.function, *self.args, **self.kwargs)
        tensor, *others = _made(self.args)
        return getattr(tensor, self.function)(
            *others, **{name: _made(each) for name, each in self.kwargs.items()}
        )


def multiply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*_made(args), **{name: _made(each) for name, each in kwargs.items()})


def _made(operand: Any) -> Any:
    if type(operand) in (list, tuple):
        return type(operand)([_made(each) for each in operand])
    return operand.made() if isinstance(operand, Weight) else operand


class Between(TorchFunctionMode):
    """Hands each product with a weight to `compiled`, so that no linear is missed. It traces all else."""

    def __init__(self, compiled: Callable[..., Any], trace: Trace | None) -> None:
        self._compiled, self._trace = compiled, trace
        self._weights: dict[int, tuple[Tensor, Weight]] = {}
        self._sources: set[int] = set()  # The ids of what those were made from.
        self._bypassed: dict[int, Tensor] = {}  # No gradient reaches these, as a graph made them again.
        self._has_gradients = torch.is_grad_enabled()

    @dynamo.never_compile_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if self._has_gradients != torch.is_grad_enabled():  # Made again now, a weight would differ in that.
            self._has_gradients, self._weights = torch.is_grad_enabled(), {}
        if self._bypassed and func in _OBSERVERS:
            observed = args[1:] if func is torch.autograd.grad else args[:1]
            if any(id(each) in self._bypassed for each in flat([*observed, *kwargs.values()])):
                raise RuntimeError(_BYPASSED)
        if not self._may_have_a_weight(args) and not (kwargs and self._may_have_a_weight(kwargs.values())):
            return func(*args, **kwargs) if self._trace is None else self._trace.run_op(func, args, kwargs)
        is_property = getattr(func, "__name__", "") == "__get__"
        name = getattr(func.__self__ if is_property else func, "__name__", "")
        tensors = [each for each in flat([*args, *kwargs.values()]) if isinstance(each, Tensor)]
        weights = [each for each in tensors if self._is_weight(each) and each.dim() > 1]
        is_depthwise = name.startswith("conv") and all(each.shape[1] == 1 for each in weights)
        if weights and name.strip("_") in _PRODUCTS and not is_depthwise:
            operands = self._described(((func, *args), kwargs))
            self._bypassed |= {
                id(each): each for each in weights if each.grad_fn and id(each) in self._weights
            }
            return self._compiled((func, *(each.shape for each in weights)), *operands)
        result = func(*args, **kwargs) if self._trace is None else self._trace.run_op(func, args, kwargs)
        is_pure = name.strip("_") in _PREPARING and not (_IN_PLACE.fullmatch(name) or "out" in kwargs)
        # A cast takes only the type of its other operand.
        sources = tensors[:1] if name in CASTS else tensors
        if is_pure and weights and all(map(self._is_weight, sources)):
            function: Any = getattr if is_property else func if func is getattr(torch, name, None) else name
            operands = ((*args, name) if is_property else args), kwargs
            self._sources.update(map(id, sources))
            self._remember(result, Weight(function, *self._described(operands)))
        elif not isinstance(result, _FACTS) and any(
            id(each) in self._weights or id(each) in self._sources for each in tensors
        ):
            self._weights.clear()  # It may have written to one, hooked it, or given away a view of it.
        return result

    def _remember(self, result: Any, weight: Weight) -> None:
        if isinstance(result, tuple):
            for index, part in enumerate(result):
                self._remember(part, Weight(operator.getitem, (weight, index)))
        elif isinstance(result, Tensor) and not self._is_weight(result):
            self._weights[id(result)] = result, weight

    def _may_have_a_weight(self, operands: Iterable[Any]) -> bool:
        """Quick, since most ops have none."""
        for each in operands:
            if (kind := type(each)) is Tensor:
                if id(each) in self._weights:
                    return True
            elif issubclass(kind, Tensor) or (kind in (list, tuple) and self._may_have_a_weight(each)):
                return True
        return False

    def _is_weight(self, tensor: Tensor) -> bool:
        is_stored = isinstance(tensor, ReadOnly) and tensor.source is not None
        return is_stored or isinstance(tensor, nn.Parameter) or id(tensor) in self._weights

    def _described(self, operand: Any) -> Any:
        """With a `Weight` in the place of each tensor that was made from parameters."""
        if type(operand) in (list, tuple):
            return type(operand)(map(self._described, operand))
        if type(operand) is dict:
            return {name: self._described(each) for name, each in operand.items()}
        if isinstance(operand, ReadOnly) and operand.source is not None:
            return Weight(Storage.weight, (operand.source,))
        return self._weights[id(operand)][1] if id(operand) in self._weights else operand


def stepping_out() -> contextlib.AbstractContextManager[Any]:
    """Around a compiled region, which would otherwise trace and guard the mode."""
    return pop_function_mode() if isinstance(top_function_mode(), Between) else contextlib.nullcontext()
