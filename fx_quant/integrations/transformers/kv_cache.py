"""A request's cache, moved into memory that stays in place while steps update, crop and reorder it."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, StaticLayer

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.tensors import contiguous_strides
from fx_quant.integrations.transformers import coded_layers, step_cache
from fx_quant.integrations.transformers.step_cache import Band
from fx_quant.runtime.replay import Replays, Trace
from fx_quant.runtime.steps import Step

# A band has room for this many new tokens, and is laid out anew when that is used up.
_HEADROOM, _SLIDING_HEADROOM = 1024, 256
_FEWEST_SLOTS = 1024  # In all rows together, so that short requests share one CUDA graph.
LARGEST_FIRST_POSITION = 4  # RoBERTa's is 2.
_OF_KEYS = "keys", "values", "cumulative_length", "_sliding_window_tensor"


class Arena:
    """Named tensors that are reused from request to request, so that CUDA graphs stay valid."""

    def __init__(self) -> None:
        self.moves = 0  # How often a tensor has been given other memory.
        self.tensors: dict[object, Tensor] = {}

    def tensor(
        self, name: object, shape: Sequence[int], like: Tensor, varying: tuple[int, ...] = (0,)
    ) -> Tensor:
        """Its values are undefined. Dynamo traces the `varying` axes as symbols."""
        old = self.tensors.get(name)
        if old is not None and (old.shape, old.dtype, old.device) == (shape, like.dtype, like.device):
            return old
        size = math.prod(shape) * like.itemsize
        if old is None or old.untyped_storage().nbytes() < size or old.device != like.device:
            self.moves += old is not None
            self.tensors.pop(name, None)
            del old  # First, so that memory does not double.
            old = torch.empty(size, dtype=torch.uint8, device=like.device)
        # Not a view, whose base's size Dynamo would guard.
        empty = torch.empty(0, dtype=like.dtype, device=like.device)
        self.tensors[name] = new = empty.set_(
            old.untyped_storage(), 0, shape, contiguous_strides(tuple(shape))
        )
        dynamo.mark_varying(new, varying[: len(shape)])
        return new

    def copy_of(self, name: object, tensor: Tensor, varying: tuple[int, ...] = (0,)) -> Tensor:
        return self.tensor(name, tensor.shape, tensor, varying).copy_(tensor)

    def size(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in self.tensors.values())


@dataclass
class _Growing:
    """A layer that gains keys and values with each token."""

    layer: Any
    band: Band
    keeps_past: bool


class Loan:
    """Until it ends, the cache is a stand-in that ends it when it is asked for anything but the basics."""

    def __init__(
        self,
        cache: Any,
        arena: Arena,
        replays: Replays,
        config: Any = None,
        most: int = 0,
        *,
        in_8_bits: bool = False,
    ) -> None:
        """`most` is how many tokens may still come. A cache for cross-attention is given no `config`."""
        self._cache, self._lent, self._arena, self._replays = cache, cache.layers, arena, replays
        self._own = list(map(copy.copy, self._lent))
        self.stepped = step_cache.like(cache, list(map(copy.copy, self._own)))
        filled = [
            each for each in self._own if isinstance(each, CacheLayerMixin) and each.is_initialized and config
        ]
        self.length = int(filled[0].get_seq_length()) if filled else 0
        self.limit = min([_capacity(each) for each in filled if not each.is_sliding], default=math.inf)
        self.has_only_keys, self._name = step_cache.has_only_keys(cache), "own" if config else "cross"
        # Some models keep tables of this length.
        self._most, self._table = self.length + most, getattr(config, "max_position_embeddings", None) or 0
        self._bands: dict[int | None, Band] = {None: Band(None)}
        self._growing: dict[int, _Growing] = {}
        self._cropped_at, self.layout, self._reordering = 0, tuple[Any, ...](), None
        # Chunks are counted from the first token, so their keys must stay in their places.
        has_chunks = "chunked_attention" in (getattr(config, "layer_types", None) or ())
        for index, (own, layer) in enumerate(zip(self._own, self.stepped.layers, strict=True)):
            if own in filled and (isinstance(own, StaticLayer) or own.get_seq_length() == self.length):
                window = _capacity(own) if own.is_sliding and not has_chunks else None
                band = self._bands.setdefault(window, Band(window))
                held = self._taken_from(own, index, in_8_bits=in_8_bits)
                layer = self.stepped.layers[index] = step_cache.in_place(own, band, held)
                self._growing[index] = _Growing(layer, band, getattr(own, "record_past", False))
            else:
                coded_layers.unpack(own)
                coded_layers.unpack(layer)
            for name, state in self._states(index):
                vars(layer)[name] = _mapped(functools.partial(self._moved, index, name), state)
        self.shapes = *self._growing, *(each.shape for i in range(len(self._own)) for each in self._rows(i))
        for layer in self._lent:
            layer.__class__, layer.__dict__ = _lent(layer.__class__), {"_loan": self}
        del vars(cache)["layers"]
        vars(cache)["_loan"], cache.__class__ = self, _stand_in(cache.__class__)

    @property
    def grows(self) -> bool:
        return bool(self._growing)

    @property
    def coded(self) -> int:
        """How many layers are in 8 bits."""
        return sum(isinstance(each.layer, coded_layers.Coded) for each in self._growing.values())

    @property
    def is_open(self) -> bool:
        return vars(self._cache).get("_loan") is self

    @property
    def bands(self) -> list[Band]:
        return list(self._bands.values())

    def has_room(self, count: int) -> bool:
        end = self.length + count
        return not self.grows or all(end - each.start <= each.capacity for each in self._bands.values())

    @property
    def has_a_spare_step(self) -> bool:
        """Whether a step that may not be wanted stays inside the cache, and any table of positions."""
        is_at_the_tables_end = 0 <= self._table - self.length <= LARGEST_FIRST_POSITION
        return self.has_room(1) and self.length < self.limit and not is_at_the_tables_end

    def lay_out(self, rows: int, count: int) -> None:
        """Make room for `count` more tokens. A sliding layer drops the keys that have left its window."""
        held = {index: self._held(index) for index in self._growing}
        like, column = torch.empty(0, dtype=torch.long, device=self._replays.device), 0
        for band in self._bands.values():
            counts = (each[0].shape[2] for index, each in held.items() if self._growing[index].band is band)
            band.start = self.length - max(counts) if band.window else 0
            end = min(self._most, self.length + (_SLIDING_HEADROOM if band.window else _HEADROOM))
            needed = max(end, self.length + count + 1) - band.start
            band.capacity = max(band.capacity, _rounded(max(needed, _FEWEST_SLOTS // rows)))
            if band.window:
                band.capacity = min(band.capacity, max(needed, band.window + _SLIDING_HEADROOM))
            elif self.length + count <= self._table:
                band.capacity = min(band.capacity, self._table)
            band.column, column = column, column + band.capacity
            band.slot = self._arena.tensor(("slot", band.window), (), like).fill_(self.length - band.start)
            band.position = self._bands[None].slot
        truth = like.new_empty(0, dtype=torch.bool)
        self.mask = self._arena.tensor("mask", (rows, column), truth, (0, 1)).fill_(True)
        for index, growing in self._growing.items():
            band, parts = growing.band, [each.clone() if self.layout else each for each in held.pop(index)]
            vars(growing.layer).update(dict.fromkeys(growing.layer.PARTS))
            for name, part in zip(growing.layer.PARTS, parts, strict=True):
                shape, end = (*part.shape[:2], band.capacity, part.shape[3]), self.length - band.start
                placed = self._arena.tensor((name, index), shape, part, (0, 2)).zero_()
                placed[:, :, end - part.shape[2] : end] = part
                setattr(growing.layer, name, placed)
        self._reordering = None
        self.layout = rows, *((each.window, each.capacity) for each in self._bands.values())

    def show_padding(self, mask: Tensor | None, count: int) -> None:
        """`mask` is transformers' own, over the tokens so far and `count` more."""
        for band in self._bands.values():
            columns = self.mask[:, band.column : band.column + self.length + count - band.start]
            columns.fill_(True) if mask is None else columns.copy_(mask[:, band.start :])

    def crop(self, count: int) -> None:
        """Remove the last `count` tokens."""
        self.length -= count
        self._cropped_at = self.length
        for band in self._bands.values() if count else ():
            band.slot.sub_(count)

    def can_crop(self) -> bool:
        return self.has_only_keys and all(
            g.keeps_past or not g.layer.is_sliding for g in self._growing.values()
        )

    def reorder(self, order: Tensor) -> bool:
        """Whether it could, which takes as many rows as there were."""
        if self._reordering is None:
            tensors = [each for index in range(len(self._own)) for each in self._rows(index, grown=True)]
            if any(len(each) != len(order) for each in tensors):
                return False
            with torch.inference_mode(False):
                self._order = self._arena.copy_of((self._name, "order"), order.to(self._replays.device))
            self._reordering = Step(functools.partial(_reorder, self._order, tensors), self._replays)
        if order.shape != self._order.shape:
            return False
        with torch.inference_mode(False):
            self._order.copy_(order)
            self._reordering()
        return True

    def as_returned(self, name: str, parts: Any, count: int) -> Any:
        """`parts`, or if they are a layer's keys and values, what its `update` returns for `count` tokens."""
        is_pair = isinstance(parts, tuple) and len(parts) == 2 and isinstance(parts[0], Tensor)
        for index, growing in self._growing.items() if is_pair else ():
            stored = getattr(growing.layer, growing.layer.PARTS[0])
            # What was decoded shows its layer only by its shape, and by the kind of layer that names it.
            is_decoded = isinstance(growing.layer, coded_layers.Coded) and parts[0].shape == stored.shape
            if parts[0].is_set_to(stored) or (
                is_decoded and growing.layer.is_sliding == ("sliding" in str(name))
            ):
                end = self.length - growing.band.start
                start = max(end - count - _capacity(self._own[index]) + 1, 0)
                return tuple(each[:, :, start:end] for each in parts)
        return parts

    def end(self, *, gives_back: bool = True) -> None:
        """Give the cache what transformers would have put there, unless nobody can see it."""
        cache = self._cache
        del vars(cache)["_loan"]
        cache.__class__ = type(cache).__base__
        vars(cache).update(vars(self.stepped), layers=self._lent)
        for index, own in enumerate(self._own):
            if gives_back:
                vars(own).update(
                    {name: _mapped(lambda _, t: t.clone(), each) for name, each in self._states(index)}
                )
                if index in self._growing:
                    _put_back(
                        own, coded_layers.decoded(self._growing[index].layer, self._held(index)), self.length
                    )
            self._lent[index].__class__, self._lent[index].__dict__ = type(own), vars(own)
        self._lent += self.stepped.layers[len(self._own) :]

    def _taken_from(self, own: Any, index: int, *, in_8_bits: bool) -> dict[str, Any]:
        """A layer's keys and values, as `step_cache.in_place` takes them."""
        if not (held := coded_layers.take_codes(own)):
            held = {"keys": own.keys[:, :, : self.length], "values": own.values[:, :, : self.length]}
            if not isinstance(own, StaticLayer):
                own.keys = own.values = None  # So that each is freed as it is moved.
            if not (in_8_bits and coded_layers.can_encode(**held)):
                return held
            held = coded_layers.encoded(**held)
        return held | {"centre": self._arena.copy_of(("centre", index), held["centre"])}

    def _states(self, index: int) -> Iterator[tuple[str, Any]]:
        """All that a layer holds, but for keys and values that grow."""
        skipped = (*_OF_KEYS, *step_cache.ADDED) if index in self._growing else ()
        return (each for each in list(vars(self.stepped.layers[index]).items()) if each[0] not in skipped)

    def _moved(self, index: int, name: str, key: object, tensor: Tensor) -> Tensor:
        return self._arena.copy_of(
            (self._name, index, name, key), tensor, (0, 2) if name in _OF_KEYS else (0,)
        )

    def _rows(self, index: int, *, grown: bool = False) -> list[Tensor]:
        """A layer's tensors that have a row for each sequence."""
        states = vars(self.stepped.layers[index]).items() if grown else self._states(index)
        found = (each for _, state in states for each in (state.values() if type(state) is dict else [state]))
        return [each for each in found if isinstance(each, Tensor) and each.dim() > 1]

    def _held(self, index: int) -> list[Tensor]:
        """The parts of the keys and values that transformers' own layer would still hold."""
        growing, own = self._growing[index], self._own[index]
        parts = [getattr(growing.layer, name) for name in growing.layer.PARTS]
        end = self.length - growing.band.start if self.layout else parts[0].shape[2]
        dropped = (self._cropped_at if growing.keeps_past else self.length) - _capacity(own) + 1
        count = min(self.length - max(dropped, 0), end) if own.is_sliding else end
        return [each[:, :, end - count : end] for each in parts]


def _mapped(function: Callable[[object, Tensor], Tensor], state: Any, key: object = None) -> Any:
    if type(state) is dict:
        return {key: _mapped(function, each, key) for key, each in state.items()}
    return function(key, state) if isinstance(state, Tensor) else state


def _reorder(order: Tensor, tensors: list[Tensor], trace: Trace | None) -> None:
    def run(*_: Tensor) -> None:
        for each in tensors:
            each.copy_(each.index_select(0, order))

    run() if trace is None else trace.run("reorder", run, [order, *tensors], {})


def _put_back(layer: Any, parts: list[Tensor], length: int) -> None:
    if isinstance(layer, StaticLayer):
        end = min(length, layer.keys.shape[2])
        for whole, part in zip((layer.keys, layer.values), parts, strict=True):
            whole[:, :, end - part.shape[2] : end] = part
        layer.cumulative_length.fill_(end)
    else:
        layer.keys, layer.values = (each.clone() for each in parts)
    if layer.is_sliding:
        setattr(
            layer, "cumulative_length_int" if isinstance(layer, StaticLayer) else "cumulative_length", length
        )


@functools.cache
def _stand_in(plain: Any) -> type:
    class StandIn(plain):
        is_compileable = False  # So that transformers leaves the mask as it is.

        @property
        def layers(self) -> Any:
            self._loan.end()
            return self.layers

        @layers.setter
        def layers(self, layers: Any) -> None:
            self._loan.end()
            self.layers = layers

        def __reduce_ex__(self, protocol: Any) -> Any:
            self._loan.end()
            return self.__reduce_ex__(protocol)

        def __len__(self) -> int:
            return len(self._loan.stepped)

        def get_seq_length(self, layer_idx: int = 0) -> Any:
            return (
                self._loan.length
                if self._loan.length and not layer_idx
                else super().get_seq_length(layer_idx)
            )

        def crop(self, tokens_to_remove: int) -> None:
            if -self._loan.length < tokens_to_remove <= 0 and self._loan.can_crop():
                return self._loan.crop(-int(tokens_to_remove))
            return super().crop(tokens_to_remove)

        def reorder_cache(self, beam_idx: Tensor) -> None:
            if not self._loan.reorder(beam_idx):
                super().reorder_cache(beam_idx)

    StandIn.__name__ = plain.__name__
    return StandIn


@functools.cache
def _lent(plain: Any) -> type:
    """For a layer that the caller has kept hold of."""

    def look_up(layer: Any, name: str) -> Any:
        if name != "__class__":
            object.__getattribute__(layer, "_loan").end()
        return object.__getattribute__(layer, name)

    return type(plain.__name__, (plain,), {"__getattribute__": look_up, "_layer_type": None})


def _capacity(layer: Any) -> Any:
    """As `get_max_length`, which is -1 for any layer that also has recurrent states."""
    return getattr(layer, "max_cache_len" if isinstance(layer, StaticLayer) else "sliding_window", math.inf)


def _rounded(length: int) -> int:
    """Up to a power of two, or one and a half times one, so that few CUDA graphs serve all lengths."""
    power = 1 << (length - 1).bit_length()
    return power * 3 // 4 if 4 < length <= power * 3 // 4 else power
