"""Inductor: its entry point, and the parts that lowerings are written with."""

import functools
import re
import threading
from typing import Any

import torch
from torch._inductor import compile_fx, config, inductor_prims, ir, lowering
from torch._inductor.codecache import PyCodeCache
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.ir import TensorBox
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.select_algorithm import (
    ExternKernelChoice,
    SymbolicGridFn,
    TritonTemplate,
    TritonTemplateKernel,
    autotune_select_algorithm,
)
from torch._inductor.utils import convert_shape_to_inductor, triton_type
from torch._inductor.virtualized import V
from torch.fx import Graph
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.functions import CeilDiv, FloorDiv, ModularIndexing


def fastest(name: str, choices: list[Any], inputs: list[Any], layout: ir.Layout) -> TensorBox:
    """The result of whichever choice measures fastest."""
    best = autotune_select_algorithm(name, choices, inputs, layout, return_multi_template=False)
    return best[0] if isinstance(best, tuple) else best  # Later versions add the choice itself.


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def avoid_inductor_faults(graph: Graph) -> None:
    """Older versions write C++ that does not compile for the mask that grows during `generate()`."""
    if torch.__version__ < (2, 16):  # type: ignore[operator]
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor):
            result = node.meta["val"]
            if result.is_cpu and not isinstance(result.numel(), int):
                node.meta["should_fallback"] = True


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """`mode=` and `options=`, checked and merged as torch.compile does for its own backend."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def provide_tma_scratch() -> None:
    """Make sure that the next launch gets the memory in which its programs build their TMA descriptors."""
    wrapper: Any = V.graph.wrapper_code
    if V.graph.cpp_wrapper:
        if torch.__version__ < (2, 16) and not isinstance(wrapper.device_codegen, _ScratchForAll):  # type: ignore[operator]
            wrapper.device_codegen = _ScratchForAll(wrapper.device_codegen)
    elif torch.__version__ >= (2, 12):  # type: ignore[operator]
        # Triton's allocator is per thread, and a kernel that is warm no longer sets it.
        wrapper.add_import_once(f"from {__name__} import set_scratch_allocator")
        wrapper.writeline("set_scratch_allocator()")


class _ScratchForAll:
    """Older C++ wrappers allocate scratch for one program, so the others write over unrelated tensors."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def cpp_scratch(self, *args: Any, **kwargs: Any) -> tuple[list[str], str]:
        lines, variable = self._generator.cpp_scratch(*args, **kwargs)
        for_all = r"_size[] = {int64_t{\1} * grid_0 * grid_1 * grid_2}"
        lines = [re.sub(r"_size\[\] = \{(\d+)\}", for_all, line) for line in lines]
        if len(lines) > 1 and "grid_0" not in lines[0]:
            raise RuntimeError(f"fx_quant cannot size TMA's scratch in this version of torch: {lines[0]}")
        return lines, variable


def set_scratch_allocator() -> None:
    import triton

    triton.set_allocator(_scratch)


def _scratch(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


@functools.cache
def start_compilers() -> None:
    """Start, beside the trace, what Inductor would otherwise wait seconds for in its first compile."""
    from torch._inductor import async_compile, codecache
    from torch._inductor.runtime import triton_compat

    # Inductor does this too late in torch 2.11, and then misses every kernel that its workers have cached.
    async_compile._set_triton_ptxas_path()
    async_compile.maybe_warm_pool()
    for digest in (triton_compat.triton_key, codecache.torch_key):
        threading.Thread(target=digest, daemon=True).start()


def wait_for_compilers() -> None:
    """Until its workers are up, Inductor compiles kernels one at a time."""
    from torch._inductor.async_compile import AsyncCompile

    if start_compilers.cache_info().currsize:
        AsyncCompile.wait_pool_ready()
