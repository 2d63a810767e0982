"""`fx_quant.compile`: compile a model where it stands, so that its own methods use the result."""

import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from fx_quant._base import checks
from fx_quant._base.fallbacks import Announcer
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.inductor import start_compilers
from fx_quant._base.torch_api.modules import call_with_hooks, compiled_inner, redirect_calls
from fx_quant.config import Config
from fx_quant.model import extensions
from fx_quant.model.libraries import library_of
from fx_quant.runtime import calls, regions
from fx_quant.runtime.backend import Backend, backend
from fx_quant.runtime.between import multiply
from fx_quant.runtime.calls import Call
from fx_quant.runtime.compiler import REPLACED, Compiler, call_inner

_COMPILER, _REGION, _PLAIN_FORWARD = "_fx_quant_compiler", "_fx_quant_region", "_fx_quant_plain_forward"
_OUTER_COMPILE = (
    "fx_quant.compile has compiled this model already. Drop the outer torch.compile, or its fullgraph=True."
)
_PARAMETRIZED = (
    "{} keeps the model's own precision, because its weights are parametrized inside a graph break."
)


class _Entries(threading.local):
    count = 0  # How often a compiled forward has been entered.


_entries = _Entries()
_compiled: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# For each model that has been cut into regions, what it was like then. None for one that is compiled whole.
_outlines: weakref.WeakKeyDictionary[nn.Module, regions.Outline | None] = weakref.WeakKeyDictionary()


def compile(
    model: nn.Module, cfg: Config | None = None, *, progress: bool = True, **torch_compile_kwargs: Any
) -> Backend:
    """Compile `model` in place, so that `model(...)` and `model.generate(...)` run in FP8.

    With `progress`, a call that compiles shows what and for how long.
    """
    checks.instance("model", model, nn.Module, "an nn.Module")
    checks.flag("progress", progress)
    if "backend" in torch_compile_kwargs:
        raise TypeError("fx_quant.compile makes its own backend; use torch.compile to pass one.")
    if compiled_inner(model) is not None:
        raise TypeError("This model is already wrapped by torch.compile; pass the model itself.")
    compiler = Compiler(backend(cfg, model=model), torch_compile_kwargs, progress)
    if not any(hasattr(type(each), "get_compiled_call") for each in model.modules()):
        compiler.backend.announce_no_cache()
    if any(each.is_cuda for each in model.parameters()):
        start_compilers()
    for module in model.modules():
        _outlines.pop(module, None)
        if _REGION in vars(module):
            vars(module)[_COMPILER] = compiler
    for module in _entry_points(model):
        _adopt(module, compiler)
    vars(model).pop(_REGION, None)
    if not torch_compile_kwargs.get("fullgraph"):
        _cut(model, compiler)
    _compiled[id(model)] = model
    return compiler.backend


def compiler_of(module: nn.Module) -> Compiler | None:
    return vars(module).get(_COMPILER)


def is_inside_compiled(module: nn.Module) -> bool:
    return any(each is module for model in list(_compiled.values()) for each in model.modules())


def has_regions(model: nn.Module) -> bool:
    return _outlines.get(model) is not None


def run_call(call: Call, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """``inner(module, *args, **kwargs)``, compiled as the module is."""
    with calls.running(call):
        result = _run_part(call, module, inner, args, kwargs)
    if has_regions(module) and _REGION not in vars(module) and not call.is_whole:
        vars(module)[_COMPILER].backend.ledger.conclude(call.runs)
    return result


def _run_part(call: Call, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    compiler, region = vars(module)[_COMPILER], vars(module).get(_REGION)
    # PEFT parametrizes a module anew for each call, and each time gives it a new class.
    if region is not None and call.has_graph_break and is_parametrized(module):
        _announce_parametrized(compiler, [module])
        return inner(module, *args, **kwargs)
    if region is not None:

        def opened() -> Any:
            _cut(module, compiler, regions.open_up)
            return compiler.run_between(call, module, inner, args, kwargs)

        run = functools.partial(compiler.run_region, call, region, module, inner, args, kwargs, opened)
        return call.wrappers[module](run, args) if module in call.wrappers else run()
    if not call.is_whole:
        _cut(module, compiler)
    if call.is_whole or not has_regions(module):
        return compiler.run_whole(call, module, inner, args, kwargs)
    return compiler.run_between(call, module, inner, args, kwargs)


def _announce_parametrized(compiler: Compiler, modules: list[nn.Module]) -> None:
    for module in filter(is_parametrized, modules) if compiler.backend.config.recipe else ():
        compiler.backend.ledger.announce(_PARAMETRIZED.format(type(module).__name__))


def compiled_beside(model: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled if it is called from the eager code between the regions of `model`."""
    if torch.compiler.is_compiling() or (call := calls.current()) is None or call.is_plain or call.is_whole:
        return function
    compiler = compiler_of(model)
    # A loss that is to be fused with the head must meet its logits in eager code.
    if compiler is None or not has_regions(model) or call.has_deferred:
        return function
    return lambda *args, **kwargs: compiler.run_function(call, multiply, function, (function, *args), kwargs)


def _cut(model: nn.Module, compiler: Compiler, cut: Callable[..., Any] = regions.cut) -> None:
    """Find the model's regions, unless that was done and it has not changed since."""
    outline = _outlines.get(model)
    if model not in _outlines or (outline is not None and not outline.holds()):
        with dynamo.compile_lock:
            if outline is not None:
                compiler.forget_graphs()  # Its layers may have other names now.
            found, between = cut(model)
            for module in between[1:]:
                vars(module).pop(_REGION, None)
            _announce_parametrized(compiler, between)
            for module, region in found.items():
                _adopt(module, compiler, is_one_op=regions.is_one_op(module))
                vars(module)[_REGION] = region
            _outlines[model] = regions.Outline(found, between) if found else None
    elif outline is not None:
        for module in outline.regions:  # Another compiled model may share them.
            vars(module)[_COMPILER] = compiler


def compiled_members(plain: type[nn.Module]) -> dict[str, Any]:
    """What a compiled module's class gains."""

    @dynamo.never_compile_alone
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _enter(self, plain.forward, *args, **kwargs)

    @dynamo.never_compile_alone
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or "forward" not in vars(self) or _REGION in vars(self):
            return plain.__call__(self, *args, **kwargs)
        before = _entries.count
        result = plain.__call__(self, *args, **kwargs)
        if _entries.count == before and (compiler := compiler_of(self)):
            _compile_assigned_forward(self)
            compiler.report_unquantized(self, REPLACED)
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


def _adopt(module: nn.Module, compiler: Compiler, *, is_one_op: bool = False) -> None:
    is_new, vars(module)[_COMPILER] = compiler_of(module) is None, compiler
    if hasattr(type(module), _PLAIN_FORWARD) and not is_new:
        return
    if is_one_op:  # Many tools know torch's own layers by their exact class.
        redirect_calls(module, functools.partial(_call_layer, weakref.ref(module)))
        return
    extensions.extend(module, compiled_members)
    library_of(module).after_compile(module)
    plain = getattr(type(module), _PLAIN_FORWARD)
    # Hooks that are already there have kept the forward that they call.
    kept = [name for name, held in vars(module).items() if _is_method(held, module, plain)]
    for name in kept:
        setattr(module, name, types.MethodType(type(module).forward, module))
    calls_kept = kept and _is_method(inspect.unwrap(module.forward, stop=inspect.ismethod), module, plain)
    if "forward" in vars(module) and not calls_kept:
        _compile_assigned_forward(module)


@dynamo.never_compile_alone
def _call_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _enter(layer(), call_with_hooks, *args, **kwargs)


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
        return call_inner(module, inner, *args, **kwargs)
    return _run(module, inner, args, kwargs)


@dynamo.never_compile_alone
def _is_overruled(module: nn.Module) -> bool:
    """Whether a `torch.compile` with another backend of ours is running the module."""
    outer = dynamo.active_backend()
    return isinstance(outer, Backend) and outer is not getattr(vars(module).get(_COMPILER), "backend", None)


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
    _entries.count += 1
    compiler, call = compiler_of(module), calls.current()
    # A new instance of the same class, as `type(model)(config)` makes, has not been compiled.
    if compiler is None or (call is not None and call.is_plain):
        return inner(module, *args, **kwargs)
    if call is not None and call.compiler is compiler:
        return _run_part(call, module, inner, args, kwargs)
    if stand_in := library_of(module).stand_in(module, kwargs):
        return stand_in(inner, args, kwargs)
    call = compiler.new_call(module, kind=library_of(module).call_kind(args, kwargs))
    return run_call(call, module, inner, args, kwargs)
