"""The mean of each input that gets quantized, and whether subtracting it is worth the time."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

# Centring removes about the mean's share of an input's rounding noise. It takes the same time per element at
# any width while the product's grows with the width, so a wider layer needs a smaller share.
_SHARE_FOR_NARROW_INPUTS = 1 / 3
_NARROW = 640


@dataclass(frozen=True)
class Centre:
    mean: Tensor
    share: float  # Of the input's energy.

    @property
    def pays(self) -> bool:
        return self.share >= _SHARE_FOR_NARROW_INPUTS * min(1, _NARROW / len(self.mean))


class Moments:
    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._energy: dict[str, float] = defaultdict(float)
        self._rows: dict[str, int] = defaultdict(int)

    def add(self, parameter: str, rows: Tensor) -> None:
        self._sums[parameter].append(rows.sum(0).cpu())
        self._energy[parameter] += torch.linalg.vector_norm(rows, dtype=torch.float64).item() ** 2
        self._rows[parameter] += len(rows)

    def centres(self) -> dict[str, Centre]:
        found = {}
        for name, sums in self._sums.items():
            # A weight that is also used transposed has inputs of two widths, and an idle expert has none.
            if self._energy[name] == 0 or len(set(map(len, sums))) > 1:
                continue
            # Any vector keeps the result right, and 16 bits halve what the kernels read for every row.
            mean = (torch.stack(sums).sum(0) / self._rows[name]).bfloat16()
            if not mean.isfinite().all():
                raise ValueError(f"The samples give {name} an input that is not finite.")
            share = mean.double().square().sum().item() * self._rows[name] / self._energy[name]
            found[name] = Centre(mean, share)
        return found
