"""What a backend has run so far, and what the user should be told about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fx_quant._base.fallbacks import Announcer
from fx_quant.config import Config
from fx_quant.model import reporting
from fx_quant.model.choice import unmatched
from fx_quant.model.naming import Names
from fx_quant.model.reporting import Layer, Report
from fx_quant.runtime.rewrite import Rewritten

_PASS_THE_MODEL = "fx_quant.backend(cfg, model=model)"


@dataclass(frozen=True)
class Outcome:
    """What the passes did to one graph, for one set of weights. It holds no tensor."""

    layers: list[Layer]
    positions: dict[str, int]
    fallbacks: list[str]
    # The model's linears that other graphs may yet rewrite.
    elsewhere: set[str]


def outcome_of(
    rewritten: Rewritten, config: Config, names: Names, args: Sequence[Any], *, covers_model: bool
) -> Outcome:
    owners = [owner for owner, _ in names.matrices]
    fallbacks = [*rewritten.fallbacks]
    if unnamed := [
        name for name, position in rewritten.positions.items() if not names.owners(args[position])
    ]:
        fallbacks.append(
            f"the model that holds {unnamed[0]!r} was not found, so rules and select='auto' see incomplete "
            f"names. Pass it as {_PASS_THE_MODEL}."
        )
    elif owners:
        fallbacks += unmatched(
            config, owners, f" If these lack a prefix, pass the whole model as {_PASS_THE_MODEL}."
        )
    elsewhere = set() if covers_model else {owner.parameter for owner in owners if owner.is_linear}
    if not covers_model and not owners:
        elsewhere = {"a model that this graph does not show"}
    return Outcome(rewritten.layers, rewritten.positions, fallbacks, elsewhere)


class Ledger:
    def __init__(self, config: Config, *, is_trial: bool = False) -> None:
        """A trial leaves no mark on `fx_quant.report(model)`."""
        self.announce = Announcer(config.strict)
        self._is_trial = is_trial
        self._layers: dict[str, Layer] = {}

    def enter(self, outcome: Outcome, args: Sequence[Any]) -> None:
        for layer in outcome.layers:
            self._layers[layer.parameter] = layer
            if layer.parameter in outcome.positions and not self._is_trial:
                reporting.remember(args[outcome.positions[layer.parameter]], layer)
            for note in layer.notes:
                self.announce.warn(f"{note}.")  # The spec asks for this, so it is no error even if strict.
        for message in outcome.fallbacks:
            self.announce(message)
        report, is_complete = self.report(), outcome.elsewhere <= self._layers.keys()
        if is_complete and not outcome.fallbacks and not any(layer.rewritten for layer in report.layers):
            self.announce(f"nothing was rewritten. {reporting.commonest_reasons(report) or 'No linear ran.'}")

    def report(self) -> Report:
        return Report(self._layers.copy().values())
