"""The 8-bit KV cache: INT8 codes, and a scale for each token and head that is found as it is written."""

import torch
from torch import Tensor

from fx_quant.numerics.scales import SMALLEST_SCALE

_LARGEST_CODE = 127.0


def centre_of(keys: Tensor) -> Tensor:
    """What [batch, heads, tokens, width] keys have in common. A large bias would use up the codes' range."""
    return keys.mean(2, keepdim=True, dtype=torch.float32).nan_to_num(0.0, 0.0, 0.0)


def encode(values: Tensor, centre: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes and the scales. A row that is not finite gets such a scale."""
    values = values.float() if centre is None else values - centre
    scales = (values.abs().amax(-1, keepdim=True) / _LARGEST_CODE).clamp_min(SMALLEST_SCALE)
    return (values / scales).round().to(torch.int8), scales


def decode(codes: Tensor, scales: Tensor, centre: Tensor | None = None) -> Tensor:
    return codes * scales if centre is None else codes * scales + centre
