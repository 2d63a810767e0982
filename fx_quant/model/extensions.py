"""Giving one module more behaviour, by moving it to a subclass of its own class.

Unlike attributes of the instance, a class follows the module through hooks, copies and pickles.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

# Given the class that is extended and its own arguments, returns the members to add. Pickles name it.
Extension = Callable[..., dict[str, Any]]

_RECIPE = "_fx_quant_extensions"


def extend(module: nn.Module, extension: Extension, *arguments: Any) -> None:
    """Apply `extension`, in the place of any earlier use of it."""
    plain, others = _without(type(module), extension)
    module.__class__ = _subclass(plain, (*others, (extension, arguments)))


def retract(module: nn.Module, extension: Extension) -> None:
    module.__class__ = _subclass(*_without(type(module), extension))


def plain_class(module: nn.Module) -> type:
    return vars(type(module)).get(_RECIPE, (type(module),))[0]


def blank(plain: Any, extensions: tuple[tuple[Extension, tuple[Any, ...]], ...]) -> nn.Module:
    """The instance that a pickle or a copy fills."""
    return object.__new__(_subclass(plain, extensions))


def _without(kind: type, extension: Extension) -> tuple[Any, tuple[Any, ...]]:
    plain, extensions = vars(kind).get(_RECIPE, (kind, ()))
    return plain, tuple(each for each in extensions if each[0] is not extension)


@functools.cache
def _subclass(plain: Any, extensions: tuple[tuple[Extension, tuple[Any, ...]], ...]) -> Any:
    """One class serves all such modules, so that Dynamo can reuse a block's graph."""
    if not extensions:
        return plain
    *earlier, (extension, arguments) = extensions
    base = _subclass(plain, tuple(earlier))

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        if _RECIPE not in vars(type(module)):  # Another tool has extended it since.
            return plain.__reduce_ex__(module, protocol)
        return blank, (plain, extensions), module.__getstate__()

    # Libraries look up a model's class by its name and module.
    members = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {_RECIPE: (plain, extensions), "__reduce_ex__": reduce} | extension(base, *arguments)
    return types.new_class(plain.__name__, (base,), exec_body=lambda namespace: namespace.update(members))
