"""A thin layer over Inductor's `TritonTemplate`.

It adds what our templates need: they can import macros, take any Python object as a setting, write to
their output directly, and inline the pointwise work that produces an input.
"""

import contextlib
import contextvars
import copy
import functools
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jinja2
import sympy
import torch

from fx_quant._base.gpus import Gpu, gpu_of
from fx_quant._base.torch_api.inductor import (
    FloorDiv,
    ModularIndexing,
    OrderedSet,
    SymbolicGridFn,
    TritonTemplate,
    TritonTemplateKernel,
    V,
    WrapperHandler,
    ir,
    lowering,
    provide_tma_scratch,
    triton_type,
    wait_for_compilers,
)
from fx_quant.lowering import nibbles
from fx_quant.lowering.inlining import Input, Joined

environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
environment.globals["nibbles"] = nibbles
environment.filters["triton_type"] = triton_type

# Keys in each node's metadata: no library kernel may be used; a kernel may start before the last has ended.
TEMPLATES_ONLY, DEPENDENT_LAUNCH = "fx_quant_templates_only", "fx_quant_dependent_launch"
# Such a kernel reads and writes nothing before this, which waits for the last one and lets the next start.
_HANDSHAKE = "griddepcontrol.wait; griddepcontrol.launch_dependents;"

_ROW, _COLUMN = sympy.symbols("row column", integer=True, nonnegative=True)
_launches: contextvars.ContextVar[Any] = contextvars.ContextVar("launches", default=1)


def choice(
    name: str,
    settings: Mapping[str, Any],
    inputs: Mapping[str, ir.IRNode],
    layout: ir.Layout,
    *,
    programs: sympy.Expr,
    warps: int,
    stages: int = 1,
    also_writes: Mapping[str, Any] = MappingProxyType({}),
    may_start_early: bool = True,
) -> Any:
    """One way to compute `layout`: ``templates/<name>.py.jinja`` with these settings."""
    template: Any = copy.copy(_template(name))
    target, inputs = gpu(layout.device), {**inputs, **also_writes}
    is_wanted = may_start_early and V.graph.current_node.meta.get(DEPENDENT_LAUNCH, False)
    starts_early = is_wanted and target.capability >= 90
    common = {"inputs": list(inputs), "has_fp8": target.has_fp8, "starts_early": starts_early}
    common["capability"] = target.capability
    template.kernel_type = functools.partial(_Kernel, {**settings, **common})
    return template.generate(
        tuple(inputs.values()),
        layout,
        num_stages=stages,
        num_warps=warps,
        call_sizes=[sympy.sympify(programs) * _launches.get()],
        mutated_inputs=list(also_writes.values()) or None,
    )


def run(name: str, settings: Mapping[str, Any], inputs: Mapping[str, Any], layout: Any, **launch: Any) -> Any:
    """Run a `choice` without autotuning. It must store its result through `output()`."""
    result = choice(name, settings, inputs, layout, **launch).output_node()
    forbid_epilogue(result)
    return result


@contextlib.contextmanager
def launching_if(condition: sympy.Expr) -> Iterator[None]:
    """`condition` is 0 or 1 at run time. The kernels that are made here have no programs if it is 0."""
    token = _launches.set(condition)
    try:
        yield
    finally:
        _launches.reset(token)


def allocate(layout: ir.Layout) -> ir.TensorBox:
    return lowering.empty_strided(layout.size, None, dtype=layout.dtype, device=layout.device)


def gpu(device: torch.device) -> Gpu:
    found = gpu_of(device)
    if found is None:
        raise RuntimeError(f"The fx_quant ops have no kernels for {device}, which is not an NVIDIA GPU.")
    return found


def contiguous(tensor: ir.TensorBox) -> Any:
    realize = ir.ExternKernel.realize_input
    return realize(ir.ExternKernel.require_contiguous(realize(tensor)))


def forbid_epilogue(result: ir.TensorBox) -> None:
    """For a kernel that writes through `output()`, where Inductor has no place to put fused work."""
    V.graph.no_fuse_buffer_names.add(result.get_name())


@functools.cache
def _template(name: str) -> TritonTemplate:
    grid = SymbolicGridFn(lambda programs, meta: (programs, 1, 1))
    source = (Path(__file__).parent / "templates" / f"{name}.py.jinja").read_text()
    if "def_kernel" not in source:  # It is only the kernel's body.
        source = (
            "{{ def_kernel(*inputs) }}\n{% filter indent(4, first=true) %}\n" + source + "{% endfilter %}"
        )
    template = TritonTemplate(f"fx_quant_{name}", grid, "")
    template.template = environment.from_string(source)
    return template


class _Kernel(TritonTemplateKernel):
    def __init__(self, settings: Mapping[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self._settings = settings
        self._reads = itertools.count()

    def render(self, template: Any, kwargs: dict[str, Any], *args: Any, **options: Any) -> Any:
        helpers: dict[str, Callable[..., Any]] = {
            "expression": self.expression,
            "output": self._output,
            "read": self._read,
        }
        return super().render(template, {**kwargs, **self._settings, **helpers}, *args, **options)

    def def_kernel(self, *names: str, while_waiting: str = "") -> str:
        """With programmatic dependent launch, `while_waiting` overlaps the kernel before."""
        header: str = super().def_kernel(*names)
        if not self._settings["starts_early"]:
            return header
        asm = f'tl.inline_asm_elementwise("{_HANDSHAKE}", "=r", [], tl.int32, False, 1)'
        return "\n    ".join([header, *while_waiting.splitlines(), asm])

    def set_subgraph_body(self, body_name: str) -> Any:
        """Each epilogue defines its own indices. Inductor would define them in the first one alone."""
        for entry in self.range_tree_nodes.values():
            entry.cache_clear()
        return super().set_subgraph_body(body_name)

    def call_kernel(self, *args: Any, **kwargs: Any) -> Any:
        wait_for_compilers()
        if self._settings.get("uses_tma"):
            provide_tma_scratch()
        return super().call_kernel(*args, **kwargs)

    def jit_lines(self) -> str:
        lines = super().jit_lines()
        if self._settings["starts_early"]:
            lines = lines.replace("triton_meta={", "triton_meta={'launch_pdl': True, ", 1)
        # Triton refuses even a pointer to FP8 on a GPU that has none, so there kernels see bytes.
        return lines if self._settings["has_fp8"] else re.sub(r"'\*fp8\w+'", "'*u8'", lines)

    def triton_tensor_ndim(self) -> int:
        """Inlined constants get this rank, which must be that of the template's `column`."""
        return self._settings.get("column_rank") or super().triton_tensor_ndim()

    def expression(self, size: sympy.Expr) -> str:
        """A size as Triton code. Its symbols become arguments of the kernel."""
        return self.kexpr(self.rename_indexing(sympy.sympify(size)))

    def _output(self) -> str | None:
        """The pointer to the template's own output, or None if only its other outputs are used."""
        name = self.output_node.get_name()
        return None if name in V.graph.removed_buffers else self.args.output(name)

    def _read(
        self, variable: str, operand: Input | Joined, mask: str | None, span: range | None = None
    ) -> str:
        """Code that sets `variable`, in fp32, to the operand's elements at `row` and `column`.

        `span` holds the columns, if they are known. Parts that lie outside it are then not read.
        """
        if isinstance(operand, Input):
            return self._read_part(variable, operand, mask, 0)
        span = span or range(sys.maxsize)
        lines: list[str] = []
        parts = zip(operand.parts, operand.activations, itertools.pairwise(operand.edges), strict=True)
        for part, kind, (start, end) in parts:
            if start <= span.start and span.stop <= end:
                return self._read_part(variable, part, None, start) + _activation(variable, kind)
            if start < span.stop and span.start < end:
                before = variable if lines else 0.0
                lines.append(f"in_part = (column >= {start}) & (column < {end})")
                lines.append(self._read_part("part", part, "in_part", start) + _activation("part", kind))
                lines.append(f"{variable} = tl.where(in_part, part, {before})")
        return "\n".join(lines)

    def _read_part(self, variable: str, operand: Input, mask: str | None, start: int) -> str:
        *leading, width = operand.size
        position = [_axis_index(leading, axis) for axis in range(len(leading))]
        ranges = {_ROW: math.prod(leading, start=sympy.S.One), _COLUMN: width}
        with self.create_subgraph_body(f"<READ_{next(self._reads)}>"):
            with V.set_ops_handler(_MaskedLoads(self, ranges, mask)):
                element = operand.load([*position, _COLUMN])
            self.codegen_body()
            self.cse.invalidate(OrderedSet())
            code = (
                f"{self.body.getvalue()}{variable} = tl.broadcast_to({element}.to(tl.float32), column.shape)"
            )
        # The part's indices count from its own first column.
        return f"whole = column\ncolumn = whole - {start}\n{code}\ncolumn = whole" if start else code


def _activation(variable: str, kind: str | None) -> str:
    macros: Any = environment.get_template("activations.py.jinja").module
    return f"\n{macros.activate(variable, kind)}" if kind else ""


def _axis_index(sizes: Sequence[sympy.Expr], axis: int) -> sympy.Expr:
    inner = math.prod(sizes[axis + 1 :], start=sympy.S.One)
    return FloorDiv(_ROW, inner) if axis == 0 else ModularIndexing(_ROW, inner, sizes[axis])


class _MaskedLoads(WrapperHandler):
    def __init__(self, kernel: _Kernel, ranges: dict[sympy.Symbol, sympy.Expr], mask: str | None) -> None:
        super().__init__(V.ops)
        self._kernel, self._ranges, self._masks = kernel, ranges, [mask] if mask else []
        self._conditions: list[str] = []  # Of the parts of concatenations that are being read.

    def index_expr(self, index: sympy.Expr, dtype: torch.dtype) -> Any:
        line = f"({self._kernel.expression(index)} + 0 * column).to({triton_type(dtype)})"
        return self._kernel.cse.generate(self._kernel.compute, line, dtype=dtype, shape=("CHUNK",))

    def masked(self, condition: Any, body: Callable[[], Any], other: float) -> Any:
        self._conditions.append(str(condition))
        found = body().value
        self._conditions.pop()
        return self.where(condition, found, self.constant(other, found.dtype))

    def load(self, name: str, index: sympy.Expr) -> Any:
        index = V.graph.sizevars.simplify_with_ranges(index, self._ranges)
        is_vector = _COLUMN in index.free_symbols or bool(self._conditions)
        masks = " & ".join(self._masks + self._conditions)
        mask = f", {masks}, other=0.0" if masks and is_vector else ""
        line = self._kernel.args.input(name)
        if not V.graph.is_unspec_arg(name):  # Inductor passes a scalar on the CPU by value.
            spread = " + 0 * column" if self._conditions else ""
            line = f"tl.load({line} + ({self._kernel.expression(index)}){spread}{mask})"
        dtype = V.graph.get_dtype(name)
        if dtype in (torch.float16, torch.bfloat16):
            line, dtype = f"{line}.to(tl.float32)", torch.float32
        shape = ("CHUNK",) if is_vector else ()
        return self._kernel.cse.generate(self._kernel.compute, line, dtype=dtype, shape=shape)
