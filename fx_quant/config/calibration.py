"""Calibration: vectors that are measured on samples, and held by a config or a compressed weight."""

import hashlib
from collections.abc import Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor

from fx_quant._base import checks
from fx_quant.numerics.references import FLOAT_DTYPES

# One layer's tensors, by name.
Calibration = dict[str, Tensor]


# The vectors with a value for each input channel: the field of `Config` that holds each, and its effect.
FIELDS = {"mean": "means", "balance": "balances"}
EFFECTS = {"mean": "centred", "balance": "balanced"}


def effects_of(calibration: Calibration) -> list[str]:
    return [effect for name, effect in EFFECTS.items() if name in calibration]


class LayerVectors(Mapping[str, Tensor]):
    """A vector for each weight's name. It is immutable, and compares and hashes by content."""

    def __init__(self, vectors: Mapping[str, Tensor], field: str) -> None:
        checks.instance(f"Config.{field}", vectors, Mapping, "a mapping from weights' names to vectors")
        for name, vector in vectors.items():
            checks.instance(f"A key of Config.{field}", name, str, "a weight's name")
            checks.instance(f"Config.{field}[{name!r}]", vector, Tensor, "a tensor")
            if vector.dim() != 1 or vector.dtype not in FLOAT_DTYPES or not vector.isfinite().all():
                raise ValueError(f"Config.{field}[{name!r}] must be a finite vector of 16- or 32-bit floats.")
            if field == "balances" and not (vector > 0).all():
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
