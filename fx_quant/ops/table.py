"""The table of ops. A row holds all that passes, hoisting and Inductor need to know about one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fx_quant._base.torch_api.operators import OpOverload
from fx_quant.ops import gradients, packaged
from fx_quant.ops.arguments import Encoding, Operand, by_name
from fx_quant.ops.gradients import Gradient

# Kernels read any strides, so Inductor need not copy an operand to match eager's.
TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)

_library = torch.library.Library("fx_quant", "DEF")


@dataclass(frozen=True)
class Op:
    # Those of the reference, with their types. The lowering takes the same. None if it takes the schema's.
    parameters: dict[str, Any] | None
    # The operands that are computed once and cached, whenever they depend on frozen weights alone.
    weights: tuple[str, ...] = ()
    # The operands that the forward pass never reads, and that are only given so that they get a gradient.
    gradient_edges: tuple[str, ...] = ()
    # Whether its kernel also does any pointwise work that produces its input.
    inlines_input: bool = False
    # From its arguments, the ATen op that it replaces, followed by operands of that op's shapes.
    stands_for: Callable[..., tuple[Any, ...]] | None = None
    # The rest is for ops from outside the package. `sources` are digests, or None if unreadable.
    lowering: Callable[..., Any] | None = None
    template: Path | None = None
    sources: tuple[str, ...] | None = ()

    def grouped(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The reference's arguments, from the schema's."""
        if self.parameters is None:
            return arguments
        return {
            name: kind.read(name, arguments) if kind in (Operand, Encoding) else arguments[name]
            for name, kind in self.parameters.items()
        }


OPS: dict[object, Op] = {}


def define(gradient: Gradient, schema: str = "", **row: Any) -> Callable[[Callable[..., Any]], OpOverload]:
    """Turn a reference into an op of ``torch.ops.fx_quant``. On fake tensors, it also gives the shapes.

    A reference that takes an `Operand` or an `Encoding` needs a `schema`, which spells those out.
    """

    def decorate(reference: Callable[..., Any]) -> OpOverload:
        def run(*args: Any, **kwargs: Any) -> Any:
            return reference(**OPS[op].grouped(by_name(op, args, kwargs)))

        text = schema or torch.library.infer_schema(reference, mutates_args=(), op_name=reference.__name__)
        op = getattr(torch.ops.fx_quant, _library.define(text, tags=TAGS)).default
        _library.impl(op, run, "CompositeExplicitAutograd")
        torch.library.register_fake(op, run, lib=_library)
        _library.impl(op, gradients.autograd_kernel(op, gradient), "Autograd")
        packaged.define_twin(op)
        OPS[op] = Op(parameters_of(reference), **row)
        return op

    return decorate


def parameters_of(reference: Callable[..., Any]) -> dict[str, Any] | None:
    parameters = inspect.signature(reference).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return None if takes_all else {name: each.annotation for name, each in parameters.items()}


def define_composite(function: Callable[..., Any]) -> OpOverload:
    """An op that is traced into the ATen ops that it calls, so that Inductor fuses them as it likes."""
    name = function.__name__
    _library.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.fx_quant, name).default


def is_product(target: object) -> bool:
    """Whether `target` is an op that multiplies by a weight."""
    return target in OPS and bool(OPS[target].weights)
