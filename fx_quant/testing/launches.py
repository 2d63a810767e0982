"""The launches in a piece of Inductor's output, in order."""

import ast
import re
import textwrap
from dataclasses import dataclass, field

from fx_quant.testing.kernels import Kernel, extract_kernels

_LIBRARY_GEMMS = {"extern_kernels.fx_quant_scaled_mm": "cublaslt", "extern_kernels.fx_quant_linear": "cublas"}
_EXTERN_PREFIXES = ("extern_kernels.", "torch.ops.", "aten.")


@dataclass(frozen=True)
class Launch:
    """One launch. docs/testing.md lists the kinds and variants."""

    kind: str
    variant: str
    source: str = field(repr=False)
    _kernel: Kernel | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.kind} ({self.variant})" if self.variant else self.kind


def find_launches(source: str) -> list[Launch]:
    kernels, module = extract_kernels(source)
    launches = []
    for call in sorted(_calls(module), key=lambda call: (call.lineno, call.col_offset)):
        name = ast.unparse(call.func)
        if kernel := kernels.get(name.removesuffix(".run")):
            launches.append(Launch(kernel.kind, kernel.variant, _tidy(kernel.body), kernel))
        elif name in _LIBRARY_GEMMS:
            launches.append(Launch("scaled_mm", _LIBRARY_GEMMS[name], ast.unparse(call)))
        elif name.startswith(_EXTERN_PREFIXES) or name.endswith(".copy_"):
            op = name.removesuffix(".default").rpartition(".")[2]
            launches.append(Launch("extern", "attention" if "attention" in op else op, ast.unparse(call)))
    return launches


def _calls(module: ast.Module) -> list[ast.Call]:
    return [node for node in ast.walk(module) if isinstance(node, ast.Call)]


def _tidy(body: str) -> str:
    """Drop what depends on the rest of the graph: the numbers that Inductor gave to its variables."""
    body = "\n".join(line.rstrip() for line in textwrap.dedent(body).splitlines() if line.strip())
    for prefix in ("tmp", "in_ptr", "out_ptr", "ks"):
        numbers: dict[str, int] = {}
        pattern = rf"\b{prefix}\d+\b"
        body = re.sub(pattern, lambda name: f"{prefix}{numbers.setdefault(name[0], len(numbers))}", body)  # noqa: B023
    return body
