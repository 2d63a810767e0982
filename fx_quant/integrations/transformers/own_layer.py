"""Showing a block its own layer of a KV cache in a way that does not depend on the block's index.

The index is symbolic. Taking an item of a list would fix it, and comparing it with itself does not.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fx_quant.integrations.transformers import coded_layers, step_cache
from fx_quant.integrations.transformers.batching.attention import PagedStep


class _Focused:
    """Stands for a list or a dict. Any other index works too, and gives the block a graph of its own."""

    def __init__(self, items: Any, index: int, own: Any) -> None:
        self.items, self.index, self.own = items, index, own

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self.own if index == self.index else self.items[index]

    def __setitem__(self, index: int, item: Any) -> None:
        if index == self.index:
            self.own = item
        else:
            self.items[index] = item

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter([self[index] for index in range(len(self))])

    def get(self, index: int, default: Any = None) -> Any:
        return self.own if index == self.index else self.items.get(index, default)


def focus(cache: Any, index: int, undo: ExitStack) -> list[Tensor]:
    """Until `undo` closes. Returns the tensors of the block's own layers."""
    if isinstance(cache, PagedStep):  # Its tensors have their marks already.
        if 0 <= index < len(cache.layers):
            _stand_in(cache, "layers", index, cache.layers[index], undo)
        return []
    tensors = []
    for half in step_cache.self_and_cross(cache):
        if type(getattr(half, "layers", None)) is not list:
            continue
        # A model's own class of cache may go by how many layers it has so far.
        is_usual = type(half).__module__ in (cache_utils.__name__, step_cache.__name__)
        if is_usual and (kind := getattr(half, "layer_class_to_replicate", None)) is not None:
            half.layers += [kind() for _ in range(len(half.layers), index + 1)]
            undo.callback(setattr, half, "layer_class_to_replicate", kind)
            half.layer_class_to_replicate = None  # Or the block would guard on the length of the list.
        if 0 <= index < len(half.layers):
            layer = half.layers[index]
            if coded_layers.PACKS in vars(half):
                coded_layers.unpack(layer)
                undo.callback(coded_layers.pack, half.layers, index)
            if type(layer) is DynamicSlidingWindowLayer and not layer.is_initialized:
                layer = _without_window(half.layers, index, undo)
            tensors += [each for each in vars(layer).values() if isinstance(each, Tensor)]
            _stand_in(half, "layers", index, layer, undo)
    if type(flags := getattr(cache, "is_updated", None)) is dict:
        _stand_in(cache, "is_updated", index, flags.get(index, False), undo)
    return tensors


def _without_window(layers: list[Any], index: int, undo: ExitStack) -> Any:
    """An empty sliding layer returns all it is given. Traced, it would tell long prompts from short ones."""
    sliding, plain = layers[index], DynamicLayer()
    plain.is_sliding = True

    def put_back() -> None:
        layers[index] = sliding
        if plain.is_initialized:
            sliding.update(plain.keys, plain.values)

    undo.callback(put_back)
    return plain


def _stand_in(holder: Any, name: str, index: int, own: Any, undo: ExitStack) -> None:
    def put_back() -> None:
        focused.items[int(index)] = focused.own
        setattr(holder, name, focused.items)

    focused = _Focused(getattr(holder, name), index, own)
    setattr(holder, name, focused)
    undo.callback(put_back)
