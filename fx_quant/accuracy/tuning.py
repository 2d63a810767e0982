"""`tune`: a config that costs less accuracy."""

import functools
import glob
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from tqdm.auto import tqdm

from fx_quant._base import checks
from fx_quant._base.fallbacks import Announcer
from fx_quant.accuracy.budget import Moves, Progress, Search
from fx_quant.accuracy.calls import AnyCall, Call
from fx_quant.accuracy.moments import Moments
from fx_quant.accuracy.probe import Probe
from fx_quant.accuracy.samples import Sample, as_samples, has_logits, main_output
from fx_quant.config import Config, Rule, or_default
from fx_quant.config.calibration import FIELDS, Calibration
from fx_quant.numerics.spec import is_integer
from fx_quant.recipes import Recipe


def tune(
    model: nn.Module,
    samples: Iterable[Any],
    cfg: Config | None = None,
    max_kl: float | None = None,
    min_sqnr: float | None = None,
    *,
    progress: bool = True,
) -> Config:
    """`cfg` with quantized inputs centred, and integer ones balanced, where that pays on `samples`.

    With a budget, more are centred, and rules move the most sensitive layers to a finer recipe or to the
    model's own precision, until the KL on `samples` is within `max_kl` nats per token, or the output's
    signal-to-noise ratio is at least `min_sqnr` dB. The model is not changed.
    """
    config, inputs, most = or_default(cfg), as_samples(samples, model), _most_loss(max_kl, min_sqnr)
    checks.flag("progress", progress)
    bar = functools.partial(tqdm, unit="sample", disable=not progress)
    probe = Probe(model, replace(config, means=None, balances=None), inputs)
    announce = Announcer(config.strict)
    moments, exact = observe(probe, inputs, bar, has_budget=most is not None, needs_logits=max_kl is not None)
    # Under a budget, any centring is cheaper than moving one more layer.
    centres = {name: each for name, each in moments.centres().items() if not each.drowns_a_row}
    means = {name: each.mean for name, each in centres.items() if each.pays or most is not None}
    balances = moments.balances(means)

    def calibration(name: str, recipe: Recipe | None) -> Calibration:
        left = recipe.forward.left if recipe else None
        # A floating-point format rounds large and small values alike, so a balance would gain nothing.
        found = {"mean": means.get(name), "balance": balances.get(name) if is_integer(left) else None}
        return {key: vector for key, vector in found.items() if left and vector is not None}

    moves: Moves = {}
    if most is not None:
        if config.kv_cache != "exact":
            announce("the budget does not count the 8-bit KV cache. compare measures the two together.")
        moves = Search(probe, inputs, exact, max_kl is not None, calibration, bar).meet(most)
    final = {name: calibration(name, moves.get(name, recipe)) for name, (_, recipe) in probe.layers.items()}
    if most is None and final and not any(final.values()):
        cause = "no input has a large mean in all rows" if moments.centres() else "no input is quantized"
        announce(f"{cause}, so there is nothing to centre. With max_kl or min_sqnr, tune can move layers.")
    if moves and moves == dict.fromkeys(probe.layers):
        budget = f"max_kl={max_kl}" if min_sqnr is None else f"min_sqnr={min_sqnr}"
        announce(f"{budget} cannot be met with any layer quantized, so the config leaves all alone.")
    rules = [
        Rule(glob.escape(probe.layers[name][0].rule_names[-1]), recipe) for name, recipe in moves.items()
    ]
    vectors: Any = {
        field: {name: found[key] for name, found in final.items() if key in found}
        for key, field in FIELDS.items()
    }
    return replace(config, rules=[*rules, *config.rules], **vectors)


def _most_loss(max_kl: Any, min_sqnr: Any) -> float | None:
    def is_finite(number: object) -> bool:
        return isinstance(number, int | float) and not isinstance(number, bool) and math.isfinite(number)

    if max_kl is not None and not (is_finite(max_kl) and max_kl >= 0):
        raise ValueError(f"max_kl must be None or a number of nats, such as 0.01; got {max_kl!r}.")
    if min_sqnr is not None and not (is_finite(min_sqnr) and min_sqnr >= 0):
        raise ValueError(f"min_sqnr must be None or a number of dB from 0 up, such as 30; got {min_sqnr!r}.")
    if max_kl is not None and min_sqnr is not None:
        raise ValueError("Give one budget: max_kl for logits, or min_sqnr for any other output.")
    return max_kl if min_sqnr is None else 10 ** (-min_sqnr / 10)


def observe(
    probe: Probe, samples: list[Sample], progress: Progress, *, has_budget: bool, needs_logits: bool
) -> tuple[Moments, list[Tensor]]:
    """The moments of each input that may get quantized, and for a budget the exact outputs."""
    moments, outputs = Moments(), []

    def summed(call: AnyCall) -> Tensor:
        if isinstance(call, Call) and (call.recipe.forward.left or has_budget):
            moments.add(call.owner.parameter, sample.rows(call.x, call.rows_per_token), call.weight)
        return call.exact()

    for sample in progress(samples, "Finding means", len(samples)):
        output = probe.run(sample, summed)
        if needs_logits and not has_logits(output, probe.model):
            raise ValueError(
                "max_kl needs logits. If the model's output is that, return it as {'logits': ...}. For any "
                "other output, give min_sqnr."
            )
        if has_budget:
            outputs.append(sample.rows(main_output(output)).cpu())
    probe.announce_unseen()
    return moments, outputs
