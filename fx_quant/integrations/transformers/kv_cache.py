"""The KV cache of the fast path: tensors that stay in place, and cache objects that show them to a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, EncoderDecoderCache

# A sliding window is left to the mask, so those layers keep all their keys too.
PLAIN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)

Pair = tuple[Tensor, Tensor]  # A layer's keys and values, each [batch, heads, length, width].


class Arena:
    """Named blocks of memory that are reused from request to request, so that CUDA graphs stay valid."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: dict[object, Tensor] = {}

    def zeros(self, name: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if name not in self._blocks or len(self._blocks[name]) < size:
            self._blocks.pop(name, None)
            self._blocks[name] = torch.empty(size, dtype=torch.uint8, device=self._device)
        # Not a view, whose base's size Dynamo would guard.
        empty = torch.empty(0, dtype=dtype, device=self._device)
        strides = torch.empty(shape, device="meta").stride()
        return empty.set_(self._blocks[name].untyped_storage(), 0, shape, strides).zero_()


@dataclass(frozen=True)
class LayerShape:
    """Of keys and of values: the heads, the width and the dtype."""

    parts: tuple[tuple[int, int, torch.dtype], ...]

    @classmethod
    def of(cls, layer: Any) -> "LayerShape":
        return cls(tuple((part.shape[1], part.shape[3], part.dtype) for part in (layer.keys, layer.values)))

    def allocate(self, arena: Arena, name: object, batch: int, length: int) -> Pair:
        keys, values = (
            arena.zeros((name, index), (batch, heads, length, width), dtype)
            for index, (heads, width, dtype) in enumerate(self.parts)
        )
        return keys, values


class _Layer(cache_utils.StaticLayer):
    """Made anew for each step. All layers share one `position`, which the caller advances."""

    def __init__(self, pair: Pair, position: Any, is_sliding: bool = False) -> None:
        self.keys, self.values = pair
        self.position, self.written, self.is_sliding = position, 0, is_sliding
        self.is_initialized = True

    @property
    def max_cache_len(self) -> int:
        return self.keys.shape[2]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Pair:
        places = torch.arange(key_states.shape[2], device=key_states.device) + self.get_seq_length()
        self.keys.index_copy_(2, places, key_states)
        self.values.index_copy_(2, places, value_states)
        self.written += key_states.shape[2]  # A number, so that it takes no kernel in each layer.
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.position + self.written if self.written else self.position


def as_cache(
    pairs: Sequence[Pair],
    sliding: Sequence[bool],
    position: Tensor,
    cross: Sequence[Pair],
    is_cross_filled: bool,
) -> Cache:
    own = Cache(layers=[_Layer(pair, position, slides) for pair, slides in zip(pairs, sliding, strict=True)])
    if not cross:
        return own
    layers = [_Layer(pair, pair[0].shape[2] if is_cross_filled else 0) for pair in cross]
    return EncoderDecoderCache(own, Cache(layers=layers))


def self_and_cross(cache: Any) -> tuple[Any, Any]:
    """The caches of self-attention and of cross-attention. The second may be None."""
    return (
        (cache.self_attention_cache, cache.cross_attention_cache)
        if isinstance(cache, EncoderDecoderCache)
        else (cache, None)
    )


def copy_in(cache: Cache, pairs: Sequence[Pair], length: int) -> None:
    """A sliding layer may hold only the last of its `length` keys."""
    for layer, pair in zip(cache.layers, pairs, strict=True):
        for held, ours in zip((layer.keys, layer.values), pair, strict=True):
            count = min(length, held.shape[2])
            ours[:, :, length - count : length] = held[:, :, :count]


def copy_out(cache: Cache, pairs: Sequence[Pair], start: int, stop: int) -> None:
    for index, (keys, values) in enumerate(pairs):
        cache.update(keys[:, :, start:stop], values[:, :, start:stop], index)
