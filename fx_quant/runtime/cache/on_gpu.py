"""What the cache must also do on a GPU, around each call: mind streams, and compare fingerprints."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fx_quant._base.torch_api.tensors import current_stream_id, storage_address
from fx_quant.runtime.cache import fingerprints, watch
from fx_quant.runtime.cache.entries import Entry, lock

# Waits for the comparisons, invalidates the entries that were stale, and says whether none was.
Verdict = Callable[[], bool]


class GpuChecks:
    """The caller of each method holds `lock`."""

    def __init__(self) -> None:
        self._mismatches = 0  # How often a comparison has found a change.
        # For each GPU, the comparison and the entry that each of its rows belongs to.
        self._comparisons: dict[torch.device, tuple[fingerprints.SampleCheck, list[Entry]]] = {}
        self._streams: dict[torch.device, tuple[int, torch.cuda.Stream, torch.cuda.Event]] = {}

    def follow(self, sources: Mapping[Entry, Sequence[Tensor]]) -> None:
        """After the entries have been brought up to date with these weights."""
        self._streams = {}
        rows = defaultdict(list)
        for entry, weights in sources.items():
            for weight, sample in zip((each for each in weights if each.is_cuda), entry.samples, strict=True):
                rows[weight.device].append((entry, weight, sample))
        earlier, self._comparisons = self._comparisons, {}
        for device, found in rows.items():
            owners, weights, samples = zip(*found, strict=True)
            comparison = earlier[device][0] if device in earlier else None
            if comparison is None or comparison.rows != fingerprints.rows_for(weights, samples):
                comparison = fingerprints.SampleCheck(weights, samples)
            self._comparisons[device] = comparison, list(owners)

    def start(self) -> Verdict:
        """Queue the comparisons, without waiting for them."""
        started, mismatches = [], self._mismatches
        for device, (comparison, owners) in self._comparisons.items():
            stream, done = self._stream_on(device, owners)
            comparison.start(stream)
            done.record(stream)
            started.append((done, comparison, owners))

        def was_current() -> bool:
            for done, _, _ in started:
                done.synchronize()
            with lock:
                for _, comparison, owners in started:
                    for row in comparison.changed():
                        owners[row].invalidate()
                        self._mismatches += 1
                return self._mismatches == mismatches  # Another thread may have read this call's flags.

        return was_current

    def _stream_on(
        self, device: torch.device, entries: list[Entry]
    ) -> tuple[torch.cuda.Stream, torch.cuda.Event]:
        """The current stream, which is made to wait for refreshes that were queued on others."""
        number = current_stream_id(device)
        if device not in self._streams or self._streams[device][0] != number:
            stream = torch.cuda.current_stream(device)
            for entry in dict.fromkeys(entries):
                if entry.ready is not None and entry.stream != stream:
                    stream.wait_event(entry.ready)
                    for tensor in (*entry.tensors, *entry.samples):
                        tensor.record_stream(stream)
            self._streams[device] = number, stream, torch.cuda.Event()
        return self._streams[device][1:]


class ModelCheck:
    """Compares the weights of all a model's regions at the start of a call, so that no region has to wait."""

    def __init__(self) -> None:
        # Not a set, whose order may change in each call and so look like other weights.
        self._gpu, self._entries = GpuChecks(), dict[Entry, None]()
        self._followed: set[Entry] = set()
        self._state: object = None

    def add(self, entries: set[Entry]) -> None:
        """After a call that used these."""
        with lock:
            self._entries |= dict.fromkeys(entries)

    def run(self) -> set[Entry]:
        """The entries that it has checked. Those that were stale are now invalid."""
        if not self._entries or torch.cuda.is_current_stream_capturing():
            return set()
        with lock:
            sources = {entry: entry.weights_now() for entry in self._entries if entry.tensors}
            addresses = [storage_address(weight) for weights in sources.values() for weight in weights]
            if (watch.counts.changes, addresses) != self._state:
                self._entries = {entry: None for entry, weights in sources.items() if weights}
                self._followed = {each for each in self._entries if not each.has_seen_a_change(sources[each])}
                self._gpu.follow({entry: sources[entry] for entry in self._followed})
                self._state = watch.counts.changes, addresses
            verdict, followed = self._gpu.start(), self._followed
        verdict()
        return followed
