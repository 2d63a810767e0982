"""Checks on user input, with messages that name the field and what it allows."""

import difflib
import re
from collections.abc import Collection
from types import UnionType


def suggestion(word: object, candidates: Collection[str]) -> str:
    """A sentence that offers the nearest candidate, or nothing if none is near."""
    # By spelling alone, "fp8" is nearer to "mxfp8" than to the "fp8_rowwise" that it is short for.
    parts, by_lower_case = _words(str(word)), {name.lower(): name for name in candidates}
    nearest = [name for name in candidates if _is_short_for(parts, _words(name))] or [
        by_lower_case[name] for name in difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    ]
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


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower().replace("float", "fp"))


def _is_short_for(parts: list[str], words: list[str]) -> bool:
    """Whether each part is one of the words or its start. A number must be whole: layer 1 is not layer 12."""
    unused = list(words)
    for part in parts:
        matches = [word for word in unused if word == part or (part.isalpha() and word.startswith(part))]
        if not matches:
            return False
        unused.remove(matches[0])
    # Numbers that changed places name another layer.
    return bool(parts) and list(filter(str.isdigit, parts)) in ([], list(filter(str.isdigit, words)))


def _letters(name: str) -> str:
    return "".join(name.lower().replace("_", " ").replace("-", " ").split())
