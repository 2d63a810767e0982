"""`register`: an op from outside the package, with all that our own ops get."""

import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from fx_quant._base import checks, files
from fx_quant._base.torch_api.operators import OpOverload
from fx_quant.ops.table import OPS, TAGS, Op


def register(
    name: str,
    reference: Callable[..., Any],
    *,
    lowering: Callable[..., Any],
    template: str | os.PathLike[str],
    weights: Iterable[str] = (),
    sources: Iterable[str | os.PathLike[str]] = (),
) -> OpOverload:
    """Define the op `name`, such as ``"my_library::my_gemm"``, and return it. See docs/fusions.md.

    `reference` is the op in plain torch, and its annotations give the schema. On a GPU, Inductor calls
    ``lowering(kernel, **arguments)`` instead, where `kernel` launches `template`. The arguments named in
    `weights` are computed once and cached. `sources` are further files that the generated code depends on.
    """
    namespace, _, short_name = str(name).partition("::")
    if not (namespace.isidentifier() and short_name.isidentifier()) or namespace == "fx_quant":
        raise ValueError(f"name must be like 'my_library::my_op', in a namespace of your own; got {name!r}.")
    for field, function in (("reference", reference), ("lowering", lowering)):
        if not callable(function):
            raise TypeError(f"{field} must be a function; got {function!r}.")
    weights, parameters = _listed("weights", weights), inspect.signature(reference).parameters
    for weight in weights:
        if weight not in parameters:
            hint = checks.suggestion(weight, parameters)
            raise ValueError(f"weights names {weight!r}, which is no argument of the reference.{hint}")
    paths = [Path(path).resolve() for path in (template, *_listed("sources", sources))]
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
    definition = torch.library.custom_op(name, reference, mutates_args=(), tags=TAGS)
    definition.register_fake(reference)
    op = getattr(getattr(torch.ops, namespace), short_name).default
    for earlier in [each for each in OPS if str(each) == str(op)]:  # As when a notebook's cell runs again.
        del OPS[earlier]
    found = _digests([reference, lowering], paths[1:])
    OPS[op] = Op(reference, lowering, weights=weights, template=paths[0], sources=found)
    return op


def _listed(field: str, values: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{field} must be a list; got {values!r}.")
    return tuple(values)


def _digests(functions: list[Callable[..., Any]], others: list[Path]) -> dict[Path, str] | None:
    """Taken now, because Python keeps running the code that it imported if a file changes afterwards."""
    codes = [getattr(inspect.unwrap(function), "__code__", None) for function in functions]
    paths = [Path(code.co_filename) for code in codes if code is not None]
    if len(paths) < len(functions) or not all(path.is_file() for path in paths):
        return None  # Typed at a prompt or in a notebook.
    return {path: files.digest([path]) for path in (*paths, *others)}
