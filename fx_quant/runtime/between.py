"""The eager code between a model's compiled regions."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.operators import pop_function_mode, top_function_mode
from fx_quant._base.torch_api.tensors import base_of
from fx_quant.model.read_only import ReadOnly
from fx_quant.model.storage import Storage
from fx_quant.runtime.replay import Trace

_PRODUCTS = {F.linear, F.conv1d, F.conv2d, F.conv3d, torch.einsum, torch.mm, torch.addmm, torch.matmul}
_PRODUCTS |= {Tensor.mm, Tensor.addmm, Tensor.matmul, Tensor.__matmul__}


@dataclass(frozen=True)
class Weight:
    """An operand as the passes need to see it: from the parameter or the storage that it comes from."""

    held: Any
    is_transposed: bool = False

    def read(self) -> Tensor:
        weight = self.held.weight() if isinstance(self.held, Storage) else self.held
        return weight.T if self.is_transposed else weight


def multiply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*[each.read() if isinstance(each, Weight) else each for each in args], **kwargs)


class Between(TorchFunctionMode):
    """Hands each product with a weight to `compiled`, so that no linear is missed. It traces all else."""

    def __init__(self, compiled: Callable[..., Any], trace: Trace | None) -> None:
        self._compiled, self._trace = compiled, trace

    @dynamo.never_compile_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS and not torch.compiler.is_compiling():
            operands = [_as_weight(each) or each for each in args]
            shapes = tuple(
                x.shape for x, each in zip(args, operands, strict=True) if isinstance(each, Weight)
            )
            if shapes or any(map(_as_weight, kwargs.values())):
                return self._compiled((func, shapes), (func, *operands), kwargs)
        if self._trace is None or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        return self._trace.run_op(func, args, kwargs)


def stepping_out() -> contextlib.AbstractContextManager[Any]:
    """Around a compiled region, which would otherwise trace and guard the mode."""
    return pop_function_mode() if isinstance(top_function_mode(), Between) else contextlib.nullcontext()


def _as_weight(operand: object) -> Weight | None:
    if not isinstance(operand, Tensor) or operand.dim() < 2:
        return None
    if isinstance(operand, nn.Parameter):
        return Weight(operand)
    base = base_of(operand)
    if isinstance(operand, ReadOnly):
        base = operand if base is None else base
        held = getattr(base, "source", None)
    else:
        held = base if isinstance(base, nn.Parameter) else None
    if held is None or base is None or base is operand:
        return None if held is None else Weight(held)
    is_transposed = (operand.shape[::-1], operand.stride()[::-1]) == (base.shape, base.stride())
    return Weight(held, is_transposed=True) if is_transposed and operand.dim() == 2 else None
