"""Configs as TOML and JSON files."""

import contextlib
import functools
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import tomli_w

from fx_quant._base import checks, files
from fx_quant.config.calibration import FIELDS, LayerVectors
from fx_quant.recipes import tables

VERSION = 1
LARGEST_FILE = 1_000_000
_DIGITS = 12  # Of the digest in the name of a file of calibration vectors.
_MOST_KEY_PARTS = 8  # The deepest real key, rules.recipe.forward.left.tile, has five.
# Each also ends where its closing quotes are missing, so that the text is scanned only once.
_TOML_STRING_OR_COMMENT = re.compile(
    "|".join(
        [
            r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}',
            r"'''(?:[^']|'(?!''))*+'{0,5}",
            r'"(?:[^"\\\n]|\\.)*+"?',
            r"'[^'\n]*+'?",
            r"#[^\n]*+",
        ]
    ),
    re.DOTALL,
)

Table = dict[str, Any]
T = TypeVar("T")


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name in front of any error about its content."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def read(path: str | os.PathLike[str]) -> Table:
    as_toml = is_toml(path)
    with open(path, "rb") as file:
        content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise ValueError("a config file is at most 1 MB, and this one is larger.")
    # Editors on Windows add a byte-order mark, and PowerShell writes UTF-16.
    text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError("the file is empty.")
    return _tidy(_parse_toml(text) if as_toml else json.loads(text, object_pairs_hook=_unique_keys))


def write(path: str | os.PathLike[str], config: Any) -> None:
    table, as_toml = {"version": VERSION, **tables.describe(config)}, is_toml(path)
    for field in FIELDS.values():
        if vectors := getattr(config, field):
            # Named by its content, so it never replaces a file that an earlier config needs.
            table[field] = f"{Path(path).stem}.{vectors.digest[:_DIGITS]}.safetensors"
            files.write_whole(files.beside(path, table[field]), vectors.to_bytes())
    text = tomli_w.dumps(table) if as_toml else json.dumps(table, indent=2) + "\n"
    files.write_whole(Path(path), text.encode())


def build(path: str | os.PathLike[str], config: Callable[..., T], rule: Callable[..., Any]) -> T:
    """The inverse of `write`, given the constructors of a config and of a rule."""
    table = read(path)
    checks.instance("the file's content", table, dict, "a table of settings")
    version = table.pop("version", VERSION)
    if isinstance(version, bool) or version != VERSION:
        raise ValueError(f"version is {version!r}, and this release of fx_quant reads version {VERSION}.")

    def rules(found: Any) -> list[Any]:
        checks.instance("rules", found, list, "a list of tables with a pattern and a recipe")
        return [tables.build(rule, each, "a rule", recipe=tables.recipe) for each in found]

    vectors = {field: functools.partial(_read_vectors, path, field) for field in FIELDS.values()}
    return tables.build(config, table, "the config", recipe=tables.recipe, rules=rules, **vectors)


def _read_vectors(config_path: str | os.PathLike[str], field: str, name: Any) -> LayerVectors | None:
    if name is None:
        return None
    path = files.beside(config_path, name)
    with files.reading(path):
        vectors = LayerVectors(safetensors.torch.load(path.read_bytes()), field)
    digest = re.search(rf"\.([0-9a-f]{{{_DIGITS}}})\.safetensors$", name)
    if digest and not vectors.digest.startswith(digest[1]):
        raise ValueError(f"{path} does not hold the {field} that it was saved with.")
    return vectors


def _parse_toml(text: str) -> Table:
    """tomllib's time and memory grow with the square of a dotted key's length, so keys are measured first."""
    bare = _TOML_STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
    for number, line in enumerate(bare.split("\n"), 1):
        if any(piece.count(".") >= _MOST_KEY_PARTS for piece in re.split("[=,]", line)):
            raise ValueError(
                f"line {number} has a key of more than {_MOST_KEY_PARTS} parts. No setting has one."
            )
    return tomllib.loads(text)


def _tidy(value: Any) -> Any:
    """Drop stray spaces, and the case of keys."""
    if isinstance(value, dict):
        return _unique_keys([(key.strip().lower(), _tidy(part)) for key, part in value.items()])
    if isinstance(value, list):
        return [_tidy(part) for part in value]
    return value.strip() if isinstance(value, str) else value


def _unique_keys(pairs: list[tuple[str, Any]]) -> Table:
    table: Table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice.")
        table[key] = value
    return table


def is_toml(path: str | os.PathLike[str]) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in (".toml", ".json"):
        raise ValueError("a config file's name ends in .toml or .json.")
    return suffix == ".toml"
