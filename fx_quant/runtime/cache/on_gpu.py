"""What the cache must also do on a GPU, before each call: mind streams and captures, and fingerprints."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fx_quant._base.torch_api.tensors import current_stream_id
from fx_quant.runtime.cache import fingerprints, watch
from fx_quant.runtime.cache.entries import Entry

_WAS_STALE = (
    "a weight was changed in a way that torch does not report, such as by a replayed CUDA graph, so the "
    "previous call used its old values. From now on each call checks first, which makes the host wait for "
    "the GPU. To avoid both, call fx_quant.refresh(model) after such an update."
)


class GpuChecks:
    # How many optimizer steps there had been when any graph last waited for its fingerprints.
    _steps_at_last_wait = 0

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._entries: list[Entry] = []
        # For each GPU, the comparison and the entry that each of its rows belongs to.
        self._comparisons: dict[torch.device, tuple[fingerprints.Comparison, list[Entry]]] = {}
        self._streams: dict[torch.device, tuple[int, torch.cuda.Stream]] = {}
        self._steps: int | None = None  # None until the first call, which always waits.
        self._always_waits = False

    def follow(self, sources: Mapping[Entry, Sequence[Tensor]]) -> None:
        """After the entries have been brought up to date with these weights."""
        self._entries, self._streams = list(sources), {}
        if torch.cuda.is_current_stream_capturing():
            self._comparisons = {}
            return
        rows = defaultdict(list)
        for entry, weights in sources.items():
            for weight, sample in zip((each for each in weights if each.is_cuda), entry.samples, strict=True):
                rows[weight.device].append((entry, weight, sample))
        earlier, self._comparisons = self._comparisons, {}
        for device, found in rows.items():
            owners, weights, samples = zip(*found, strict=True)
            comparison = earlier[device][0] if device in earlier else None
            if comparison is None or comparison.rows != fingerprints.rows_for(weights, samples):
                comparison = fingerprints.Comparison(weights, samples)
            self._comparisons[device] = comparison, list(owners)

    def find_changes(self) -> bool:
        """Invalidate the entries whose weights differ from their samples, and say whether there were any."""
        if torch.cuda.is_current_stream_capturing():
            for entry in self._entries:
                entry.is_captured = True
            if not self._comparisons:
                watch.counts.changes += 1  # The next call must set them up.
            return False
        if self._invalidate_changed():
            self._always_waits = True
            self._announce(_WAS_STALE)
            return True
        for device, (comparison, owners) in self._comparisons.items():
            comparison.start(self._stream_on(device, owners))
        return self._should_wait() and self._invalidate_changed()

    def _should_wait(self) -> bool:
        """Averaged weights are updated after an optimizer's step, often by ops that nothing reports.

        While training, only the first graph after a step waits, so that blocks compiled one by one do not.
        """
        steps, seen = watch.counts.optimizer_steps, self._steps
        self._steps = steps
        is_first = seen is None or GpuChecks._steps_at_last_wait != steps
        waits = self._always_waits or (steps != seen and (is_first or not torch.is_grad_enabled()))
        if waits:
            GpuChecks._steps_at_last_wait = steps
        return waits

    def _invalidate_changed(self) -> bool:
        changed = [
            owners[row] for comparison, owners in self._comparisons.values() for row in comparison.changed()
        ]
        for entry in changed:
            entry.invalidate()
        return bool(changed)

    def _stream_on(self, device: torch.device, entries: list[Entry]) -> torch.cuda.Stream:
        """The current stream, which is made to wait for refreshes that were queued on others."""
        number = current_stream_id(device)
        if device not in self._streams or self._streams[device][0] != number:
            stream = torch.cuda.current_stream(device)
            for entry in dict.fromkeys(entries):
                if entry.ready is not None and entry.stream != stream:
                    stream.wait_event(entry.ready)
                    for tensor in (*entry.tensors, *entry.samples):
                        tensor.record_stream(stream)
            self._streams[device] = number, stream
        return self._streams[device][1]
