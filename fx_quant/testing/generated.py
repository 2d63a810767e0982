"""`generated_code`, and what it returns."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fx_quant._base import checks
from fx_quant._base.gpus import GPUS, Gpu
from fx_quant._base.torch_api import dynamo
from fx_quant.config import Config
from fx_quant.graph.subgraphs import copy_graph
from fx_quant.model.reporting import Report
from fx_quant.passes import Pass
from fx_quant.runtime import inductor
from fx_quant.runtime.backend import Backend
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
    gpu = GPUS[checks.choice("target", target, GPUS)]
    held = list(model.parameters()) if isinstance(model, nn.Module) else []
    for tensor in (*inputs, *held):
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            raise ValueError(f"generated_code takes a model and inputs on the CPU; got {tensor.device}.")
    backend = _SimulatedBackend(gpu, Config(select="all") if config is None else config, passes, model)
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

        dynamo.isolate(whole_model)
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
        return [kernel.compile(self._backend.gpu.capability) for kernel in kernels]

    def run(self, *inputs: Any) -> Any:
        """Call the model through these kernels, on the CPU. With no inputs, the first ones are used."""
        with torch.set_grad_enabled(self._grad):
            return self._compiled(*(inputs or self._inputs))


class _AllGenerated(BaseException):
    """Stops the first call once there is no more code to come, so that large shapes cost nothing."""


class _SimulatedBackend(Backend):
    def __init__(self, gpu: Gpu, config: Config, passes: Iterable[Pass] | None, model: object) -> None:
        super().__init__(config, passes, model if isinstance(model, nn.Module) else None, simulated=gpu)
        self.gpu = gpu
        self.sources: list[str] = []
        self.entry: object = None
        self.interprets = False
        self._is_only_graph = False

    def __call__(self, gm: GraphModule, *args: Any, **kwargs: Any) -> inductor.Compiled:
        is_entry = dynamo.frame_being_compiled() is self.entry
        self._is_only_graph = is_entry and not dynamo.ends_in_graph_break(gm)
        return super().__call__(gm, *args, **kwargs)

    def compile_graph(
        self, gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]
    ) -> inductor.Compiled:
        return inductor.compile_graph(gm, inputs, patches | simulation.SETTINGS, inner_compile=self._generate)

    def _generate(self, gm: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        reference, count = copy_graph(gm), len(inputs)

        def load(source: str) -> simulation.BoxedCall:
            self.sources.append(source)
            loaded = functools.cache(lambda: execution.load(source))

            def call(args: list[Any]) -> Any:
                if self.interprets:
                    return loaded()(args)
                if self._is_only_graph:
                    raise _AllGenerated
                return reference(*args[:count])  # The graphs after a break need real values.

            return call

        return simulation.compile_for(self.gpu, gm, inputs, load, **options)
