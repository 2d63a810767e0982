"""The rewrite: one function from a graph, its weights and a config to the graph that runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fx_quant._base.gpus import Gpu
from fx_quant.config import Config
from fx_quant.graph import Pass, PassContext, subgraphs
from fx_quant.graph.weights import ORIGIN, Origin
from fx_quant.model.libraries import NOT_STORED, WANTS_8_BITS, WANTS_EXACT_PREFILL
from fx_quant.model.naming import Names
from fx_quant.model.reporting import Layer
from fx_quant.passes.selection import select
from fx_quant.runtime.hoisting import Hoisted, hoist
from fx_quant.runtime.pass_manager import run_passes


@dataclass(frozen=True)
class Settings:
    config: Config
    passes: Sequence[Pass]
    follows_storage: bool = False  # No config was given, so compressed weights say what to rewrite.
    simulated: Gpu | None = None  # Stands in for the tensors' own device.


@dataclass(frozen=True)
class Rewritten:
    gm: GraphModule
    hoisted: Hoisted
    # The tensors that passes added. Positions count them after the call's own arguments.
    given: list[Tensor]
    layers: list[Layer]
    positions: dict[str, int]  # Of each layer's weight.
    fallbacks: list[str]

    def prepared(self, args: Sequence[Any]) -> list[Tensor]:
        """The graph's first inputs, computed from the weights among `args` with no cache."""
        arguments, steps = [*args, *self.given], self.hoisted.preparations
        return [each for step in steps for each in step.run([arguments[i] for i in step.positions])]

    def __call__(self, *args: Any) -> Any:
        """Run it eagerly, through the ops' references."""
        return self.gm.forward(*self.prepared(args), *(args[i] for i in self.hoisted.kept))


def rewrite(
    graph: GraphModule, args: Sequence[Any], weights: Sequence[int], names: Names, settings: Settings
) -> Rewritten:
    """`weights` are the positions of parameters and buffers among `args`. `graph` is left as it is."""
    gm = subgraphs.copy_graph(graph)
    placeholders = gm.graph.find_nodes(op="placeholder")
    for position in weights:
        placeholders[position].meta[ORIGIN] = Origin(position, names.owners(args[position]))

    def was_compressed_with(mark: str) -> bool:
        return settings.follows_storage and any(mark in vars(each) for each in names.modules.values())

    ctx = PassContext(
        replace(settings.config, prefill="exact")
        if was_compressed_with(WANTS_EXACT_PREFILL)
        else settings.config,
        device=args[weights[0]].device if weights else torch.device("cpu"),
        simulated=settings.simulated,
        arguments=list(args),
        storages=names.storages,
        follows_storage=settings.follows_storage,
        selector=select,
    )
    run_passes(gm, settings.passes, ctx)
    ctx.fallbacks += [
        NOT_STORED.format(field) for field, mark in WANTS_8_BITS.items() if was_compressed_with(mark)
    ]
    return Rewritten(
        gm, hoist(gm), ctx.arguments[len(args) :], ctx.report.layers, ctx.positions, ctx.fallbacks
    )
