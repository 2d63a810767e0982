"""Where Dynamo starts on a layer whose weights an offloading hook has just loaded."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from fx_quant._base.torch_api import dynamo
from fx_quant.model.storage import storages_of


@torch.compiler.disable
def frame_for(layer: nn.Module) -> Callable[..., Any]:
    """A function `(forward, *args, **kwargs)` that calls `forward`.

    Each kind of layer has its own. A library's wrapper is one function for all layers, so it would soon
    reach Dynamo's recompile limit, and the remaining layers would not be quantized.
    """
    return _frame((type(layer), *(storage.packing for storage in storages_of(layer).values())))


def keep_compiling(layer: nn.Module) -> None:
    """Let the layer be compiled even where its caller is not, for Dynamo never starts in torch's modules."""
    if getattr(layer.forward, "func", None) is not _call:
        call = functools.partial(_call, layer, layer.forward)
        vars(layer)["forward"] = functools.update_wrapper(call, layer.forward)


@dynamo.never_compile_alone
def _call(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    return frame_for(layer)(forward, *args, **kwargs)


@functools.cache
def _frame(kind: Hashable) -> Callable[..., Any]:
    def offloaded_layer(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    dynamo.isolate(offloaded_layer)
    return functools.partial(dynamo.call_past_outer_limits, offloaded_layer)
