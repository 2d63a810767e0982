"""How far one matrix is from another, summed over samples."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# Logits are processed in chunks, because all of them in fp32 would take gigabytes.
_ROWS = 256


@dataclass
class Noise:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, exact: Tensor, actual: Tensor) -> None:
        self.signal += torch.linalg.vector_norm(exact).item() ** 2
        self.noise += torch.linalg.vector_norm(actual - exact).item() ** 2

    @property
    def sqnr(self) -> float:
        """The ratio of signal to noise, in dB."""
        if self.noise == 0:
            return math.inf
        return 10 * math.log10(ratio) if (ratio := self.signal / self.noise) else -math.inf


@dataclass
class Agreement:
    """Sums over rows."""

    rows: int = 0
    cosine: float = 0.0
    kl: float = 0.0
    top1: int = 0

    def add(self, exact: Tensor, actual: Tensor, *, logits: bool) -> None:
        self.rows += len(exact)
        for expected, found in zip(exact.split(_ROWS), actual.split(_ROWS), strict=True):
            self.cosine += F.cosine_similarity(without_masked(expected), without_masked(found)).sum().item()
            if logits:
                self.kl += kl_divergence(expected, found).sum().item()
                self.top1 += int((expected.argmax(-1) == found.argmax(-1)).sum())


def kl_divergence(exact_logits: Tensor, logits: Tensor) -> Tensor:
    """For each row, from the exact distribution, in nats."""
    expected, found = (each.float().log_softmax(-1) for each in (exact_logits, logits))
    p, q, gap = expected.exp(), found.exp(), found - expected
    # Adding q - p, which sums to 0, makes each term positive, so a small KL does not drown in rounding.
    terms = torch.where(gap < 1, p * (gap.expm1() - gap), q - p - p * gap)
    return torch.where(expected == -math.inf, q, terms).sum(-1)


def without_masked(logits: Tensor) -> Tensor:
    """A logit of -inf masks out a class, so it does not count as an error."""
    return logits.masked_fill(logits == -math.inf, 0)
