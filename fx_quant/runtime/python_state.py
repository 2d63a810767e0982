"""The Python objects that a model's code can reach. A replayed step would not see a change in them."""

import functools
import itertools
import operator
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy
from torch import Tensor, nn

from fx_quant._base.torch_api.tensors import has_own_memory, is_marked, storage_address, version_of
from fx_quant.model.libraries import LIBRARIES
from fx_quant.runtime.cache.watch import picker

# From a module, through attributes, items, closures and the globals that a function names.
_DEEPEST = 6
_LONGEST = 4096  # Of a longer collection, only the length is watched.
_PLAIN = frozenset([int, float, bool, str, bytes, type(None)])
_OPAQUE = frozenset([*sys.stdlib_module_names, "torch", "numpy", "fx_quant"]) - {
    "types",
    "argparse",
    "__main__",
}
_HOLDERS: dict[type, Callable[[Any], Iterable[Any]]] = {
    ContextVar: lambda variable: [variable.get(None)],
    threading.local: lambda local: vars(local).values(),
    numpy.ndarray: lambda array: [array.flat[:_LONGEST].tobytes()],
    random.Random: lambda generator: [hash(random.Random.getstate(generator))],
    numpy.random.Generator: lambda generator: [repr(generator.bit_generator.state)],
    numpy.random.RandomState: lambda generator: [repr(generator.get_state()[2:])],
}


def shared_generators() -> object:
    """The state of those that any code can draw from."""
    _, key, *others = numpy.random.get_state()
    return random.getstate(), bytes(key), others  # type: ignore[arg-type]


class _Live:
    def __init__(self, read: Callable[..., Iterable[Any]], *arguments: Any) -> None:
        self._read, self._arguments = read, arguments

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read(*self._arguments))


class PythonState:
    """Made in milliseconds, and checked in a tenth of that. It holds no tensor but through its container."""

    def __init__(self, *roots: Any) -> None:
        self._views: list[Iterable[Any]] = []
        self.has_iterators = False  # Nothing shows whether one has advanced.
        self.has_own_code = False  # Code of no known library may read what is not watched, such as a file.
        seen, queue = set(), deque((root, 0) for root in roots)
        while queue:
            value, depth = queue.popleft()
            if id(value) not in seen:
                seen.add(id(value))
                depth = 0 if isinstance(value, nn.Module) else depth + 1
                inner = self._watch(value) if depth <= _DEEPEST else ()
                queue.extend((each, depth) for each in inner if type(each) not in _PLAIN)
        values = self._values()
        are_tensors = [isinstance(each, Tensor) for each in values]
        self._count = len(values)
        self._tensors = picker([i for i, is_tensor in enumerate(are_tensors) if is_tensor])
        self._others = picker([i for i, is_tensor in enumerate(are_tensors) if not is_tensor])
        self._objects, self._ids = self._others(values), list(map(_identity, self._tensors(values)))
        self.addresses = list(map(_address, self._tensors(values)))

    def holds(self, read: Collection[int] | None = None) -> bool:
        """Whether nothing has changed. With `read`, a tensor counts only if it lay at such an address."""
        if len(values := self._values()) != self._count:
            return False
        objects, tensors = self._others(values), self._tensors(values)
        if not (all(map(operator.is_, objects, self._objects)) or all(map(_is_same, objects, self._objects))):
            return False
        return all(
            isinstance(tensor, Tensor)
            and (
                (read is not None and address not in read and identity[1] is None)
                or (_identity(tensor) == identity and _address(tensor) == address)
            )
            for tensor, identity, address in zip(tensors, self._ids, self.addresses, strict=True)
        )

    def _values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._views))

    def _watch(self, value: Any) -> Iterable[Any]:
        """Returns what to look into next."""
        if _package(type(value)) == "fx_quant" and not isinstance(value, nn.Module):
            return ()  # Such as the workspaces that other threads take and leave.
        if isinstance(value, dict | types.MappingProxyType | list | set | deque | tuple):
            items = value.values() if isinstance(value, dict | types.MappingProxyType) else value
            is_long = len(value) > _LONGEST
            self._views.append(_Live(lambda: [len(value)]) if is_long else items)
            return () if is_long else list(items)
        if read := next((read for kind, read in _HOLDERS.items() if isinstance(value, kind)), None):
            self._views.append(_Live(read, value))
            return list(read(value))
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.BuiltinMethodType):
            return [value.__self__]
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.FunctionType):
            return self._watch_function(value)
        self.has_iterators |= isinstance(value, Iterator) and _package(type(value)) == "itertools"
        if isinstance(value, type):
            if _package(value) in _OPAQUE:
                return ()
            self._views.append(vars(value).values())
            own = [vars(value).get("forward")] if _is_a_librarys(value) else list(vars(value).values())
            return *own, *value.__bases__
        is_open = isinstance(value, nn.Module) or not (
            isinstance(value, Tensor) or _package(value) in _OPAQUE
        )
        if is_open and not (isinstance(value, types.ModuleType) and _is_a_librarys(value)):
            if names := getattr(type(value), "__slots__", ()):
                self._views.append(_Live(_attributes, value, names))
            return getattr(value, "__dict__", None), type(value), *_attributes(value, names)
        return ()

    def _watch_function(self, function: Any) -> Iterable[Any]:
        package = function.__globals__.get("__name__", "").partition(".")[0]
        if package in _OPAQUE:
            return [getattr(function, "__wrapped__", None)]
        cells = _Live(_contents, function.__closure__ or ())
        names = _Live(map, function.__globals__.get, _names_in(function.__code__))
        self._views += [cells, names]
        if any(package in library.packages for library in LIBRARIES):
            return [each for each in cells if callable(each)]
        self.has_own_code = True
        return *cells, *names, function.__defaults__


def _package(value: Any) -> str:
    is_module = isinstance(value, types.ModuleType)
    name = value.__name__ if is_module else (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0]


def _is_a_librarys(value: Any) -> bool:
    return any(_package(value) in library.packages for library in LIBRARIES)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _attributes(value: Any, names: Iterable[str]) -> list[Any]:
    return [getattr(value, name, None) for name in names]


def _contents(cells: Iterable[types.CellType]) -> list[Any]:
    return [each.cell_contents for each in cells if each != types.CellType()]


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in _PLAIN and first == second)


def _identity(tensor: Tensor) -> tuple[int, object, object]:
    # A step reads a quantized copy of a parameter, which a write leaves behind.
    writes = (version_of(tensor), is_marked(tensor)) if type(tensor) is nn.Parameter else None
    # Assigning to `.data` can make it another view of the same memory.
    view = has_own_memory(tensor) and (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    return id(tensor), writes, view


def _address(tensor: Tensor) -> int:
    return storage_address(tensor) if has_own_memory(tensor) else 0
