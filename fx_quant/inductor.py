"""Handing a rewritten graph to Inductor."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from fx_quant import lowering, ops, passes, torch_compat
from fx_quant.passes.merge import Gemm
from fx_quant.passes.nodes import value
from fx_quant.passes.subgraphs import copy_graph, walk

Compiled = Callable[..., Any]
Compile = Callable[[GraphModule, Sequence[Any]], Compiled]

_CUSTOM_PASS = "post_grad_custom_post_pass"


def settings(mode: str | None, options: dict[str, Any] | None, *, templates_only: bool) -> dict[str, Any]:
    """Inductor's settings for one compile. Nothing here outlasts it."""
    patches = torch_compat.inductor_settings(mode, options)
    theirs = patches.get(_CUSTOM_PASS, getattr(torch._inductor.config, _CUSTOM_PASS))
    return patches | {_CUSTOM_PASS: _LoweringOptions(templates_only, theirs)}


class _LoweringOptions(CustomGraphPass):
    """Carries our options to the lowerings, and puts them and our source in Inductor's cache keys."""

    def __init__(self, templates_only: bool, users_pass: Any) -> None:
        self._templates_only = templates_only
        self._users_passes = users_pass if isinstance(users_pass, list | tuple) else [users_pass]
        self._users_passes = [each for each in self._users_passes if each is not None]

    def __call__(self, graph: Graph) -> None:
        for users_pass in self._users_passes:
            users_pass(graph)
        torch_compat.avoid_inductor_faults(graph)
        for node in graph.nodes:
            node.meta[lowering.TEMPLATES_ONLY] = self._templates_only

    def uuid(self) -> Any:
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._users_passes]
        # A pass with no id turns the caches off, as it does in stock Inductor.
        return (source_hash(), self._templates_only, *theirs) if all(theirs) else None


@functools.cache
def source_hash() -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in source_files())).hexdigest()


def source_files() -> list[Path]:
    """Every file that the generated code may depend on. In a checkout, two of the folders lie outside."""
    folders = [Path(__file__).parent, *map(Path, (*passes.__path__, *lowering.__path__))]
    found = [file for folder in folders for suffix in ("py", "jinja") for file in folder.rglob(f"*.{suffix}")]
    return sorted({file.resolve() for file in found})


def compile_graph(
    gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any], **options: Any
) -> Compiled:
    lowering.register()
    if _has_quantized_gradients(gm):
        # Inductor holds a dead buffer until it has a use for it, which is often a whole layer later.
        patches = {"allow_buffer_reuse": False} | patches
    return compile_fx.compile_fx(gm, inputs, config_patches=patches, **options)  # type: ignore[return-value]


def _has_quantized_gradients(gm: GraphModule) -> bool:
    products = [
        n for part in walk(gm) for n in part.graph.find_nodes(op="call_function", target=ops.scaled_mm)
    ]
    return any(Gemm.of(product).x is not None for product in products)


class LateVariant:
    """A graph that is compiled after Dynamo has fixed its guards, and so must check its own."""

    def __init__(self, gm: GraphModule, compile: Compile) -> None:
        self._gm = gm
        self._compile = compile
        self._compiled: list[tuple[Callable[[Sequence[Any]], bool], Compiled]] = []

    def __call__(self, *args: Any) -> Any:
        compiled = self._find(args)
        if compiled is None:
            with torch._dynamo.convert_frame.compile_lock:
                compiled = self._find(args) or self._add(args)
        return compiled(*args)

    def _find(self, args: Sequence[Any]) -> Compiled | None:
        return next((compiled for fits, compiled in self._compiled if fits(args)), None)

    def _add(self, args: Sequence[Any]) -> Compiled:
        shapes = ShapeEnv()
        mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
        gm = copy_graph(self._gm)
        pairs = zip(gm.graph.find_nodes(op="placeholder"), args, strict=True)
        fakes = [_fake(arg, value(node), f"t{i}", mode, shapes) for i, (node, arg) in enumerate(pairs)]
        with tracing(TracingContext(mode)):
            compiled = self._compile(gm, fakes)
        symbolic = [fake if isinstance(fake, Tensor | torch.SymInt) else None for fake in fakes]
        guards: Any = compile(shapes.produce_guards_expression(symbolic) or "True", "<guards>", "eval")  # type: ignore[arg-type]
        self._compiled.append((functools.partial(shapes.evaluate_guards_expression, guards), compiled))
        return compiled


def _fake(arg: Any, traced: Any, name: str, mode: FakeTensorMode, shapes: ShapeEnv) -> Any:
    """A stand-in for `arg` that is symbolic wherever Dynamo's was."""
    source = LocalSource(name)
    if isinstance(traced, torch.SymInt):
        symbol = shapes.create_symbol(arg, source, DimDynamic.DUCK, positive=None if arg < 0 else True)
        return shapes.create_symintnode(symbol, hint=arg, source=source)
    if not isinstance(arg, Tensor):
        return arg
    sizes = [DimDynamic.STATIC if isinstance(size, int) else DimDynamic.DUCK for size in traced.shape]
    return mode.from_tensor(arg, source=source, symbolic_context=StatelessSymbolicContext(sizes))
