"""`tune`: a config that costs less accuracy."""

import glob
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from tqdm.auto import tqdm

from fx_quant import recipes
from fx_quant._base.fallbacks import Announcer
from fx_quant.accuracy.calls import Call
from fx_quant.accuracy.metrics import Agreement
from fx_quant.accuracy.moments import Centre, Moments
from fx_quant.accuracy.probe import Probe
from fx_quant.accuracy.samples import Sample, as_samples, has_logits, main_output
from fx_quant.accuracy.sensitivity import Sensitivities
from fx_quant.config import Config, Rule, or_default
from fx_quant.config.calibration import Calibration
from fx_quant.recipes import Recipe

# A finer recipe keeps a layer small and fast, so it is preferred to 16 bits if this much of the cost remains.
_GOOD_ENOUGH = 0.15
# After this many measurements, the search stops trusting its predictions and bisects instead.
_MOST_GUESSES = 7

Moves = dict[str, Recipe | None]


def tune(
    model: nn.Module, samples: Iterable[Any], cfg: Config | None = None, max_kl: float | None = None
) -> Config:
    """`cfg` with quantized inputs centred on their means over `samples`, where that pays for its time.

    With `max_kl`, all are centred, and rules move the most sensitive layers to a finer recipe or to the
    model's own precision, until the KL on `samples` is within that many nats per token. The model is not
    changed.
    """
    config, inputs = or_default(cfg), as_samples(samples, model)
    is_number = isinstance(max_kl, int | float) and not isinstance(max_kl, bool)
    if max_kl is not None and not (is_number and 0 <= max_kl < math.inf):
        raise ValueError(f"max_kl must be None or a number of nats, such as 0.01; got {max_kl!r}.")
    probe, announce = Probe(model, replace(config, means=None), inputs), Announcer(config.strict)
    centres, logits = observe(probe, inputs, keep_logits=max_kl is not None)
    # Under a budget, any centring is cheaper than moving one more layer.
    means = {name: centre.mean for name, centre in centres.items() if centre.pays or max_kl is not None}
    moves: Moves = {}
    if max_kl is None and probe.layers and not means:
        cause = "no input has a large mean" if centres else "no input is quantized"
        announce(f"{cause}, so there is nothing to centre. With max_kl, tune can move layers.")
    if max_kl is not None:
        moves = _Budget(probe, inputs, logits, {name: {"mean": mean} for name, mean in means.items()}).meet(
            max_kl
        )
        if moves and moves == dict.fromkeys(probe.layers):
            announce(
                f"max_kl={max_kl} cannot be met with any layer quantized, so the config leaves all alone."
            )
    rules = [
        Rule(glob.escape(probe.layers[name][0].rule_names[-1]), recipe) for name, recipe in moves.items()
    ]
    final = {name: moves.get(name, recipe) for name, (_, recipe) in probe.layers.items()}
    centred = {name: mean for name, mean in means.items() if (recipe := final[name]) and recipe.forward.left}
    return replace(config, rules=[*rules, *config.rules], means=centred)


def observe(
    probe: Probe, samples: list[Sample], *, keep_logits: bool = False
) -> tuple[dict[str, Centre], list[Tensor]]:
    """The centre of each input that gets quantized, and the exact logits."""
    moments, logits = Moments(), []

    def summed(call: Call) -> Tensor:
        if call.recipe.forward.left:
            moments.add(call.owner.parameter, sample.rows(call.x, call.rows_per_token))
        return call.exact()

    for sample in _progress(samples, "Finding means"):
        output = probe.run(sample, summed)
        if keep_logits and not has_logits(output, probe.model):
            raise ValueError(
                "max_kl needs logits. If the model's output is that, return it as {'logits': ...}."
            )
        if keep_logits:
            logits.append(sample.rows(main_output(output)).cpu())
    probe.announce_unseen()
    return moments.centres(), logits


@dataclass(frozen=True)
class _Step:
    parameter: str
    recipe: Recipe | None
    gain: float


@dataclass(frozen=True)
class _Budget:
    probe: Probe
    samples: list[Sample]
    logits: list[Tensor]
    calibrations: Mapping[str, Calibration]

    def meet(self, max_kl: float) -> Moves:
        """The fewest steps, taken in order, that meet the budget. The order is predicted, the KL measured."""
        kl = self._measure({})
        if kl <= max_kl:
            return {}
        steps = sorted(self._steps(), key=lambda step: -step.gain)
        left = [sum(step.gain for step in steps[count:]) for count in range(len(steps) + 1)]

        def moves(count: int) -> Moves:
            return {step.parameter: step.recipe for step in steps[:count]}

        failing, passing, measured = 0, len(steps), {0: kl, len(steps): 0.0}
        while passing - failing > 1:
            # Between two counts that were measured, the KL falls about as the predicted cost does.
            share = (max_kl - measured[passing]) / (measured[failing] - measured[passing])
            goal = left[passing] + share * (left[failing] - left[passing])
            count = next((count for count in range(failing + 1, passing) if left[count] <= goal), passing - 1)
            if len(measured) > _MOST_GUESSES or not math.isfinite(measured[failing]):
                count = (failing + passing) // 2
            measured[count] = self._measure(moves(count))
            failing, passing = (failing, count) if measured[count] <= max_kl else (count, passing)
        return moves(passing)

    def _steps(self) -> Iterator[_Step]:
        found = Sensitivities(self.probe, self.calibrations, _finer)
        for sample in _progress(self.samples, "Ranking layers"):
            found.add(sample)
        for name, (_, recipe) in self.probe.layers.items():
            cost = found.costs[name, recipe]
            for finer in _finer(recipe):
                if found.costs[name, finer] < _GOOD_ENOUGH * cost:
                    yield _Step(name, finer, cost - found.costs[name, finer])
                    cost = found.costs[name, finer]
                    break
            yield _Step(name, None, cost)

    def _measure(self, moves: Moves) -> float:
        def quantized(call: Call) -> Tensor:
            name = call.owner.parameter
            return call.quantized(moves.get(name, call.recipe), self.calibrations.get(name, {}))

        agreement = Agreement()
        label = f"Moving {len(moves)} of {len(self.probe.layers)} layers"
        with _progress(zip(self.samples, self.logits, strict=True), label, len(self.samples)) as progress:
            for sample, exact in progress:
                actual = sample.rows(main_output(self.probe.run(sample, quantized)))
                agreement.add(exact.to(actual.device), actual, logits=True)
                progress.set_postfix(KL=f"{agreement.kl / max(agreement.rows, 1):.3g}", refresh=False)
        return agreement.kl / max(agreement.rows, 1)


def _finer(recipe: Recipe) -> list[Recipe]:
    """The more precise recipes to try before leaving a layer in 16 bits, fastest first."""
    options = [recipes.fp8_rowwise()] if recipe.forward.left else []
    return [option for option in (*options, recipes.fp8_weight_only()) if option != recipe]


def _progress(items: Iterable[Any], label: str, total: int | None = None) -> Any:
    return tqdm(items, label, total, unit="sample")
