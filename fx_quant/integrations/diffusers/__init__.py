"""Hugging Face's diffusers and its group offloading. Its other kinds of offloading are accelerate's."""

import contextlib
import copy
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fx_quant._base.torch_api import dynamo
from fx_quant.deploy import pretrained
from fx_quant.integrations.frames import frame_for
from fx_quant.model import extensions
from fx_quant.model.libraries import Library, Offloader, Table
from fx_quant.model.storage import storages_of

_REGISTRY, _GROUP_HOOK = "_diffusers_hook", "group_offloading"


class Diffusers(Library):
    packages = ("diffusers",)

    def after_compress(self, module: nn.Module) -> None:
        if _is_model(type(module)) and pretrained.is_compressed(module):
            extensions.extend(module, model_members)

    def after_compile(self, module: nn.Module) -> None:
        """Its caches, and its skipping of layers, look a block up by its exact class."""
        from diffusers.hooks._helpers import TransformerBlockRegistry as known

        with contextlib.suppress(ValueError):
            known.register(type(module), copy.copy(known.get(extensions.plain_class(module))))

    def is_whole_model(self, module: nn.Module) -> bool:
        return _is_model(type(module))

    def saves_without_scales(self, module: nn.Module) -> bool:
        return _is_model(type(module))

    def settings(self, model: Any) -> dict[str, Table]:
        return {"config.json": json.loads(model.to_json_string())} if _is_model(type(model)) else {}

    def loader(self, model_class: type) -> Callable[..., tuple[Any, Any]]:
        from fx_quant.integrations.diffusers import loading

        if not _is_model(model_class) and model_class.__name__ != "AutoModel":
            raise TypeError(
                f"{model_class.__name__} is not a model class. For a pipeline, load its transformer with "
                "subfolder='transformer', and pass that to the pipeline's own from_pretrained."
            )
        return loading.load


class GroupOffloading(Offloader):
    attributes = (_REGISTRY,)

    def adopt(self, layer: nn.Module) -> None:
        _list_buffers(layer)
        if not _is_ours(inspect.unwrap(layer.forward, stop=_is_ours)):
            call = functools.partial(_call_hooked, layer, layer.forward)
            vars(layer)["forward"] = functools.update_wrapper(call, layer.forward)

    def hides_values(self, module: nn.Module) -> bool:
        hook = _group_hook(module)
        return hook is not None and bool(hook.group.offload_to_disk_path)


def model_members(plain: type[nn.Module]) -> dict[str, Any]:
    """What the class of a compressed model gains."""

    def assign(model: nn.Module, name: str, value: Any) -> None:
        plain.__setattr__(model, name, value)
        if name == "forward" and _REGISTRY in vars(model):  # Group offloading hooks the model itself last.
            for module in model.modules():
                _list_buffers(module)
                # Hooks in its loop make Dynamo skip the model's own forward, and so the layers that it calls.
                if storages_of(module):
                    GroupOffloading().adopt(module)

    # A pipeline passes on only the options that this signature names.
    @functools.wraps(plain.save_pretrained)  # type: ignore[attr-defined]
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not pretrained.is_compressed(model):  # A new instance of the same class.
            return plain.save_pretrained(model, *args, **kwargs)  # type: ignore[attr-defined]
        return pretrained.save_pretrained(model, *args, **kwargs)

    return {"__setattr__": assign, "save_pretrained": save_pretrained}


def _is_model(kind: type) -> bool:
    return any(each.__name__ == "ModelMixin" for each in kind.__mro__)


def _group_hook(module: nn.Module) -> Any:
    registry = getattr(module, _REGISTRY, None)
    return None if registry is None else registry.get_hook(_GROUP_HOOK)


def _list_buffers(module: nn.Module) -> None:
    """A group that keeps copies on the host offloads only its modules' parameters, and what it lists."""
    hook = _group_hook(module)
    if hook is None or not getattr(hook.group, "keep_cpu_copies", hook.group.stream is not None):
        return
    group = hook.group
    if any(map(pretrained.is_compressed, group.modules)):
        members = nn.ModuleList(group.modules)
        # It also looks at its first parameter to see whether it is loaded, and a layer may have none.
        group.parameters = [*group.parameters, *members.parameters(), *members.buffers()]
        group.modules = []


def _is_ours(forward: object) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _call_hooked


@dynamo.never_compile_alone
def _call_hooked(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and not _is_offloaded(layer):
        return forward(*args, **kwargs)
    args, kwargs = _load(layer, args, kwargs)
    try:
        return frame_for(layer)(forward, *args, **kwargs)
    finally:
        _unload(layer)


def _is_offloaded(layer: nn.Module) -> bool:
    return any(_group_hook(each) is not None for each in (layer, *storages_of(layer).values()))


@torch.compiler.disable
def _load(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    """Under a layer whose type diffusers does not know, the hook is on the Storage, which nothing calls."""
    for storage in storages_of(layer).values():
        if hook := _group_hook(storage):
            args, kwargs = hook.pre_forward(storage, *args, **kwargs)
    return args, kwargs


@torch.compiler.disable
def _unload(layer: nn.Module) -> None:
    for storage in storages_of(layer).values():
        if hook := _group_hook(storage):
            hook.post_forward(storage, None)
