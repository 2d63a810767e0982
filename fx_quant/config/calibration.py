"""Calibration: named tensors for each layer, measured on samples. A config holds them, and so does a
compressed weight."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from fx_quant._base import checks
from fx_quant.numerics.references import FLOAT_DTYPES, response_to

# One layer's tensors, by name.
Calibration = dict[str, Tensor]


@dataclass(frozen=True)
class Statistic:
    """A row of `STATISTICS`: a vector with one value for each input channel of a layer."""

    name: str  # In a `Calibration`, and in checkpoints.
    field: str  # Of `Config`, where it maps weights' names to vectors.
    # Vectors with one value for each output, computed from this one and the exact weight. A compressed
    # weight stores them, since its exact values are gone.
    derived: Mapping[str, Callable[[Tensor, Tensor], Tensor]]
    effect: str  # What it makes a layer.
    is_positive: bool = False


STATISTICS = (
    Statistic("mean", "means", {"offset": response_to}, "centred"),
    Statistic("balance", "balances", {}, "balanced", is_positive=True),
)
TENSOR_NAMES = tuple(name for each in STATISTICS for name in (each.name, *each.derived))


def effects_of(calibration: Calibration) -> list[str]:
    return [each.effect for each in STATISTICS if each.name in calibration]


def with_derived(calibration: Calibration, weight: Tensor) -> Calibration:
    """All that a compressed copy of `weight`, which is [N, K], must keep."""
    kept = {}
    for statistic in STATISTICS:
        if statistic.name in calibration:
            kept[statistic.name] = vector = calibration[statistic.name].to(weight.device, copy=True)
            kept |= {name: derive(vector, weight) for name, derive in statistic.derived.items()}
    return kept


class LayerVectors(Mapping[str, Tensor]):
    """A vector for each weight's name. It is immutable, and compares and hashes by content."""

    def __init__(self, vectors: Mapping[str, Tensor], field: str) -> None:
        checks.instance(f"Config.{field}", vectors, Mapping, "a mapping from weights' names to vectors")
        for name, vector in vectors.items():
            checks.instance(f"A key of Config.{field}", name, str, "a weight's name")
            checks.instance(f"Config.{field}[{name!r}]", vector, Tensor, "a tensor")
            if vector.dim() != 1 or vector.dtype not in FLOAT_DTYPES or not vector.isfinite().all():
                raise ValueError(f"Config.{field}[{name!r}] must be a finite vector of 16- or 32-bit floats.")
            if any(each.is_positive for each in STATISTICS if each.field == field) and not (vector > 0).all():
                raise ValueError(f"Config.{field}[{name!r}] must be positive throughout.")
        with torch.inference_mode(False):
            # Pickles from earlier releases use this attribute's name, so it must not change.
            self._means = {n: vectors[n].detach().cpu().contiguous().clone() for n in sorted(vectors)}
        self.digest = hashlib.sha256(
            repr([*map(content_of, self._means.values()), *self]).encode()
        ).hexdigest()

    def to_bytes(self) -> bytes:
        return safetensors.torch.save(self._means)

    def __getitem__(self, name: str) -> Tensor:
        return self._means[name].clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self._means)

    def __len__(self) -> int:
        return len(self._means)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerVectors) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{len(self)} vectors, {self.digest[:8]}>"


def content_of(vector: Tensor) -> str:
    """A hash of the vector's dtype and values."""
    return hashlib.sha256(safetensors.torch.save({"": vector.cpu()})).hexdigest()


def is_part_of(calibration: Calibration, other: Calibration) -> bool:
    return all(
        name in other and content_of(vector) == content_of(other[name])
        for name, vector in calibration.items()
    )
