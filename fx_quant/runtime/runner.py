"""One Dynamo graph at call time.

Dynamo reuses a graph for every module of the same shape, so nothing here may assume whose weights will
come. Each model gets its names, its own run of the passes and its own cache entries. Models whose rewritten
graphs come out alike share the compiled code.
"""

import functools
import logging
import operator
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.dynamo import detect_fake_mode
from fx_quant._base.torch_api.tensors import is_fake
from fx_quant.graph import subgraphs
from fx_quant.graph.nodes import value
from fx_quant.graph.weights import is_parameter
from fx_quant.model import naming
from fx_quant.model.libraries import offloaders_of
from fx_quant.model.naming import Names
from fx_quant.model.storage import storages_of
from fx_quant.ops.table import OPS
from fx_quant.runtime import calls, summaries
from fx_quant.runtime.bindings import Binding, Plan, signature_of
from fx_quant.runtime.cache import watch
from fx_quant.runtime.hoisting import Hoisted
from fx_quant.runtime.inductor import Compile, Compiled, LateVariant
from fx_quant.runtime.ledger import Ledger, outcome_of
from fx_quant.runtime.replay import GRAPH_BREAK
from fx_quant.runtime.rewrite import Rewritten, Settings, rewrite

log = logging.getLogger("fx_quant")

_AT_THE_LIMIT = (
    "{}() has reached Dynamo's recompile limit, so any further config or input shape will run eagerly and "
    "not in FP8. Call torch.compiler.reset() between configs, or use fx_quant.compile()."
)


# The functions that are replaced by a new copy when they reach that limit.
RENEWED: weakref.WeakSet[CodeType] = weakref.WeakSet()


class GraphRunner:
    def __init__(
        self,
        gm: GraphModule,
        inputs: Sequence[Any],
        compile: Compile,
        settings: Settings,
        ledger: Ledger,
        model: Callable[[], nn.Module | None],
        is_region: bool,
    ) -> None:
        self._settings, self._ledger, self._model = settings, ledger, model
        self._compile, self._is_region = compile, is_region
        self._graph = subgraphs.copy_graph(gm)
        self._is_whole_frame = not dynamo.ends_in_graph_break(gm)
        self._code = dynamo.frame_being_compiled()
        self._has_a_forward = any(code.co_name == "forward" for code in dynamo.functions_being_compiled())
        self._is_last_compile = bool(
            self._code and self._code not in RENEWED and dynamo.is_at_the_limit(self._code, pending=1)
        )
        placeholders = self._graph.graph.find_nodes(op="placeholder")
        self._held = [i for i, node in enumerate(placeholders) if _is_held_by_a_module(node)]
        self._variants: dict[str, Compiled] = {}
        self._bindings: dict[Binding, None] = {}
        # A guess at the binding, by the id of one weight.
        self._key_weight: int | None = None
        self._guesses: dict[int, Binding] = {}
        # A plan for weights of no module outlives its bindings, as the next call may bring new tensors.
        self._plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._loose_plan: Plan | None = None
        self._clean_up: Callable[[], None] | None = dynamo.clean_up_later()
        # Under DDP the inputs are fake, and whose weights they are shows only in the first call.
        if not any(is_fake(inputs[position]) for position in self._held):
            self._find(inputs, is_tracing=True)

    def run(self, *args: Any) -> Any:
        if (clean_up := self._clean_up) is not None:
            self._clean_up = None
            clean_up()
        binding = self._guesses.get(self._key(args))
        while binding is None or (found := binding.inputs(args)) is None:
            binding = self._find(args)
        inputs, verdict = found
        call, compiled = calls.current(), binding.plan.compiled
        if call is not None:
            call.runs[binding.outcome.run] = self._is_whole_frame
        try:
            if call is None or call.trace is None:
                result = compiled(*inputs)
            else:
                call.trace.obstacle = call.trace.obstacle if self._is_whole_frame else GRAPH_BREAK
                result = call.trace.run(compiled, compiled, inputs, {})
        finally:
            stands = binding.after_call(args, verdict)
        if stands:
            return result
        del found, inputs, result  # While anything holds the stale copies, a refresh cannot reuse them.
        return self.run(*args)

    def _key(self, args: Sequence[Any]) -> int:
        return 0 if self._key_weight is None else id(args[self._key_weight])

    def _find(self, args: Sequence[Any], *, is_tracing: bool = False) -> Binding:
        with dynamo.compile_lock:
            binding = next((each for each in list(self._bindings) if each.fits(args)), None)
            binding = binding or self._bind(args, is_tracing)
            if self._guesses.get(binding.key) is binding:
                del self._guesses[binding.key]
            binding.key = self._key(args)
            self._guesses[binding.key] = binding
            return binding

    def _bind(self, args: Sequence[Any], is_tracing: bool) -> Binding:
        for outdated in [each for each in self._bindings if each.is_outdated]:
            self.forget(outdated)
        running = naming.running_modules()
        names, model = self._find_names([args[position] for position in self._held], running)
        signature = functools.partial(signature_of, args=args, names=names, settings=self._settings)
        plan = next((each for each in list(self._plans) if each.signature == signature(each.weights)), None)
        if plan is None:
            # An offloading hook's helpers are whole frames too.
            is_whole = self._is_whole_frame and (self._has_a_forward or not names.matrices)
            covers_model = (
                is_whole and not self._is_region and all(naming.unwrap(m) is model for m in running)
            )
            plan = self._plan(args, names, is_tracing=is_tracing, covers_model=covers_model)
            self._plans.add(plan)
        if not all(plan.signature.weights):
            self._loose_plan = plan
        if self._key_weight is None and plan.weights:
            self._key_weight = plan.weights[0]
        binding = Binding(plan, args, names, self._ledger, functools.partial(_forget, weakref.ref(self)))
        self._bindings[binding] = None
        return binding

    def forget(self, binding: Binding) -> None:
        self._bindings.pop(binding, None)
        if self._guesses.get(binding.key) is binding:
            self._guesses.pop(binding.key, None)

    def _plan(self, args: Sequence[Any], names: Names, *, is_tracing: bool, covers_model: bool) -> Plan:
        settings = self._settings
        rewritten = rewrite(self._graph, args, self._held, names, settings)
        if (
            self._is_last_compile
            and self._code is not None
            and not _limit_costs_nothing(rewritten, names, settings)
        ):
            rewritten.fallbacks.append(_AT_THE_LIMIT.format(self._code.co_qualname))
        gm, hoisted = rewritten.gm, rewritten.hoisted
        text = _text_of(gm, hoisted)
        if text not in self._variants:
            log.info("compiling variant %d of a graph", len(self._variants) + 1)
            self._variants[text] = self._variant(gm, hoisted, args if is_tracing else None)
        cached = (position for step in hoisted.preparations for position in step.positions)
        weights = sorted({*rewritten.positions.values(), *cached}.intersection(self._held))
        outcome = outcome_of(rewritten, settings.config, names, args, covers_model=covers_model)
        signature = signature_of(weights, args, names, settings)
        return Plan(self._variants[text], hoisted, tuple(rewritten.given), outcome, weights, signature)

    def _variant(self, gm: GraphModule, hoisted: Hoisted, args: Sequence[Any] | None) -> Compiled:
        """`args` is None once Dynamo has finished tracing."""
        ops = [node for node in gm.graph.nodes if node.op.startswith("call")]
        if self._is_region and len(ops) <= 1 and not any(node.target in OPS for node in ops):
            # Such as a head that is left alone. Inductor would take a second to gain nothing.
            return gm.forward
        count = len(gm.graph.find_nodes(op="placeholder"))
        apart = summaries.take_out(gm) if self._is_region else []
        if args is None:
            return summaries.fed(LateVariant(gm, self._compile), apart, self._compile)
        inputs = gm.graph.find_nodes(op="placeholder")
        prepared, extents = map(_examples, (inputs[: count - len(hoisted.kept)], inputs[count:]))
        compiled = self._compile(gm, [*prepared, *(args[position] for position in hoisted.kept), *extents])
        return summaries.fed(compiled, apart, self._compile)

    def _find_names(
        self, weights: Sequence[Tensor], running: list[nn.Module]
    ) -> tuple[Names, nn.Module | None]:
        """The names in the outermost model that holds these weights."""
        given = self._model()
        candidates = [given, *running] if given is not None else running
        if self._code is not None:
            candidates = [*candidates, *naming.modules_named_by(self._code)]
        for model in dict.fromkeys(map(naming.unwrap, candidates)):
            names = calls.names_in(model, weights)
            if not weights or any(map(names.owners, weights)):
                return names, model
        return Names(nn.Module()), None


def _is_held_by_a_module(placeholder: Node) -> bool:
    is_held = (
        is_parameter(placeholder)
        or dynamo.is_static_input(placeholder)
        or dynamo.is_held_under_fsdp(placeholder)
    )
    tensor = value(placeholder)
    return is_held and isinstance(tensor, Tensor) and all(isinstance(size, int) for size in tensor.shape)


def _limit_costs_nothing(rewritten: Rewritten, names: Names, settings: Settings) -> bool:
    """Whether this frame's recompile limit costs no layer, since hooked ones have frames of their own."""
    layers = [layer for layer in names.modules.values() if storages_of(layer)]
    are_hooked = bool(layers) and all(offloaders_of(each, *storages_of(each).values()) for each in layers)
    return settings.follows_storage and are_hooked and not any(each.rewritten for each in rewritten.layers)


def _forget(runner: "weakref.ref[GraphRunner]", binding: Binding) -> None:
    if (alive := runner()) is not None:
        alive.forget(binding)


def _text_of(gm: GraphModule, hoisted: Hoisted) -> str:
    """Equal for rewritten graphs that can share compiled code."""
    parts = [step.text + str(step.positions) for step in hoisted.preparations]
    for part in subgraphs.walk(gm):
        # A user's pass may have put tensors in the graph, which its code shows only by name.
        constants = [operator.attrgetter(node.target)(part) for node in part.graph.find_nodes(op="get_attr")]
        parts += [
            part.code,
            *(str(watch.checksum(c.cpu())) for c in constants if isinstance(c, Tensor)),
        ]
    return "\n".join(parts)


def _examples(placeholders: list[Node]) -> list[Tensor]:
    """For inputs that Dynamo never saw."""
    mode: Any = detect_fake_mode()
    with mode:
        return [
            torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in map(value, placeholders)
        ]
