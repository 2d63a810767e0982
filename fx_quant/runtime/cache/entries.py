"""Quantized weights: made once, shared by every graph, refreshed in place, and freed with their source."""

import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fx_quant._base import checks
from fx_quant._base.torch_api.tensors import holders_of, local_shard
from fx_quant.model.naming import Slot
from fx_quant.runtime.cache import fingerprints, watch
from fx_quant.runtime.hoisting import Preparation

lock = threading.RLock()


class Entry:
    """The result of a preparation on some weights. A slot is None if no known module holds the weight."""

    def __init__(self, preparation: Preparation, slots: Sequence[Slot | None]) -> None:
        self.slots = slots
        self.tensors: list[Tensor] = []
        self.samples: list[Tensor] = []  # The fingerprint of each weight that is on a GPU.
        # The stream of the last refresh, and an event that follows it.
        self.stream: torch.cuda.Stream | None = None
        self.ready: torch.cuda.Event | None = None
        self.is_captured = False  # Whether a user's CUDA graph has recorded the tensors' addresses.
        self._preparation = preparation
        self._stamps: list[tuple[object, ...]] = []
        self._holders: list[int] = []
        self._views: list[Callable[[], Tensor | None]] = []

    def has_seen_a_change(self, weights: Sequence[Tensor]) -> bool:
        return not self._stamps or list(map(watch.stamp, weights)) != self._stamps

    def update(self, weights: Sequence[Tensor]) -> bool:
        """Refresh it if need be, and say whether the same memory had changed. The caller holds `lock`."""
        if not self.has_seen_a_change(weights):
            return False
        memories = list(map(watch.memory_of, weights))
        is_same_memory = memories == [each[0] for each in self._stamps]
        self.invalidate()  # If the refresh fails, the next call must try again.
        self._views = list(map(_weak_view, weights))
        self._refresh(weights)
        self.samples = [fingerprints.sample(weight) for weight in weights if weight.is_cuda]
        if self.samples:
            self.stream = torch.cuda.current_stream(self.samples[0].device)
            self.ready = self.stream.record_event()
        # Taken anew, because the refresh's own reads may have cleared a mark.
        self._stamps = list(map(watch.stamp, weights))
        for memory in memories:
            memory.when_freed[self] = Entry.release
        return is_same_memory

    def record_refresh(self, weights: Sequence[Tensor]) -> None:
        """During a capture: have each replay refresh it."""
        self._refresh(weights)
        self.invalidate()

    def weights_now(self) -> list[Tensor]:
        """The weights, found without a call to bring them. Empty if one is gone or offloaded."""
        found = [
            slot.tensor() if slot else view() for slot, view in zip(self.slots, self._views, strict=True)
        ]
        weights = [weight for weight in found if weight is not None and not weight.is_meta]
        return weights if len(weights) == len(found) else []

    def invalidate(self) -> None:
        self._stamps = []
        watch.counts.changes += 1

    def release(self) -> None:
        """A weight's memory is gone, as after a move to the CPU, so the copy need not stay either."""
        if not self.is_captured:
            self.tensors.clear()
        self.invalidate()

    def _refresh(self, weights: Sequence[Tensor]) -> None:
        # A backward pass that is still to come needs the values that its forward pass saw.
        is_free = self.is_captured or list(map(holders_of, self.tensors)) == self._holders
        fresh = self._preparation.run(weights, self.tensors if is_free else ())
        if fresh is self.tensors:
            return
        with torch.inference_mode(False), torch.no_grad():
            if is_free and _layouts(fresh) == _layouts(self.tensors):
                for old, new in zip(self.tensors, fresh, strict=True):
                    old.copy_(new)  # In place, as CUDA graphs have recorded these addresses.
            else:
                self.tensors[:] = [tensor.clone(memory_format=torch.contiguous_format) for tensor in fresh]
                self._holders = list(map(holders_of, self.tensors))


# Graphs keep their entries alive.
_entries: weakref.WeakValueDictionary[object, Entry] = weakref.WeakValueDictionary()


def entry_for(preparation: Preparation, weights: Sequence[Tensor], slots: Sequence[Slot | None]) -> Entry:
    places = (
        slot.key
        if slot
        else (watch.memory_of(weight), weight.storage_offset(), weight.shape, weight.stride())
        for weight, slot in zip(weights, slots, strict=True)
    )
    key = preparation.text, *places
    with lock:
        entry = _entries.get(key)
        if entry is None or any(slot and slot.module() is None for slot in entry.slots):  # Ids are reused.
            entry = _entries[key] = Entry(preparation, slots)
        return entry


def has_a_copy(weight: Tensor) -> bool:
    return weight.layout == torch.strided and Entry in map(type, list(watch.memory_of(weight).when_freed))


def entries_of(model: nn.Module | None) -> list[Entry]:
    """Those that may have been made from the weights of `model`, or all."""
    modules = set() if model is None else set(map(id, model.modules()))
    weights = set() if model is None else set(map(id, (*model.parameters(), *model.buffers())))

    def may_belong(entry: Entry) -> bool:
        known = [slot for slot in entry.slots if slot]
        return not known or any(
            id(slot.module()) in modules or id(slot.tensor()) in weights for slot in known
        )

    return [entry for entry in list(_entries.values()) if model is None or may_belong(entry)]


def refresh(model: nn.Module | None = None) -> None:
    """Requantize the cached weights of `model`, or of every model, now and in place."""
    checks.instance("model", model, nn.Module | None, "an nn.Module or None")
    with lock:
        for entry in entries_of(model):
            entry.invalidate()
            if entry.tensors and (weights := entry.weights_now()):
                entry.update(weights)


def _weak_view(weight: Tensor) -> Callable[[], Tensor | None]:
    if local_shard(weight) is not weight:
        return lambda: None
    reference, dtype = weakref.ref(weight.untyped_storage()), weight.dtype
    layout = weight.storage_offset(), weight.shape, weight.stride()

    def view() -> Tensor | None:
        storage = reference()
        return (
            None
            if storage is None
            else torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
        )

    return view


def _layouts(tensors: Sequence[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
