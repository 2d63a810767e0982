"""Layers of transformers' cache that hold their keys and values in 8 bits, and decode them when asked."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from fx_quant import ops
from fx_quant.numerics import kv_cache

PARTS = "key_codes", "value_codes", "key_scales", "value_scales"  # Each has a slot for every token.
ADDED = *PARTS, "centre", "real_dtype"
# An attribute of a cache: each of its layers is packed as soon as its block has seen the prompt.
PACKS = "_fx_quant_packs_layers"


class Coded:
    key_codes: Tensor
    value_codes: Tensor
    key_scales: Tensor
    value_scales: Tensor
    centre: Tensor
    real_dtype: torch.dtype

    @property
    def keys(self) -> Tensor:
        return ops.from_cache(self.key_codes, self.key_scales, self.centre, self.real_dtype)

    @property
    def values(self) -> Tensor:
        return ops.from_cache(self.value_codes, self.value_scales, None, self.real_dtype)


def can_encode(keys: Tensor, values: Tensor) -> bool:
    return (
        keys.dim() == 4
        and keys.shape[:3] == values.shape[:3]
        and not (keys.shape[3] % 2 or values.shape[3] % 2)
    )


def parts_of(keys: Tensor, values: Tensor, centre: Tensor) -> list[Tensor]:
    (key_codes, key_scales), (value_codes, value_scales) = (
        kv_cache.encode(keys, centre),
        kv_cache.encode(values),
    )
    return [key_codes, value_codes, key_scales, value_scales]


def encoded(keys: Tensor, values: Tensor) -> dict[str, Any]:
    """The attributes of a `Coded` layer."""
    centre = kv_cache.centre_of(keys)
    return dict(zip(ADDED, [*parts_of(keys, values, centre), centre, keys.dtype], strict=True))


def decoded(layer: Any, parts: Sequence[Tensor]) -> list[Tensor]:
    """The keys and values that some slots of a layer's parts stand for."""
    if not isinstance(layer, Coded):
        return list(parts)
    pairs = zip(parts[:2], parts[2:], (layer.centre, None), strict=True)
    return [ops.from_cache(*each, layer.real_dtype) for each in pairs]


def pack(layers: list[Any], index: int) -> None:
    """So that a long prompt's cache is never in 16 bits as a whole. A write to the layer unpacks it."""
    layer = layers[index]
    if type(layer) is DynamicLayer and layer.get_seq_length() and can_encode(layer.keys, layer.values):
        vars(layer).update(encoded(layer.keys, layer.values), keys=None, values=None)
        layer.__class__ = _packed()


def unpack(layer: Any) -> None:
    if _is_packed(layer):
        held = {"keys": layer.keys, "values": layer.values}
        take_codes(layer)
        vars(layer).update(held)


def take_codes(layer: Any) -> dict[str, Any]:
    """What `encoded` gave for a packed layer, which is left plain and empty. Any other layer has none."""
    if not _is_packed(layer):
        return {}
    layer.__class__ = DynamicLayer
    return {name: vars(layer).pop(name) for name in ADDED}


def _is_packed(layer: Any) -> bool:
    return type(layer) is _packed()


@functools.cache
def _packed() -> Any:
    def assign(layer: Any, name: str, value: Any) -> None:
        if name in ("keys", "values"):
            unpack(layer)
        object.__setattr__(layer, name, value)

    members = {"keys": Coded.keys, "values": Coded.values, "__setattr__": assign, "_layer_type": None}
    members |= {
        "get_seq_length": lambda layer: layer.key_codes.shape[2],
        "__module__": DynamicLayer.__module__,
    }
    return type(DynamicLayer.__name__, (DynamicLayer,), members)


class RoundingCache(DynamicCache):
    """Gives one call's attention the keys and values that an 8-bit cache would hold."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.rounded = 0

    def for_model(self, model: Any) -> Any:
        return EncoderDecoderCache(self, DynamicCache()) if model.config.is_encoder_decoder else self

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if can_encode(key_states, value_states):
            centre, self.rounded = kv_cache.centre_of(key_states), self.rounded + 1
            key_states = ops.from_cache(*kv_cache.encode(key_states, centre), centre, key_states.dtype)
            value_states = ops.from_cache(*kv_cache.encode(value_states), None, value_states.dtype)
        return super().update(key_states, value_states, *args, **kwargs)
