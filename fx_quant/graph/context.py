"""What a pass is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fx_quant._base import checks
from fx_quant._base.gpus import GPUS, Gpu, gpu_of
from fx_quant.config import Config
from fx_quant.config.calibration import Calibration, is_part_of
from fx_quant.graph.builder import fill_in_values
from fx_quant.graph.edits import replace
from fx_quant.graph.matchers.linears import Linear
from fx_quant.graph.nodes import value
from fx_quant.graph.substitutes import check_substitute
from fx_quant.graph.weights import ORIGIN, Weights
from fx_quant.model.choice import calibration_for
from fx_quant.model.naming import ATTENTION, Owner
from fx_quant.model.reporting import Layer, Report, add_layer
from fx_quant.model.storage import Storage
from fx_quant.recipes import Recipe

# Keys of a node's metadata.
LEFT_ALONE = "fx_quant_left_alone"  # Later passes do not find the layer.
CENTRED_BIAS = "fx_quant_centred_bias"  # The node that makes up for the mean that its input lost.
NOTES = "fx_quant_notes"  # What the report should say. It is set once the layer's operands are quantized.


@dataclass
class PassContext:
    """The state of one rewrite. docs/passes.md lists the members that a user's pass can rely on."""

    config: Config
    device: torch.device
    simulated: Gpu | None
    arguments: list[Any]  # The call's, then any tensors that passes have added to them.
    storages: Mapping[str, Storage]
    follows_storage: bool  # Whether compressed weights say what to rewrite, as no config was given.
    selector: Callable[[list[Any], "PassContext"], list[tuple[Any, Recipe]]]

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

    def linears(self, gm: GraphModule, kind: type[Linear] = Linear) -> list[Any]:
        """The layers of `gm` that are neither rewritten nor left alone yet, in order."""
        fill_in_values(gm.graph)
        weights = Weights(gm.graph)
        found = (kind.at(node, weights) for node in gm.graph.nodes if LEFT_ALONE not in node.meta)
        return [layer for layer in found if layer is not None]

    def select(self, gm: GraphModule, kind: type[Linear] = Linear) -> list[tuple[Any, Recipe]]:
        """Those that the config selects, each with its recipe. The others are left alone."""
        return self.selector(self.linears(gm, kind), self)

    def leave_alone(self, linear: Any, reason: str) -> None:
        """Keep `linear` in the model's own precision. The report gives `reason`."""
        linear.node.meta[LEFT_ALONE] = True
        self.record(linear.owner, linear.source or linear.weight, None, reason)

    def rewrite(self, linear: Linear, result: Node, recipe: Recipe) -> None:
        """Use the node `result` in place of `linear`, which the report then lists as running in `recipe`."""
        checks.instance("recipe", recipe, Recipe, "a Recipe")
        steps = check_substitute(linear.name, linear.node, result, linear.node.all_input_nodes)
        if linear.node.meta.get(CENTRED_BIAS, result) not in steps:
            raise ValueError(
                f"{linear.name} has a centred input, so it needs the bias that the Quantizer gave."
            )
        if NOTES not in linear.node.meta and self.calibration(linear, recipe):
            self.fallbacks.append(
                f"a pass rewrote {linear.name} without a Quantizer, so it is not centred or balanced."
            )
        self.rewrite_unchecked(linear, result, recipe)

    def rewrite_unchecked(self, linear: Linear, result: Node, recipe: Recipe) -> None:
        notes = dict.fromkeys(linear.node.meta.get(NOTES, ()))
        self.record(linear.owner, linear.source or linear.weight, recipe, None, list(notes))
        replace(linear.node, result)

    def calibration(self, layer: Linear, recipe: Recipe) -> Calibration:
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

    def record(
        self, owner: Owner, weight: Any, recipe: Recipe | None, reason: str | None, notes: Sequence[str] = ()
    ) -> None:
        """An attention has no weight, so the report remembers it with one of the same model, if any."""
        sizes = () if owner.attribute == ATTENTION and not owner.is_linear else value(weight).shape
        shape = tuple(size if isinstance(size, int) else size.node.hint or 0 for size in sizes)
        if owner.is_compressed:
            packing = self.storages[owner.parameter].packing
            shape, notes = packing.shape, (*notes, *packing.notes)
        add_layer(self._layers, Layer(owner.name, owner.parameter, shape, recipe, reason, tuple(notes)))
        if weight is not None and ORIGIN in weight.meta:
            self.positions[owner.parameter] = weight.meta[ORIGIN].position


Pass = Callable[[GraphModule, PassContext], None]
