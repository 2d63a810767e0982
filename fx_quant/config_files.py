"""Configs as TOML and JSON files."""

import contextlib
import dataclasses
import inspect
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import tomli_w

from fx_quant import checks, files
from fx_quant.means import Means
from fx_quant.recipes import PRESETS, Product, Recipe
from fx_quant.spec import Spec

VERSION = 1
LARGEST_FILE = 1_000_000
_DIGITS = 12  # Of the digest in the name of a file of means.

Table = dict[str, Any]
T = TypeVar("T")


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name in front of any complaint about its content."""
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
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
    return _tidy(tomllib.loads(text) if as_toml else json.loads(text, object_pairs_hook=_unique_keys))


def write(path: str | os.PathLike[str], config: Any) -> None:
    table, as_toml = {"version": VERSION, **describe(config)}, is_toml(path)
    if config.means:
        # Named by its content, so it never replaces a file that an earlier config needs.
        table["means"] = f"{Path(path).stem}.{config.means.digest[:_DIGITS]}.safetensors"
        files.write_whole(files.beside(path, table["means"]), config.means.to_bytes())
    text = tomli_w.dumps(table) if as_toml else json.dumps(table, indent=2) + "\n"
    files.write_whole(Path(path), text.encode())


def describe(value: Any) -> Any:
    """A config, or a part of one, as tables, lists and scalars."""
    if isinstance(value, Recipe) and str(value) in PRESETS:
        return str(value)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        table = {name: describe(part) for name, part in fields.items() if part is not None}
        for name in fields.keys() & {"recipe", "left"}:
            table.setdefault(name, "none")
        return table
    if isinstance(value, tuple):
        return ["all" if part is None else describe(part) for part in value]
    return value


def build(path: str | os.PathLike[str], config: Callable[..., T], rule: Callable[..., Any]) -> T:
    """The inverse of `write`, given the constructors of a config and of a rule."""
    table = read(path)
    checks.instance("the file's content", table, dict, "a table of settings")
    version = table.pop("version", VERSION)
    if isinstance(version, bool) or version != VERSION:
        raise ValueError(f"version is {version!r}, and this release of fx_quant reads version {VERSION}.")

    def rules(tables: Any) -> list[Any]:
        checks.instance("rules", tables, list, "a list of tables with a pattern and a recipe")
        return [_call(rule, table, "a rule", recipe=recipe) for table in tables]

    return _call(
        config, table, "the config", recipe=recipe, rules=rules, means=lambda name: _means(path, name)
    )


def _means(config_path: str | os.PathLike[str], name: Any) -> Means | None:
    if name is None:
        return None
    path = files.beside(config_path, name)
    with files.reading(path):
        means = Means(safetensors.torch.load(path.read_bytes()))
    digest = re.search(rf"\.([0-9a-f]{{{_DIGITS}}})\.safetensors$", name)
    if digest and not means.digest.startswith(digest[1]):
        raise ValueError(f"{path} does not hold the means that it was saved with.")
    return means


def recipe(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "preset" in value:
        name = checks.choice("preset", value.pop("preset"), PRESETS)
        return _call(PRESETS[name], value, f"the preset {name}")
    return _call(Recipe, value, "a recipe", forward=product, dgrad=product, wgrad=product)


def product(table: Any) -> Product | None:
    return None if table is None else _call(Product, table, "a product", left=_spec, right=_spec)


def _spec(table: Any) -> Spec | None:
    if table is None or str(table).lower() == "none":
        return None
    return _call(Spec, table, "a spec", tile=_tile)


def _tile(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return tuple(None if str(length).lower() == "all" else length for length in value)


def _call(make: Callable[..., T], table: Any, what: str, **readers: Callable[[Any], Any]) -> T:
    checks.instance(what, table, dict, "a table")
    parameters = dict(inspect.signature(make).parameters)
    takes_more = parameters.pop("knobs", None)  # A preset checks those itself.
    for key in table:
        if key not in parameters and not takes_more:
            hint = checks.suggestion(key, [*parameters, "version"])
            raise ValueError(f"{what} has no key {key!r}.{hint} Its keys are {', '.join(parameters)}.")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in table:
            raise ValueError(f"{what} needs the key {name!r}.")
    return make(**{key: readers[key](value) if key in readers else value for key, value in table.items()})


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
