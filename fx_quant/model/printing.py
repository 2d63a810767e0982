"""Tables of layers, in which those that differ only in a block's index share a line."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

_INDEX = re.compile(r"0|[1-9][0-9]*")

# For each index in a name, the values that it takes. It stands for every combination of them.
_Indices = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Group:
    """The layers that one line stands for."""

    label: str
    first: int  # The position of its earliest layer, among those given.


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with a name, then figures that are aligned to the right, then free text."""
    first, *middle, _ = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, figures, middle), text])
        for name, *figures, text in (header, *rows)
    ]


def groups(layers: Iterable[tuple[str, Hashable]], *, fold: bool = True) -> list[Group]:
    """Fold pairs of a name and an outcome into labels such as ``h.{0-5,7}.fc``, keeping their order."""
    if not fold:
        return [Group(name, position) for position, (name, _) in enumerate(layers)]
    families: dict[tuple[tuple[str | None, ...], Hashable], dict[_Indices, int]] = defaultdict(dict)
    for position, (name, outcome) in enumerate(layers):
        parts = name.split(".")
        pattern = tuple(None if _INDEX.fullmatch(part) else part for part in parts)
        indices = tuple((int(part),) for part in parts if _INDEX.fullmatch(part))
        families[pattern, outcome].setdefault(indices, position)
    found = []
    for (pattern, _), members in families.items():
        for axis in reversed(range(pattern.count(None))):
            members = _joined_along(axis, members)
        found += [Group(_label(pattern, indices), first) for indices, first in members.items()]
    return sorted(found, key=lambda group: group.first)


def _joined_along(axis: int, members: dict[_Indices, int]) -> dict[_Indices, int]:
    """Only members whose other indices are all equal join, so no combination is made up."""
    alike: dict[tuple[_Indices, _Indices], list[_Indices]] = defaultdict(list)
    for indices in members:
        alike[indices[:axis], indices[axis + 1 :]].append(indices)
    joined = {}
    for (outer, inner), parts in alike.items():
        values = tuple(sorted(value for indices in parts for value in indices[axis]))
        joined[*outer, values, *inner] = min(members[indices] for indices in parts)
    return joined


def _label(pattern: Sequence[str | None], indices: _Indices) -> str:
    spelled = map(_ranges, indices)
    return ".".join(next(spelled) if part is None else part for part in pattern)


def _ranges(values: Sequence[int]) -> str:
    if len(values) == 1:
        return str(values[0])
    consecutive = itertools.groupby(enumerate(values), lambda pair: pair[1] - pair[0])
    runs = [[value for _, value in run] for _, run in consecutive]
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"
