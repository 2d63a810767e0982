"""How the modules of a model that is compiled in place run: whole, as a region, or between regions."""

import contextlib
import functools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.inductor import inductor_settings, start_compilers
from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.model.libraries import library_of
from fx_quant.model.reporting import Run
from fx_quant.runtime import between, calls, deferred
from fx_quant.runtime.backend import IS_REGION, Backend
from fx_quant.runtime.cache.on_gpu import ModelCheck
from fx_quant.runtime.calls import Call
from fx_quant.runtime.eager_attention import WithoutPlans
from fx_quant.runtime.progress import Progress
from fx_quant.runtime.regions import Outline, Region, reason_to_leave_alone
from fx_quant.runtime.replay import GRAPH_BREAK
from fx_quant.runtime.runner import RENEWED

RAN_EAGERLY = "its last call ran eagerly"
REPLACED = "forward was replaced by a function that does not call the compiled one"
LEFT_OUT = "a graph break left its layers outside the compiled code"
_ADVICE = {
    RAN_EAGERLY: "Dynamo may have reached its recompile limit.",
    REPLACED: "Later calls are compiled again.",
    LEFT_OUT: "Pass fullgraph=True to see the break.",
}
# A kind of region has this many times Dynamo's recompile limit, since each block may need its own graphs.
_MOST_COPIES = 64
# Up to this many single tokens, kernels are compiled for few rows.
_SMALL_BATCH = 128
LONGEST_STEP = 32  # In tokens of one sequence.
# A region whose code takes its length for a constant gets a graph for this many lengths.
_MOST_FIXED_LENGTHS = 2
_NOT_COMPILED = object()
# To time a kernel, Inductor copies all that it writes to, and a paged cache may fill the GPU.
_WITHOUT_TIMING = dict.fromkeys(
    ["max_autotune", "max_autotune_pointwise", "coordinate_descent_tuning"], False
)
_WITHOUT_TIMING |= {"triton.autotune_pointwise": False, "deterministic": True}

log = logging.getLogger("fx_quant")


class _LengthIsFixed(BaseException):
    """Stops a trace, before a loop over the length is unrolled. Dynamo would catch an `Exception`."""


class Compiler:
    """Serves all of one model's modules. A pickle holds its settings, and copies of the model share it."""

    def __init__(self, backend: Backend, options: dict[str, Any], shows_progress: bool) -> None:
        self.__setstate__((backend, options, shows_progress))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.backend, self.options, self.shows_progress

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.backend: Backend = state[0]
        self.options: dict[str, Any] = state[1]
        self.shows_progress = all(state[2:])  # Earlier pickles lack it.
        self._functions: dict[Hashable, Callable[..., Any]] = {}
        self._missed: dict[frozenset[Run], frozenset[str]] = {}
        self._opened: dict[Hashable, bool] = {}  # Whether it was for a graph break.
        self._fixed_lengths: dict[Hashable, set[int]] = defaultdict(set)
        self._left_alone: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._checks: weakref.WeakKeyDictionary[nn.Module, ModelCheck] = weakref.WeakKeyDictionary()
        self._function(call_inner, None, Call())  # Wrong options are refused now.
        self._settings = inductor_settings(self.options.get("mode"), self.options.get("options"))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiler":
        return self

    def forget_graphs(self) -> None:
        self._functions = {}

    def new_call(self, module: nn.Module, **fields: Any) -> Call:
        call = Call(self, **fields, progress=Progress(type(module).__name__) if self.shows_progress else None)
        # Inductor's CUDA graphs take each compiled call for a step of its own.
        needs_one_graph = self.options.get("fullgraph") or (
            self._settings.get("triton.cudagraphs") and not call.kind
        )
        call.is_whole |= bool(needs_one_graph)
        return call

    def run_whole(self, call: Call, module: nn.Module, inner: Any, args: Any, kwargs: Any) -> Any:
        with between.stepping_out(), self._checked(call, module):
            compiled = self._function(call_inner, f"{type(module)} {getattr(inner, '__name__', None)}", call)
            return compiled(module, inner, *args, **kwargs)

    def run_between(self, call: Call, module: nn.Module, inner: Any, args: Any, kwargs: Any) -> Any:
        """The module's own code runs eagerly, and calls the regions."""
        if self.is_disabled():
            self.report_unquantized(module, RAN_EAGERLY)
            return inner(module, *args, **kwargs)
        if not call.checked:
            call.checked |= self.check(module)
        mode = between.Between(functools.partial(self.run_function, call, between.multiply), call.trace)
        products: list[deferred.Product] = []
        outer, call.between = call.between, (module, products)
        try:
            with between.stepping_out():
                with mode:
                    result = inner(module, *args, **kwargs)
                for product in products:
                    result = product.settle(result)
        except Exception as error:
            if (
                call.trace is None
                and torch.cuda.is_initialized()
                and torch.cuda.is_current_stream_capturing()
            ):
                error.add_note("To capture this model in a CUDA graph, give fx_quant.compile fullgraph=True.")
            raise
        finally:
            call.between = outer
        self._check_of(module).add(call.entries)
        return result

    def check(self, module: nn.Module) -> set[Any]:
        """Compares the weights that earlier calls used with their copies. Returns those entries."""
        return self._check_of(module).run()

    def _check_of(self, module: nn.Module) -> ModelCheck:
        return self._checks.get(module) or self._checks.setdefault(module, ModelCheck())

    def run_region(
        self,
        call: Call,
        region: Region,
        module: nn.Module,
        inner: Any,
        args: Any,
        kwargs: Any,
        opened: Callable[[], Any],
    ) -> Any:
        """`opened` runs the region's own code eagerly, and its parts as regions."""
        if region.is_in_a_tower and self._leaves_alone(module):
            with between.stepping_out(), WithoutPlans():
                return inner(module, *args, **kwargs)
        if region.is_a_head and (logits := self._deferred(call, module, args)) is not None:
            return logits
        is_step = _are_single_tokens(args[0] if args else None)
        if not (region.has_weights or is_step):  # Such as a rotary table, which takes seconds to compile.
            return inner(module, *args, **kwargs)
        kind = region.kind, library_of(module).hidden_inputs()
        if (is_broken := self._opened.get((kind, is_step))) is None:
            try:
                return self._run_compiled(call, region, kind, module, inner, args, kwargs)
            except (*dynamo.GRAPH_BREAKS, _LengthIsFixed) as error:
                if self.options.get("fullgraph"):
                    raise
                log.info("%s is compiled in parts: %s", type(module).__name__, str(error).partition("\n")[0])
                is_broken = not isinstance(error, _LengthIsFixed)
        call.has_graph_break |= is_broken
        if call.trace is not None:
            call.trace.obstacle = GRAPH_BREAK
        result = opened()
        self._opened[kind, is_step] = is_broken  # Only now, since bad input also stops a trace.
        return result

    def run_function(self, call: Call, function: Any, kind: Hashable, args: Any, kwargs: Any) -> Any:
        if call.progress is not None:
            call.progress.subject = getattr(args[0], "__name__", function.__name__)
        with between.stepping_out():
            return self._run(call, (function, kind), function, args, kwargs, [])

    def report_unquantized(self, module: nn.Module, reason: str, only: frozenset[str] | None = None) -> None:
        self.backend.ledger.enter_unquantized(module, functools.partial(self._root_of, module), reason, only)
        if reason != RAN_EAGERLY or not self.is_disabled():
            message = f"{type(module).__name__} ran in its own precision, because {reason}. {_ADVICE[reason]}"
            self.backend.ledger.announce(message)

    def _deferred(self, call: Call, head: Any, args: Any) -> Tensor | None:
        """In training, the loss that follows may need no more than a part of the logits at a time."""
        with between.stepping_out():
            # Anything that stood between the two modules could free the head's weight before the loss.
            is_own = call.between is not None and head in call.between[0].children()
            if not (call.between and is_own and deferred.can_defer(head, args) and self._leaves_alone(head)):
                return None
            call.between[1].append(product := deferred.Product(args[0], head.weight, head.bias))
            call.has_deferred = True
            return product.deferred()

    def _leaves_alone(self, module: nn.Module) -> bool:
        """Whether it has nothing to quantize. A tower then runs as it is, as images vary in size."""
        if module not in self._left_alone or not self._left_alone[module][0].holds():
            reason = reason_to_leave_alone(module, calls.names_in(self._root_of(module)), self.backend.config)
            self._left_alone[module] = Outline((), list(module.modules())), reason
        if (reason := self._left_alone[module][1]) is not None:
            self.backend.ledger.enter_unquantized(
                module, functools.partial(self._root_of, module), reason, None
            )
        return reason is not None

    def _run_compiled(
        self,
        call: Call,
        region: Region,
        kind: Hashable,
        module: nn.Module,
        inner: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        if call.progress is not None:
            call.progress.subject = type(module).__name__
        with between.stepping_out(), contextlib.ExitStack() as stack:
            varying: list[Tensor] = []
            if args and type(args[0]) is Tensor and args[0].requires_grad and not torch.is_grad_enabled():
                args = args[0].detach(), *args[1:]  # Or the first block would need graphs of its own.
            if region.index is not None:
                own = library_of(module)
                for each in (*args, *kwargs.values()):
                    for library in {own, library_of(type(each))}:
                        varying += library.focus(each, region.index, stack)
                stack.callback(setattr, call, "block", call.block)
                call.block = module
            if region.linears:
                stack.enter_context(self._checked(call, module))
            return self._run(call, kind, inner, (module, *args), kwargs, varying)

    def _run(
        self, call: Call, kind: Hashable, function: Any, args: Any, kwargs: Any, varying: list[Tensor]
    ) -> Any:
        """Where one copy of the compiled function has reached the recompile limit, the next takes over."""
        if call.has_deferred:
            args, kwargs = deferred.computed((args, kwargs))
        for number in range(_MOST_COPIES):
            compiled = self._function(_call_region, (kind, number), call)
            with contextlib.ExitStack() as marks:
                call.before_tracing = functools.partial(
                    self._prepare_trace, call, kind, marks, args, kwargs, varying
                )
                marks.callback(setattr, call, "before_tracing", None)
                result = compiled(function, *args, **kwargs)
            if result is not _NOT_COMPILED:
                return result
            if dynamo.is_forced_eager() or not dynamo.is_at_the_limit(dynamo.code_of(compiled)):
                break
        if call.trace is not None:
            call.trace.obstacle = RAN_EAGERLY
        return function(*args, **kwargs)

    def _prepare_trace(
        self,
        call: Call,
        kind: Hashable,
        marks: contextlib.ExitStack,
        args: Any,
        kwargs: Any,
        state: list[Tensor],
    ) -> None:
        marks.enter_context(dynamo.guarding_on_defaults())
        if isinstance(args[0], nn.Module):
            library_of(args[0]).before_tracing(self._root_of(args[0]))
        if self.options.get("dynamic") is None or call.settings:
            _mark_lengths(marks, tree_leaves((args, kwargs)), state)
        named = {f"L['args'][{index}]": each for index, each in enumerate(args[1:])}
        named |= {f"L['kwargs'][{name!r}]": each for name, each in kwargs.items()}
        states = (each for each in named.items() if isinstance(each[1], Tensor) and each[1].dim() > 1)
        if isinstance(args[0], nn.Module) and (first := next(states, None)):
            source, axis = first[0], first[1].dim() - 2

            def give_up() -> None:
                # With a cache, the next call is sure to have another length.
                self._fixed_lengths[kind].add(first[1].shape[axis])
                if call.kind is not None or len(self._fixed_lengths[kind]) > _MOST_FIXED_LENGTHS:
                    raise _LengthIsFixed("its code depends on the length of its input")

            marks.enter_context(dynamo.watching_size(f"{source}.size()[{axis}]", give_up))

    def _function(self, plain: Any, kind: Hashable, call: Call) -> Callable[..., Any]:
        """`plain`, compiled. Each kind has its own graphs, and its own recompile limit."""
        is_region = plain is _call_region
        key = plain, kind, *call.settings.values(), call.is_packed, None if is_region else call.kind
        if key not in self._functions:
            options = dict(self.options)
            if call.kind is not None or is_region:
                # Inductor's own CUDA graphs would overwrite the tensors that outlive a compiled call.
                options.pop("mode", None)
                ours = {"triton.cudagraphs": False, IS_REGION: is_region}
                ours |= _WITHOUT_TIMING if call.is_packed else {}
                options["options"] = {**call.settings, **self._settings, **ours}
            if call.settings:
                options.pop("dynamic", None)  # The caller marks what varies.
            copy = dynamo.isolated_copy(plain)
            if is_region:
                RENEWED.add(copy.__code__)
            self._functions.setdefault(key, torch.compile(copy, backend=self.backend, **options))
        return self._functions[key]

    @contextlib.contextmanager
    def _checked(self, call: Call, module: nn.Module) -> Iterator[None]:
        """Tell the user if `module` runs in its own precision."""
        earlier, call.runs = call.runs, {}
        try:
            yield
        finally:
            runs, call.runs = call.runs, earlier
            earlier.update(runs)
        if not runs:
            self.report_unquantized(module, RAN_EAGERLY)
        elif len(runs) > 1 or not all(runs.values()):
            if (key := frozenset(runs)) not in self._missed:
                self._missed[key] = _missed_by(runs, module, self._root_of(module))
            if self._missed[key]:
                self.report_unquantized(module, LEFT_OUT, self._missed[key])

    def is_disabled(self) -> bool:
        return dynamo.is_forced_eager() or bool(self.options.get("disable"))

    def _root_of(self, module: nn.Module) -> nn.Module:
        root = self.backend.model()
        return root if root is not None and module in root.modules() else module


def call_inner(self: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo skips frames of torch's own modules, so it needs a function of ours to start from."""
    return inner(self, *args, **kwargs)


def _are_single_tokens(states: Any) -> bool:
    return isinstance(states, Tensor) and states.dim() == 3 and states.shape[1] == 1


def guard_on_few_rows(tokens: Tensor) -> None:
    """While tracing: if this is a step or a small batch of single tokens, let the passes rely on that."""
    if tokens.shape[1] == 1 and tokens.shape[0] <= _SMALL_BATCH:
        dynamo.assume(tokens.shape[0] <= _SMALL_BATCH)
    elif _is_in_a_step() and tokens.shape[1] <= LONGEST_STEP:
        dynamo.assume(tokens.shape[1] <= LONGEST_STEP)


@torch.compiler.assume_constant_result
def _is_in_a_step() -> bool:
    """Steps have settings of their own, and so their own graphs."""
    return bool((call := calls.current()) and call.settings and not call.is_packed)


def _call_region(function: Callable[..., Any], first: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return _NOT_COMPILED
    _before_tracing()
    if args and isinstance(args[0], Tensor) and args[0].dim() == 3:
        guard_on_few_rows(args[0])
    with dynamo.refusing_graph_breaks(isinstance(first, nn.Module)):
        return function(first, *args, **kwargs)


@torch.compiler.assume_constant_result
def _before_tracing() -> None:
    """Dynamo runs this for real, and only in a call that it traces. It has not looked at any tensor yet."""
    if (call := calls.current()) and call.before_tracing:
        call.before_tracing()


def _mark_lengths(marks: contextlib.ExitStack, arguments: list[Any], state: list[Tensor]) -> None:
    """Have the sizes that are likely to change traced as symbols. Dynamo learns of any others as they do."""
    for tensors, is_state in ((arguments, False), (state, True)):
        for tensor in (each for each in tensors if type(each) is Tensor and each.layout == torch.strided):
            # Of four axes, the second is for heads or channels. Such an argument is a mask or an image.
            ends_in_width = is_state or (tensor.is_floating_point() and tensor.dim() != 4)
            axes = [axis for axis in range(tensor.dim() - ends_in_width) if (axis, tensor.dim()) != (1, 4)]
            marks.enter_context(dynamo.varying(tensor, axes))
            if tensor.is_cuda:
                start_compilers()


def _missed_by(runs: Iterable[Run], module: nn.Module, root: nn.Module) -> frozenset[str]:
    """The linears of `module` that none of a call's graphs had, if they are most of it.

    A call may well skip a few, or heads, experts and an encoder that is compiled on its own.
    """
    entries = (entry for each in module.modules() for entry in library_of(each).entry_points(each))
    apart = {id(each) for entry in entries for each in entry.modules()}
    inside, names = set(map(id, module.modules())) - apart, calls.names_in(root)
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
