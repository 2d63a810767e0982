"""The cached inputs of one graph for one set of weights, checked on each call at as little cost as may be."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant._base import cuda_graphs
from fx_quant._base.torch_api.tensors import extent, is_in_backward
from fx_quant.model.naming import Slot
from fx_quant.runtime import calls
from fx_quant.runtime.cache import entries, joins, watch
from fx_quant.runtime.cache.on_gpu import GpuChecks, Verdict
from fx_quant.runtime.hoisting import Hoisted

# After a call had to be repeated, this many wait first, since such updates tend to recur.
_WARY_CALLS = 16
_SUSPICIOUS_REFRESHES = 20
_REFRESHING = (
    f"a frozen weight was requantized in {_SUSPICIOUS_REFRESHES} calls in a row. Unless it does change that "
    "often, code outside the graph reads its memory between calls, which costs speed but not accuracy."
)


class CachedInputs:
    """`args` always stands for a call's arguments, followed by the tensors that passes gave.

    The caller of each method holds `entries.lock`.
    """

    def __init__(
        self,
        hoisted: Hoisted,
        args: Sequence[Any],
        slots: dict[int, Slot | None],
        announce: Callable[[str], None],
    ) -> None:
        """`slots` has the position of each weight."""
        self._announce, self._tied = announce, hoisted.also_read
        self._also_read: list[int] = []  # The weights that the graph reads, and some entry is a copy of.
        # For each preparation, its entry, or None for a join, and the positions of its weights.
        self._steps: list[tuple[entries.Entry | None, tuple[int, ...]]] = []
        for step in hoisted.preparations:
            weights, held = [args[i] for i in step.positions], [slots.get(i) for i in step.positions]
            self._steps.append(
                (None if step.joins else entries.entry_for(step, weights, held), step.positions)
            )
        self._copied = sorted(
            {position for entry, positions in self._steps if entry for position in positions}
        )
        self._entries = {entry for entry, _ in self._steps if entry}
        self._weights = sorted({*slots, *self._copied})
        self._results: list[list[Tensor]] = []  # An entry empties its list when it lets go of its tensors.
        self._snapshot: watch.Snapshot | None = None
        self._refreshes_in_a_row = 0
        self._calls_to_wait = 0
        self._awaits_backward = False
        self._can_repeat = hoisted.can_repeat
        self._gpu = GpuChecks() if any(args[position].is_cuda for position in self._copied) else None

    def is_current(self, args: Sequence[Any]) -> bool:
        """Whether `args` has the very weights of the last refresh, with no change that the host can see."""
        if self._snapshot is None or not self._snapshot.holds(args):
            return False
        self._refreshes_in_a_row = 0
        return True

    def inputs(self, args: Sequence[Any], *, is_current: bool) -> tuple[list[Tensor], Verdict | None]:
        """The cached inputs. If they come with a verdict, the call must ask it once its work is queued."""
        call = calls.current() if self._gpu else None
        is_checked = call is not None and self._entries <= call.checked
        if not is_in_backward():
            self._awaits_backward = torch.is_grad_enabled()
        elif self._awaits_backward:  # A checkpoint repeats that call, and needs the weights that it saw.
            is_checked = True
        if is_checked and is_current:
            return self._tensors(), None
        if self._gpu is not None and torch.cuda.is_current_stream_capturing():
            self._prepare_for_capture(args, self._gpu)
            return self._tensors(), None
        if not is_current:
            self._refresh(args)
        if call is not None:
            call.entries |= self._entries
        verdict = self._gpu.start() if self._gpu and not is_checked else None
        if verdict and (self._calls_to_wait or not self._can_repeat):
            self._calls_to_wait = max(self._calls_to_wait - 1, 0)
            self._settle(args, verdict)
            verdict = None
        return self._tensors(), verdict

    def after_call(self, args: Sequence[Any], verdict: Verdict | None) -> bool:
        """Whether the call's result stands. The caller does not hold the lock, since this may wait."""
        for position in self._also_read:
            watch.mark_again(args[position])
        if verdict is None or verdict():
            return True
        self._calls_to_wait = _WARY_CALLS
        return False

    def _tensors(self) -> list[Tensor]:
        return list(itertools.chain.from_iterable(self._results))

    def _settle(self, args: Sequence[Any], verdict: Verdict) -> None:
        if not verdict():
            self._calls_to_wait = _WARY_CALLS
            self._refresh(args)

    def _prepare_for_capture(self, args: Sequence[Any], gpu: GpuChecks) -> None:
        """Refresh now what has changed, and in each replay only what the graph itself may have written."""
        sources = {entry: [args[i] for i in positions] for entry, positions in self._steps if entry}
        suspects = [entry for entry, weights in sources.items() if entry.has_seen_a_change(weights)]
        addresses = cuda_graphs.captured_addresses() if suspects else set()
        with cuda_graphs.beside_capture():
            self._refresh(args)
            self._settle(args, gpu.start())
        for entry in sources:
            entry.is_captured = True
        for entry in suspects:
            spans = list(map(extent, sources[entry]))
            if addresses is None or any(0 <= at - start < size for at in addresses for start, size in spans):
                with cuda_graphs.beside_capture():
                    for weight in sources[entry]:
                        watch.unmark(weight)
                entry.record_refresh(sources[entry])

    def _refresh(self, args: Sequence[Any]) -> None:
        self._snapshot = None
        # Or this graph's read would look like a write, and another's copy be made again after each call.
        others = () if torch.is_grad_enabled() else {*range(len(args))} - {*self._copied}
        shared = [i for i in others if type(args[i]) is nn.Parameter and entries.has_a_copy(args[i])]
        self._also_read = [*self._tied, *shared]
        for position in shared:
            watch.stamp(args[position])
        for position in self._also_read:
            watch.let_captures_read(args[position])
        steps = [(entry, [args[position] for position in positions]) for entry, positions in self._steps]
        self._results = [entry.tensors if entry else [joins.joined(weights)] for entry, weights in steps]
        sources = {entry: weights for entry, weights in steps if entry}
        changed = [entry.update(weights) for entry, weights in sources.items()]
        if self._gpu is not None:
            self._gpu.follow(sources)
        self._snapshot = watch.Snapshot(args, [*self._weights, *shared], [*self._copied, *shared])
        self._refreshes_in_a_row = self._refreshes_in_a_row + 1 if any(changed) else 0
        if self._refreshes_in_a_row == _SUSPICIOUS_REFRESHES:
            self._announce(_REFRESHING)
