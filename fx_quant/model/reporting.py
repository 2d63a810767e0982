"""What happened to each linear."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fx_quant._base import checks
from fx_quant.model import printing
from fx_quant.model.naming import ATTENTION, Names, Owner, Slot, closest
from fx_quant.numerics.prefill import PREFILLS
from fx_quant.recipes import Recipe

NEVER_RAN = "never reached the backend: it has not run, or it ran outside the compiled code"
DYNAMIC_INPUT_SCALES = "its input gets dynamic scales, in place of the checkpoint's static one"
EXACT_INPUT = "its input is not rounded to 4 bits with the checkpoint's static scale"
UNBOUNDED_INPUT = "its input is not clipped at the checkpoint's activation_scale_ub"
IN_PREFILL = {
    name: f"from {each.least_rows} rows on, it multiplies in {name}" for name, each in PREFILLS.items()
}
# These notes only inform, so they come with no warning.
QUIET_NOTES = DYNAMIC_INPUT_SCALES, EXACT_INPUT, UNBOUNDED_INPUT, *IN_PREFILL.values()
# `torch.compile(model)` compiles calls of the model itself, and passes any other method through.
OTHER_METHODS = (
    "For a method other than forward, such as generate() or encode(), use fx_quant.compile(model)."
)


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
    def is_attention(self) -> bool:
        """Such a record has no weight, and so no shape."""
        return not self.shape and self.parameter.rpartition(".")[2] == ATTENTION

    @property
    def weights(self) -> int:
        return 0 if self.is_attention else math.prod(self.shape)


class Report:
    """A record for each linear met. It prints as a table."""

    model_weights = 0  # All that the model has, embeddings and convolutions included, if it is known.
    cached_in_8_bits = 0  # The number of layers whose keys and values the last request kept in 8 bits.

    def __init__(
        self, layers: Iterable[Layer] = (), model_weights: int = 0, cached_in_8_bits: int = 0
    ) -> None:
        self._layers, self.model_weights = {layer.parameter: layer for layer in layers}, model_weights
        self.cached_in_8_bits = cached_in_8_bits

    @property
    def layers(self) -> list[Layer]:
        return list(self._layers.values())

    @property
    def coverage(self) -> float:
        """The share of the listed weights that runs in low precision."""
        total = sum(layer.weights for layer in self.layers)
        return sum(layer.weights for layer in self.layers if layer.rewritten) / max(total, 1)

    def table(self, *, fold: bool = True) -> str:
        """What `print` shows. With `fold`, layers of different blocks that fared alike share a line."""
        layers, rows = self.layers, []
        outcomes = [(label_of(layer.parameter), outcome_of(layer)) for layer in layers]
        for group in printing.groups(outcomes, fold=fold):
            layer = layers[group.first]
            outcome = str(layer.recipe) if layer.rewritten else f"left alone: {layer.reason}"
            shape = " x ".join(map(str, layer.shape))
            rows.append((group.label, shape, "; ".join([outcome, *layer.notes])))
        if self.cached_in_8_bits:
            rows.append(("KV cache", "", f"8 bits, in {self.cached_in_8_bits} layers"))
        lines = [*printing.table(("layer", "weight", "runs as"), rows), summary_of(self)]
        return "\n".join(lines) if layers else f"No linear has reached the backend. {OTHER_METHODS}"

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__


def summary_of(report: Report) -> str:
    linears, attentions = (
        [each.rewritten for each in report.layers if each.is_attention == is_it] for is_it in (False, True)
    )
    counts = f"{sum(linears)} of {len(linears)} linears rewritten, {report.coverage:.1%} of their weights"
    if report.model_weights:
        share = sum(layer.weights for layer in report.layers if layer.rewritten) / report.model_weights
        counts += f" and {min(share, 1):.1%} of the model's"
    if attentions:
        counts += f"; {sum(attentions)} of {len(attentions)} attentions in 8 bits"
    return (
        f"{counts}. {OTHER_METHODS}" if all(layer.reason == NEVER_RAN for layer in report.layers) else counts
    )


def commonest_reasons(report: Report) -> str:
    reasons = Counter(layer.reason for layer in report.layers).most_common(3)
    details = "; ".join(f"{count} because {reason}" for reason, count in reasons)
    return f"Left alone: {details}." if details else ""


def completed(report: Report, model: nn.Module) -> Report:
    """`report` with the linears of `model` that it lacks."""
    names, listed = Names(model), {layer.parameter for layer in report.layers}
    unmet = [each for each in names.matrices if each[0].is_linear and each[0].parameter not in listed]
    layers = [*report.layers, *(_never_ran(names, *each) for each in unmet)]
    return Report(layers, names.weights, _cached_in_8_bits(names))


def add_layer(layers: dict[str, Layer], layer: Layer) -> None:
    """A weight with several uses counts as rewritten only if all of them are."""
    earlier = layers.get(layer.parameter)
    if earlier is None or earlier.rewritten:
        layers[layer.parameter] = layer


def label_of(parameter: str) -> str:
    return parameter.removesuffix(".weight") if parameter != "weight" else "(the model)"


def outcome_of(layer: Layer) -> Layer:
    """`layer` without its names: equal for two layers that fared alike."""
    return replace(layer, name="", parameter="")


clock = itertools.count(1)


@dataclass(eq=False)
class Run:
    """What one graph does to the layers of one model, and when, by `clock`, it last ran."""

    layers: list[Layer]
    time: int = 0


# For each live module, the runs that its weights have been in, whichever backend made them.
_history = WeakIdKeyDictionary()
_caches = WeakIdKeyDictionary()


def remember_cache(model: nn.Module, layers_in_8_bits: int) -> None:
    _caches[model] = layers_in_8_bits


def remember(slot: Slot, layer: Layer, run: Run) -> None:
    _history.setdefault(slot.module(), {}).setdefault(slot.name, {})[run, layer.parameter] = layer


def report(model: nn.Module) -> Report:
    """What each linear of `model` last ran as, including those that never reached a backend."""
    checks.instance("model", model, nn.Module, "an nn.Module")
    names = Names(model)
    layers: list[Layer] = []
    for owner, weight in names.matrices:
        slot = names.slots[id(weight)]
        uses = _history.get(slot.module(), {}).get(slot.name, {}).items()
        in_order = [use for _, use in sorted(uses, key=lambda each: each[0][0].time)]
        layers += [use for use in in_order if use.is_attention]  # Each is kept with the linear after it.
        ran = [
            use
            for use in in_order
            if not use.is_attention and closest(names.owners(weight), use.name) == owner
        ]
        if ran:
            layers.append(replace(ran[-1], name=owner.name, parameter=owner.parameter))
        elif owner.is_linear:
            layers.append(_never_ran(names, owner, weight))
    return Report(layers, names.weights, _cached_in_8_bits(names))


def _cached_in_8_bits(names: Names) -> int:
    return sum(_caches.get(each, 0) for each in set(names.modules.values()))


def _never_ran(names: Names, owner: Owner, weight: Tensor) -> Layer:
    storage = names.storages.get(owner.parameter)
    notes = () if storage is None else (f"compressed as {storage.packing.recipe}", *storage.packing.notes)
    reason = names.obstacle(owner) or NEVER_RAN
    return Layer(owner.name, owner.parameter, names.shape(owner, weight), None, reason, notes)
