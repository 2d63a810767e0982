"""The paged cache. transformers owns its memory and hands out its blocks, and we lay out each block."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.tensors import alias_at, contiguous_strides, has_own_memory
from fx_quant.integrations.transformers.batching import private
from fx_quant.integrations.transformers.batching.attention import LayerPages
from fx_quant.integrations.transformers.batching.survey import CachedLayer, cached_layers
from fx_quant.runtime.cache import entries

_ALIGNMENT = 16
_SPARE = 4  # Slots that the scheduler may ask for beyond a request's last token.
_KEPT_FREE = 0.15  # The share of blocks in which the scheduler starts no request, unless it is told another.
# Bytes that a step may need beside the cache: for each logit, and for each token and hidden channel.
_PER_LOGIT, _PER_CHANNEL = 24, 64


@dataclass(frozen=True)
class Group:
    """Layers whose pages are allocated together."""

    tables: dict[str, list[int]]  # Each request's blocks.
    spare: int  # The block that padding is written to.
    ring: int  # If this is not 0, a request has this many blocks at most, and uses them in turn.


class Pages:
    def __init__(self, manager: Any, layers: Sequence[CachedLayer], hints: Any, *, in_8_bits: bool) -> None:
        model, settings = manager.model, manager.continuous_batching_config
        self._layers, self._in_8_bits, self.size = layers, in_8_bits, private.page_size(settings)
        self._row = max(self._row_bytes(layer, width) for layer in layers for width in layer.widths)
        is_bounded = hints is not None and hints.num_requests and hints.max_generated_length
        wanted = hints.max_prompt_length + hints.max_generated_length if is_bounded else sys.maxsize
        limit = min(layer.longest for layer in layers)
        self._ring = self._ring_for(min(wanted, limit), settings.max_batch_tokens)
        rings = [bool(layer.window and self._ring) for layer in layers]
        if not private.has_a_size(settings):
            each = (min(wanted, limit) + _SPARE) // self.size + 1
            needed = sum(min(each, self._ring) if is_ring else each for is_ring in rings)
            margin = _KEPT_FREE if settings.safety_margin is None else min(settings.safety_margin, 0.9)
            needed *= (settings.max_requests_per_batch + 1) / (1 - margin)
            pages = min(needed, _spare_memory(model, settings) / (2 * self._row * self.size))
            settings = private.with_pages(settings, math.ceil(pages), rings)
        self.cache = private.paged_cache(manager, settings, self._row, rings, self._ring * self.size)
        self.longest = min(private.capacity(self.cache) - _SPARE, limit)
        self.groups = [
            Group(tables, spare, self._ring if is_ring else 0)
            for tables, spare, is_ring in private.groups(self.cache)
        ]
        self._centres = [layer.centre.clone() for layer in layers]
        self.find_centres(model)
        self.view_memory()

    def find_centres(self, model: Any) -> None:
        """While no page is in use. Not every write to a weight shows, so each session starts with this."""
        for centre, layer in zip(self._centres, cached_layers(model), strict=True) if self._in_8_bits else ():
            centre.copy_(layer.centre)

    def view_memory(self) -> None:
        """Sets `layers`, each with the number of its group."""
        self.layers = [self._pages_of(index, layer) for index, layer in enumerate(self._layers)]

    def _ring_for(self, longest: int, most_tokens: int) -> int:
        """A step writes before it reads, so a ring holds a window and a step. Requests can share no ring."""
        window = max(layer.window for layer in self._layers)
        blocks = (window + most_tokens) // self.size + 2
        return blocks if window and 2 * blocks * self.size < longest else 0

    def _row_bytes(self, layer: CachedLayer, width: int) -> int:
        """Of one token's keys or values."""
        sizes = (width, torch.float32.itemsize) if self._in_8_bits else (width * layer.dtype.itemsize,)
        return sum(_aligned(layer.heads * size) for size in sizes)

    def _pages_of(self, index: int, layer: CachedLayer) -> tuple[int, LayerPages]:
        group, *blocks = private.blocks_of(self.cache, index)

        def part(memory: Tensor, start: int, width: int, dtype: torch.dtype) -> Tensor:
            shape = layer.heads, self.size, width
            strides = memory.stride(0) // dtype.itemsize, *contiguous_strides(shape)
            made = alias_at(memory, start * self.size, (len(memory), *shape), strides, dtype)
            dynamo.mark_varying(made, (0,))
            return made

        pairs = list(zip(blocks, layer.widths, strict=True))
        dtype = torch.int8 if self._in_8_bits else layer.dtype
        keys, values = (part(memory, 0, width, dtype) for memory, width in pairs)
        found = LayerPages(layer.window, keys, values)
        if self._in_8_bits:
            scales = [
                part(memory, _aligned(layer.heads * width), 1, torch.float32) for memory, width in pairs
            ]
            found = replace(found, key_scales=scales[0], value_scales=scales[1], centre=self._centres[index])
        return group, found


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _spare_memory(model: Any, settings: Any) -> float:
    config = model.config.get_text_config()
    step = _PER_LOGIT * settings.max_requests_per_batch * config.vocab_size
    step += _PER_CHANNEL * settings.max_batch_tokens * config.hidden_size
    # The first step also makes the quantized copies of the weights.
    weights = () if entries.entries_of(model) else filter(has_own_memory, model.parameters())
    copies = sum(each.numel() for each in weights)
    free = private.free_memory() * settings.max_memory_percent
    return max(free - step - copies, free / 4) * 0.95  # transformers counts a few more bytes for each token.
