"""The layers that a hub checkpoint tells its readers to leave unquantized."""

import re
from collections.abc import Collection

from torch import nn

from fx_quant.deploy.checkpoints.contents import Contents
from fx_quant.deploy.checkpoints.files import Tensors
from fx_quant.deploy.checkpoints.hub.rows import Rows
from fx_quant.model.naming import ROUTER, Names

_IN_A_BLOCK = r".*\.\d+\."


def left_alone(contents: Contents, names: Names, renamed: Tensors) -> list[str]:
    """transformers looks for a layer's name in the model, and vLLM for its name in the files."""
    in_the_model = [
        owner.name
        for owner, _ in names.matrices
        if (owner.is_linear or owner.role == ROUTER) and owner.parameter not in contents.storages
    ]
    tables = {
        module.weight.data_ptr()
        for name, module in names.modules.items()
        if isinstance(module, nn.Embedding) and f"{name}.weight" not in contents.storages
    }
    in_the_files = [
        name.removesuffix(".weight")
        for name, each in renamed.items()
        if name.endswith(".weight")
        and each.dim() == 2
        and not isinstance(each, Rows)
        and each.data_ptr() not in tables
    ]
    return list(dict.fromkeys([*in_the_model, *in_the_files]))


def for_other_classes(skipped: list[str], quantized: Collection[str], prefix: str) -> list[str]:
    """Regular expressions for a class that adds or drops `prefix`, or that has a head of its own.

    A reader takes any linear that is not listed for a quantized one, and makes up its scales.
    """
    skipped, quantized = _layers(skipped, prefix), _layers(quantized, prefix)
    inside = _by_their_endings([name for name in skipped if re.match(_IN_A_BLOCK, name)], quantized)
    outside = _by_their_endings([name for name in quantized if not re.match(_IN_A_BLOCK, name)], skipped)
    return [*inside, "".join(f"(?!{each})" for each in (_IN_A_BLOCK, *outside)) + ".+$"]


def targets_for(weights: list[str], others: list[str], prefix: str) -> list[str]:
    """The targets of a config group, which match the layers of `weights` with or without `prefix`."""
    own, rest = _layers(weights, prefix), _layers(others, prefix)
    return [
        *(name.removesuffix(".weight") for name in weights),
        *(f"re:{each}" for each in _by_their_endings(own, rest)),
    ]


def _layers(names: Collection[str], prefix: str) -> list[str]:
    return [name.removeprefix(f"{prefix}.").removesuffix(".weight") for name in names]


def _by_their_endings(names: list[str], others: Collection[str]) -> list[str]:
    """Each name's shortest ending that none of `others` has."""
    taken = {ending for name in others for ending in _endings(name)}
    found = {next((each for each in _endings(name) if each not in taken), None) for name in names}
    return [rf"(.*\.)?{re.escape(ending)}$" for ending in sorted(filter(None, found))]


def _endings(name: str) -> list[str]:
    """Shortest first. The last part alone would match too much in an unknown class."""
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(min(2, len(parts)), len(parts) + 1)]
