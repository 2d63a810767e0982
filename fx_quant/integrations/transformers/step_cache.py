"""The cache that a model sees in a step. Its tensors stay in place, and its length is one of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, EncoderDecoderCache, StaticLayer

from fx_quant._base.torch_api.tensors import no_torch_function
from fx_quant.integrations.transformers import coded_layers

ADDED = "band", "written", *coded_layers.ADDED  # The attributes that a layer gains.


@dataclass(eq=False)
class Band:
    """The layers that have one window, or none. Each band has its own columns of the padding mask.

    The model makes a band's mask as if its keys lay at those columns. That is right for a sliding window,
    which depends only on distances.
    """

    window: int | None
    start: int = 0  # The position of the token in the first slot.
    capacity: int = 0
    column: int = 0
    slot: Any = None  # Where the next token goes.
    position: Any = None  # That token's position in the sequence.


class _Length(Tensor):
    """Says that it is not zero without waiting for the GPU."""

    __torch_function__, __hash__ = no_torch_function, Tensor.__hash__

    def __eq__(self, other: Any) -> Any:
        return False if type(other) is int and not other else super().__eq__(other)

    def __ne__(self, other: Any) -> Any:
        return True if type(other) is int and not other else super().__ne__(other)

    def __gt__(self, other: Any) -> Any:
        return True if type(other) is int and not other else super().__gt__(other)

    def __bool__(self) -> bool:
        return True


class _InPlace:
    """It is mixed into the class of one of transformers' layers, which may also hold recurrent states."""

    is_compileable = True
    PARTS: tuple[str, ...] = "keys", "values"
    band: Band
    written: int  # In this step. A number, so that it takes no kernel in each layer.

    def update(
        self: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        count = key_states.shape[2]
        places = torch.arange(self.written, self.written + count, device=key_states.device) + self.band.slot
        for name, new in zip(self.PARTS, self.parts_of(key_states, value_states), strict=True):
            part = getattr(self, name)
            part.index_copy_(2, places, new.to(part.dtype))
        self.written += count
        return self.keys, self.values

    def parts_of(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        return [keys, values]

    def get_seq_length(self) -> Tensor:
        return _as_length(self.band.position + self.written if self.written else self.band.position)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), self.band.column

    def get_max_length(self) -> int:
        return getattr(self, self.PARTS[0]).shape[2]


class _InPlaceIn8Bits(coded_layers.Coded, _InPlace):
    PARTS = coded_layers.PARTS

    def parts_of(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        return coded_layers.parts_of(keys, values, self.centre)


class _Stepped(DynamicCache):
    is_compileable = True

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        # As `get_mask_sizes` does, it answers for the first attention layer if this is none.
        layer = next((each for each in self.layers[layer_idx:] if isinstance(each, CacheLayerMixin)), None)
        if not isinstance(layer, _InPlace):
            return super().get_query_offset(layer_idx)
        offset = layer.band.column + layer.written
        return _as_length(layer.band.slot + offset if offset else layer.band.slot)


class _SteppedPair(EncoderDecoderCache):
    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.self_attention_cache.get_query_offset(layer_idx)


def like(cache: Any, layers: list[Any]) -> Any:
    stepped: Any = object.__new__(_Stepped)
    vars(stepped).update(vars(cache), layers=layers)
    return stepped


def pair_like(cache: Any, own: Any, cross: Any) -> Any:
    stepped: Any = object.__new__(_SteppedPair)
    vars(stepped).update(vars(cache), self_attention_cache=own, cross_attention_cache=cross)
    return stepped


def in_place(layer: Any, band: Band, held: dict[str, Any]) -> Any:
    """`held` has its keys and values, or the attributes of a coded layer."""
    made: Any = object.__new__(_mixed(_InPlace if "keys" in held else _InPlaceIn8Bits, layer.__class__))
    vars(made).update(vars(layer), keys=None, values=None, band=band, written=0)
    vars(made).update(held)
    return made


def hide_old_keys(mask: Tensor, bands: Sequence[Band]) -> None:
    """Before a step. A sliding layer of transformers has dropped these, whatever the model's mask says."""
    for band in bands:
        if band.window:
            ends = torch.arange(band.window, band.window + band.capacity, device=mask.device)
            mask[:, band.column : band.column + band.capacity].logical_and_(ends > band.slot)


def forget_writes(cache: Any) -> None:
    for layer in cache.layers:
        if isinstance(layer, _InPlace):
            layer.written = 0


def is_new(cache: Any) -> bool:
    """Whether it holds no tensor yet."""
    layers = (layer for half in self_and_cross(cache) for layer in getattr(half, "layers", ()))
    return not any(
        isinstance(each, StaticLayer)
        or getattr(each, "keys", None) is not None
        or getattr(each, "device", None)
        for each in layers
    )


def has_only_keys(cache: Any) -> bool:
    return not any(hasattr(each, "conv_states") for each in getattr(self_and_cross(cache)[0], "layers", ()))


def self_and_cross(cache: Any) -> tuple[Any, Any]:
    """The caches of self-attention and of cross-attention. The second may be None."""
    is_pair = isinstance(cache, EncoderDecoderCache)
    return (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache, None)


@functools.cache
def _mixed(ours: type, plain: type) -> type:
    return type(plain.__name__, (ours, plain), {"_layer_type": None})


def _as_length(tensor: Tensor) -> Tensor:
    return tensor if torch.compiler.is_compiling() else tensor.as_subclass(_Length)
