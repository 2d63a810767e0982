"""Handing a rewritten graph to Inductor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.dynamo import LocalSource
from fx_quant._base.torch_api.inductor import (
    CustomGraphPass,
    avoid_inductor_faults,
    compile_fx,
    config,
    inductor_settings,
)
from fx_quant._base.torch_api.tensors import FakeTensorMode
from fx_quant.graph.nodes import value
from fx_quant.graph.subgraphs import copy_graph, walk
from fx_quant.graph.weights import needs_gradients
from fx_quant.lowering.inlining import inline_concatenations
from fx_quant.lowering.registration import register_lowerings
from fx_quant.ops.table import is_product
from fx_quant.runtime import sources

Compiled = Callable[..., Any]
Compile = Callable[[GraphModule, Sequence[Any]], Compiled]

_CUSTOM_PASS = "post_grad_custom_post_pass"


def settings(mode: str | None, options: dict[str, Any] | None, flags: dict[str, bool]) -> dict[str, Any]:
    """Inductor's settings for one compile. `flags` are for our lowerings. Nothing here outlasts it."""
    patches = inductor_settings(mode, options)
    theirs = patches.get(_CUSTOM_PASS, getattr(config, _CUSTOM_PASS))
    return patches | {_CUSTOM_PASS: _LoweringOptions(flags, theirs)}


class _LoweringOptions(CustomGraphPass):
    """Carries our options to the lowerings, and puts them and our source in Inductor's cache keys."""

    def __init__(self, flags: dict[str, bool], users_pass: Any) -> None:
        self._flags = flags
        self._users_passes = users_pass if isinstance(users_pass, list | tuple) else [users_pass]
        self._users_passes = [each for each in self._users_passes if each is not None]

    def __call__(self, graph: Graph) -> None:
        for users_pass in self._users_passes:
            users_pass(graph)
        avoid_inductor_faults(graph)
        if any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
            inline_concatenations(graph)
        for node in graph.nodes:
            node.meta.update(self._flags)

    def uuid(self) -> Any:
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._users_passes]
        # A pass with no id turns the caches off, as it does in stock Inductor.
        ids = sources.cache_key(), *theirs
        return (*self._flags.items(), *ids) if all(ids) else None


def compile_graph(
    gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any], **options: Any
) -> Compiled:
    register_lowerings()
    if _has_quantized_gradients(gm):
        # Inductor holds a dead buffer until it has a use for it, which is often a whole layer later.
        # As pointwise work, the sum over a token's experts fuses with what follows, in both passes.
        patches = {"allow_buffer_reuse": False, "unroll_reductions_threshold": 17} | patches
    return compile_fx.compile_fx(gm, inputs, config_patches=patches, **options)  # type: ignore[return-value]


def _has_quantized_gradients(gm: GraphModule) -> bool:
    return any(is_product(n.target) and needs_gradients(n) for part in walk(gm) for n in part.graph.nodes)


class LateVariant:
    """A graph that is compiled after Dynamo has fixed its guards, and so must check its own."""

    def __init__(self, gm: GraphModule, compile: Compile) -> None:
        self._gm = gm
        self._compile = compile
        self._compiled: list[tuple[Callable[[Sequence[Any]], bool], Compiled]] = []

    def __call__(self, *args: Any) -> Any:
        compiled = self._find(args)
        if compiled is None:
            with dynamo.compile_lock:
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
        with dynamo.tracing_in(mode):
            compiled = self._compile(gm, fakes)
        dynamo.forget_real_tensors(mode)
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
