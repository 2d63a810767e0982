"""Answering torch's questions as a GPU would, so that it generates CUDA code on any machine."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import codecache, scheduler
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils import _triton

from fx_quant._base.gpus import Gpu

BoxedCall = Callable[[list[Any]], Any]

_TRACERS = ("torch._dynamo.variables.", triton_kernel_wrap.__name__)


def fake_mode_of(inputs: Sequence[Any]) -> Any:
    return detect_fake_mode(inputs) or TracingContext.get().fake_mode


def loading_with(load: Callable[[str], BoxedCall]) -> contextlib.AbstractContextManager[Any]:
    """Inductor gives its output to `load`, instead of importing it."""

    def load_module(graph: GraphLowering, code: Any) -> Any:
        graph.cache_key, graph.cache_path = codecache.write(code.value, "py")
        graph.cache_linemap = []
        return types.SimpleNamespace(call=load(code.value), __file__=graph.cache_path)

    return mock.patch.object(GraphLowering, "_compile_to_module_lines", load_module)


def replacing_scaled_mm(replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(torch, "_scaled_mm", replacement)


@contextlib.contextmanager
def generating_for(gpu: Gpu) -> Iterator[None]:
    """For Inductor's last stage."""
    from torch._inductor.runtime import triton_helpers

    major, minor = divmod(gpu.capability, 10)
    limits: dict[str, Any] = {
        "major": major,
        "multi_processor_count": gpu.sms,
        "regs_per_multiprocessor": 65536,
        "max_threads_per_multi_processor": 2048,
        "max_threads_per_block": 1024,
        "warp_size": 32,
    }
    properties = types.SimpleNamespace(
        **limits,
        name=f"simulated {gpu.name}",
        gcnArchName="",
        minor=minor,
        total_memory=80 * 2**30,
        L2_cache_size=50 * 2**20,
        shared_memory_per_block_optin=gpu.shared_memory,
    )
    answers: list[tuple[Any, str, Any]] = [
        (torch.cuda, "get_device_properties", properties),
        (CudaInterface, "get_device_properties", properties),
        (CudaInterface, "is_bf16_supported", True),
        (CudaInterface, "raise_if_triton_unavailable", None),
        (DeviceProperties, "create", DeviceProperties(type="cuda", index=0, cc=gpu.capability, **limits)),
        (scheduler, "has_triton", True),
        (_triton, "triton_hash_with_backend", gpu.name),
        (triton_helpers, "set_driver_to_gpu", None),
    ]
    if hasattr(PythonWrapperCodegen, "defines_triton_kernels_as_code"):
        # Quoted as in older versions, a kernel keeps its own module, and its helpers keep their names.
        answers.append((PythonWrapperCodegen, "defines_triton_kernels_as_code", False))
    with tracing_kernels_for(gpu), contextlib.ExitStack() as patches:
        for owner, name, answer in answers:
            patches.enter_context(mock.patch.object(owner, name, mock.Mock(return_value=answer)))
        yield


@contextlib.contextmanager
def tracing_kernels_for(gpu: Gpu) -> Iterator[None]:
    """Dynamo captures a user's Triton kernels, and torch can tell which tensors they write."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    stand_in = types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32))
    generate_ttir = triton_kernel_wrap.generate_ttir

    def generate_without_driver(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(driver, "_active", stand_in):
            return generate_ttir(*args, **kwargs)

    questions = ["has_triton", *["has_triton_tensor_descriptor_host_tma"] * (gpu.capability >= 90)]
    answers: dict[str, Any] = {name: _true_for_tracers(getattr(_triton, name)) for name in questions}
    with (
        mock.patch.multiple(_triton, **answers),
        mock.patch.object(triton_kernel_wrap, "generate_ttir", generate_without_driver),
    ):
        yield


def _true_for_tracers(question: Any) -> Callable[..., bool]:
    """Other callers get the truth: they cache it, or import the function by name and so keep it for good."""
    question = getattr(question, "truthful", question)

    @functools.wraps(question)
    def answer(*args: Any, **kwargs: Any) -> bool:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return caller.startswith(_TRACERS) or question(*args, **kwargs)

    vars(answer).update(truthful=question, cache_clear=question.cache_clear)
    return answer
