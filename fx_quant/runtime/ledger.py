"""What a backend has run so far, and what the user should be told about it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fx_quant._base.fallbacks import Announcer
from fx_quant.config import Config
from fx_quant.model import reporting
from fx_quant.model.choice import choose, unmatched
from fx_quant.model.naming import Names, Slot
from fx_quant.model.reporting import Layer, Report, Run
from fx_quant.runtime import calls
from fx_quant.runtime.rewrite import Rewritten

_PASS_THE_MODEL = "fx_quant.backend(cfg, model=model)"
_NO_ATTENTION = (
    "attention='8bit' has no effect: the model does not call scaled_dot_product_attention, or the passes "
    "lack quantize_attention. In transformers, load the model with attn_implementation='sdpa'."
)


@dataclass(frozen=True)
class Outcome:
    """What the passes did to one graph, for one model. It holds no tensor."""

    run: Run
    positions: dict[str, int]  # Of each layer's weight, among the graph's arguments.
    slots: dict[str, Slot]
    fallbacks: list[str]
    # The model's linears that other graphs may yet rewrite.
    elsewhere: set[str]
    model_weights: int

    def moved(self, old: str, new: str, names: Names, args: Sequence[Any]) -> "Outcome":
        """For other weights that fare alike, whose names start with `new` where these start with `old`."""
        positions = {_moved(name, old, new): position for name, position in self.positions.items()}
        if (slots := _slots(positions, names, args)) == self.slots or not slots:
            return self
        layers = [
            replace(each, name=_moved(each.name, old, new), parameter=_moved(each.parameter, old, new))
            for each in self.run.layers
        ]
        return replace(self, run=Run(layers), positions=positions, slots=slots, model_weights=names.weights)


def _moved(name: str, old: str, new: str) -> str:
    path = f"{name}.".lstrip(".")
    return (new + path[len(old) :]).removesuffix(".") if path.startswith(old) else name


def _slots(positions: dict[str, int], names: Names, args: Sequence[Any]) -> dict[str, Slot]:
    return {name: slot for name, i in positions.items() if (slot := names.slots.get(id(args[i])))}


def outcome_of(
    rewritten: Rewritten, config: Config, names: Names, args: Sequence[Any], *, covers_model: bool
) -> Outcome:
    owners = [owner for owner, _ in names.matrices]
    fallbacks = [*rewritten.fallbacks]
    slots = _slots(rewritten.positions, names, args)
    if unnamed := [name for name in rewritten.positions if name not in slots]:
        fallbacks.append(
            f"the model that holds {unnamed[0]!r} was not found, so rules and select='auto' see incomplete "
            f"names. Pass it as {_PASS_THE_MODEL}."
        )
    elif owners:
        fallbacks += unmatched(
            config, owners, f" If these lack a prefix, pass the whole model as {_PASS_THE_MODEL}."
        )
    blocked = (
        each for each in owners if each.is_linear and names.obstacle(each) and choose(config, each).recipe
    )
    if first := next(blocked, None):
        fallbacks.append(f"{first.name} keeps the model's own precision, because {names.obstacle(first)}.")
    if (
        covers_model
        and config.attention != "exact"
        and not any(each.is_attention for each in rewritten.layers)
    ):
        fallbacks.append(_NO_ATTENTION)
    elsewhere = set() if covers_model else {owner.parameter for owner in owners if owner.is_linear}
    if not covers_model and not any(owner.is_linear for owner in owners):
        elsewhere = {"a model that this graph does not show"}
    return Outcome(Run(rewritten.layers), rewritten.positions, slots, fallbacks, elsewhere, names.weights)


class Ledger:
    def __init__(self, config: Config, *, is_trial: bool = False) -> None:
        """A trial leaves no mark on `fx_quant.report(model)`."""
        self.announce = Announcer(config.strict)
        self._config, self._is_trial = config, is_trial
        self._has_concluded = self._has_fallen_back = False
        self._runs: dict[Run, None] = {}
        self._model_weights = 0
        self._unquantized: dict[object, Run] = {}

    def enter(self, outcome: Outcome) -> None:
        """Before a graph's first call for a model."""
        self._add(outcome.run, outcome.slots)
        self._model_weights = outcome.model_weights or self._model_weights
        for note in (note for layer in outcome.run.layers for note in layer.notes):
            if note not in reporting.QUIET_NOTES:
                self.announce.warn(f"{note}.")  # The spec asks for this, so it is no error even if strict.
        for message in outcome.fallbacks:
            self.announce(message)
            self._has_fallen_back = True
        if outcome.fallbacks or any(layer.rewritten for run in self._runs for layer in run.layers):
            return
        report = self.report()
        if outcome.elsewhere <= {layer.parameter for layer in report.layers}:
            self._announce_nothing()

    def conclude(self, runs: Collection[Run]) -> None:
        """After a call of a model whose graphs each show only a part of it."""
        if self._has_concluded or not runs:
            return
        layers = [layer for run in self._runs for layer in run.layers]
        if self._config.attention != "exact" and not any(layer.is_attention for layer in layers):
            self.announce(_NO_ATTENTION)
        elif not self._has_fallen_back and not any(layer.rewritten for layer in layers):
            self._announce_nothing()
        self._has_concluded = True

    def _announce_nothing(self) -> None:
        self._has_fallen_back = not self._config.strict
        self.announce(
            f"nothing was rewritten. {reporting.commonest_reasons(self.report()) or 'No linear ran.'}"
        )

    def enter_unquantized(
        self, module: nn.Module, root: Callable[[], nn.Module], reason: str, only: frozenset[str] | None
    ) -> None:
        """A call of `module` has run all its layers, or `only` these, unquantized. Names start at `root`."""
        key = id(module), reason, only
        if key not in self._unquantized:
            names, inside = calls.names_in(root()), set(map(id, module.modules()))
            found = [(owner, weight) for owner, weight in names.matrices if owner.is_linear]
            found = [each for each in found if only is None or each[0].parameter in only]
            found = [each for each in found if id(names.slots[id(each[1])].module()) in inside]
            layers = [Layer(o.name, o.parameter, names.shape(o, weight), None, reason) for o, weight in found]
            self._unquantized[key] = Run(layers)
            self._add(self._unquantized[key], {o.parameter: names.slots[id(weight)] for o, weight in found})
        self._unquantized[key].time = next(reporting.clock)

    def report(self) -> Report:
        """Each layer as it last ran, in the order in which they first did."""
        runs = list(self._runs)
        in_order = [
            layer
            for each in (runs, sorted(runs, key=lambda run: run.time))
            for run in each
            for layer in run.layers
        ]
        return Report(in_order, self._model_weights)

    def _add(self, run: Run, slots: dict[str, Slot]) -> None:
        run.time = next(reporting.clock)
        self._runs[run] = None
        for layer in run.layers:
            if layer.parameter in slots and not self._is_trial:
                reporting.remember(slots[layer.parameter], layer, run)
