"""The fewest layers to move to a finer recipe, for the error on samples to be within a budget."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fx_quant import recipes
from fx_quant.accuracy.calls import AnyCall
from fx_quant.accuracy.metrics import Agreement, Noise, without_masked
from fx_quant.accuracy.probe import Probe
from fx_quant.accuracy.samples import Sample, main_output
from fx_quant.accuracy.sensitivity import Sensitivities
from fx_quant.config.calibration import Calibration
from fx_quant.recipes import Recipe

# A finer recipe keeps a layer small and fast, so it is preferred to 16 bits if this much of the cost remains.
_GOOD_ENOUGH = 0.15
_WORTH_INT8 = 0.5  # The same for int8, which costs little speed.
# After this many measurements, the search stops trusting its predictions and bisects instead.
_MOST_GUESSES = 7

Moves = dict[str, Recipe | None]
# Takes the items, a label and their number, and shows a bar while they are used.
Progress = Callable[[Iterable[Any], str, int], Any]


@dataclass(frozen=True)
class _Step:
    parameter: str
    recipe: Recipe | None
    gain: float


@dataclass(frozen=True)
class Search:
    """The loss is the KL from the `exact` outputs if they are logits, and else noise over signal."""

    probe: Probe
    samples: list[Sample]
    exact: list[Tensor]
    of_logits: bool
    calibration: Callable[[str, Recipe], Calibration]
    progress: Progress

    def meet(self, most: float) -> Moves:
        """The fewest steps, in their predicted order, after which the measured loss is at most `most`."""
        loss = self._measure({})
        if loss <= most:
            return {}
        steps = self._steps()
        left = [sum(step.gain for step in steps[count:]) for count in range(len(steps) + 1)]

        def moves(count: int) -> Moves:
            return {step.parameter: step.recipe for step in steps[:count]}

        failing, passing, measured = 0, len(steps), {0: loss, len(steps): 0.0}
        while passing - failing > 1:
            # Between two counts that were measured, the loss falls about as the predicted cost does.
            share = (most - measured[passing]) / (measured[failing] - measured[passing])
            goal = left[passing] + share * (left[failing] - left[passing])
            count = next((count for count in range(failing + 1, passing) if left[count] <= goal), passing - 1)
            if len(measured) > _MOST_GUESSES or not math.isfinite(measured[failing]):
                count = (failing + passing) // 2
            measured[count] = self._measure(moves(count))
            failing, passing = (failing, count) if measured[count] <= most else (count, passing)
        return moves(passing)

    def _steps(self) -> list[_Step]:
        """Moves to int8 keep a layer's speed, so they all come first."""
        found = Sensitivities(self.probe, self.calibration, _finer, of_logits=self.of_logits)
        for sample in self.progress(self.samples, "Ranking layers", len(self.samples)):
            found.add(sample)
        steps = [
            step for name, (_, recipe) in self.probe.layers.items() for step in _ladder(name, recipe, found)
        ]
        return sorted(steps, key=lambda step: (step.recipe != recipes.int8(), -step.gain))

    def _measure(self, moves: Moves) -> float:
        def quantized(call: AnyCall) -> Tensor:
            name = call.owner.parameter
            # A rule that leaves a linear alone keeps the attention before it exact too.
            is_freed = any(moves.get(each, True) is None for each in self.probe.followers.get(name, ()))
            recipe = None if is_freed else moves.get(name, call.recipe)
            return call.quantized(recipe, self.calibration(name, recipe) if recipe else {})

        agreement, noise, loss = Agreement(), Noise(), 0.0
        label = f"Moving {len(moves)} of {len(self.probe.layers)} layers"
        with self.progress(zip(self.samples, self.exact, strict=True), label, len(self.samples)) as bar:
            for sample, exact in bar:
                actual = sample.rows(main_output(self.probe.run(sample, quantized)))
                if self.of_logits:
                    agreement.add(exact.to(actual.device), actual, logits=True)
                    loss = agreement.kl / max(agreement.rows, 1)
                else:
                    noise.add(without_masked(exact.to(actual.device)), without_masked(actual))
                    loss = 10 ** (-noise.sqnr / 10)
                bar.set_postfix_str(f"KL={loss:.3g}" if self.of_logits else f"SQNR={noise.sqnr:.1f}", False)
        return loss


def _ladder(name: str, recipe: Recipe, found: Sensitivities) -> Iterator[_Step]:
    cost = found.costs[name, recipe]
    for finer in _finer(recipe):
        if found.costs[name, finer] < (_WORTH_INT8 if finer == recipes.int8() else _GOOD_ENOUGH) * cost:
            yield _Step(name, finer, cost - found.costs[name, finer])
            cost = found.costs[name, finer]
            break
    yield _Step(name, None, cost)


def _finer(recipe: Recipe) -> list[Recipe]:
    """The more precise recipes to try before leaving a layer in 16 bits, fastest first."""
    if recipe == recipes.ATTENTION_IN_8_BITS:
        return []
    options = [
        recipes.int8(),
        *([recipes.fp8_rowwise()] if recipe.forward.left else []),
        recipes.fp8_weight_only(),
    ]
    return [option for option in options if option != recipe]
