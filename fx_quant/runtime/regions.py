"""Cutting a model into regions that are compiled apart: its repeated blocks, and the modules beside them.

The modules that hold the blocks run eagerly, so depth adds nothing to the time that a model takes to compile.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from fx_quant._base.torch_api.dynamo import SymbolicInt
from fx_quant.model import extensions
from fx_quant.model.naming import Names
from fx_quant.model.storage import Storage

_FEWEST_BLOCKS = 3
_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential


@dataclass(frozen=True)
class Region:
    kind: str  # Equal for modules of one class whose matrices have the same shapes.
    linears: int
    index: SymbolicInt | None = None  # The number by which a block knows its place in the model.


class Outline:
    """The children of each module that runs eagerly, to notice when one is replaced. It keeps none alive."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._children = [(weakref.ref(module), _children_of(module)) for module in modules]

    def holds(self) -> bool:
        return all(_children_of(module()) == children for module, children in self._children)


def cut(model: nn.Module) -> tuple[dict[nn.Module, Region], list[nn.Module]]:
    """The regions, and the modules between them. There are none if the model is best compiled whole."""
    described = _described(model)
    listed = {child for each in model.modules() if isinstance(each, _LISTS) for child in each.children()}
    candidates = [each for each in listed if _is_worth_compiling(each) and described[each].linears]
    counts = Counter(described[each].kind for each in candidates)
    blocks = {each for each in candidates if counts[described[each].kind] >= _FEWEST_BLOCKS}
    regions: dict[nn.Module, Region] = {}
    between = [model]
    for module in between:
        children = [each for each in module.children() if not isinstance(each, Storage)]
        found = [
            each
            for each in children
            if each in blocks or (_is_worth_compiling(each) and blocks.isdisjoint(each.modules()))
        ]
        between += [each for each in children if each not in found]
        regions |= {each: described[each] for each in found}
    in_blocks = sum(regions[each].linears for each in blocks.intersection(regions))
    # A parametrization is removed by going back to the base of its module's class, which compiling changes.
    if 2 * in_blocks <= described[model].linears or any(map(is_parametrized, [*regions, *between])):
        return {}, []
    for module in between:
        siblings = [each for each in module.children() if each in regions]
        for block, index in _indices(siblings):
            regions[block] = Region(regions[block].kind, regions[block].linears, index)
    return regions, between


def _described(model: nn.Module) -> dict[nn.Module, Region]:
    names, matrices = Names(model), defaultdict(list)
    for owner, weight in names.matrices:
        matrices[names.modules[owner.name]].append((owner.is_linear, names.shape(owner, weight)))
    described = {}
    for module in model.modules():
        inside = [matrix for each in module.modules() for matrix in matrices.get(each, ())]
        kind = f"{extensions.plain_class(module)} {[shape for _, shape in inside]}"
        described[module] = Region(kind, sum(is_linear for is_linear, _ in inside))
    return described


def _is_worth_compiling(module: nn.Module) -> bool:
    """torch's own layers are one kernel each, and lists and wrappers have no code of their own."""
    kind = extensions.plain_class(module)
    has_layers = any(not isinstance(each, Storage) for each in module.children())
    is_one_op = kind.forward.__module__.startswith("torch.") and not has_layers  # type: ignore[attr-defined]
    return kind.forward is not nn.Module.forward and not is_one_op  # type: ignore[attr-defined]


def _indices(siblings: list[nn.Module]) -> Iterator[tuple[nn.Module, SymbolicInt]]:
    """Make symbolic the integers that differ in every block, or else each would need a graph of its own."""
    places = defaultdict(list)
    for block in siblings:
        for path, module in block.named_modules():
            for name, number in vars(module).items():
                if type(number) in (int, SymbolicInt) and not isinstance(module, Storage):
                    places[extensions.plain_class(block), path, name].append((block, module, number))
    symbols: dict[nn.Module, dict[int, SymbolicInt]] = defaultdict(dict)
    for (_, _, name), found in places.items():
        if len({number for _, _, number in found}) == len(found) >= _FEWEST_BLOCKS:
            for block, module, number in found:
                vars(module)[name] = symbols[block].setdefault(number, SymbolicInt(number))
    return ((block, next(iter(numbers.values()))) for block, numbers in symbols.items())


def _children_of(module: nn.Module | None) -> list[object] | None:
    return None if module is None else [weakref.ref(each) for each in module.children()]
