"""What the readers of the hub's kinds have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fx_quant.deploy.checkpoints.files import CONFIG, Metadata, Tensors
from fx_quant.model.storage import Packing

Table = dict[str, Any]


class Reader(ABC):
    """Turns the tensors of one quantized weight into those that fx_quant stores, with no rounding."""

    # What follows a weight's stem in the names of its tensors.
    parts: Collection[str]
    has_linears = False  # Its writers replace every layer by one whose weight is [N, K].

    @abstractmethod
    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        """The stem, if this tensor holds a weight's codes."""

    @abstractmethod
    def read(self, stem: str, parts: Tensors, metadata: Metadata) -> tuple[Packing, Tensors]: ...

    def name_of(self, stem: str) -> str:
        return f"{stem}weight"


def expect(table: Any, **allowed: Any) -> None:
    for key, values in allowed.items():
        found = table.get(key) if isinstance(table, dict) else table
        if not isinstance(table, dict) or found not in values:
            options = " or ".join(dict.fromkeys(map(repr, values)))
            raise ValueError(f"{CONFIG} has {found!r} for {key}, and fx_quant reads only {options}.")


def checked(
    stem: str, parts: Tensors, part: str, dtypes: Collection[torch.dtype], *shape: int | None
) -> Tensor:
    """A size of None may be any but 0."""
    if (tensor := parts.get(part)) is None:
        raise ValueError(f"it lacks {stem}{part}.")
    sizes = zip(tensor.shape, shape, strict=False)
    if (
        tensor.dtype not in dtypes
        or tensor.dim() != len(shape)
        or not all(n == (m or n or 1) for n, m in sizes)
    ):
        needed = " x ".join(str(size or "any") for size in shape)
        raise ValueError(
            f"{stem}{part} is {tuple(tensor.shape)} in {tensor.dtype}, and must be {needed} in "
            f"{' or '.join(map(str, dtypes))}."
        )
    return tensor


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().contiguous().view(torch.uint8).view(*tensor.shape[:-1], -1)


def nibbles_of(rows: Tensor) -> Tensor:
    """From the lowest on."""
    rows = as_bytes(rows)
    return torch.stack([rows & 15, rows >> 4], -1).flatten(-2)


def reordered(data: Tensor, groups: Tensor, size: int, name: str) -> Tensors:
    """4-bit codes, with their columns sorted by the group that each is in, and that order."""
    regular = torch.arange(len(groups)) // size
    if torch.equal(groups.long(), regular):
        return {"data": data}
    found, order = groups.long().sort(stable=True)
    if not torch.equal(found, regular):
        raise ValueError(f"{name} does not put {size} inputs in each group.")
    codes = torch.nn.functional.pad(nibbles_of(data)[:, order], (0, len(order) % 2))
    return {"data": codes[:, 1::2] << 4 | codes[:, ::2], "order": order}
