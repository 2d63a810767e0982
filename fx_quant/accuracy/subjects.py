"""What `compare` can measure against a model: a config for it, or a compressed copy of it."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant._base import checks
from fx_quant.accuracy.calls import AnyCall
from fx_quant.accuracy.probe import Probe, Uncompiled, runner
from fx_quant.accuracy.samples import Sample
from fx_quant.config import Config, Rule
from fx_quant.model.choice import calibration_for
from fx_quant.model.libraries import library_of
from fx_quant.model.naming import Names, unwrap
from fx_quant.model.reporting import Report


class Configured:
    def __init__(self, model: nn.Module, config: Config, samples: Sequence[Sample]) -> None:
        self.probe, self._config = Probe(model, config, samples), config
        self._cached_in_8_bits = 0

    def report(self) -> Report:
        found = self.probe.report()
        return Report(found.layers, found.model_weights, self._cached_in_8_bits)

    def layer(self, call: AnyCall) -> Tensor:
        return call.quantized(call.recipe, calibration_for(self._config, call.owner, call.recipe))

    def run(self, sample: Sample) -> Any:
        if self._config.kv_cache == "exact":
            return self.probe.run(sample, self.layer)
        with_cache, count = library_of(self.probe.model).rounding_cache(self.probe.model)
        if any(sample.kwargs.get(name) not in (None, True, False) for name in with_cache):
            raise ValueError("compare brings its own cache for kv_cache='8bit', so leave the samples' out.")
        output = self.probe.run(sample, self.layer, **with_cache)
        self._cached_in_8_bits = count()
        if not self._cached_in_8_bits:
            raise ValueError(
                "kv_cache='8bit' cannot be measured: the model keeps no keys in a cache of transformers."
            )
        return output


class Compressed:
    def __init__(self, model: nn.Module, compressed: nn.Module, samples: Sequence[Sample]) -> None:
        checks.instance("compressed", compressed, nn.Module, "a compressed copy of the model")
        self._storages = Names(compressed).storages
        if not self._storages:
            raise ValueError(
                "compressed has no compressed weight. Call fx_quant.compress on a copy of the model."
            )
        originals = {owner.parameter: (owner, weight) for owner, weight in Names(model).matrices}
        rules = []
        for name, storage in self._storages.items():
            if name not in originals:
                raise ValueError(f"compressed has a weight {name}, which the model lacks.")
            rules.append(Rule(glob.escape(originals[name][0].rule_names[-1]), storage.packing.recipe))
        self.probe = Probe(model, Config(recipe=None, rules=rules), samples)
        self._weights = {name: originals[name][1] for name in self._storages}
        for name, weight in self._weights.items():
            if weight.shape != (shape := self._storages[name].packing.shape):
                raise ValueError(f"{name} is {shape} in compressed, and {tuple(weight.shape)} in the model.")
        backend = Uncompiled(None, None, compressed, is_trial=True)
        self.run, self.report = runner(unwrap(compressed), backend, samples), backend.report

    def layer(self, call: Any) -> Tensor | None:
        """None if the model multiplies by something else than a view of the weight."""
        original, storage = self._weights[call.owner.parameter], self._storages[call.owner.parameter]
        if call.weight.untyped_storage().data_ptr() != original.untyped_storage().data_ptr():
            return None
        stored = torch.empty_like(original).copy_(storage.dequantized())
        offset = call.weight.storage_offset() - original.storage_offset()
        call = replace(call, weight=stored.as_strided(call.weight.shape, call.weight.stride(), offset))
        if call.recipe.forward.left is None:
            return call.exact()
        # An 8-bit weight keeps its codes when it is rounded again.
        return call.quantized(call.recipe, storage.calibration)
