"""`generated_code`, and what it returns."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fx_quant._base import checks
from fx_quant._base.gpus import GPUS, Gpu
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.simulated_gpu import BoxedCall
from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.config import Config
from fx_quant.graph.subgraphs import copy_graph
from fx_quant.model.reporting import Report
from fx_quant.passes import Pass
from fx_quant.runtime import inductor
from fx_quant.runtime.backend import Backend
from fx_quant.testing import execution, simulation
from fx_quant.testing.kernels import Binary, Kernel, UserKernel, extract_kernels
from fx_quant.testing.launches import Launch, find_launches


def generated_code(
    model: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    config: Config | None = None,
    passes: Iterable[Pass] | None = None,
    target: str = "sm90",
    dynamic: bool | None = None,
    grad: bool = False,
) -> "GeneratedCode":
    """Inductor's CUDA output for a model and inputs that are on the CPU.

    `kwargs` holds the model's keyword inputs.
    `config` defaults to ``Config(select="all")``, since test models are too small for "auto" to rewrite.
    The model runs under `no_grad`, unless `grad` is set.
    """
    gpu = GPUS[checks.choice("target", target, GPUS)]
    checks.instance("kwargs", kwargs, Mapping | None, "a dict of the model's keyword inputs")
    kwargs = dict(kwargs or {})
    held = list(model.parameters()) if isinstance(model, nn.Module) else []
    for tensor in tree_leaves((inputs, kwargs, held)):
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            raise ValueError(f"generated_code takes a model and inputs on the CPU; got {tensor.device}.")
    backend = _SimulatedBackend(gpu, Config(select="all") if config is None else config, passes, model)
    return GeneratedCode(backend, model, inputs, kwargs=kwargs, dynamic=dynamic, grad=grad)


class GeneratedCode:
    """The code of every graph that the model has needed so far."""

    def __init__(
        self,
        backend: "_SimulatedBackend",
        model: Callable[..., Any],
        inputs: Sequence[Any],
        *,
        kwargs: Mapping[str, Any] | None = None,
        dynamic: bool | None,
        grad: bool,
    ) -> None:
        def whole_model(*args: Any, **keywords: Any) -> Any:
            return model(*args, **keywords)

        dynamo.isolate(whole_model)
        backend.entry = whole_model.__code__
        self._backend, self._first_call, self._grad = backend, (inputs, kwargs or {}), grad
        self._compiled = torch.compile(whole_model, backend=backend, dynamic=dynamic)
        with contextlib.suppress(_AllGenerated):
            self.run()
        backend.interprets = True

    @property
    def source(self) -> str:
        return "\n".join(self._backend.sources)

    @property
    def launches(self) -> list[Launch]:
        return [launch for launch, _ in self._launches_and_kernels()]

    def report(self) -> Report:
        return self._backend.report()

    def snapshot(self, *, bodies: bool = True) -> str:
        """The list of launches and, with `bodies`, each distinct template and user's kernel.

        It is the same on any machine.
        """
        found = self._launches_and_kernels()
        shown = [launch for launch, kernel in found if bodies and kernel and kernel.is_in_snapshots]
        sections = dict.fromkeys(f"\n--- {launch} ---\n{launch.source}" for launch in shown)
        return "\n".join([*(str(launch) for launch, _ in found), *sections]) + "\n"

    def compile(self) -> list[Binary]:
        """Each distinct Triton kernel, compiled for the target."""
        kernels = dict.fromkeys(kernel for _, kernel in self._launches_and_kernels() if kernel)
        return [kernel.compile(self._backend.gpu.capability) for kernel in kernels]

    def run(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Call the model through these kernels, on the CPU. With no inputs, the first ones are used."""
        args, keywords = (inputs, kwargs) if inputs or kwargs else self._first_call
        with torch.set_grad_enabled(self._grad), simulation.capturing_kernels(self._backend.gpu):
            return self._compiled(*args, **keywords)

    def _launches_and_kernels(self) -> list[tuple[Launch, Kernel | None]]:
        return [found for source in self._backend.sources for found in find_launches(source)]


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

        def load(source: str) -> BoxedCall:
            self.sources.append(source)
            loaded = functools.cache(lambda: execution.load(source))

            def call(args: list[Any]) -> Any:
                if self.interprets:
                    return loaded()(args)
                if self._is_only_graph:
                    raise _AllGenerated
                # The graphs after a break need real values, and a user's kernel has no reference.
                if any(isinstance(kernel, UserKernel) for kernel in extract_kernels(source)[0].values()):
                    return loaded()(args)
                return reference(*args[:count])

            return call

        return simulation.compile_for(self.gpu, gm, inputs, load, **options)
