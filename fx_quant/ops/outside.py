"""`register` adds an op from outside the package to the table of ops."""

import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from fx_quant._base import files
from fx_quant._base.torch_api.operators import OpOverload
from fx_quant.ops import packaged
from fx_quant.ops.table import OPS, TAGS, Op, parameters_of

log = logging.getLogger("fx_quant")


def register(
    name: str,
    reference: Callable[..., Any],
    *,
    lowering: Callable[..., Any],
    template: str | os.PathLike[str],
    sources: Iterable[str | os.PathLike[str]] = (),
) -> OpOverload:
    """Define the op `name`, such as ``"my_library::my_gemm"``, and return it. See docs/fusions.md.

    `reference` is the op in plain torch, and its annotations give the schema. On a GPU, Inductor calls
    ``lowering(kernel, **arguments)`` instead, where `kernel` launches `template`. Operands that depend on
    frozen weights alone are computed once. `sources` are further files that the generated code depends on.
    """
    namespace, _, short_name = str(name).partition("::")
    if not (namespace.isidentifier() and short_name.isidentifier()) or namespace == "fx_quant":
        raise ValueError(f"name must be like 'my_library::my_op', in a namespace of your own; got {name!r}.")
    for field, function in (("reference", reference), ("lowering", lowering)):
        if not callable(function):
            raise TypeError(f"{field} must be a function; got {function!r}.")
    paths = [Path(path).resolve() for path in (template, *_listed("sources", sources))]
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
    definition = torch.library.custom_op(name, reference, mutates_args=(), tags=TAGS)
    definition.register_fake(reference)
    op = getattr(getattr(torch.ops, namespace), short_name).default
    packaged.define_twin(op)
    for earlier in [each for each in OPS if str(each) == str(op)]:  # As when a notebook's cell runs again.
        del OPS[earlier]
    parameters, digests = parameters_of(reference), _digests([reference, lowering], paths[1:])
    OPS[op] = Op(parameters, tuple(parameters or ()), lowering=lowering, template=paths[0], sources=digests)
    return op


def _listed(field: str, values: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{field} must be a list; got {values!r}.")
    return tuple(values)


def _digests(functions: list[Callable[..., Any]], others: list[Path]) -> tuple[str, ...] | None:
    """Taken now, because Python keeps running the code that it imported if a file changes afterwards."""
    found = [files.digest(others)]
    for function in functions:
        while isinstance(function, functools.partial):
            found.append(repr((function.args, function.keywords)))
            function = function.func
        function = inspect.unwrap(function)
        if not (inspect.isfunction(function) and Path(function.__code__.co_filename).is_file()):
            log.warning("The source of %r cannot be read, so compiled graphs will not be cached.", function)
            return None
        found.append(files.digest([Path(function.__code__.co_filename)]))
        found.append(
            repr((function.__qualname__, function.__defaults__, inspect.getclosurevars(function).nonlocals))
        )
    return tuple(found)
