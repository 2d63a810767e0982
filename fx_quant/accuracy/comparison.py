"""`compare`: what a config costs, end to end and layer by layer."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fx_quant.accuracy.calls import AnyCall
from fx_quant.accuracy.metrics import Agreement, Noise, without_masked
from fx_quant.accuracy.samples import as_samples, has_logits, main_output
from fx_quant.accuracy.subjects import Compressed, Configured
from fx_quant.config import Config, or_default
from fx_quant.model import printing
from fx_quant.model.reporting import Report, label_of, outcome_of
from fx_quant.recipes import Recipe

_PLOTTED_LAYERS = 40


@dataclass(frozen=True)
class LayerError:
    """One linear's own error, when it is given the exact model's input."""

    name: str
    parameter: str
    recipe: Recipe
    sqnr: float  # In dB.

    @property
    def error(self) -> float:
        """The norm of the error over that of the output."""
        return 10 ** (-self.sqnr / 20)


@dataclass(frozen=True, repr=False)
class Comparison:
    """`kl`, in nats per row, and `top1` are None unless the output is logits. It prints as a table."""

    kl: float | None
    top1: float | None
    cosine: float
    sqnr: float
    layers: list[LayerError]  # Worst first.
    report: Report

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the worst layers' errors, which is also written to `path` if given."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ImportError("Plots need matplotlib: pip install 'fx_quant[plot]'.") from None
        worst = self.layers[:_PLOTTED_LAYERS][::-1]
        figure = Figure(figsize=(8, 1.4 + 0.2 * len(worst)), layout="constrained")
        axes = figure.subplots()
        axes.barh([label_of(layer.parameter) for layer in worst], [100 * layer.error for layer in worst])
        axes.set_xlabel(f"Error of the output, % (the worst {len(worst)} of {len(self.layers)} layers)")
        axes.set_title(self._summary())
        axes.tick_params("y", labelsize=8)
        axes.margins(y=0.01)
        if path is not None:
            figure.savefig(path, dpi=130)
        return figure

    def table(self, *, fold: bool = True) -> str:
        """What `print` shows. With `fold`, layers share lines as in a report, with the worst one's error."""
        reported = {layer.parameter: outcome_of(layer) for layer in self.report.layers}
        outcomes = [
            (label_of(layer.parameter), (layer.recipe, reported.get(layer.parameter)))
            for layer in self.layers
        ]
        rows = []
        for group in printing.groups(outcomes, fold=fold):
            worst = self.layers[group.first]
            label = label_of(worst.parameter)
            text = str(worst.recipe) if label == group.label else f"{worst.recipe}; worst: {label}"
            rows.append((group.label, f"{worst.error:.2%}", f"{worst.sqnr:.1f} dB", text))
        return "\n".join([*printing.table(("layer", "error", "SQNR", "runs as"), rows), self._summary()])

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__

    def _summary(self) -> str:
        if self.kl is None:
            return f"cosine {self.cosine:.5f}, SQNR {self.sqnr:.1f} dB"
        return f"KL {self.kl:.3g} nats, top-1 agreement {self.top1:.1%}"


def compare(
    model: nn.Module,
    samples: Iterable[Any],
    cfg: Config | None = None,
    *,
    compressed: nn.Module | None = None,
) -> Comparison:
    """Run `samples` through `model` as it is and as `cfg` would rewrite it. The model is not changed.

    A sample is a tensor, a tuple of arguments or a dict of keyword arguments. Instead of `cfg`, give a
    `compressed` copy of the model to measure that.
    """
    config, inputs = or_default(cfg), as_samples(samples, model)
    if cfg is not None and compressed is not None:
        raise ValueError("A compressed model runs as it was compressed, so give either cfg or compressed.")
    subject = (
        Configured(model, config, inputs) if compressed is None else Compressed(model, compressed, inputs)
    )
    probe, agreement, overall = subject.probe, Agreement(), Noise()
    noises: dict[str, Noise] = defaultdict(Noise)

    def measured(call: AnyCall) -> Tensor:
        exact, actual = call.exact(), subject.layer(call)
        if actual is not None:
            noises[call.owner.parameter].add(
                *(sample.rows(each, call.rows_per_token) for each in (exact, actual))
            )
        return exact

    for sample in inputs:
        output = probe.run(sample, measured)
        exact, logits = sample.rows(main_output(output)), has_logits(output, probe.model)
        actual = sample.rows(main_output(subject.run(sample)))
        agreement.add(exact, actual, logits=logits)
        overall.add(without_masked(exact), without_masked(actual))
    probe.announce_unseen()
    if not agreement.rows:
        raise ValueError("The samples give no output to compare: they are empty, or all padding.")
    layers = [
        LayerError(owner.name, parameter, recipe, noises[parameter].sqnr)
        for parameter, (owner, recipe) in probe.layers.items()
        if parameter in noises
    ]
    layers.sort(key=lambda layer: -math.inf if math.isnan(layer.sqnr) else layer.sqnr)
    kl, top1 = (total / agreement.rows if logits else None for total in (agreement.kl, agreement.top1))
    return Comparison(kl, top1, agreement.cosine / agreement.rows, overall.sqnr, layers, subject.report())
