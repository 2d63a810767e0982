"""`generated_code`, and what it returns."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fx_quant import checks, inductor, torch_compat
from fx_quant.cards import CARDS, Card
from fx_quant.compiler import Backend
from fx_quant.config import Config
from fx_quant.passes import Pass
from fx_quant.passes.subgraphs import copy_graph
from fx_quant.reporting import Report
from fx_quant.testing import execution, simulation
from fx_quant.testing.kernels import Binary
from fx_quant.testing.launches import Launch, find_launches


def generated_code(
    model: Callable[..., Any],
    *inputs: Any,
    config: Config | None = None,
    passes: Iterable[Pass] | None = None,
    target: str = "sm90",
    dynamic: bool | None = None,
    grad: bool = False,
) -> "GeneratedCode":
    """Inductor's CUDA output for a model and inputs that are on the CPU.

    `config` defaults to ``Config(select="all")``, since test models are too small for "auto" to rewrite.
    The model runs under `no_grad`, unless `grad` is set.
    """
    card = CARDS[checks.choice("target", target, CARDS)]
    held = list(model.parameters()) if isinstance(model, nn.Module) else []
    for tensor in (*inputs, *held):
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            raise ValueError(f"generated_code takes a model and inputs on the CPU; got {tensor.device}.")
    backend = _SimulatedBackend(card, Config(select="all") if config is None else config, passes, model)
    return GeneratedCode(backend, model, inputs, dynamic=dynamic, grad=grad)


class GeneratedCode:
    """The code of every graph that the model has needed so far."""

    def __init__(
        self,
        backend: "_SimulatedBackend",
        model: Callable[..., Any],
        inputs: Sequence[Any],
        *,
        dynamic: bool | None,
        grad: bool,
    ) -> None:
        def whole_model(*args: Any) -> Any:
            return model(*args)

        torch_compat.isolate(whole_model)
        backend.entry = whole_model.__code__
        self._backend, self._inputs, self._grad = backend, inputs, grad
        self._compiled = torch.compile(whole_model, backend=backend, dynamic=dynamic)
        with contextlib.suppress(_AllGenerated), torch.set_grad_enabled(grad):
            self._compiled(*inputs)
        backend.interprets = True

    @property
    def source(self) -> str:
        return "\n".join(self._backend.sources)

    @property
    def launches(self) -> list[Launch]:
        return [launch for source in self._backend.sources for launch in find_launches(source)]

    def report(self) -> Report:
        return self._backend.report()

    def snapshot(self, *, bodies: bool = True) -> str:
        """The list of launches and, with `bodies`, each distinct template. It is the same on any machine."""
        lines = [str(launch) for launch in self.launches]
        ours = [launch for launch in self.launches if launch._kernel and launch._kernel.is_ours]
        sections = dict.fromkeys(f"\n--- {launch} ---\n{launch.source}" for launch in ours if bodies)
        return "\n".join([*lines, *sections]) + "\n"

    def compile(self) -> list[Binary]:
        """Each distinct Triton kernel, compiled for the target."""
        kernels = dict.fromkeys(launch._kernel for launch in self.launches if launch._kernel)
        return [kernel.compile(self._backend.card.capability) for kernel in kernels]

    def run(self, *inputs: Any) -> Any:
        """Call the model through these kernels, on the CPU. With no inputs, the first ones are used."""
        with torch.set_grad_enabled(self._grad):
            return self._compiled(*(inputs or self._inputs))


class _AllGenerated(BaseException):
    """Stops the first call once there is no more code to come, so that large shapes cost nothing."""


class _SimulatedBackend(Backend):
    def __init__(self, card: Card, config: Config, passes: Iterable[Pass] | None, model: object) -> None:
        super().__init__(config, passes, model if isinstance(model, nn.Module) else None)
        self.card = self._simulated = card
        self.sources: list[str] = []
        self.entry: object = None
        self.interprets = False
        self._is_only_graph = False

    def __call__(self, gm: GraphModule, *args: Any, **kwargs: Any) -> inductor.Compiled:
        is_entry = torch_compat.frame_being_compiled() is self.entry
        self._is_only_graph = is_entry and not torch_compat.ends_in_graph_break(gm)
        return super().__call__(gm, *args, **kwargs)

    def _compile(self, gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> inductor.Compiled:
        return inductor.compile_graph(gm, inputs, patches | simulation.SETTINGS, inner_compile=self._generate)

    def _generate(self, gm: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        meaning, count = copy_graph(gm), len(inputs)

        def load(source: str) -> simulation.BoxedCall:
            self.sources.append(source)
            loaded = functools.cache(lambda: execution.load(source))

            def call(args: list[Any]) -> Any:
                if self.interprets:
                    return loaded()(args)
                if self._is_only_graph:
                    raise _AllGenerated
                return meaning(*args[:count])  # The graphs after a break need real values.

            return call

        return simulation.compile_for(self.card, gm, inputs, load, **options)
