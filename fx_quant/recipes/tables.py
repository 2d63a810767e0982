"""Recipes as tables, lists and scalars: the form that they take in config files, checkpoints and ops."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from fx_quant._base import checks
from fx_quant.numerics.spec import Spec
from fx_quant.recipes import PRESETS, Product, Recipe

T = TypeVar("T")


def describe(value: Any) -> Any:
    """A recipe or any other dataclass, as tables, lists and scalars."""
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


def recipe(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "preset" in value:
        name = checks.choice("preset", value.pop("preset"), PRESETS)
        return build(PRESETS[name], value, f"the preset {name}")
    return build(Recipe, value, "a recipe", forward=product, dgrad=product, wgrad=product)


def product(table: Any) -> Product | None:
    return None if table is None else build(Product, table, "a product", left=_spec, right=_spec)


def _spec(table: Any) -> Spec | None:
    if table is None or str(table).lower() == "none":
        return None
    return build(Spec, table, "a spec", tile=_tile)


def _tile(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return tuple(None if str(length).lower() == "all" else length for length in value)


def build(make: Callable[..., T], table: Any, what: str, **readers: Callable[[Any], Any]) -> T:
    """Call `make` with a table's keys. `readers` convert the values of the keys that they are named for."""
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


def resolve_recipe(recipe: Recipe | str | None, field: str = "recipe") -> Recipe | None:
    if recipe is None or isinstance(recipe, Recipe):
        return recipe
    name = checks.choice(field, recipe, [*PRESETS, "none"])
    return None if name == "none" else PRESETS[name]()
