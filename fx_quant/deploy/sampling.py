"""What `compress` learns from samples: the Gram matrix of each weight's inputs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant.accuracy.calls import Call
from fx_quant.accuracy.probe import Probe
from fx_quant.accuracy.samples import Sample, as_samples
from fx_quant.config import Config
from fx_quant.config.calibration import Calibration
from fx_quant.model.storage import Packing
from fx_quant.numerics.quantization import calibrated
from fx_quant.numerics.rotation import rotate

# The most bytes of Gram matrices that are held at once, unless a single one is larger.
MOST_BYTES = 2**31
# It selects every layer, on any GPU. Its recipe never runs.
_EVERY_LAYER = Config(recipe="int8", select="all")


class Inputs:
    """Serves the weights in `wanted`, which has each one's packing and calibration by its name."""

    def __init__(
        self, model: nn.Module, samples: Iterable[Any], wanted: Mapping[str, tuple[Packing, Calibration]]
    ) -> None:
        self._samples, self._wanted = as_samples(samples, model), wanted
        self._probe = Probe(model, _EVERY_LAYER, self._samples)

    def grams(self) -> Iterator[tuple[str, Tensor | None]]:
        """Each weight's, or None if no sample reached it. The samples run once for each batch of weights."""
        for batch in self._batches():
            found: dict[str, Tensor] = {}
            for sample in self._samples:
                self._add(sample, batch, found)
            for name in batch:
                if name in found and not found[name].isfinite().all():
                    raise ValueError(f"The samples give {name} an input that is not finite.")
                yield name, found.pop(name, None)

    def _batches(self) -> list[list[str]]:
        batches: list[list[str]] = []
        room = 0
        for name, (packing, _) in self._wanted.items():
            size = 4 * packing.width**2 * (packing.shape[0] if packing.is_stack else 1)
            if size > room:
                batches.append([])
                room = MOST_BYTES
            batches[-1].append(name)
            room -= size
        return batches

    def _add(self, sample: Sample, batch: list[str], found: dict[str, Tensor]) -> None:
        def recorded(call: Any) -> Tensor:
            for name in {call.owner.parameter, *self._probe.ties(call.owner)}.intersection(batch):
                if _sums_over_the_stored_axis(call, self._wanted[name][0]):
                    with torch.autocast(call.x.device.type, enabled=False):
                        self._add_call(name, call, sample, found)
            return call.exact()

        self._probe.run(sample, recorded)

    def _add_call(self, name: str, call: Call, sample: Sample, found: dict[str, Tensor]) -> None:
        packing, calibration = self._wanted[name]
        vectors = {key: vector.to(call.x.device) for key, vector in calibration.items()}
        rows = rotate(calibrated(call.x.reshape(-1, packing.width).float(), **vectors), packing.spec.rotation)
        if name not in found:
            found[name] = rows.new_zeros(*packing.shape[:-2], packing.width, packing.width)
        if not call.routing:
            rows = sample.rows(rows)
            found[name].addmm_(rows.T, rows)
            return
        experts, repeats = call.routing
        places = torch.arange(len(experts), device=experts.device)[:, None]
        places = sample.without_padding(places, call.rows_per_token)[:, 0]
        for expert, gram in enumerate(found[name]):
            mine = rows[places[experts[places] == expert] // repeats]
            gram.addmm_(mine.T, mine)


def _sums_over_the_stored_axis(call: Call, packing: Packing) -> bool:
    """A model may also multiply by a weight's transpose, or by one expert of a stack."""
    is_transposed = call.weight.stride(-1) != 1 and packing.outputs > 1
    is_whole_row = call.weight.shape[-1] == packing.width and call.weight.dim() == len(packing.shape)
    return is_whole_row and (packing.width != packing.outputs or is_transposed == packing.is_transposed)
