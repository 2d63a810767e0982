"""One Dynamo graph at call time.

Dynamo reuses a graph for every module of the same shape, so nothing here may assume whose weights will
come. Each new set of weights gets its names, its own run of the passes and its own cache entries. Sets
whose rewritten graphs come out alike share the compiled code.
"""

import logging
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.dynamo import detect_fake_mode
from fx_quant._base.torch_api.tensors import is_fake
from fx_quant.graph import subgraphs
from fx_quant.graph.nodes import value
from fx_quant.graph.weights import is_parameter
from fx_quant.model import naming
from fx_quant.model.naming import Names
from fx_quant.runtime import weight_cache, weight_watch
from fx_quant.runtime.hoisting import Hoisted
from fx_quant.runtime.inductor import Compile, Compiled, LateVariant
from fx_quant.runtime.ledger import Outcome, outcome_of
from fx_quant.runtime.rewrite import Rewritten, rewrite

if TYPE_CHECKING:
    from fx_quant.runtime.backend import Backend

log = logging.getLogger("fx_quant")

_SUSPICIOUS_REFRESHES = 20


@dataclass
class _Binding:
    """The graph, as it runs for one set of weights."""

    compiled: Compiled
    hoisted: Hoisted
    entries: list[weight_cache.Entry]
    # The tensors that passes added. Entries hold them only weakly.
    given: list[Tensor]
    # What the first call is to record and warn of. Raised while compiling, an error would come wrapped.
    outcome: Outcome | None


class GraphRunner:
    def __init__(self, backend: "Backend", gm: GraphModule, inputs: Sequence[Any], compile: Compile) -> None:
        self._backend = backend
        self._compile = compile
        self._graph = subgraphs.copy_graph(gm)
        self._is_whole_frame = not dynamo.ends_in_graph_break(gm)
        self._code = dynamo.frame_being_compiled()
        self._is_last_compile = self._code is not None and dynamo.is_last_allowed_compile(self._code)
        placeholders = self._graph.graph.find_nodes(op="placeholder")
        self._weight_positions = [i for i, node in enumerate(placeholders) if _is_weight(node)]
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._variants: dict[str, Compiled] = {}
        # Under DDP the inputs are fake, and whose weights they are shows only in the first call.
        if not any(is_fake(inputs[position]) for position in self._weight_positions):
            self._bind(inputs, is_tracing=True)

    def run(self, *args: Any) -> Any:
        binding = self._bindings.get(self._key(args)) or self._bind(args)
        if binding.outcome is not None:
            self._backend.ledger.enter(binding.outcome, args)
            binding.outcome = None
        with weight_cache.lock:
            inputs = [tensor for entry in binding.entries for tensor in entry.current()]
        if any(entry.refreshes_in_a_row == _SUSPICIOUS_REFRESHES for entry in binding.entries):
            self._backend.ledger.announce(_REFRESHING)
        result = binding.compiled(*inputs, *[args[position] for position in binding.hoisted.kept])
        for position in binding.hoisted.also_read:
            weight_watch.forgive_read(args[position])
        return result

    def forget(self, key: tuple[int, ...]) -> None:
        self._bindings.pop(key, None)

    def _key(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple([id(args[position]) for position in self._weight_positions])

    def _bind(self, args: Sequence[Any], *, is_tracing: bool = False) -> _Binding:
        with dynamo.compile_lock:
            key = self._key(args)
            if key in self._bindings:
                return self._bindings[key]
            rewritten, outcome = self._rewrite(args)
            gm, hoisted, arguments = rewritten.gm, rewritten.hoisted, [*args, *rewritten.given]
            entries = [
                weight_cache.entry_for(step, [arguments[i] for i in step.positions])
                for step in hoisted.preparations
            ]
            text = _fingerprint(gm, hoisted)
            if text not in self._variants:
                log.info("compiling variant %d of a graph", len(self._variants) + 1)
                self._variants[text] = (
                    self._compile(gm, _example_inputs(gm, hoisted, args))
                    if is_tracing
                    else LateVariant(gm, self._compile)
                )
            self._bindings[key] = _Binding(self._variants[text], hoisted, entries, rewritten.given, outcome)
            for position in self._weight_positions:
                # A freed tensor's id is soon reused.
                weakref.finalize(args[position], _forget, weakref.ref(self), key)
            return self._bindings[key]

    def _rewrite(self, args: Sequence[Any]) -> tuple[Rewritten, Outcome]:
        running, settings = naming.running_modules(), self._backend.settings
        names, model = self._find_names([args[position] for position in self._weight_positions], running)
        rewritten = rewrite(self._graph, args, self._weight_positions, names, settings)
        if self._is_last_compile and self._code is not None:
            rewritten.fallbacks.append(_AT_THE_LIMIT.format(self._code.co_qualname))
        covers_model = self._is_whole_frame and all(naming.unwrap(m) is model for m in running)
        return rewritten, outcome_of(rewritten, settings.config, names, args, covers_model=covers_model)

    def _find_names(
        self, weights: Sequence[Tensor], running: list[nn.Module]
    ) -> tuple[Names, nn.Module | None]:
        """The names in the outermost model that holds these weights."""
        given = self._backend.model()
        candidates = [given, *running] if given is not None else running
        if self._code is not None:
            candidates = [*candidates, *naming.modules_named_by(self._code)]
        for model in dict.fromkeys(map(naming.unwrap, candidates)):
            names = Names(model)
            if not weights or any(map(names.owners, weights)):
                return names, model
        return Names(nn.Module()), None


_REFRESHING = (
    f"a frozen weight was requantized in {_SUSPICIOUS_REFRESHES} calls in a row. Unless it does change that "
    "often, code outside the graph reads its memory between calls, which costs speed but not accuracy."
)
_AT_THE_LIMIT = (
    "{}() has reached Dynamo's recompile limit, so any further config or input shape will run eagerly and "
    "not in FP8. Call torch.compiler.reset() between configs, or use fx_quant.compile()."
)


def _is_weight(placeholder: torch.fx.Node) -> bool:
    is_held = is_parameter(placeholder) or dynamo.is_static_input(placeholder)
    tensor = value(placeholder)
    return is_held and isinstance(tensor, Tensor) and all(isinstance(size, int) for size in tensor.shape)


def _forget(runner: "weakref.ref[GraphRunner]", key: tuple[int, ...]) -> None:
    if (alive := runner()) is not None:
        alive.forget(key)


def _fingerprint(gm: GraphModule, hoisted: Hoisted) -> str:
    """Equal for rewritten graphs that can share compiled code."""
    parts = [str(step.program) + str(step.positions) for step in hoisted.preparations]
    for part in subgraphs.walk(gm):
        # A user's pass may have put tensors in the graph, which its code shows only by name.
        constants = [operator.attrgetter(node.target)(part) for node in part.graph.find_nodes(op="get_attr")]
        parts += [
            part.code,
            *(str(weight_watch.checksum(c.cpu())) for c in constants if isinstance(c, Tensor)),
        ]
    return "\n".join(parts)


def _example_inputs(gm: GraphModule, hoisted: Hoisted, args: Sequence[Any]) -> list[Any]:
    placeholders = gm.graph.find_nodes(op="placeholder")
    examples = [value(node) for node in placeholders[: len(placeholders) - len(hoisted.kept)]]
    mode: Any = detect_fake_mode()
    with mode:
        prepared = [torch.empty(e.shape, dtype=e.dtype, device=e.device) for e in examples]
    return [*prepared, *[args[position] for position in hoisted.kept]]
