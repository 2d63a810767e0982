"""The mean and the spread of each input that gets quantized, and the calibration that follows from them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fx_quant.config.calibration import content_of

# Centring removes about the mean's share of an input's rounding noise. It takes the same time per element at
# any width while the product's grows with the width, so a wider layer needs a smaller share.
_SHARE_FOR_NARROW_INPUTS = 1 / 3
_NARROW = 640
# A centred row gets the mean's rounding error, which is about this share of the mean.
_ROUNDING = 1 / 32
# A balance is kept if it predicts at most this share of the rounding noise.
_HELPFUL = 0.8
# A channel that the samples left quiet may not stay so, and must then not drown the others.
_MOST_GAIN = 8


@dataclass(frozen=True)
class Centre:
    mean: Tensor
    share: float  # Of the input's energy.
    drowns_a_row: bool

    @property
    def pays(self) -> bool:
        return self.share >= _SHARE_FOR_NARROW_INPUTS * min(1, _NARROW / len(self.mean))


class Moments:
    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._energy: dict[str, float] = defaultdict(float)
        self._rows: dict[str, int] = defaultdict(int)
        self._smallest: dict[str, float] = defaultdict(lambda: math.inf)  # The norm of a row.
        self._squares: dict[str, list[Tensor]] = defaultdict(list)
        self._columns: dict[str, Tensor] = {}  # The sum of squares of each column of the weight.

    def add(self, parameter: str, rows: Tensor, weight: Tensor) -> None:
        self._sums[parameter].append(rows.sum(0).cpu())
        self._squares[parameter].append(rows.square().sum(0).cpu())
        if parameter not in self._columns:
            norms = torch.linalg.vector_norm(weight, dim=tuple(range(weight.dim() - 1)), dtype=torch.float32)
            self._columns[parameter] = norms.square().cpu()
        self._energy[parameter] += torch.linalg.vector_norm(rows, dtype=torch.float64).item() ** 2
        self._rows[parameter] += len(rows)
        self._smallest[parameter] = min([self._smallest[parameter], *rows.norm(dim=1).tolist()])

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
            found[name] = Centre(mean, share, self._smallest[name] < _ROUNDING * mean.float().norm().item())
        return found

    def balances(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For the inputs that gain from one once they have lost `means`. Layers with one input share it."""
        siblings: dict[str, list[str]] = defaultdict(list)
        for name in self.centres():
            siblings[content_of(torch.stack(self._squares[name]))].append(name)
        found: dict[str, Tensor] = {}
        for names in siblings.values():
            first = names[0]
            average, power = (
                torch.stack(each[first]).sum(0) / self._rows[first] for each in (self._sums, self._squares)
            )
            if first in means:
                power = (power - average.square()).clamp_min(0)
            balance = _balance(power.double(), sum(self._columns[name].double() for name in names))
            found |= {} if balance is None else dict.fromkeys(names, balance)
        return found


def _balance(power: Tensor, columns: Any) -> Tensor | None:
    """After a rotation, the noise goes with the input's total power times the weight's. This minimizes it."""
    ideal = (columns / power) ** 0.25
    typical = ideal[ideal.isfinite() & (ideal > 0)].median()
    balance = (ideal / typical).nan_to_num(1, 1).clamp(1 / _MOST_GAIN**2, _MOST_GAIN)
    noise = (power * balance.square()).sum() * (columns / balance.square()).sum()
    return balance.bfloat16() if noise < _HELPFUL * power.sum() * columns.sum() else None
