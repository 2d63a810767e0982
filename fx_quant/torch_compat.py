"""Torch's private API, where it is obscure or differs between the supported versions."""

import itertools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

_STATIC_INPUT = "_dynamo_static_input_type"
_isolated = itertools.count()

is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def try_to_mark(tensor: Tensor) -> bool:
    """Set the storage's copy-on-write mark. The clone is dropped, so a later write copies nothing."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def call_below_autograd(op: Callable[..., Any], *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def is_static_input(placeholder: Node) -> bool:
    """Whether Dynamo takes this input for a parameter or a buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get(_STATIC_INPUT))


def mark_static_input(placeholder: Node) -> None:
    """Tell CUDA graphs to read this input where it lies, instead of copying it on every replay."""
    placeholder.meta["tensor_dict"] = {_STATIC_INPUT: "unguarded"}
    placeholder._dynamo_source = None  # type: ignore[attr-defined]


def copy_dynamo_metadata(original: GraphModule, copy: GraphModule) -> None:
    """Carry over what AOTAutograd needs to find static inputs and to guard on aliased ones."""
    copy.meta.update(original.meta)
    if hasattr(original, "_param_name_to_source"):
        copy._param_name_to_source = original._param_name_to_source
    placeholders = (gm.graph.find_nodes(op="placeholder") for gm in (original, copy))
    for old, new in zip(*placeholders, strict=True):
        new._dynamo_source = getattr(old, "_dynamo_source", None)


def isolate(function: Callable[..., Any]) -> None:
    """Give `function` its own recompile limit, and its own memory of which sizes have changed."""
    code = function.__code__
    function.__code__ = code.replace(co_name=f"{code.co_name}_{next(_isolated)}")


def frame_being_compiled() -> CodeType | None:
    context = torch._guards.TracingContext.try_get()
    return context.traced_code[0] if context and context.traced_code else None


def frames_being_traced() -> list[Any]:
    """Dynamo's stand-in for the frame that it is compiling, which is not on the Python stack yet."""
    translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return [translator] if translator else []


def is_last_allowed_compile(code: CodeType) -> bool:
    """Whether, after the compile in progress, Dynamo will refuse to compile `code` again."""
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(code)
    return len(entries) + 1 >= torch._dynamo.config.recompile_limit


def ends_in_graph_break(gm: GraphModule) -> bool:
    return getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", True)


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
