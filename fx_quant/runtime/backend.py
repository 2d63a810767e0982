"""The torch.compile backend."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fx_quant._base import checks
from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.inductor import reset_cuda_graphs
from fx_quant.config import Config, or_default
from fx_quant.lowering.template import DEPENDENT_LAUNCH, TEMPLATES_ONLY
from fx_quant.model import libraries, naming
from fx_quant.model.reporting import Report, completed
from fx_quant.passes import Pass, default_passes
from fx_quant.runtime import calls, inductor, regions
from fx_quant.runtime.ledger import Ledger
from fx_quant.runtime.replay import Deviation
from fx_quant.runtime.rewrite import Settings
from fx_quant.runtime.runner import GraphRunner

# A key of `options=`, for our own use: the graph is a region's. `DEPENDENT_LAUNCH` is another.
IS_REGION = "fx_quant.is_region"


class Backend:
    """What `fx_quant.backend` returns."""

    __name__ = "fx_quant"

    def __init__(
        self,
        config: Config | None,
        passes: Iterable[Pass] | None,
        model: nn.Module | None,
        *,
        simulated: Gpu | None = None,
        is_trial: bool = False,
    ) -> None:
        self.config = or_default(config)
        passes = default_passes() if passes is None else _checked_passes(passes)
        self.settings = Settings(self.config, passes, config is None, simulated)
        self.ledger = Ledger(self.config, is_trial=is_trial)
        self._is_trial = is_trial  # It must leave the model as it is.
        self.model: Callable[[], nn.Module | None] = _no_model
        if model is not None:
            checks.instance("model", model, nn.Module, "an nn.Module or None")
            self.model = weakref.ref(model)  # Dynamo keeps a backend for good.

    def __call__(
        self,
        gm: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> inductor.Compiled:
        if call := calls.current():
            if call.trace and call.trace.expected:
                raise Deviation("a step needs another graph each time")
            if call.block is not None and regions.fix_index(call.block, dynamo.functions_being_compiled()):
                dynamo.trace_again()
            if call.progress:
                call.progress.start_graph()
        elif not self._is_trial:
            self.announce_no_cache()
        self._expose_work()
        dynamo.guard_on_hooks()
        options = dict(options or {})
        is_region = options.pop(IS_REGION, False)
        flags = {
            TEMPLATES_ONLY: self.config.gemm == "triton",
            DEPENDENT_LAUNCH: options.pop(DEPENDENT_LAUNCH, False),
        }
        patches = inductor.settings(mode, options or None, flags)
        compile = functools.partial(self.compile_graph, patches=patches)
        return GraphRunner(gm, example_inputs, compile, self.settings, self.ledger, self.model, is_region).run

    def announce_no_cache(self) -> None:
        if self.config.kv_cache != "exact":
            self.ledger.announce(
                "kv_cache='8bit' has no effect. It needs fx_quant.compile and transformers' generation."
            )

    def _expose_work(self) -> None:
        """`torch.compile` shows a backend no model until it has traced some of it."""
        code = dynamo.frame_being_compiled()
        models = [*naming.running_modules(), *naming.modules_named_by(code)] if code else []
        if not self._is_trial and (hiding := list(filter(libraries.hides_work, dict.fromkeys(models)))):
            for model in hiding:
                libraries.expose_work(model)
            dynamo.trace_again()

    def report(self) -> Report:
        """The linears that have run through this backend; with `model=`, also those that have not."""
        report, model = self.ledger.report(), self.model()
        return report if model is None else completed(report, model)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the settings, and nothing of what has been compiled."""
        config = None if self.settings.follows_storage else self.config
        passes = None if list(self.settings.passes) == default_passes() else self.settings.passes
        return {"config": config, "passes": passes, "model": self.model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Backend.__init__(self, **state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Backend":
        return self  # Copies of a model share its compiled graphs.

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        if torch.cuda.is_initialized():
            reset_cuda_graphs()

    def compile_graph(
        self, gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]
    ) -> inductor.Compiled:
        return inductor.compile_graph(gm, inputs, patches)


def backend(
    cfg: Config | None = None, *, passes: Iterable[Pass] | None = None, model: nn.Module | None = None
) -> Backend:
    """A backend for ``torch.compile(model, backend=...)``.

    With no `cfg`, a compressed model runs as it was compressed. `passes` replaces `default_passes()`. `model`
    is where layer names come from; it is needed only if compiled parts of it are called from outside it.
    """
    made = Backend(cfg, passes, model)
    if model is not None:
        libraries.expose_work(model)
    return made


def _no_model() -> None:
    return None


def _checked_passes(passes: Iterable[Pass]) -> list[Pass]:
    checks.instance("passes", passes, Iterable, "a list of callables (gm, ctx) -> None")
    passes = list(passes)
    for index, graph_pass in enumerate(passes):
        if not callable(graph_pass):
            raise TypeError(f"passes[{index}] must be a callable (gm, ctx) -> None; got {graph_pass!r}.")
    return passes


default_backend = backend()
