"""The attention function that a model calls in a step of many requests."""

import contextlib
import inspect
import operator
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from fx_quant import ops
from fx_quant.integrations.transformers import private
from fx_quant.model.extensions import plain_class
from fx_quant.numerics import kv_cache

ARGUMENT = "fx_quant_pages"  # Models hand on any further keyword argument to their attention function.
_SUFFIX = "+fx_quant_pages"
_switching = threading.RLock()


@dataclass
class LayerPages:
    """One layer's part of the cache, as [pages, heads, slots, width], and where a step finds its pages."""

    window: int
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    centre: Tensor | None = None
    starts: Any = None  # For each request, as `paged_attention` takes them.
    written: Any = None  # For each token, the page that it goes to.


@dataclass
class PagedStep:
    layers: list[LayerPages]
    slots: Tensor  # For each token, its place in its page.
    singles: Tensor
    chunks: Tensor
    pages: Tensor

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, options: Any) -> Tensor:
        layer = self.layers[module.layer_idx]
        # A value's NaN would reach earlier queries, whose pages others may share. So its key takes it.
        spoilt = 0 * value if key.shape == value.shape else (0 * value).sum(3, keepdim=True)
        key, value = key + spoilt, value.nan_to_num(0.0, 0.0, 0.0)
        for new, centre, cache, scales in (
            (key, layer.centre, layer.keys, layer.key_scales),
            (value, None, layer.values, layer.value_scales),
        ):
            for each in (cache,) if scales is None else (cache, scales):
                operator.index(each.stride(0))  # As a symbol, it would hide the pages' alignment.
            if scales is not None:
                new, new_scales = kv_cache.encode(new, centre)
                scales[layer.written, :, self.slots] = new_scales[0].transpose(0, 1)
            cache[layer.written, :, self.slots] = new[0].transpose(0, 1).to(cache.dtype)
        stored = layer.keys, layer.key_scales, layer.centre, layer.values, layer.value_scales
        places = self.singles, self.chunks, layer.starts, self.pages, layer.window
        return ops.paged_attention(query.to(value.dtype), *stored, *places, *formula(module, query, options))


def formula(module: Any, query: Tensor, options: dict[str, Any]) -> tuple[float, Tensor | None, float]:
    """The scale, the sinks and the cap."""
    scale = options.get("scaling")
    # Older versions' "sdpa" leaves out the cap, and so then does the model's own `generate()`.
    cap = None if _own_name(module) == "sdpa" else options.get("softcap")
    return query.shape[3] ** -0.5 if scale is None else scale, options.get("s_aux"), float(cap or 0)


@contextlib.contextmanager
def switched_on(model: nn.Module) -> Iterator[None]:
    """Only around a call, so that the model can be used and saved between steps."""
    found = (vars(each).get("config") for each in model.modules() if "layer_idx" in vars(each))
    with _switching, contextlib.ExitStack() as undo:
        for config in {id(each): each for each in found if each is not None}.values():
            name = private.attention_in(config)
            AttentionInterface.register(f"{name}{_SUFFIX}", _attention)
            if name in AttentionMaskInterface():
                AttentionMaskInterface.register(f"{name}{_SUFFIX}", AttentionMaskInterface()[name])
            undo.callback(vars(config).update, _attn_implementation_internal=name)
            vars(config)["_attn_implementation_internal"] = f"{name}{_SUFFIX}"
        yield


def own_function(module: Any) -> Any:
    """The attention function that the model was loaded with."""
    eager = getattr(inspect.getmodule(plain_class(module)), "eager_attention_forward", None)
    return AttentionInterface().get(_own_name(module), eager)


def _own_name(module: Any) -> str:
    return private.attention_in(module.config).removesuffix(_SUFFIX).removeprefix("paged|")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **options: Any
) -> tuple[Tensor, Any]:
    if (step := options.pop(ARGUMENT, None)) is None:  # Another thread is calling the model.
        return own_function(module)(module, query, key, value, attention_mask, *args, **options)
    return step.attend(module, query, key, value, attention_mask, options), None
