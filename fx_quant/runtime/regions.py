"""Cutting a model into regions that are compiled apart: its repeated blocks, and the modules beside them.

The modules that hold the blocks run eagerly, so depth adds nothing to the time that a model takes to compile.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from fx_quant._base.torch_api.dynamo import SymbolicInt
from fx_quant.config import Config
from fx_quant.model import extensions
from fx_quant.model.choice import choose
from fx_quant.model.libraries import library_of
from fx_quant.model.naming import HEAD, TOWER, Names
from fx_quant.model.storage import Storage

_FEWEST_BLOCKS = 3
_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential


@dataclass(frozen=True)
class Region:
    kind: str  # Equal for modules of one class whose matrices have the same shapes.
    linears: int
    has_weights: bool = True
    is_in_a_tower: bool = False
    is_a_head: bool = False
    index: SymbolicInt | None = None  # The number by which a block knows its place in the model.


class Outline:
    """A model's regions, and the children of each module between them. It keeps none alive."""

    def __init__(self, regions: Iterable[nn.Module], between: list[nn.Module]) -> None:
        self.regions = weakref.WeakSet(regions)
        self._children = [(weakref.ref(module), _children_of(module)) for module in between]

    def holds(self) -> bool:
        return all(_children_of(module()) == children for module, children in self._children)


def cut(model: nn.Module) -> tuple[dict[nn.Module, Region], list[nn.Module]]:
    """The regions, and the modules between them. There are none if the model is best compiled whole."""
    described = _described(model)
    listed = {child for each in model.modules() if isinstance(each, _LISTS) for child in each.children()}
    candidates = [
        each for each in listed if _has_code(each) and not is_one_op(each) and described[each].linears
    ]
    counts = Counter(described[each].kind for each in candidates)
    fewest = 1 if any(hasattr(type(each), "generate") for each in model.modules()) else _FEWEST_BLOCKS
    classes = {extensions.plain_class(each) for each in candidates if counts[described[each].kind] >= fewest}
    blocks = {each for each in candidates if extensions.plain_class(each) in classes}
    regions: dict[nn.Module, Region] = {}
    between = [model]
    for module in between:
        children = [each for each in module.children() if not isinstance(each, Storage)]
        found = [
            each
            for each in children
            if (each in blocks or blocks.isdisjoint(each.modules())) and _has_code(each)
            if described[each].linears or not is_one_op(each)
        ]
        between += [each for each in children if each not in found]
        regions |= {each: described[each] for each in found}
    in_blocks = sum(regions[each].linears for each in blocks.intersection(regions))
    # A parametrization is removed by going back to the base of its module's class, which compiling changes.
    if 2 * in_blocks <= described[model].linears or any(map(is_parametrized, [*regions, *between])):
        return {}, []
    return {each: replace(region, index=_symbolic_index(each)) for each, region in regions.items()}, between


def open_up(region: nn.Module) -> tuple[dict[nn.Module, Region], list[nn.Module]]:
    """As `cut`, for a region that cannot be one graph. Its parts that hold linears become regions."""
    described, regions, between = _described(region), {}, [region]
    for module in between:
        for child in (each for each in module.children() if not isinstance(each, Storage)):
            has_own_code = _has_code(child) and not is_one_op(child)
            if has_own_code and described[child].linears and not is_parametrized(child):  # As in `cut`.
                regions[child] = replace(described[child], index=_symbolic_index(child))
            else:
                between.append(child)
    return regions, between


def reason_to_leave_alone(region: nn.Module, names: Names, config: Config) -> str | None:
    """Why none of the region's linears is quantized, or None if one may be."""
    inside = set(region.modules())
    owners = (owner for owner, _ in names.matrices if owner.is_linear and names.modules[owner.name] in inside)
    choices = [choose(config, owner) for owner in owners]
    if (config.attention != "exact" and not is_one_op(region)) or any(choice.recipe for choice in choices):
        return None
    return next((choice.reason for choice in choices), "")


def is_one_op(module: nn.Module) -> bool:
    """Whether it is one of torch's own layers."""
    has_layers = any(not isinstance(each, Storage) for each in module.children())
    return extensions.plain_class(module).forward.__module__.startswith("torch.") and not has_layers  # type: ignore[attr-defined]


def fix_index(block: nn.Module, traced: Iterable[CodeType]) -> bool:
    """Make the index an ordinary integer if code from outside the block's library has used it.

    Dynamo gets some uses of a symbol wrong, such as `str.format`.
    """
    library = library_of(block)
    name = library.index_attribute
    holders = _holders(block, name, SymbolicInt)
    users = (code for code in traced if name in (*code.co_names, *code.co_varnames, *code.co_consts))
    if not holders or all(library.packages[0] in Path(code.co_filename).parts for code in users):
        return False
    for module in holders:
        vars(module)[name] = int(vars(module)[name])
    return True


def _described(model: nn.Module) -> dict[nn.Module, Region]:
    names, matrices = Names(model), defaultdict(list)
    for owner, weight in names.matrices:
        matrices[names.modules[owner.name]].append((owner.is_linear, names.shape(owner, weight)))
    described = {}
    towers = {module for name, module in names.modules.items() if names.role_of(name) == TOWER}
    heads = {names.modules[owner.name] for owner, _ in names.matrices if owner.role == HEAD}
    for module in model.modules():
        inside = [matrix for each in module.modules() for matrix in matrices.get(each, ())]
        kind = f"{extensions.plain_class(module)} {[shape for _, shape in inside]}"
        has_weights = bool(inside) or next(module.parameters(), None) is not None
        described[module] = Region(
            kind, sum(is_linear for is_linear, _ in inside), has_weights, module in towers, module in heads
        )
    return described


def _has_code(module: nn.Module) -> bool:
    """Lists and wrappers have none."""
    return extensions.plain_class(module).forward is not nn.Module.forward  # type: ignore[attr-defined]


def _symbolic_index(block: nn.Module) -> SymbolicInt | None:
    """A block finds its part of a KV cache by this. As a constant, it would give each block its own graph."""
    name = library_of(block).index_attribute
    holders = _holders(block, name, int, SymbolicInt)
    if len({vars(each)[name] for each in holders}) != 1:
        return None
    index = vars(holders[0])[name]
    index = index if type(index) is SymbolicInt else SymbolicInt(index)
    for module in holders:
        vars(module)[name] = index
    return index


def _holders(block: nn.Module, attribute: str, *kinds: type) -> list[nn.Module]:
    return [each for each in block.modules() if type(vars(each).get(attribute)) in kinds]


def _children_of(module: nn.Module | None) -> list[object] | None:
    return None if module is None else [weakref.ref(each) for each in module.children()]
