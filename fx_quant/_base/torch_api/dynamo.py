"""Dynamo: the frame that is being compiled, and what it records about a graph's inputs."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NoReturn

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.sym_node import DynamicInt

# Dynamo lets the function that this calls change Python objects, even inside a checkpointed region.
call_with_side_effects = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer

refusing_graph_breaks = torch._dynamo.error_on_graph_break
GRAPH_BREAKS = torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError

_STATIC_INPUT = "_dynamo_static_input_type"
_isolated = itertools.count()


class SymbolicInt(DynamicInt):
    """An integer that Dynamo traces as a symbol, and guards on only as far as the code's use of it needs."""

    __repr__, __floordiv__, __rfloordiv__ = int.__repr__, int.__floordiv__, int.__rfloordiv__  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def tracing_in(mode: Any) -> contextlib.AbstractContextManager[Any]:
    """Make `mode` the fake mode that Dynamo, AOTAutograd and Inductor find."""
    return tracing(TracingContext(mode))


def is_erased(node: Node) -> bool:
    return node._erased


def is_static_input(placeholder: Node) -> bool:
    """Whether Dynamo takes this input for a parameter or a buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get(_STATIC_INPUT))


def is_held_under_fsdp(placeholder: Node) -> bool:
    """Whether a module that FSDP manages holds this input. Dynamo does not mark such a buffer as static."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source is not None and source.guard_source.is_fsdp_module()


def add_input(graph: Graph, name: str, example: Any) -> Node:
    """A placeholder that Dynamo never saw, at the graph's insertion point."""
    placeholder = graph.placeholder(name)
    placeholder.target, placeholder.meta["example_value"] = placeholder.name, example
    placeholder._dynamo_source = None  # type: ignore[attr-defined]
    return placeholder


def mark_static_input(placeholder: Node) -> None:
    """Tell CUDA graphs to read this input in place, instead of copying it on every replay."""
    placeholder.meta["tensor_dict"] = {_STATIC_INPUT: "unguarded"}


def copy_dynamo_metadata(original: GraphModule, copy: GraphModule) -> None:
    """Carry over what AOTAutograd needs to find static inputs and to guard on aliased ones."""
    copy.meta.update(original.meta)
    if hasattr(original, "_param_name_to_source"):
        copy._param_name_to_source = original._param_name_to_source
    placeholders = (gm.graph.find_nodes(op="placeholder") for gm in (original, copy))
    for old, new in zip(*placeholders, strict=True):
        new._dynamo_source = getattr(old, "_dynamo_source", None)


def isolate(function: Callable[..., Any]) -> None:
    """Give `function` its own recompile limit, and its own memory of which sizes have changed."""
    code = function.__code__
    function.__code__ = code.replace(co_name=f"{code.co_name}_{next(_isolated)}")


def isolated_copy(function: Any) -> Callable[..., Any]:
    duplicate = FunctionType(function.__code__, function.__globals__)
    isolate(duplicate)
    return duplicate


def frame_being_compiled() -> CodeType | None:
    return next(iter(functions_being_compiled()), None)


def frames_being_traced() -> list[Any]:
    """Dynamo's stand-in for the frame that it is compiling, which is not on the Python stack yet."""
    translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return [translator] if translator else []


def trace_again() -> NoReturn:
    """From a backend: drop the graph, and trace the frame anew. Dynamo wraps any other error of a backend."""
    for tracer in frames_being_traced():
        tracer.speculation_log.clear()
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis


def guard_on_hooks() -> None:
    """From a backend: have Dynamo trace again when a module gains a hook, which it would otherwise ignore."""
    kinds = ["forward", "backward"] if torch.is_grad_enabled() else ["forward"]
    tables = tuple(
        f"._{s}{kind}{pre}_hooks" for kind in kinds for s in ("", "global_") for pre in ("", "_pre")
    )
    for tracer in frames_being_traced():
        for guard in list(tracer.output.guards):
            if guard.name.endswith(tables):
                install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


class _Guards(list[Any]):
    listener: Callable[[Any], None] | None = None

    def append(self, guard: Any) -> None:
        super().append(guard)
        if self.listener is not None:
            self.listener(guard.expr)


@contextlib.contextmanager
def watching_size(source: str, listener: Callable[[], None]) -> Iterator[None]:
    """While tracing: call `listener` if the code fixes a symbolic size, or a function of it such as a count.

    `source` is as in Dynamo's guards, such as ``L['x'].size()[1]``.
    """
    tracer = frames_being_traced()[0]
    shapes = tracer.output.shape_env

    def look_at(guard: Any) -> None:
        is_fixed = guard.is_Equality and any(side.is_number and side != 0 for side in guard.args)
        # Once the graph is complete, it is the backend that adds guards.
        if is_fixed and not tracer.output.should_exit:
            symbols = (each for each, sources in shapes.var_to_sources.items() if sources[0].name == source)
            if any(shapes.replace(each).free_symbols <= guard.free_symbols for each in symbols):
                listener()

    guards = shapes.guards = _Guards(shapes.guards)
    guards.listener = look_at
    try:
        yield
    finally:
        guards.listener = None  # The compiled graph keeps the guards.


def guarding_on_defaults() -> contextlib.AbstractContextManager[Any]:
    """Dynamo would take ``lambda x, i=i: ...`` in one block for the same function in all others."""
    return torch._dynamo.config.patch(skip_guards_on_constant_func_defaults=False)


def code_of(compiled: Callable[..., Any]) -> CodeType:
    return getattr(compiled, "__wrapped__", compiled).__code__


def is_at_the_limit(code: CodeType, *, pending: int = 0) -> bool:
    """Whether Dynamo will refuse to compile `code` again, after the `pending` compiles."""
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(code)
    return len(entries) + pending >= torch._dynamo.config.recompile_limit


def ends_in_graph_break(gm: GraphModule) -> bool:
    return getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", True)


def never_compile_alone(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo may still inline `function`, but runs it as it is wherever it starts a frame of its own."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def active_backend() -> object:
    """The backend that the user gave to the innermost `torch.compile` that is tracing or running."""
    tracers = frames_being_traced()
    return _users_backend(
        tracers[0].output.compiler_fn if tracers else torch._C._dynamo.eval_frame.get_eval_frame_callback()
    )


def backend_of(module: object) -> object:
    """The backend in what `torch.compile(model)` returns, or None for any other module."""
    context = vars(module).get("dynamo_ctx")
    return context and _users_backend(context.callback)


def _users_backend(backend: Any) -> object:
    while True:
        owner = getattr(backend, "__self__", backend)  # Under DDP, it is a method of the splitter.
        held = getattr(owner, "__dict__", {})
        inner = (
            held.get("_torchdynamo_orig_backend") or held.get("backend_compile_fn") or held.get("compiler_fn")
        )
        if inner is None:
            return backend
        backend = inner


def is_forced_eager() -> bool:
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def forget_real_tensors(mode: Any) -> None:
    """Drop a fake mode's weak references to real tensors, which `torch.utils.swap_tensors` refuses."""
    describer = mode.fake_tensor_converter.meta_converter.describer
    describer.lookup_tensor.clear()
    describer.lookup_storage.clear()


def clean_up_later() -> Callable[[], None]:
    """Once it has built the guards, Dynamo does this itself, but only for backends that have a name."""
    outputs = [tracer.output for tracer in frames_being_traced()]

    def clean_up() -> None:
        for output in outputs:
            output.tracing_context.tensor_to_context.clear()
            for mode in (output.tracing_context.fake_mode, getattr(output, "_old_fake_mode", None)):
                if mode is not None:
                    forget_real_tensors(mode)

    return clean_up


never_compile_alone(active_backend)
never_compile_alone(frames_being_traced)


def mark_varying(tensor: torch.Tensor, axes: tuple[int, ...]) -> None:
    """Have these axes traced as symbols, unless the model fixes them."""
    torch._dynamo.maybe_mark_dynamic(tensor, axes)


@contextlib.contextmanager
def varying(tensor: torch.Tensor, axes: Sequence[int]) -> Iterator[None]:
    """As `mark_varying`, for a tensor that may be the user's."""
    earlier = {name: copy.copy(mark) for name, mark in vars(tensor).items() if "dynamo" in name}
    mark_varying(tensor, tuple(axes))
    base = tensor._base  # Older versions also guard on its sizes.
    try:
        with (
            varying(base, axes)
            if type(base) is torch.Tensor and base.dim() == tensor.dim()
            else contextlib.nullcontext()
        ):
            yield
    finally:
        for name in [name for name in vars(tensor) if "dynamo" in name]:
            del vars(tensor)[name]
        vars(tensor).update(earlier)


def assume(condition: Any) -> None:
    """Guard on `condition`, so that the compiler can rely on it."""
    torch._check(condition)


def assume_equal(size: Any, *others: Any) -> None:
    for other in others:
        torch._check(other == size)


@never_compile_alone
def call_past_outer_limits(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, which the `torch.compile` in progress compiles even below a frame at its limit.

    A frame that has reached the recompile limit stops all compiling in what it calls.
    """
    callback = set_eval_frame(None)
    try:
        set_eval_frame(_innermost_callback() if callback is False else callback)
        return function(*args, **kwargs)
    finally:
        set_eval_frame(callback)


def _innermost_callback() -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(torch._dynamo.eval_frame):
            return torch._dynamo.eval_frame._callback_from_stance(frame.f_locals["callback"])
        frame = frame.f_back
    return False


def functions_being_compiled() -> list[CodeType]:
    """The frame that is being compiled, and all that Dynamo has inlined into it."""
    context = torch._guards.TracingContext.try_get()
    return list(context.traced_code) if context else []
