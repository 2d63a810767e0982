import dataclasses
import gc
import logging
import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from triton.runtime import interpreter

from fx_quant._base.gpus import GPUS, gpu_of
from fx_quant.runtime import replay
from fx_quant.runtime.backend import Backend
from tests import support

WHOLE_MODELS = {
    f"test_{each}.py"
    for each in (
        "blocks",
        "cli",
        "diffusers",
        "export",
        "generate",
        "generate_anything",
        "models",
        "speculation",
    )
}

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores, and spinning threads would starve them.

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def without_unread_diagnostics():
    """Spares torch and Triton work whose results nobody reads."""
    with pytest.MonkeyPatch.context() as patch:
        # After each compile, Dynamo flushes the CPU's caches to time its guards for a log.
        patch.setattr(torch._dynamo.guards, "profile_guard_manager", lambda *args: 0.0)
        patch.setattr(torch._dynamo.config, "run_gc_after_compile", False)
        # The interpreter redoes all integer arithmetic in 64 bits, for an assertion that is off.
        builder = interpreter.interpreter_builder
        if not builder.options.debug:
            patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture(scope="session", autouse=True)
def any_by_numpy():
    """The interpreter would run Inductor's `any` in Python, one element at a time."""
    by_element = interpreter.ReduceOps.generic_reduce

    def reduce(self, inputs):
        is_any = self.combine_fn.fn.__name__ == "_any_combine"
        return self.min_max(inputs, np.any) if is_any else by_element(self, inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.ReduceOps, "generic_reduce", reduce)
        yield


def pytest_configure():
    # pytest adds handlers to every logger that it finds, and with one here, torch prints each graph it makes.
    logging.root.manager.loggerDict.pop("torch.__trace", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For `--dist loadgroup` on a GPU: long tests start first, and a shared model is compiled once."""
    for item in items:
        if item.get_closest_marker("gpu") and not item.get_closest_marker("slow"):
            for name in {"llama", "models"}.intersection(item.fixturenames):
                item.add_marker(pytest.mark.xdist_group(name))
    if torch.cuda.is_available():
        items.sort(key=lambda item: item.path.name not in WHOLE_MODELS)


def pytest_collection_finish():
    gc.freeze()  # Or else each full collection walks all of torch and transformers.
    gc.set_threshold(100_000, 50, 100)  # Tracing makes many objects, and each test starts with a collection.


def pytest_unconfigure():
    gc.unfreeze()  # Or else Triton's bindings report leaks at exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        gpu = gpu_of(torch.device("cuda")) if torch.cuda.is_available() else None
        if not (gpu and gpu.has_fp8):
            pytest.skip("needs a GPU with FP8 units")


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    gc.collect()
    gc.freeze()  # Or else each collection in this test walks all that the earlier ones left.
    torch.manual_seed(0)


@pytest.fixture
def references_on_a_cpu(monkeypatch):
    """Skips Inductor's C++ compiler, which takes most of a CPU test's time."""
    inductor = Backend.compile_graph

    def compile_graph(self, gm, inputs, patches):
        is_on_gpu = any(getattr(each, "is_cuda", False) for each in inputs)
        return inductor(self, gm, inputs, patches) if is_on_gpu else gm.forward

    monkeypatch.setattr(Backend, "compile_graph", compile_graph)


@pytest.fixture
def graphs_on_a_cpu(monkeypatch, references_on_a_cpu):
    """Steps are captured and replayed on a CPU too."""
    recorder = replay.Recorder
    monkeypatch.setattr(replay, "can_capture", lambda device: True)
    monkeypatch.setattr(
        replay, "Recorder", lambda d: recorder(d) if d.type == "cuda" else support.Recording(d)
    )


@pytest.fixture
def few_processors(monkeypatch):
    """Shrinks the simulated GPU, so that fewer programs fill it: the interpreter runs them one by one."""
    monkeypatch.setitem(GPUS, "sm90", dataclasses.replace(GPUS["sm90"], sms=6))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    """Compiles a CPU model to a function of CPU tensors that runs the generated kernels."""
    return support.interpreted if request.param == "interpreted" else support.on_the_gpu


@pytest.fixture(params=["reference", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def engine(request):
    """Like `kernels`, but also through the ops' plain-torch references."""
    engines = {
        "reference": support.by_reference,
        "interpreted": support.interpreted,
        "gpu": support.on_the_gpu,
    }
    return engines[request.param]
