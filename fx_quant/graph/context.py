"""What a pass is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule, Node

from fx_quant._base import checks
from fx_quant._base.gpus import GPUS, Gpu, gpu_of
from fx_quant.config import Config
from fx_quant.config.calibration import Calibration, is_part_of
from fx_quant.graph.builder import fill_in_values
from fx_quant.graph.edits import replace
from fx_quant.graph.layers import LayerCall, Linear, selection
from fx_quant.graph.layers.kind import CENTRED_BIAS, LEFT_ALONE, NOTES, keep_unreported
from fx_quant.graph.nodes import value
from fx_quant.graph.substitutes import check_substitute
from fx_quant.graph.weights import ORIGIN, Weights
from fx_quant.model.choice import calibration_for
from fx_quant.model.naming import Owner
from fx_quant.model.reporting import Layer, Report, add_layer
from fx_quant.model.storage import Storage
from fx_quant.recipes import Recipe

Kind = TypeVar("Kind", bound=LayerCall)


@dataclass
class PassContext:
    """The state of one rewrite. docs/passes.md lists the members that a user's pass can rely on."""

    config: Config
    device: torch.device = field(default_factory=lambda: torch.device("cpu"), kw_only=True)
    simulated: Gpu | None = field(default=None, kw_only=True)
    # The call's arguments, then any tensors that passes have added to them.
    arguments: list[Any] = field(default_factory=list, kw_only=True)
    storages: Mapping[str, Storage] = field(default_factory=dict, kw_only=True)
    # Whether compressed weights say what to rewrite, as no config was given.
    follows_storage: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self._layers: dict[str, Layer] = {}
        # The position of each recorded layer's weight among the graph's arguments.
        self.positions: dict[str, int] = {}
        self.fallbacks: list[str] = []

    @property
    def report(self) -> Report:
        return Report(self._layers.values())

    @property
    def target(self) -> str:
        """What the graph is planned for: a GPU such as "sm90", or a device type such as "cpu"."""
        gpu = self.planned_gpu(self.device)
        return gpu.name if gpu else self.device.type

    def linears(self, gm: GraphModule) -> list[Linear]:
        """The linears of `gm` that are neither rewritten nor left alone yet, in order."""
        return self.find(gm, Linear)

    def select(self, gm: GraphModule) -> list[tuple[Linear, Recipe]]:
        """The linears that the config selects, each with its recipe. The others are left alone."""
        return selection.select(self.linears(gm), self)

    def leave_alone(self, linear: LayerCall, reason: str) -> None:
        """Keep `linear` in the model's own precision. The report gives `reason`."""
        keep_unreported(linear.node)
        self.record(linear.owner, linear.source or linear.weight, None, reason)

    def rewrite(self, linear: LayerCall, result: Node, recipe: Recipe) -> None:
        """Use the node `result` in place of `linear`, which the report then lists as running in `recipe`."""
        checks.instance("recipe", recipe, Recipe, "a Recipe")
        steps = check_substitute(linear.name, linear.node, result, linear.operands)
        if linear.node.meta.get(CENTRED_BIAS, result) not in steps:
            raise ValueError(
                f"{linear.name} has a centred input, so it needs the bias that the Quantizer gave."
            )
        if NOTES not in linear.node.meta and self.calibration(linear, recipe):
            self.fallbacks.append(
                f"a pass rewrote {linear.name} without a Quantizer, so it is not centred or balanced."
            )
        self.substitute(linear, result, recipe)

    def find(self, gm: GraphModule, kind: type[Kind]) -> list[Kind]:
        fill_in_values(gm.graph)
        weights = Weights(gm.graph)
        found = (kind.at(node, weights) for node in gm.graph.nodes if LEFT_ALONE not in node.meta)
        return [layer for layer in found if layer is not None]

    def substitute(self, layer: LayerCall, result: Node, recipe: Recipe) -> None:
        """`rewrite`, without its checks."""
        notes = tuple(dict.fromkeys(layer.node.meta.get(NOTES, ())))
        self.record(layer.owner, layer.source or layer.weight, recipe, None, notes)
        replace(layer.node, result)

    def calibration(self, layer: LayerCall, recipe: Recipe) -> Calibration:
        """The config's tensors for this layer, or those that its compressed weight holds."""
        given = calibration_for(self.config, layer.owner, recipe)
        storage = self.storages.get(layer.owner.parameter) if recipe.forward.left else None
        if storage is None or is_part_of(given, storage.calibration):
            return storage.calibration if storage else given
        # A balance is part of the stored weight, so no other can take its place.
        asked, held = (
            {name: each[name] for name in each.keys() & {"balance"}} for each in (given, storage.calibration)
        )
        if not is_part_of(asked, held):
            self.fallbacks.append(
                f"{layer.owner.parameter} was compressed without the config's balance, so it is not applied."
            )
        return {name: vector for name, vector in given.items() if name not in asked} | held

    def gpu(self, device: torch.device) -> Gpu | None:
        return self.simulated or gpu_of(device)

    def planned_gpu(self, device: torch.device) -> Gpu | None:
        return GPUS[self.config.target] if self.config.target else self.gpu(device)

    def record_attention(
        self, owner: Owner, near: Node | None, recipe: Recipe | None, reason: str | None
    ) -> None:
        """`near` is a weight of the same model, with which the report remembers it."""
        add_layer(self._layers, Layer(owner.name, owner.parameter, (), recipe, reason))
        if near is not None:
            self.positions[owner.parameter] = near.meta[ORIGIN].position

    def record(
        self,
        owner: Owner,
        weight: Node,
        recipe: Recipe | None,
        reason: str | None,
        notes: tuple[str, ...] = (),
    ) -> None:
        shape = tuple(size if isinstance(size, int) else size.node.hint or 0 for size in value(weight).shape)
        if owner.is_compressed:
            packing = self.storages[owner.parameter].packing
            shape, notes = packing.shape, (*notes, *packing.notes)
        add_layer(self._layers, Layer(owner.name, owner.parameter, shape, recipe, reason, notes))
        if ORIGIN in weight.meta:
            self.positions[owner.parameter] = weight.meta[ORIGIN].position


Pass = Callable[[GraphModule, PassContext], None]
