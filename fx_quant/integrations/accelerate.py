"""accelerate's offloading: `cpu_offload`, `disk_offload` and `dispatch_model`.

It hooks a Storage like any module, but nothing calls a Storage. So the layer's call does that hook's work.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant._base.torch_api import dynamo
from fx_quant.integrations.frames import frame_for, keep_compiling
from fx_quant.model.libraries import Offloader
from fx_quant.model.storage import Storage, storages_of

_HOOK, _UNHOOKED_FORWARD = "_hf_hook", "_old_forward"


class Accelerate(Offloader):
    attributes = _HOOK, _UNHOOKED_FORWARD

    def adopt(self, layer: nn.Module) -> None:
        offloaded = _offloaded(layer)
        for storage, hook in offloaded:
            if isinstance(hook.weights_map, dict):  # A map that the hook has made itself lacks the buffers.
                hook.weights_map = {
                    n: t.cpu() for n, t in storage.named_buffers() if not t.is_meta
                } | hook.weights_map
            _replace_tensors(storage, hook, load=False)  # They are weights, whatever `offload_buffers` says.
        if _HOOK in vars(layer) and _UNHOOKED_FORWARD in vars(layer):
            _take_over_call(layer, is_resident=not offloaded)
        elif _UNHOOKED_FORWARD in vars(layer):
            # Its hook is being removed, but callers that are compiled already still break their graphs here.
            keep_compiling(layer)
        elif offloaded and _HOOK not in vars(layer):
            from accelerate.hooks import AlignDevicesHook, add_hook_to_module

            # A layer with no bias gets no hook. This one moves its inputs, and brings us back here.
            add_hook_to_module(layer, AlignDevicesHook(offloaded[0][1].execution_device))

    def fetcher(self, storage: Storage) -> tuple[Callable[[str], Tensor], torch.device] | None:
        hook = _offloading(vars(storage).get(_HOOK))
        if hook is None:
            return None
        device = torch.empty(0, device=hook.execution_device).device  # With its index.
        return functools.partial(_read, hook), device


def _offloading(hook: object) -> Any:
    """The hook that offloads, if `hook` is one or holds one."""
    from accelerate.hooks import AlignDevicesHook, SequentialHook

    if isinstance(hook, SequentialHook):
        return next(filter(None, map(_offloading, hook.hooks)), None)
    return hook if isinstance(hook, AlignDevicesHook) and hook.offload else None


def _offloaded(layer: nn.Module) -> list[tuple[Storage, Any]]:
    storages = storages_of(layer).values()
    return [(storage, hook) for storage in storages if (hook := _offloading(vars(storage).get(_HOOK)))]


def _read(hook: Any, name: str) -> Tensor:
    return hook.weights_map[name].to(hook.execution_device)


def _replace_tensors(storage: Storage, hook: Any, *, load: bool) -> None:
    for name, tensor in dict(storage.named_buffers()).items():
        setattr(storage, name, _read(hook, name) if load else tensor.to("meta"))


def _take_over_call(layer: nn.Module, *, is_resident: bool) -> None:
    """Stand in for accelerate's wrapper, so that removing the layer's hook removes ours too."""
    unhooked, current = vars(layer)[_UNHOOKED_FORWARD], layer.forward
    # If another tool has wrapped it since, that wrapper has to stay.
    if isinstance(current, functools.partial) and _wraps(current, unhooked):
        original = current.args[1] if current.func is _call_hooked else current
        call = functools.partial(_call_hooked, layer, original, is_resident)
        vars(layer)["forward"] = functools.update_wrapper(call, unhooked)


def _wraps(wrapper: object, function: object) -> bool:
    return getattr(wrapper, "__wrapped__", None) is function


@dynamo.never_compile_alone
def _call_hooked(
    layer: nn.Module, original: Callable[..., Any], is_resident: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if is_resident and torch.compiler.is_compiling():  # Nothing to load, so the caller's graph can go on.
        return original(*args, **kwargs)
    args, kwargs = _load(layer, args, kwargs)
    try:
        with torch.no_grad() if vars(layer)[_HOOK].no_grad else contextlib.nullcontext():
            output = frame_for(layer)(vars(layer)[_UNHOOKED_FORWARD], *args, **kwargs)
    finally:
        _unload(layer)
    return _finish(layer, output)


@torch.compiler.disable
def _load(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    for storage, hook in _offloaded(layer):
        _replace_tensors(storage, hook, load=True)
    return vars(layer)[_HOOK].pre_forward(layer, *args, **kwargs)


@torch.compiler.disable
def _unload(layer: nn.Module) -> None:
    for storage, hook in _offloaded(layer):
        _replace_tensors(storage, hook, load=False)


@torch.compiler.disable
def _finish(layer: nn.Module, output: Any) -> Any:
    return vars(layer)[_HOOK].post_forward(layer, output)
