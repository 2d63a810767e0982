"""One generated Triton kernel, loaded without a driver."""

import ast
import functools
import hashlib
import linecache
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from typing import Any, cast

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_MARKER = re.compile(r"# fx_quant: (\w+) ?(\S*)")
# Inductor tunes its own kernels' block sizes on the GPU. Any power of two gives the same result.
_BLOCKS = {"XBLOCK": 32, "YBLOCK": 32, "ZBLOCK": 4, "R0_BLOCK": 256, "R1_BLOCK": 4}


@dataclass(frozen=True)
class Binary:
    """A kernel, compiled. Sizes are in bytes."""

    kind: str
    ptx: str = field(repr=False)
    registers: int
    spilled: int
    shared_memory: int


def extract_kernels(source: str) -> tuple[dict[str, "Kernel"], ast.Module]:
    """The kernels in Inductor's output, by name, and the rest of that module."""
    module = ast.parse(source)
    kernels, rest = {}, []
    shared: list[ast.stmt] = []
    for statement in module.body:
        call: Any = getattr(statement, "value", None)
        decorators = [ast.unparse(each) for each in getattr(statement, "decorator_list", [])]
        # Older versions of torch quote each kernel's own module; newer ones define it in place.
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "async_compile.triton":
            name, quoted = map(ast.literal_eval, call.args[:2])
            kernels[name] = Kernel(quoted, ast.parse(quoted).body)
        elif isinstance(statement, ast.FunctionDef) and len(decorators) > 1 and "triton.jit" in decorators:
            kernels[statement.name] = Kernel(source, [*shared, statement])
        elif "triton.jit" in decorators:
            shared.append(statement)
        elif "async_compile" not in ast.unparse(statement).partition("\n")[0]:
            rest.append(statement)
            if isinstance(statement, ast.Import | ast.ImportFrom) and "_cuda_" not in ast.unparse(statement):
                shared.append(statement)
    return kernels, ast.Module(rest, [])


class Kernel:
    def __init__(self, source: str, statements: list[ast.stmt]) -> None:
        self._module = ast.Module(statements, [])
        self._definition = [node for node in statements if isinstance(node, ast.FunctionDef)][-1]
        self._decorator = cast(Any, self._definition.decorator_list.pop(0))
        self.body = "\n".join(source.splitlines()[self._definition.lineno : self._definition.end_lineno])
        marker = _MARKER.search(self.body)
        self.is_ours = marker is not None
        self.kind = marker[1] if marker else self._decorator.func.attr.removeprefix("persistent_")
        self.variant = marker[2] if marker else ""

    @property
    def function(self) -> Any:
        return self._namespace[self._definition.name]

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """What Inductor passes to its launcher."""
        call = ast.Call(ast.Name("dict", ast.Load()), [], self._decorator.keywords)
        return eval(ast.unparse(call), self._namespace)

    @property
    def blocks(self) -> dict[str, int]:
        blocks = {name: size for name, size in _BLOCKS.items() if name in self.function.arg_names}
        return {"XBLOCK": 1024} if self.kind == "pointwise" and len(blocks) == 1 else blocks

    def compile(self, capability: int) -> Binary:
        meta = self.options["triton_meta"]
        source = ASTSource(
            self.function, meta["signature"], meta["constants"] | self.blocks, meta["configs"][0]
        )
        options = {name: self.options[name] for name in ("num_warps", "num_stages") if name in self.options}
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        return Binary(
            self.kind, compiled.asm["ptx"], int(usage["REG"]), int(usage["STACK"]), compiled.metadata.shared
        )

    @functools.cached_property
    def _namespace(self) -> dict[str, Any]:
        source = ast.unparse(self._module).replace("triton_helpers.set_driver_to_gpu()", "") + "\n"
        # Triton reads a function's source back, and finds it here.
        filename = f"fx_quant_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        namespace: dict[str, Any] = {"__name__": "fx_quant_kernel", "__file__": filename}
        exec(compile(source, filename, "exec"), namespace)
        return namespace
