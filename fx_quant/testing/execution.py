"""Run Inductor's CUDA output on CPU tensors."""

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fx_quant import ops
from fx_quant._base.torch_api.simulated_gpu import replacing_scaled_mm
from fx_quant.lowering import library
from fx_quant.testing import interpreter
from fx_quant.testing.kernels import Kernel, extract_kernels

_ON_THE_CPU = [
    (r"^from torch._C import _cuda_\w+ as .*|^empty_strided_cuda = .*", ""),
    (r"triton_helpers\.set_driver_to_gpu\(\)", ""),
    (r"torch\.cuda\._DeviceGuard\(0\)", "torch.no_grad()"),
    (r"torch\.cuda\.set_device\(0\)|set_scratch_allocator\(\)", "pass"),
    (r"device\(type='cuda', index=0\)", "device('cpu')"),
]


def load(source: str) -> Callable[[list[Any]], Any]:
    """The module's entry point. Its kernels are interpreted, and each buffer starts out poisoned."""
    kernels, module = extract_kernels(source)
    source = ast.unparse(module)
    for pattern, replacement in _ON_THE_CPU:
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    namespace: dict[str, Any] = {
        "__name__": "fx_quant_generated",
        **{name: _Launcher(kernel) for name, kernel in kernels.items()},
        "empty_strided_cuda": _poisoned,
        "get_raw_stream": lambda device: None,
    }
    exec(compile(source, "<generated code>", "exec"), namespace)

    def call(args: list[Any]) -> Any:
        with replacing_scaled_mm(_library_gemm):
            return namespace["call"](args)

    return call


class _Launcher:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def run(self, *args: Any, stream: None) -> None:
        interpreter.launch(self._kernel, args)


def _poisoned(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    buffer = torch.empty_strided(size, stride, dtype=dtype)
    # NaN in every floating-point format.
    torch.empty(0, dtype=torch.uint8).set_(buffer.untyped_storage()).fill_(0xFF)
    return buffer


def _library_gemm(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    *options: Any,
    out: Tensor,
) -> Tensor:
    if x_scale.numel() == weight_scale.numel() == 1:
        x_scale, weight_scale = x_scale.expand(len(x), 1), weight_scale.expand(1, weight.shape[1])
    along = library.BLOCK if x_scale.shape[1] > 1 else 0
    across = 1 if weight_scale.shape[1] == weight.shape[1] else library.BLOCK
    tiles = None, (1, along), None, (across, along)
    return out.copy_(ops.scaled_mm(x, x_scale, weight.T, weight_scale.T, bias, out.dtype, True, *tiles))
