"""The torch.compile backend."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fx_quant import checks, inductor
from fx_quant.cards import Card
from fx_quant.config import Config, or_default
from fx_quant.ledger import Ledger
from fx_quant.passes import Pass, default_passes
from fx_quant.reporting import Report
from fx_quant.runtime import GraphRunner


class Backend:
    """What `fx_quant.backend` returns."""

    __name__ = "fx_quant"
    _simulated: Card | None = None

    def __init__(self, config: Config | None, passes: Iterable[Pass] | None, model: nn.Module | None) -> None:
        self.config = or_default(config)
        self._follows_storage = config is None
        self._passes = default_passes() if passes is None else _checked_passes(passes)
        self._ledger = Ledger(self.config)
        self._model: Callable[[], nn.Module | None] = lambda: None
        if model is not None:
            checks.instance("model", model, nn.Module, "an nn.Module or None")
            self._model = weakref.ref(model)  # Dynamo keeps a backend for good.

    def __call__(
        self,
        gm: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> inductor.Compiled:
        patches = inductor.settings(mode, options, templates_only=self.config.gemm == "triton")
        return GraphRunner(
            self, gm, example_inputs, lambda gm, inputs: self._compile(gm, inputs, patches)
        ).run

    def report(self) -> Report:
        """The linears that have run through this backend; with `model=`, also those that have not."""
        report, model = self._ledger.report(), self._model()
        return report if model is None else report._completed_by(model)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        if torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()

    def _compile(self, gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> inductor.Compiled:
        return inductor.compile_graph(gm, inputs, patches)


def backend(
    cfg: Config | None = None, *, passes: Iterable[Pass] | None = None, model: nn.Module | None = None
) -> Backend:
    """A backend for ``torch.compile(model, backend=...)``.

    With no `cfg`, a compressed model runs as it was compressed. `passes` replaces `default_passes()`. `model`
    is where layer names come from; it is needed only if compiled parts of it are called from outside it.
    """
    return Backend(cfg, passes, model)


def _checked_passes(passes: Iterable[Pass]) -> list[Pass]:
    checks.instance("passes", passes, Iterable, "a list of callables (gm, ctx) -> None")
    passes = list(passes)
    for index, graph_pass in enumerate(passes):
        if not callable(graph_pass):
            raise TypeError(f"passes[{index}] must be a callable (gm, ctx) -> None; got {graph_pass!r}.")
    return passes


default_backend = backend()
