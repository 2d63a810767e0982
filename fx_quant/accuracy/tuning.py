"""`tune`: a config that costs less accuracy."""

import glob
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fx_quant import recipes
from fx_quant.accuracy.metrics import Agreement
from fx_quant.accuracy.probe import Call, Probe
from fx_quant.accuracy.samples import Sample, as_samples, has_logits, main_output
from fx_quant.accuracy.sensitivity import Sensitivities
from fx_quant.config import Config, Rule, or_default
from fx_quant.fallbacks import Announcer
from fx_quant.recipes import Recipe

# A finer recipe keeps a layer small and fast, so it is preferred to 16 bits if this much of the cost remains.
_GOOD_ENOUGH = 0.15
# After this many measurements the predictions are not helping, and the search halves instead.
_MOST_GUESSES = 7

Moves = dict[str, Recipe | None]


def tune(
    model: nn.Module, samples: Iterable[Any], cfg: Config | None = None, max_kl: float | None = None
) -> Config:
    """`cfg` with each quantized input centred on its mean over `samples`. The model is not changed.

    With `max_kl`, rules also move the most sensitive layers to a finer recipe or to the model's own
    precision, until the KL on `samples` is within that many nats per token.
    """
    config, inputs = or_default(cfg), as_samples(samples)
    is_number = isinstance(max_kl, int | float) and not isinstance(max_kl, bool)
    if max_kl is not None and not (is_number and 0 <= max_kl < math.inf):
        raise ValueError(f"max_kl must be None or a number of nats, such as 0.01; got {max_kl!r}.")
    probe, announce = Probe(model, replace(config, means=None), inputs), Announcer(config.strict)
    means, logits = _observe(probe, inputs, keep_logits=max_kl is not None)
    moves: Moves = {}
    if max_kl is None and probe.layers and not means:
        announce("no input is quantized, so there is nothing to centre. With max_kl, tune can move layers.")
    if max_kl is not None:
        moves = _Budget(probe, inputs, logits, means).meet(max_kl)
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


def _observe(
    probe: Probe, samples: list[Sample], *, keep_logits: bool
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The mean of each input that gets quantized, and the exact logits."""
    sums: dict[str, list[tuple[Tensor, int]]] = {}
    logits = []

    def summed(call: Call) -> Tensor:
        if call.recipe.forward.left:
            rows = sample.rows(call.x)
            sums.setdefault(call.owner.parameter, []).append((rows.sum(0).cpu(), len(rows)))
        return call.exact()

    for sample in _progress(samples, "Finding means"):
        output = probe.run(sample, summed)
        if keep_logits and not has_logits(output, probe.model):
            raise ValueError(
                "max_kl needs logits. If the model's output is that, return it as {'logits': ...}."
            )
        if keep_logits:
            logits.append(sample.rows(main_output(output)).cpu())
    means = {}
    for name, parts in sums.items():
        totals, count = [total for total, _ in parts], sum(count for _, count in parts)
        # A weight that is also used transposed has inputs of two widths, and an idle expert has none.
        if count and len(set(map(len, totals))) == 1:
            # Any vector keeps the result right, and 16 bits halve what the kernels read for every row.
            means[name] = (torch.stack(totals).sum(0) / count).bfloat16()
            if not means[name].isfinite().all():
                raise ValueError(f"The samples give {name} an input that is not finite.")
    return means, logits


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
    means: Mapping[str, Tensor]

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
        found = Sensitivities(self.probe, self.means, _finer)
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
            return call.quantized(moves.get(name, call.recipe), self.means.get(name))

        agreement = Agreement()
        label = f"Moving {len(moves)} of {len(self.probe.layers)} layers"
        with _progress(zip(self.samples, self.logits, strict=True), label, len(self.samples)) as progress:
            for sample, exact in progress:
                actual = sample.rows(main_output(self.probe.run(sample, quantized)))
                agreement.add(exact.to(actual.device), actual, logits=True)
                progress.set_postfix(KL=f"{agreement.kl / max(agreement.rows, 1):.3g}", refresh=False)
        return agreement.kl / max(agreement.rows, 1)


def _finer(recipe: Recipe) -> list[Recipe]:
    """Where a layer may go instead of 16 bits, the fastest first."""
    options = [recipes.fp8_rowwise(), recipes.fp8_weight_only()][recipe.forward.left is None :]
    return [option for option in options if option != recipe]


def _progress(items: Iterable[Any], label: str, total: int | None = None) -> Any:
    return tqdm(items, label, total, unit="sample")
