"""Checks on user input, with messages that name the field and what it allows."""

import difflib
from collections.abc import Collection
from types import UnionType


def suggestion(word: object, candidates: Collection[str]) -> str:
    """A sentence that offers the nearest candidate, or nothing if none is near."""
    nearest = difflib.get_close_matches(str(word), list(candidates), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def choice(field: str, value: object, allowed: Collection[str]) -> str:
    """The allowed name that `value` spells, whatever its case, separators and outer spaces."""
    if isinstance(value, str):
        for name in allowed:
            if _letters(name) == _letters(value):
                return name
    options = ", ".join(map(repr, allowed))
    raise ValueError(f"{field} must be one of {options}; got {value!r}.{suggestion(value, allowed)}")


def instance(field: str, value: object, kind: type | UnionType, description: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{field} must be {description}; got {value!r}.")


def positive(field: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{field} must be a positive integer; got {value!r}.")


def flag(field: str, value: object) -> None:
    instance(field, value, bool, "True or False")


def _letters(name: str) -> str:
    return "".join(name.lower().replace("_", " ").replace("-", " ").split())
