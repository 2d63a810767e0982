"""The cached inputs of one graph for one set of weights, checked on each call at as little cost as may be."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fx_quant._base.torch_api.tensors import can_read_marked
from fx_quant.model.naming import Slot
from fx_quant.runtime.cache import entries, joins, watch
from fx_quant.runtime.cache.on_gpu import GpuChecks
from fx_quant.runtime.hoisting import Hoisted

_SUSPICIOUS_REFRESHES = 20
_REFRESHING = (
    f"a frozen weight was requantized in {_SUSPICIOUS_REFRESHES} calls in a row. Unless it does change that "
    "often, code outside the graph reads its memory between calls, which costs speed but not accuracy."
)


class Prepared:
    """`args` always stands for a call's arguments, followed by the tensors that passes gave."""

    def __init__(
        self, hoisted: Hoisted, args: Sequence[Any], slots: dict[int, Slot], announce: Callable[[str], None]
    ) -> None:
        self._announce = announce
        self._entries: dict[entries.Entry, tuple[int, ...]] = {}
        # For each preparation, its entry's list of results. That of a join is filled for each call.
        self._results: list[list[Tensor]] = []
        self._joins: list[tuple[list[Tensor], tuple[int, ...], Any]] = []
        for step in hoisted.preparations:
            weights = [args[position] for position in step.positions]
            if step.joins:
                self._results.append([])
                self._joins.append((self._results[-1], step.positions, joins.geometry(weights)))
            else:
                entry = entries.entry_for(step, weights, [slots.get(position) for position in step.positions])
                self._entries[entry] = step.positions
                self._results.append(entry.tensors)
        self._copied = sorted({position for positions in self._entries.values() for position in positions})
        self._joined = sorted({position for _, positions, _ in self._joins for position in positions})
        self._also_read = hoisted.also_read
        self._snapshot: watch.Snapshot | None = None
        self._places: list[list[int]] = []
        self._refreshes_in_a_row = 0
        self._gpu = GpuChecks(announce) if any(args[position].is_cuda for position in self._copied) else None

    def inputs(self, args: Sequence[Any]) -> list[Tensor]:
        with entries.lock:
            if self._joins:
                self._join(args)
            if self._entries:
                self._update(args)
            inputs = list(itertools.chain.from_iterable(self._results))
            for result, _, _ in self._joins:
                result.clear()  # Kept, the view would hold the GPU's memory after the model is offloaded.
        return inputs

    def after_call(self, args: Sequence[Any]) -> None:
        for position in self._also_read:
            watch.forgive_read(args[position])

    def _join(self, args: Sequence[Any]) -> None:
        parts = list(map(args.__getitem__, self._joined))
        if watch.places_of(parts) != self._places:
            for _, positions, _ in self._joins:
                joins.gather([args[position] for position in positions])
            self._places = watch.places_of(parts)
        for result, positions, geometry in self._joins:
            result.append(args[positions[0]].as_strided(*geometry))

    def _update(self, args: Sequence[Any]) -> None:
        weights = list(map(args.__getitem__, self._copied))
        if self._snapshot is not None and self._snapshot.holds(weights):
            self._refreshes_in_a_row = 0
        else:
            self._refresh(args, weights)
        if self._gpu is not None and self._gpu.find_changes():
            self._refresh(args, weights)
            self._gpu.find_changes()

    def _refresh(self, args: Sequence[Any], weights: list[Tensor]) -> None:
        self._snapshot = None
        for position in self._also_read:
            if not can_read_marked(args[position]):
                watch.memory_of(args[position]).is_markable = False
        sources = {
            entry: [args[position] for position in positions] for entry, positions in self._entries.items()
        }
        changed = [entry.update(each) for entry, each in sources.items()]
        self._snapshot = watch.Snapshot(weights)
        if self._gpu is not None:
            self._gpu.follow(sources)
        self._refreshes_in_a_row = self._refreshes_in_a_row + 1 if any(changed) else 0
        if self._refreshes_in_a_row == _SUSPICIOUS_REFRESHES:
            self._announce(_REFRESHING)
