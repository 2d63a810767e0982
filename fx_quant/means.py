"""The statistics of a tuned config: the mean of each linear's input."""

import hashlib
from collections.abc import Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor

from fx_quant import checks
from fx_quant.numerics import FLOAT_DTYPES


class Means(Mapping[str, Tensor]):
    """A vector for each weight's name. It is immutable, and compares and hashes by content."""

    def __init__(self, means: Mapping[str, Tensor]) -> None:
        checks.instance("Config.means", means, Mapping, "a mapping from weights' names to vectors")
        for name, mean in means.items():
            checks.instance("A key of Config.means", name, str, "a weight's name")
            checks.instance(f"Config.means[{name!r}]", mean, Tensor, "a tensor")
            if mean.dim() != 1 or mean.dtype not in FLOAT_DTYPES or not mean.isfinite().all():
                raise ValueError(f"Config.means[{name!r}] must be a finite vector of 16- or 32-bit floats.")
        with torch.inference_mode(False):
            self._means = {name: means[name].detach().cpu().contiguous().clone() for name in sorted(means)}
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
        return isinstance(other, Means) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{len(self)} means, {self.digest[:8]}>"


def content_of(mean: Tensor) -> str:
    """Equal for vectors of equal type and values."""
    return hashlib.sha256(safetensors.torch.save({"": mean.cpu()})).hexdigest()
