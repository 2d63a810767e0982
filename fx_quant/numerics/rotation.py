"""The Hadamard rotation, which spreads an outlier over its group of neighbours.

Its matrix is part of the stored format. It is the Kronecker product of as many 4 x 4 matrices as fit, each
of ones with -1 on its diagonal, with [[1, 1], [1, -1]] in front if a factor of two is left. It is its own
inverse, and unlike Sylvester's matrix it does not pile a row of one sign onto one value.
"""

import torch
from torch import Tensor

LENGTHS = tuple(2**power for power in range(1, 9))


def radices(length: int) -> list[int]:
    """The sizes of the matrix's factors, starting with the one that mixes the closest neighbours."""
    power = length.bit_length() - 1
    return [4] * (power // 2) + [2] * (power % 2)


def headroom(length: int | None) -> int:
    """A power of two that no value grows by more than."""
    return 2 ** len(radices(length or 1))


def rotate(values: Tensor, length: int | None, factor: float = 1) -> Tensor:
    """`factor` times the fp32 `values`, rotated in groups along the last axis. A last part group stays."""
    if not length:
        return values * factor if factor != 1 else values
    whole = values.shape[-1] // length * length
    groups = (values[..., :whole] * (factor / length**0.5)).unflatten(-1, (whole // length, length))
    for radix in radices(length):
        parts = groups.unflatten(-1, (length // radix, radix)).unbind(-1)
        groups = torch.cat(_mixed(*parts), -1)  # The next factor's neighbours are now adjacent.
    return torch.cat([groups.flatten(-2), values[..., whole:] * factor], -1)


def _mixed(a: Tensor, b: Tensor, c: Tensor | None = None, d: Tensor | None = None) -> list[Tensor]:
    if c is None or d is None:
        return [a + b, a - b]
    first, second, first_gap, second_gap = a + b, c + d, a - b, c - d
    return [second - first_gap, second + first_gap, first - second_gap, first + second_gap]
