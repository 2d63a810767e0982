"""Quantized weights: made once, shared by every graph, refreshed in place, and freed with their source."""

import itertools
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fx_quant._base import checks
from fx_quant._base.torch_api.tensors import storage_id
from fx_quant.runtime.hoisting import Preparation
from fx_quant.runtime.weight_watch import stamp

lock = threading.RLock()


class Entry:
    """The result of a preparation on some weights."""

    def __init__(self, preparation: Preparation, weights: Sequence[Tensor]) -> None:
        self.refreshes_in_a_row = 0
        self._preparation = preparation
        self._weights = [weakref.ref(weight) for weight in weights]
        self._stamps: list[object] = []
        self._tensors: list[Tensor] = []

    def current(self, *, force: bool = False) -> list[Tensor]:
        """The up-to-date results. The caller holds `lock`, and keeps the weights alive."""
        weights = self.live_weights()
        stamps: list[object] = [stamp(weight) for weight in weights]
        if force or stamps != self._stamps:
            self._stamps = []  # If the refresh fails, the next call must try again.
            self._refresh(weights)
            # Taken anew, because the refresh's own reads may have cleared a mark.
            self._stamps = [stamp(weight) for weight in weights]
            self.refreshes_in_a_row = 0 if force else self.refreshes_in_a_row + 1
        else:
            self.refreshes_in_a_row = 0
        return self._tensors

    def live_weights(self) -> list[Tensor]:
        """The weights, or nothing if one has died."""
        weights = [weight for ref in self._weights if (weight := ref()) is not None]
        return weights if len(weights) == len(self._weights) else []

    def _refresh(self, weights: Sequence[Tensor]) -> None:
        fresh = self._preparation.run(weights)
        with torch.inference_mode(False), torch.no_grad():
            if _layouts(fresh) != _layouts(self._tensors):
                self._tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in fresh]
                return
            # CUDA graphs have recorded these addresses. Through `.data`, a pending backward stays valid.
            for old, new in zip(self._tensors, fresh, strict=True):
                old.data.copy_(new)


class _Joined(Entry):
    """Compressed weights that one GEMM reads. They move into one buffer, so there is no copy to refresh."""

    def current(self, *, force: bool = False) -> list[Tensor]:
        parts = self.live_weights()
        if list(map(_place, parts)) != self._stamps:
            with torch.inference_mode(parts[0].is_inference()):
                self._tensors = [_as_one(parts)]
            self._stamps = list(map(_place, parts))
        return self._tensors


def _place(tensor: Tensor) -> tuple[int, int]:
    return storage_id(tensor), int(tensor.storage_offset())


def _as_one(parts: Sequence[Tensor]) -> Tensor:
    first, lengths = parts[0], [len(part) for part in parts]
    buffer, start = _place(first)
    starts = itertools.accumulate((part.numel() for part in parts[:-1]), initial=start)
    if all(
        part.is_contiguous() and _place(part) == (buffer, at) for part, at in zip(parts, starts, strict=True)
    ):
        return first.detach().as_strided((sum(lengths), first.shape[1]), (first.shape[1], 1))
    with torch.autocast(first.device.type, enabled=False):
        whole = torch.cat(list(parts))
    for part, view in zip(parts, whole.split(lengths), strict=True):
        part.data = view
    return whole


_entries: dict[tuple[str, tuple[int, ...]], Entry] = {}


def entry_for(preparation: Preparation, weights: Sequence[Tensor]) -> Entry:
    key = str(preparation.program), tuple(map(id, weights))
    with lock:
        if key not in _entries:
            _entries[key] = (_Joined if preparation.joins else Entry)(preparation, weights)
            for weight in weights:
                weakref.finalize(weight, _entries.pop, key, None)
        return _entries[key]


def refresh(model: nn.Module | None = None) -> None:
    """Requantize the cached weights of `model`, or of every model, now and in place."""
    wanted = None
    if model is not None:
        checks.instance("model", model, nn.Module, "an nn.Module or None")
        wanted = set(map(id, itertools.chain(model.parameters(), model.buffers())))
    with lock:
        for entry in _entries.copy().values():
            weights = entry.live_weights()
            if any(wanted is None or id(weight) in wanted for weight in weights):
                entry.current(force=True)


def _layouts(tensors: Sequence[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
