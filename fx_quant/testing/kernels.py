"""One generated Triton kernel, loaded without a driver."""

import ast
import functools
import hashlib
import linecache
import math
import re
import subprocess
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_MARKER = re.compile(r"# fx_quant: (\w+) ?(\S*)")
# Inductor tunes its own kernels' block sizes on the GPU. Any power of two gives the same result.
_BLOCKS = {"XBLOCK": 32, "YBLOCK": 32, "ZBLOCK": 4, "R0_BLOCK": 256, "R1_BLOCK": 4}
_LAUNCHERS = "triton_heuristics."
_COMPILER_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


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
    kernels, rest = {}, []
    for statement in ast.parse(source).body:
        call: Any = getattr(statement, "value", None)
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "async_compile.triton":
            (variable,) = cast(ast.Assign, statement).targets
            kernels[ast.unparse(variable)] = _parse_kernel(ast.literal_eval(call.args[1]))
        elif "async_compile" not in ast.unparse(statement).partition("\n")[0]:
            rest.append(statement)
    return kernels, ast.Module(rest, [])


def _parse_kernel(source: str) -> "Kernel":
    module = ast.parse(source)
    for definition in (node for node in module.body if isinstance(node, ast.FunctionDef)):
        # The module's other functions are the kernel's helpers.
        if definition.decorator_list and ast.unparse(definition.decorator_list[0]).startswith(_LAUNCHERS):
            launcher = cast(ast.Call, definition.decorator_list.pop(0))
            is_users = ast.unparse(launcher.func) == f"{_LAUNCHERS}user_autotune"
            return (UserKernel if is_users else Kernel)(source, module, definition, launcher)
    raise NotImplementedError(f"fx_quant.testing finds no kernel in this output of Inductor:\n{source}")


class Kernel:
    """A kernel that Inductor wrote, or rendered from a template."""

    def __init__(
        self, source: str, module: ast.Module, definition: ast.FunctionDef, launcher: ast.Call
    ) -> None:
        self._module, self._definition, self._launcher = module, definition, launcher
        self.body = _renumbered(_tidy(source.splitlines()[definition.lineno : definition.end_lineno]))
        marker = _MARKER.search(self.body)
        self.is_in_snapshots = marker is not None
        heuristic = ast.unparse(launcher.func).removeprefix(_LAUNCHERS)
        self.kind = marker[1] if marker else heuristic.removeprefix("persistent_")
        self.variant = marker[2] if marker else ""

    @property
    def function(self) -> Any:
        return self._namespace[self._definition.name]

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """What Inductor passes to its launcher."""
        call = ast.Call(ast.Name("dict", ast.Load()), [], self._launcher.keywords)
        return eval(ast.unparse(call), self._namespace)

    @property
    def tuned(self) -> dict[str, Any]:
        """Values for the parameters that are tuned on the GPU."""
        blocks = {name: size for name, size in _BLOCKS.items() if name in self.function.arg_names}
        return {"XBLOCK": 1024} if self.kind == "pointwise" and len(blocks) == 1 else blocks

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {name: self.options[name] for name in _COMPILER_OPTIONS if name in self.options}

    def arguments(self, args: Sequence[Any]) -> dict[str, Any]:
        """The function's arguments by name, given those of its launcher."""
        return dict(zip(self.function.arg_names, args, strict=False)) | self.tuned

    def grid(self, args: Sequence[Any]) -> tuple[int, ...]:
        if self.options["inductor_meta"]["grid_type"] == "FixedGrid":
            return tuple(args[-3:])
        named = self.arguments(args)
        axes = [axis for axis in "xyz" if f"{axis}numel" in named]
        return tuple(triton.cdiv(named[f"{a}numel"], named.get(f"{a.upper()}BLOCK", 1)) for a in axes)

    def compile(self, capability: int) -> Binary:
        meta = self.options["triton_meta"]
        source = ASTSource(
            self.function, meta["signature"], meta["constants"] | self.tuned, meta["configs"][0]
        )
        target = GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target=target, options=self.compiler_options)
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


class UserKernel(Kernel):
    """A `triton.jit` function that the model launches. If it is autotuned, its first config is used."""

    def __init__(
        self, source: str, module: ast.Module, definition: ast.FunctionDef, launcher: ast.Call
    ) -> None:
        super().__init__(source, module, definition, launcher)
        self.kind, self.variant, self.is_in_snapshots = "user", definition.name, True
        # Inductor puts the helpers and the globals that the kernel reads after it.
        self.body = _tidy(source.splitlines()[definition.lineno - 1 :])

    @property
    def tuned(self) -> dict[str, Any]:
        given, parameters = self.options["triton_meta"]["constants"], self.function.params
        defaults = {each.name: each.default for each in parameters if each.is_constexpr and each.has_default}
        values = defaults | self._config
        return {name: values[name] for name in self.function.arg_names if name in values.keys() - given}

    @property
    def compiler_options(self) -> dict[str, Any]:
        chosen = {name: self._config[name] for name in _COMPILER_OPTIONS if name in self._config}
        return self.options["triton_meta"].get("backend_options", {}) | chosen

    def arguments(self, args: Sequence[Any]) -> dict[str, Any]:
        meta = self.options["triton_meta"]
        passed = [p.name for p in self.function.params if not p.is_constexpr and p.name in meta["signature"]]
        named = dict(zip(passed, args, strict=False))
        # The launcher is given a placeholder for None.
        constants = {
            name: value for name, value in meta["constants"].items() if value is None or name not in named
        }
        return named | constants | self.tuned

    def grid(self, args: Sequence[Any]) -> tuple[int, ...]:
        meta = self.options["inductor_meta"]
        if meta["grid_type"] != "PrecomputedGrid":
            return super().grid(args)
        sizes = dict(zip(reversed(meta["extra_launcher_args"]), reversed(args), strict=False))
        formulas = next(
            each["python"] for each in meta["precomputed_grids"] if each["config"] == self._config
        )
        return tuple(eval(str(formula), {"math": math, **sizes}) for formula in formulas)

    @property
    def _config(self) -> dict[str, Any]:
        return next(iter(self.options["configs"]), {})


def _tidy(lines: list[str]) -> str:
    return textwrap.dedent("\n".join(line.rstrip() for line in lines if line.strip()))


def _renumbered(body: str) -> str:
    """Drop what depends on the rest of the graph: the numbers that Inductor gave to its variables."""
    numbers: dict[str, dict[str, int]] = defaultdict(dict)

    def renumber(name: re.Match[str]) -> str:
        seen = numbers[name[1]]
        return f"{name[1]}{seen.setdefault(name[0], len(seen))}"

    return re.sub(r"\b(tmp|in_ptr|out_ptr|ks)\d+\b", renumber, body)
