"""What a pass is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fx_quant.cards import CARDS, Card, card_of
from fx_quant.config import Config
from fx_quant.naming import Owner, closest
from fx_quant.passes.edits import fill_in_values
from fx_quant.passes.nodes import arguments, is_tensor, module_path, op_name, value
from fx_quant.passes.weights import ORIGIN, Weights
from fx_quant.recipes import Recipe
from fx_quant.reporting import Layer, Report
from fx_quant.storage import Storage

_LEFT_ALONE = "fx_quant_left_alone"


@dataclass(frozen=True)
class Linear:
    """A node ``F.linear(input, weight, bias)`` that has not been rewritten."""

    node: Node
    input: Node
    weight: Node
    bias: Node | None
    _owner: Owner
    _source: Node | None

    @property
    def name(self) -> str:
        """The layer's name in `named_modules()`."""
        return self._owner.name

    @property
    def in_features(self) -> int:
        return value(self.weight).shape[-1]

    @property
    def out_features(self) -> int:
        return value(self.weight).shape[0]

    @property
    def _is_trained(self) -> bool:
        weight = arguments(self.node, "input", "weight")[1]
        return any(node is not None and value(node).requires_grad for node in (weight, self._source))


@dataclass
class PassContext:
    config: Config
    _device: torch.device
    _simulated: Card | None = None
    # The call's arguments, then any tensors that passes have added to them.
    _arguments: list[Any] = field(default_factory=list)
    _storages: Mapping[str, Storage] = field(default_factory=dict)
    # Whether compressed weights say what to rewrite, as no config was given.
    _follows_storage: bool = False
    report: Report = field(default_factory=Report)
    # The position of each recorded layer's weight among the graph's arguments.
    _positions: dict[str, int] = field(default_factory=dict)
    _fallbacks: list[str] = field(default_factory=list)

    @property
    def target(self) -> str:
        """What the graph is planned for: a card such as "sm90", or a device type such as "cpu"."""
        card = self._planned_card(self._device)
        return card.name if card else self._device.type

    def linears(self, gm: GraphModule) -> list[Linear]:
        """The linears of `gm` that are neither rewritten nor left alone yet, in order."""
        fill_in_values(gm.graph)
        weights = Weights(gm.graph)
        found = []
        for node in gm.graph.nodes:
            if op_name(node) == "linear" and is_tensor(node) and _LEFT_ALONE not in node.meta:
                x, weight, bias = arguments(node, "input", "weight", "bias")
                source = weights.main_source(weight)
                found.append(Linear(node, x, weight, bias, owner_of(source, node), source))
        return found

    def leave_alone(self, linear: Linear, reason: str) -> None:
        """Keep `linear` in the model's own precision. The report gives `reason`."""
        keep_unreported(linear.node)
        self._record(linear._owner, linear._source or linear.weight, None, reason)

    def _card(self, device: torch.device) -> Card | None:
        return self._simulated or card_of(device)

    def _planned_card(self, device: torch.device) -> Card | None:
        return CARDS[self.config.target] if self.config.target else self._card(device)

    def _record(
        self,
        owner: Owner,
        weight: Node,
        recipe: Recipe | None,
        reason: str | None,
        notes: tuple[str, ...] = (),
    ) -> None:
        shape = tuple(size if isinstance(size, int) else size.node.hint or 0 for size in value(weight).shape)
        shape = self._storages[owner.parameter].packing.shape if owner.is_compressed else shape
        self.report._add(Layer(owner.name, owner.parameter, shape, recipe, reason, notes))
        if ORIGIN in weight.meta:
            self._positions[owner.parameter] = weight.meta[ORIGIN].position


Pass = Callable[[GraphModule, PassContext], None]


def keep_unreported(linear: Node) -> None:
    """Hide a linear from all later passes, and so from the report."""
    linear.meta[_LEFT_ALONE] = True


def owner_of(weight: Node | None, use: Node) -> Owner:
    """The module that `use` takes `weight` from."""
    path = module_path(use)
    if weight is None:
        return Owner(path, use.name if not path else "weight")
    # With no model to look in, the traced path is the best name there is.
    owners = weight.meta[ORIGIN].owners or [Owner(path, "weight" if path else str(weight.target))]
    return closest(owners, path)
