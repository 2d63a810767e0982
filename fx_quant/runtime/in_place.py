"""`fx_quant.compile`: compile a model where it stands, so that its own methods use the result."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fx_quant._base import checks
from fx_quant._base.fallbacks import Announcer
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.inductor import inductor_settings
from fx_quant._base.torch_api.modules import compiled_inner
from fx_quant.config import Config
from fx_quant.model import extensions
from fx_quant.model.libraries import library_of
from fx_quant.model.naming import Names
from fx_quant.model.reporting import Run
from fx_quant.runtime.backend import Backend, backend
from fx_quant.runtime.runner import activity

_COMPILER, _PLAIN_FORWARD = "_fx_quant_compiler", "_fx_quant_plain_forward"

_RAN_EAGERLY = "its last call ran eagerly"
_REPLACED = "forward was replaced by a function that does not call the compiled one"
_LEFT_OUT = "a graph break left its layers outside the compiled code"
_ADVICE = {
    _RAN_EAGERLY: "Dynamo may have reached its recompile limit.",
    _REPLACED: "Later calls are compiled again.",
    _LEFT_OUT: "Pass fullgraph=True to see the break.",
}
_OUTER_COMPILE = (
    "fx_quant.compile has compiled this model already. Drop the outer torch.compile, or its fullgraph=True."
)


_compiled: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def compile(model: nn.Module, cfg: Config | None = None, **torch_compile_kwargs: Any) -> Backend:
    """Compile `model` in place, so that `model(...)` and `model.generate(...)` run in FP8."""
    checks.instance("model", model, nn.Module, "an nn.Module")
    if "backend" in torch_compile_kwargs:
        raise TypeError("fx_quant.compile makes its own backend; use torch.compile to pass one.")
    if compiled_inner(model) is not None:
        raise TypeError("This model is already wrapped by torch.compile; pass the model itself.")
    shared = backend(cfg, model=model)
    compilers = {module: Compiler(shared, torch_compile_kwargs) for module in _entry_points(model)}
    for module, compiler in compilers.items():
        if compiler_of(module) is None:
            _adopt(module)
        vars(module)[_COMPILER] = compiler
    _compiled[id(model)] = model
    return shared


def compiler_of(module: nn.Module) -> "Compiler | None":
    return vars(module).get(_COMPILER)


def is_inside_compiled(module: nn.Module) -> bool:
    return any(each is module for model in list(_compiled.values()) for each in model.modules())


def plain_forward(module: nn.Module) -> Callable[..., Any]:
    """The function that a compiled module's class had as its forward."""
    return getattr(type(module), _PLAIN_FORWARD)


class Compiler:
    """Compiles one module's forward. A pickle holds its settings, and copies of the module share it."""

    def __init__(self, backend: Backend, options: dict[str, Any]) -> None:
        self.__setstate__((backend, options))

    def __getstate__(self) -> tuple[Backend, dict[str, Any]]:
        return self.backend, self.options

    def __setstate__(self, state: tuple[Backend, dict[str, Any]]) -> None:
        self.backend, self.options = state
        self._functions: dict[Hashable, Callable[..., Any]] = {}
        self._missed: dict[frozenset[Run], frozenset[str]] = {}
        self.function(_call)  # Wrong options are refused now.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiler":
        return self

    def run(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        kind = library_of(module).call_kind(args, kwargs)
        return self.checked(module, self.function(_call, kind), module, inner, *args, **kwargs)

    def function(
        self, plain: Any, kind: Hashable = None, settings: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        """`plain`, compiled. Each `kind` has its own graphs, and its own recompile limit.

        Calls of any kind but None keep state in tensors from call to call, which Inductor's own CUDA graphs
        would overwrite. `settings` are defaults for the user's `options`.
        """
        if (plain, kind) not in self._functions:
            options = dict(self.options)
            if kind is not None:
                theirs = inductor_settings(options.pop("mode", None), options.get("options"))
                options["options"] = {**(settings or {}), **theirs, "triton.cudagraphs": False}
            if settings is not None:
                options.pop("dynamic", None)  # The caller marks what varies.
            copy = types.FunctionType(plain.__code__, plain.__globals__)
            dynamo.isolate(copy)
            self._functions.setdefault((plain, kind), torch.compile(copy, backend=self.backend, **options))
        return self._functions[plain, kind]

    def checked(self, module: nn.Module, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `compiled`, and tell the user if `module` then ran in its own precision."""
        outer, activity.runs = activity.runs, {}
        try:
            result, runs = compiled(*args, **kwargs), activity.runs
        finally:
            activity.runs = None if outer is None else outer | (activity.runs or {})
        if not runs:
            self.report_unquantized(
                module, _RAN_EAGERLY, is_asked_for=dynamo.is_forced_eager() or self.options.get("disable")
            )
        elif len(runs) > 1 or not all(runs.values()):
            if (key := frozenset(runs)) not in self._missed:
                self._missed[key] = _missed_by(runs, module, self._root_of(module))
            if self._missed[key]:
                self.report_unquantized(module, _LEFT_OUT, self._missed[key])
        return result

    def report_unquantized(
        self,
        module: nn.Module,
        reason: str,
        only: frozenset[str] | None = None,
        *,
        is_asked_for: object = False,
    ) -> None:
        self.backend.ledger.enter_unquantized(module, self._root_of(module), reason, only)
        if not is_asked_for:
            message = f"{type(module).__name__} ran in its own precision, because {reason}. {_ADVICE[reason]}"
            self.backend.ledger.announce(message)

    def _root_of(self, module: nn.Module) -> nn.Module:
        root = self.backend.model()
        return root if root is not None and module in root.modules() else module


def _missed_by(runs: Iterable[Run], module: nn.Module, root: nn.Module) -> frozenset[str]:
    """The linears of `module` that none of a call's graphs had, if they are most of it.

    A call may well skip a few, or heads, experts and an encoder that is compiled on its own.
    """
    apart = {
        id(each)
        for child in module.modules()
        if child is not module and compiler_of(child)
        for each in child.modules()
    }
    inside, names = set(map(id, module.modules())) - apart, Names(root)
    sizes = {
        owner.parameter: weight.numel()
        for owner, weight in names.matrices
        if owner.is_linear
        and not owner.role
        and "experts" not in owner.name
        and id(names.modules[owner.name]) in inside
    }
    missed = sizes.keys() - {layer.parameter for run in runs for layer in run.layers}
    return frozenset(missed if 2 * sum(sizes[name] for name in missed) > sum(sizes.values()) else ())


def compiled_members(plain: type[nn.Module]) -> dict[str, Any]:
    """What a compiled module's class gains."""

    @dynamo.never_compile_alone
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _enter(self, plain.forward, *args, **kwargs)

    @dynamo.never_compile_alone
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or "forward" not in vars(self):
            return plain.__call__(self, *args, **kwargs)
        before = activity.entries
        result = plain.__call__(self, *args, **kwargs)
        if activity.entries == before and (compiler := compiler_of(self)):
            _compile_assigned_forward(self)
            compiler.report_unquantized(self, _REPLACED)
        return result

    def assign(self: nn.Module, name: str, value: Any) -> None:
        # A tool that removes its hook puts back the forward that it found, which may be the uncompiled one.
        if name == "forward" and (_is_method(value, self, plain.forward) or _is_method(value, self, forward)):
            vars(self).pop(name, None)
        else:
            plain.__setattr__(self, name, value)

    # No `__wrapped__`, which tools follow to unwrap. generate() reads the signature.
    forward.__doc__, forward.__annotations__ = plain.forward.__doc__, plain.forward.__annotations__
    vars(forward)["__signature__"] = inspect.signature(plain.forward)
    members = {"forward": forward, "__call__": call, "__setattr__": assign, _PLAIN_FORWARD: plain.forward}
    return members | library_of(plain).compiled_members(plain)


def _entry_points(model: nn.Module) -> list[nn.Module]:
    """The model, and the modules that a `generate()` calls directly."""
    found = [model]
    for module in model.modules():
        found += [module] if hasattr(type(module), "generate") else []
        found += library_of(module).entry_points(module)
    return list(dict.fromkeys(found))


def _adopt(module: nn.Module) -> None:
    extensions.extend(module, compiled_members)
    plain = plain_forward(module)
    # Hooks that are already there have kept the forward that they call.
    kept = [name for name, held in vars(module).items() if _is_method(held, module, plain)]
    for name in kept:
        setattr(module, name, types.MethodType(type(module).forward, module))
    calls_kept = kept and _is_method(inspect.unwrap(module.forward, stop=inspect.ismethod), module, plain)
    if "forward" in vars(module) and not calls_kept:
        _compile_assigned_forward(module)


def _compile_assigned_forward(module: nn.Module) -> None:
    assigned = module.forward
    compiled = functools.partial(_enter, module, functools.partial(_without_module, assigned))
    vars(compiled)["__signature__"] = inspect.signature(assigned)
    module.forward = compiled


def _without_module(function: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_method(value: object, module: nn.Module, function: object) -> bool:
    return inspect.ismethod(value) and value.__self__ is module and value.__func__ is function


@dynamo.never_compile_alone
def _enter(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _is_exporting():
        compiler = compiler_of(module)
        if compiler is not None:
            _announce_export(compiler.backend.config.strict)
        return inner(module, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling() and _is_traced_for_us():
        return inner(module, *args, **kwargs)
    if not torch.compiler.is_dynamo_compiling() and _is_overruled(module):
        return _call(module, inner, *args, **kwargs)
    return _run(module, inner, args, kwargs)


@dynamo.never_compile_alone
def _is_overruled(module: nn.Module) -> bool:
    """Whether a `torch.compile` with another backend of ours is running the module."""
    outer = dynamo.active_backend()
    return isinstance(outer, Backend) and outer is not getattr(vars(module).get(_COMPILER), "backend", None)


def _call(self: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo skips frames of torch's own modules, so it needs a function of ours to start from."""
    return inner(self, *args, **kwargs)


@torch.compiler.assume_constant_result
@dynamo.never_compile_alone
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # Traced, this is always true in older versions.


@torch.compiler.assume_constant_result
@dynamo.never_compile_alone
def _announce_export(is_strict: bool) -> None:
    Announcer(is_strict)("torch.export sees the model in its own precision. Use fx_quant.export instead.")


@torch.compiler.assume_constant_result
def _is_traced_for_us() -> bool:
    return isinstance(dynamo.active_backend(), Backend)


# Another backend's `torch.compile` breaks its graph here, so that the model stays quantized inside it.
@torch.compiler.disable(reason=_OUTER_COMPILE)
def _run(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    activity.entries += 1
    compiler = compiler_of(module)
    # A new instance of the same class, as `type(model)(config)` makes, has not been compiled.
    return inner(module, *args, **kwargs) if compiler is None else compiler.run(module, inner, args, kwargs)
