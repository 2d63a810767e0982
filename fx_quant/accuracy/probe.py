"""A model whose chosen linears call back into Python.

The backend's own passes find and select the linears, so these are the ones that it would rewrite. The graph
is traced once and not compiled, and each run may compute them in another way.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fx_quant._base.torch_api import dynamo
from fx_quant.accuracy.calls import AnyCall, AttentionCall, Call, Previews
from fx_quant.accuracy.samples import Sample
from fx_quant.config import Config
from fx_quant.graph import Builder, value
from fx_quant.graph.behaviour import declare_read_only
from fx_quant.graph.edits import replace
from fx_quant.model.choice import choose
from fx_quant.model.naming import Names, Owner, unwrap
from fx_quant.model.reporting import NEVER_RAN
from fx_quant.passes import PassContext, default_passes, quantize_attention, quantize_linears, sdpa
from fx_quant.passes.attention_8bit import select_attentions
from fx_quant.passes.experts import select_experts
from fx_quant.passes.quantize import select_linears
from fx_quant.recipes import ATTENTION_IN_8_BITS, Recipe
from fx_quant.runtime.backend import Backend

Compute = Callable[[AnyCall], Tensor]
_exact: Compute = operator.methodcaller("exact")


class Probe:
    def __init__(self, model: nn.Module, config: Config, samples: Sequence[Sample]) -> None:
        self.model = model = unwrap(model)
        names = Names(model)
        if compressed := list(names.storages):
            raise ValueError(
                f"{compressed[0]} is compressed, and samples must run through the original model. To measure "
                "this one, call compare(original, samples, compressed=model)."
            )
        self._ties = {owner.parameter: names.owners(weight) for owner, weight in names.matrices}
        self._backend = _Probing(config, model)
        self._call, self.report = runner(model, self._backend, samples), self._backend.report
        self.layers, self.followers = self._backend.layers, self._backend.followers

    def ties(self, owner: Owner) -> list[str]:
        """All the names of a layer's weight."""
        return [each.parameter for each in self._ties.get(owner.parameter, ())]

    def run(self, sample: Sample, compute: Compute, *, grad: bool = False, **more: Any) -> Any:
        """The model's output, in eval mode, with `compute` in the place of each chosen linear."""
        self._backend.compute = compute
        try:
            return self._call(sample, grad=grad, **more)
        finally:
            self._backend.compute = _exact

    def announce_unseen(self) -> None:
        """After the samples have run. `compress` would take these layers, at a cost that is not counted."""
        unseen = {layer.parameter for layer in self.report().layers if layer.reason == NEVER_RAN}
        missed = [
            owner.parameter
            for owner, _ in Names(self.model).matrices
            if owner.parameter in unseen and choose(self._backend.config, owner).recipe
        ]
        if missed:
            self._backend.ledger.announce(
                f"{len(missed)} linears, such as {missed[0]}, are not measured: the samples did not run "
                "them, or a graph break left them outside the compiled code."
            )


def runner(model: nn.Module, backend: Backend, samples: Sequence[Sample]) -> Callable[..., Any]:
    """A function that gives the model's output for a sample, in eval mode and through `backend`."""

    def call(sample: Sample) -> Any:
        return model(*sample.args, **sample.kwargs)

    def run(sample: Sample, *, grad: bool = False, **more: Any) -> Any:
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(grad):
                copy = sample.copy()
                return compiled(dataclasses.replace(copy, kwargs=copy.kwargs | more))
        finally:
            for module, training in modes.items():
                module.training = training

    dynamo.isolate(call)
    compiled = torch.compile(call, backend=backend, dynamic=len({sample.shapes for sample in samples}) > 1)
    return run


class Uncompiled(Backend):
    """Runs the rewritten graphs through the ops' references."""

    def compile_graph(self, gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
        return gm.forward


class _Probing(Uncompiled):
    """Dynamo never frees a backend, so this one must hold no tensor between runs."""

    def __init__(self, config: Config, model: nn.Module) -> None:
        passes = default_passes()
        passes[passes.index(quantize_attention)] = self._attach_attention
        super().__init__(
            config, [*passes[: passes.index(quantize_linears)], self._attach], model, is_trial=True
        )
        self._previews = Previews(config)
        self.layers: dict[str, tuple[Owner, Recipe]] = {}  # The chosen ones that have run, by their weights.
        self.compute: Compute = _exact
        self.followers: dict[str, list[str]] = {}  # For each attention among those, the linears after it.

    def _attach_attention(self, gm: GraphModule, ctx: PassContext) -> None:
        def probed(name: str, scale: float, /, query: Tensor, **others: Any) -> Tensor:
            rows = self.compute(AttentionCall(*self.layers[name], query, others, scale))
            return rows.unflatten(2, (query.shape[1], -1)).transpose(1, 2)

        for each in select_attentions(gm, ctx, ignores_gradients=True):
            name, node = each.owner.parameter, each.node
            self.layers[name] = each.owner, ATTENTION_IN_8_BITS
            self.followers[name] = [owner.parameter for owner in each.followers]
            given = {
                key: argument for key, argument in sdpa.arguments_of(node).items() if argument is not None
            }
            result = Builder(node).untraced(probed, name, sdpa.scale_of(node))
            result.kwargs, result.meta["example_value"] = given, value(node)
            declare_read_only(result)
            replace(node, Builder(node).laid_out_like(result, value(node)))

    def _attach(self, gm: GraphModule, ctx: PassContext) -> None:
        def probed(name: str, per_token: int, x: Tensor, weight: Tensor, bias: Any, *routing: Any) -> Tensor:
            operands = x, weight.detach(), bias
            return self.compute(Call(*self.layers[name], *operands, self._previews, routing, per_token))

        for select in (select_linears, select_experts):
            found = [(*each, getattr(each[0], "rows_per_token", 1)) for each in select(gm, ctx)]
            for layer, recipe, per_token in found:
                name, node = layer.owner.parameter, layer.node
                self.layers[name] = layer.owner, recipe
                node.target, node.args = probed, (name, per_token, *node.args)
                declare_read_only(node)
                ctx.record(layer.owner, layer.source, recipe, None)
