"""What a model's library needs beyond plain torch. `fx_quant.integrations` fills this in for each."""

import functools
import pkgutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import nn

Table = dict[str, Any]

# By the package that a model's class comes from.
_INTEGRATIONS = dict.fromkeys(["transformers", "peft"], "fx_quant.integrations.transformers:LIBRARY")


class Library:
    """The default behaviour, for a module that comes from no known library."""

    def entry_points(self, module: nn.Module) -> list[nn.Module]:
        """The submodules that the module's own methods call without going through its `forward`."""
        return []

    def compiled_members(self, plain: type[nn.Module]) -> dict[str, Any]:
        """What the class of a module gains when `fx_quant.compile` compiles it in place."""
        return {}

    def call_kind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
        """Tells apart the calls of a compiled module that carry state, and could not share a graph."""
        return None

    def after_compress(self, module: nn.Module) -> None:
        """Called for each module of a model that has been compressed or loaded."""

    def mask_argument(self, model: nn.Module) -> str:
        """The keyword argument that says which rows of the output are padding."""
        return "attention_mask"

    def settings(self, model: nn.Module) -> dict[str, Table]:
        """The JSON files that describe the model, by name."""
        return {}

    def restored(self, model: nn.Module, read: Callable[[str], Table | None]) -> dict[str, Any]:
        """The attributes that the model takes from those files. `read` gives None for a missing one."""
        return {}

    def initializer(self, module: nn.Module) -> Callable[[nn.Module], object] | None:
        """The function with which `module` initializes its submodules."""
        return None


@functools.cache
def library_of(model_class: type) -> Library:
    packages = (kind.__module__.partition(".")[0] for kind in model_class.__mro__)
    known = next((package for package in packages if package in _INTEGRATIONS), None)
    return pkgutil.resolve_name(_INTEGRATIONS[known]) if known else Library()


def after_compress(model: nn.Module) -> None:
    for module in model.modules():
        library_of(type(module)).after_compress(module)
