"""`compress`: keep only the quantized form of a model's weights."""

import functools
import gc
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fx_quant._base import checks
from fx_quant._base.fallbacks import Announcer
from fx_quant._base.gpus import GPUS, gpu_of
from fx_quant._base.torch_api.modules import children_so_far, own_parameters
from fx_quant.config import Config, in_8_bits, or_default
from fx_quant.config.calibration import Calibration, is_part_of
from fx_quant.deploy.sampling import Inputs
from fx_quant.lowering import quantizing
from fx_quant.model import costs, libraries
from fx_quant.model.choice import calibration_for, choose, unmatched
from fx_quant.model.naming import Names, Owner
from fx_quant.model.reporting import Layer, Report, add_layer, commonest_reasons
from fx_quant.model.storage import Packing, Storage, set_weight
from fx_quant.numerics import compensation, references
from fx_quant.numerics.spec import fit
from fx_quant.recipes import Recipe

Model = TypeVar("Model", bound=nn.Module)


def compress(
    model: Model, cfg: Config | None = None, samples: Iterable[Any] | None = None, *, progress: bool = True
) -> Model:
    """Replace the weights that `cfg` chooses by their quantized storage, in place, and return the model.

    It goes layer by layer, and each original is freed before the next is read. With `samples`, as `compare`
    takes them, each weight's rounding makes up for its own error; `progress` then shows a bar.
    """
    checks.instance("model", model, nn.Module, "an nn.Module")
    checks.flag("progress", progress)
    Plan(model, or_default(cfg)).run(samples, progress=progress)
    return model


@dataclass(frozen=True)
class Job:
    """One weight to compress, with every place that holds it."""

    name: str
    packing: Packing
    calibration: Calibration
    places: list[tuple[nn.Module, str]]

    @property
    def weight(self) -> Tensor:
        return getattr(*self.places[0]).detach()

    def packed(self, gram: Tensor | None = None, weight: Tensor | None = None) -> Storage:
        """A loader gives the `weight`, which the model does not hold yet."""
        weight = self.weight if weight is None else weight
        quantize = (
            quantizing.quantize if gram is None else functools.partial(compensation.quantize, gram=gram)
        )
        return Storage(self.packing, weight.dtype, **self.packing.pack(weight, self.calibration, quantize))

    def install(self, storage: Storage) -> None:
        for module, attribute in self.places:
            set_weight(module, attribute, storage)


class Plan:
    """What `compress` would do. Every error is raised here, before any weight is touched."""

    def __init__(self, model: nn.Module, config: Config, *, is_loading: bool = False) -> None:
        self._model, self._config, self._announce = model, config, Announcer(config.strict)
        self._is_loading = is_loading
        self._jobs: dict[int, Job] = {}
        layers: dict[str, Layer] = {}
        libraries.check_holds_values(model)
        names = Names(model)
        linears = [(owner, weight) for owner, weight in names.matrices if owner.is_linear]
        families: dict[tuple[str, int], list[int]] = defaultdict(list)
        for owner, weight in linears:
            outputs, width = _sizes(names, owner, weight)
            families[owner.name.rpartition(".")[0], width].append(outputs)
        for owner, weight in linears:
            siblings = families[owner.name.rpartition(".")[0], _sizes(names, owner, weight)[1]]
            add_layer(layers, self._decide(names, owner, weight, siblings))
        self.report = Report(layers.values(), names.weights)
        for message in unmatched(config, [owner for owner, _ in names.matrices]):
            self._announce(message)
        if not any(layer.rewritten for layer in self.report.layers):
            self._announce(
                f"nothing was compressed. {commonest_reasons(self.report) or 'No linear was found.'}"
            )

    @property
    def jobs(self) -> dict[str, Job]:
        return {job.name: job for job in self._jobs.values()}

    def run(self, samples: Iterable[Any] | None = None, *, progress: bool = True) -> None:
        jobs = self.jobs
        with torch.inference_mode(False), torch.no_grad():
            fitted = {} if samples is None else self._fitted(jobs, samples, progress)
            for name, job in jobs.items():
                job.install(fitted.pop(name).to(job.weight.device) if name in fitted else job.packed())
        after_compress(self._model, self._config)

    def _fitted(self, jobs: dict[str, Job], samples: Iterable[Any], progress: bool) -> dict[str, Storage]:
        """The model stays as it is until all are done, so they wait on the CPU."""
        if any(job.packing.spec.rounding == "stochastic" for job in jobs.values()):
            raise ValueError("Samples choose how each weight is rounded, so it cannot be rounded at random.")
        inputs = Inputs(
            self._model, samples, {name: (job.packing, job.calibration) for name, job in jobs.items()}
        )
        grams = tqdm(inputs.grams(), "Rounding", len(jobs), unit="weight", disable=not progress)
        fitted = {name: jobs[name].packed(gram).cpu() for name, gram in grams if gram is not None}
        if missed := [name for name in jobs if name not in fitted]:
            self._announce(
                f"{len(missed)} weights, such as {missed[0]}, are rounded to the nearest: the samples did "
                "not run them, or a graph break left them outside the compiled code."
            )
        return fitted

    def _decide(self, names: Names, owner: Owner, weight: Tensor, siblings: list[int]) -> Layer:
        def outcome(recipe: Recipe | None, reason: str | None = None, notes: tuple[str, ...] = ()) -> Layer:
            return Layer(owner.name, owner.parameter, names.shape(owner, weight), recipe, reason, notes)

        choice = choose(self._config, owner)
        recipe = choice.recipe
        if storage := names.storages.get(owner.parameter):
            if recipe is not None and recipe != storage.packing.recipe:
                raise ValueError(
                    f"{owner.parameter} is already compressed, as {storage.packing.recipe}. Rounding it "
                    "again would add to its error: compress the original model."
                )
            if recipe and not is_part_of(calibration_for(self._config, owner, recipe), storage.calibration):
                raise ValueError(
                    f"{owner.parameter} is already compressed, without this mean or balance. "
                    "Compress the original."
                )
            return outcome(storage.packing.recipe, None, storage.packing.notes)
        if recipe is None:
            return outcome(None, choice.reason)
        if weight.is_meta and not self._is_loading:
            raise ValueError(f"{owner.parameter} is on the meta device; fx_quant.load fills such a model.")
        if obstacle := _obstacle(names, owner, weight, self._config):
            if choice.rule:
                self._announce(f"{owner.parameter} is not compressed, because {obstacle}.")
            return outcome(None, obstacle)
        packing = Packing(recipe, tuple(weight.shape), bool(names.is_transposed(owner)))
        if choice.is_optional and (reason := self._why_no_gain(owner, packing, siblings, weight.device)):
            return outcome(None, reason)
        calibration = calibration_for(self._config, owner, recipe)
        for name, vector in calibration.items():
            if len(vector) != packing.width:
                raise ValueError(
                    f"The {name} for {owner.parameter} has {len(vector)} values, not {packing.width}."
                )
        notes = tuple(dict.fromkeys(fit(recipe.forward.right, packing.outputs, packing.width)[1]))
        for note in notes:
            self._announce.warn(f"{note}.")
        places = [(names.modules[each.name], each.attribute) for each in names.owners(weight)]
        self._jobs.setdefault(id(weight), Job(owner.parameter, packing, calibration, places))
        return outcome(recipe, None, notes)

    def _why_no_gain(
        self, owner: Owner, packing: Packing, siblings: list[int], device: torch.device
    ) -> str | None:
        if owner.is_adapter:
            return "it is a LoRA adapter"
        config = self._config
        gpu = GPUS[config.target] if config.target else gpu_of(device)
        if gpu is None or (config.target is None and config.tokens is None):
            return None  # Compression is for memory, so speed counts only if the config plans for it.
        return costs.why_no_gain(
            gpu, packing.recipe.forward, config.tokens, packing.width, siblings, fused=True
        )


def after_compress(model: nn.Module, config: Config | None = None) -> None:
    """Tell the libraries of `model`, and of any model that holds a part of it."""
    vars(model).update({libraries.WANTS_8_BITS[field]: True for field in in_8_bits(config)})
    if config is not None and config.prefill == "exact":
        vars(model)[libraries.WANTS_EXACT_PREFILL] = True
    parents = defaultdict(list)  # Nothing leads from a module to its parents, so all are searched.
    for module in [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]:
        for child in children_so_far(module):
            parents[id(child)].append(module)
    found = list(model.modules())
    for module in found:
        vars(module)[libraries.CONSIDERED] = True
    seen = set(map(id, found))
    for module in found:
        libraries.library_of(module).after_compress(module)
        new = {id(each): each for each in parents[id(module)] if id(each) not in seen}
        seen |= new.keys()
        found += new.values()


def _sizes(names: Names, owner: Owner, weight: Tensor) -> tuple[int, int]:
    *_, rows, columns = names.shape(owner, weight)
    return (columns, rows) if names.is_transposed(owner) else (rows, columns)


def _obstacle(names: Names, owner: Owner, weight: Tensor, config: Config) -> str | None:
    if names.is_transposed(owner) is None:
        return "its module has no is_transposed attribute, to say if it is [E, K, N] rather than [E, N, K]"
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or owner.is_gathered:
        return "its weight is sharded, sparse or not a plain parameter"
    if weight.dtype not in references.FLOAT_DTYPES or weight.numel() == 0:
        return f"its weight is empty or in {weight.dtype}"
    for other in names.owners(weight):
        if own_parameters(names.modules[other.name]).get(other.attribute) is not weight:
            return "its weight is computed by a parametrization"
        is_alike = other.is_linear and names.is_transposed(other) == names.is_transposed(owner)
        if not is_alike or choose(config, other).recipe != choose(config, owner).recipe:
            return f"its weight is tied to {other.parameter}, which is not compressed alike"
    return None
