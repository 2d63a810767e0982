"""The launches in a piece of Inductor's output, in order."""

import ast
import builtins
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from fx_quant.testing.kernels import Kernel, extract_kernels

_LIBRARY_GEMMS = {"extern_kernels.fx_quant_scaled_mm": "cublaslt", "extern_kernels.fx_quant_linear": "cublas"}
_EXTERN_PREFIXES = ("extern_kernels.", "torch.ops.", "aten.", "inductor_ops.", "_quantized.")
_EXTERN_METHODS = (".copy_", ".zero_", ".clone")
# The calls that launch nothing. Any other that we cannot name might be a kernel, so it is an error.
_BOOKKEEPING = re.compile(
    r"""
    assert_\w+ | empty_strided\w* | reinterpret_tensor | alloc_from_pool | copy_if_misaligned
    | set_scratch_allocator | get_raw_stream | device | torch\.(device | Event | _?sym_\w+ | cuda\.[\w.]+)
    | math\.\w+ | self\.partitions\[\d+\] | [\w.]*TensorDescriptor\.from_tensor
    | .+\.(clear | append | size | stride | storage_offset | item | unsqueeze | record | synchronize)
    """,
    re.VERBOSE,
)
# Inductor's output defines these too, but a call of the model does not reach them.
_UNREACHED = {"__init__", "recursively_apply_fns", "get_args", "benchmark_compiled_module"}


@dataclass(frozen=True)
class Launch:
    """One launch. docs/testing.md lists the kinds and variants."""

    kind: str
    variant: str
    source: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.kind} ({self.variant})" if self.variant else self.kind


def find_launches(source: str) -> Iterator[tuple[Launch, Kernel | None]]:
    """Each launch, with its kernel if that is Triton's."""
    kernels, module = extract_kernels(source)
    functions = [n for n in ast.walk(module) if isinstance(n, ast.FunctionDef) and n.name not in _UNREACHED]
    defined = {function.name for function in functions} | vars(builtins).keys()
    calls = {node for function in functions for node in ast.walk(function) if isinstance(node, ast.Call)}
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset, call.end_col_offset)):
        name, text = ast.unparse(call.func), ast.unparse(call)
        if kernel := kernels.get(name.removesuffix(".run")):
            yield Launch(kernel.kind, kernel.variant, kernel.body), kernel
        elif name in _LIBRARY_GEMMS:
            yield Launch("scaled_mm", _LIBRARY_GEMMS[name], text), None
        elif name.startswith(_EXTERN_PREFIXES) or name.endswith(_EXTERN_METHODS):
            op = name.removesuffix(".default").rpartition(".")[2]
            yield Launch("extern", "attention" if "attention" in op else op, text), None
        elif name not in defined and not _BOOKKEEPING.fullmatch(name):
            raise NotImplementedError(f"fx_quant.testing cannot tell what this call launches: {text}")
