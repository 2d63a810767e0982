"""What happened to each linear."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fx_quant import checks
from fx_quant.naming import Names, Owner, closest
from fx_quant.recipes import Recipe

NEVER_RAN = "never reached the backend: it has not run, or it ran outside the compiled code"


@dataclass(frozen=True)
class Layer:
    """One linear. `recipe` is None if it was left alone, and `reason` then says why."""

    name: str
    parameter: str
    shape: tuple[int, ...]
    recipe: Recipe | None
    reason: str | None
    notes: tuple[str, ...] = ()

    @property
    def rewritten(self) -> bool:
        return self.recipe is not None

    @property
    def weights(self) -> int:
        return math.prod(self.shape)


class Report:
    """A record for each linear met. It prints as a table."""

    def __init__(self, layers: Iterable[Layer] = ()) -> None:
        self._layers = {layer.parameter: layer for layer in layers}

    @property
    def layers(self) -> list[Layer]:
        return list(self._layers.values())

    @property
    def coverage(self) -> float:
        """The share of the listed weights that runs in low precision."""
        total = sum(layer.weights for layer in self.layers)
        return sum(layer.weights for layer in self.layers if layer.rewritten) / max(total, 1)

    def __str__(self) -> str:
        rows = [("layer", "weight", "runs as")]
        for layer in self.layers:
            name = layer.parameter.removesuffix(".weight") if layer.parameter != "weight" else "(the model)"
            outcome = str(layer.recipe) if layer.rewritten else f"left alone: {layer.reason}"
            rows.append((name, " x ".join(map(str, layer.shape)), "; ".join([outcome, *layer.notes])))
        names, shapes = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:<{names}}  {shape:>{shapes}}  {outcome}" for name, shape, outcome in rows]
        rewritten = sum(layer.rewritten for layer in self.layers)
        summary = f"{rewritten} of {len(self.layers)} linears rewritten, {self.coverage:.1%} of their weights"
        return "\n".join([*lines, summary]) if self.layers else "No linear has reached the backend."

    __repr__ = __str__

    def _completed_by(self, model: nn.Module) -> "Report":
        linears = [(owner, weight) for owner, weight in Names(model).matrices if owner.is_linear]
        unmet = [
            _never_ran(owner, weight) for owner, weight in linears if owner.parameter not in self._layers
        ]
        return Report([*self.layers, *unmet])

    def _add(self, layer: Layer) -> None:
        # A weight with several uses counts as rewritten only if all of them are.
        earlier = self._layers.get(layer.parameter)
        if earlier is None or earlier.rewritten:
            self._layers[layer.parameter] = layer


# For each live weight, the latest record of each of its uses, whichever backend ran it.
_history = WeakIdKeyDictionary()


def remember(weight: Tensor, layer: Layer) -> None:
    _history.setdefault(weight, {})[layer.parameter] = layer


def report(model: nn.Module) -> Report:
    """What each linear of `model` last ran as, including those that never reached a backend."""
    checks.instance("model", model, nn.Module, "an nn.Module")
    names = Names(model)
    layers = []
    for owner, weight in names.matrices:
        uses = _history.get(weight, {}).values()
        ran = [use for use in uses if closest(names.owners(weight), use.name) == owner]
        if ran:
            layers.append(replace(ran[-1], name=owner.name, parameter=owner.parameter))
        elif owner.is_linear:
            layers.append(_never_ran(owner, weight))
    return Report(layers)


def _never_ran(owner: Owner, weight: Tensor) -> Layer:
    return Layer(owner.name, owner.parameter, tuple(weight.shape), None, NEVER_RAN)
