"""Which layers get which recipe."""

import fnmatch
import functools
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fx_quant._base import checks
from fx_quant._base.gpus import GPUS
from fx_quant.config import files as config_files
from fx_quant.config.calibration import FIELDS, LayerVectors
from fx_quant.recipes import Recipe
from fx_quant.recipes.tables import resolve_recipe

_REGEX_PREFIX = "re:"
# The least count of a repeated group or backreference. Either can match nothing, at a cost for each repeat.
_GROUP_REPEATS = re.compile(r"(?:\)|\\\d+)\s*\{(\d+)")
_MOST_REPEATS = 100_000
# A pattern's length times its number of '['. Each is slow to compile, and may be followed to the end.
_MOST_SCANNED = 4_000_000


@dataclass(frozen=True)
class Rule:
    """Gives `recipe` to the layers whose whole name matches `pattern`; None leaves them alone.

    The pattern is a glob, or a regular expression after ``re:``.
    """

    pattern: str
    recipe: Recipe | str | None

    def __post_init__(self) -> None:
        checks.instance("Rule.pattern", self.pattern, str, "a glob, or a regular expression after 're:'")
        try:
            self.matches("")
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            shown = repr(self.pattern) if len(self.pattern) < 200 else reprlib.repr(self.pattern)
            kind = "regular expression" if self.pattern.startswith(_REGEX_PREFIX) else "glob"
            raise ValueError(f"Rule.pattern {shown} is no {kind} that can be used: {error}.") from None
        object.__setattr__(self, "recipe", resolve_recipe(self.recipe, "Rule.recipe"))

    def matches(self, name: str) -> bool:
        return self._compiled.fullmatch(name) is not None

    @functools.cached_property
    def _compiled(self) -> re.Pattern[str]:
        """Kept here: with more rules than `re` caches, each match would compile its pattern again."""
        if self.pattern.count("[") * len(self.pattern) > _MOST_SCANNED:
            raise OverflowError("it has too many '[' for its length")
        if not self.pattern.startswith(_REGEX_PREFIX):
            return re.compile(fnmatch.translate(self.pattern))
        repeats = 1
        for count in _GROUP_REPEATS.findall(self.pattern):
            if (repeats := repeats * max(int(count), 1)) > _MOST_REPEATS:
                raise OverflowError(f"its groups repeat more than {_MOST_REPEATS} times")
        return re.compile(self.pattern.removeprefix(_REGEX_PREFIX))


@dataclass(frozen=True, kw_only=True)
class Config:
    """What to rewrite, and how. docs/config.md describes each field."""

    recipe: Recipe | str | None = "fp8_rowwise"
    rules: Sequence[Rule] = ()
    select: str = "auto"
    tokens: int | None = None
    target: str | None = None
    gemm: str = "auto"
    strict: bool = False
    means: Mapping[str, Tensor] | None = None
    balances: Mapping[str, Tensor] | None = None
    attention: str = "exact"
    prefill: str = "auto"
    kv_cache: str = "exact"

    def __post_init__(self) -> None:
        checks.flag("Config.strict", self.strict)
        if not isinstance(self.rules, list | tuple) or not all(isinstance(r, Rule) for r in self.rules):
            raise TypeError(f"Config.rules must be a list of Rule(pattern, recipe); got {self.rules!r}.")
        if self.tokens is not None and (type(self.tokens) is not int or self.tokens < 1):
            raise ValueError(f"Config.tokens must be a positive integer or None; got {self.tokens!r}.")
        normalized: dict[str, object] = {
            "recipe": resolve_recipe(self.recipe, "Config.recipe"),
            "rules": tuple(self.rules),
            "select": checks.choice("Config.select", self.select, ["auto", "all"]),
            "gemm": checks.choice("Config.gemm", self.gemm, ["auto", "triton"]),
            "attention": checks.choice("Config.attention", self.attention, ["exact", "8bit"]),
            "prefill": checks.choice("Config.prefill", self.prefill, ["auto", "exact"]),
            "kv_cache": checks.choice("Config.kv_cache", self.kv_cache, ["exact", "8bit"]),
            "target": None if self.target is None else checks.choice("Config.target", self.target, GPUS),
        }
        for field in FIELDS.values():
            if (vectors := getattr(self, field)) is not None:
                normalized[field] = LayerVectors(vectors, field) or None
        for field, value in normalized.items():
            object.__setattr__(self, field, value)
        for field in ("tokens", "target"):
            if self.select == "all" and getattr(self, field) is not None:
                raise ValueError(f"Config.{field} only guides select='auto'; leave it out with select='all'.")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Config":
        """Read a config from a .toml or .json file."""
        with config_files.naming(path):
            return config_files.build(path, cls, Rule)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this config to a .toml or .json file, and any vectors to safetensors files beside it."""
        with config_files.naming(path):
            config_files.write(path, self)


def in_8_bits(config: Config | None) -> list[str]:
    """The fields that ask for 8 bits beyond the linears."""
    return [field for field in ("attention", "kv_cache") if getattr(config, field, None) == "8bit"]


def or_default(cfg: Config | None) -> Config:
    checks.instance("cfg", cfg, Config | None, "a Config or None")
    return Config() if cfg is None else cfg
