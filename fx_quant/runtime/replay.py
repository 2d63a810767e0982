"""CUDA graphs of a step that is seen to repeat: the same graphs, ops, scalars and addresses, twice."""

import logging
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fx_quant._base.cuda_graphs import Recorder
from fx_quant._base.torch_api.tensors import storage_address

log = logging.getLogger("fx_quant")

_MOST_GRAPHS = 32
# These wait for the GPU, and what the host then does with their result would not be replayed.
_READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "nonzero",
    "equal",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
# cuBLAS keeps a workspace for each stream for good, so recorders are used again instead of being dropped.
_spare: dict[torch.device, list[Recorder]] = defaultdict(list)


class Deviation(RuntimeError):
    """The step did not do what it did before."""


class Trace:
    """All that one run of a step does. A run that is `expected` to repeat another stops where it does not."""

    def __init__(self, expected: "Trace | None" = None) -> None:
        self.expected, self.events = expected, list[object]()
        self.reads_gpu = self.has_graph_break = False
        self.held: list[Tensor] = []  # What it reads and did not make, such as weights and their copies.
        self._known: set[int] = set()

    def run_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(op, "__name__", "")
        self.reads_gpu |= name in _READS
        if op is torch.tensor and len(args) == 1 and isinstance(args[0], int | float):
            op, args = torch.full, ((), args[0])  # A copy from the host cannot be captured.
        return self.run(name, op, args, kwargs)

    def run(
        self, name: object, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        event = name, *map(self._described, flat([*args, *kwargs.values()]))
        if self.expected and self.expected.events[len(self.events) : len(self.events) + 1] != [event]:
            raise Deviation("it does something else each time")
        self.events.append(event)
        result = function(*args, **kwargs)
        self._known.update(storage_address(each) for each in flat([result]) if _has_memory(each))
        return result

    def _described(self, operand: Any) -> object:
        if not isinstance(operand, Tensor):
            return operand if isinstance(operand, int | torch.dtype | None) else repr(operand)
        if not _has_memory(operand) or (address := storage_address(operand)) in self._known:
            return operand.shape
        self.held.append(operand)
        return address, operand.storage_offset(), operand.shape


def flat(values: Sequence[Any]) -> list[Any]:
    """As `tree_leaves`, which is slow for the hundreds of plain tensors that a step takes."""
    found = []
    for each in values:
        is_slice = isinstance(each, slice)
        parts = (each.start, each.stop, each.step) if is_slice else each
        found += flat(parts) if is_slice or isinstance(each, list | tuple) else [each]
    return found


def _has_memory(value: object) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided  # type: ignore[attr-defined]


class Replays:
    """The graphs share scratch memory, so one's result must be read before another runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: OrderedDict[object, tuple[Callable[[], None], Tensor] | None] = OrderedDict()
        self._recorder: Recorder | None = None

    def of(self, step: Callable[[Trace], Tensor], trace: Trace) -> Callable[[], Tensor] | None:
        """What repeats the run of `step` that gave `trace`, or None if nothing can.

        That run went through Dynamo's guards and the weight cache, so a stale graph is never found.
        """
        key = tuple(trace.events)
        if key not in self._graphs:
            self._graphs[key] = self._capture(step, trace)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        if (graph := self._graphs[key]) is None:
            return None

        def repeat(held: object = trace.held) -> Tensor:  # Whatever happens to the model meanwhile.
            graph[0]()
            return graph[1]

        return repeat

    def _capture(
        self, step: Callable[[Trace], Tensor], trace: Trace
    ) -> tuple[Callable[[], None], Tensor] | None:
        if self._recorder is None:
            spare = _spare[self._device]
            self._recorder = spare.pop() if spare else Recorder(self._device)
            weakref.finalize(self, spare.append, self._recorder)

        def again() -> Tensor:
            result = step(second := Trace(trace))
            if len(second.events) < len(trace.events):
                raise Deviation("it does less the second time")
            return result

        try:
            return self._recorder.capture(again)
        except RuntimeError as error:
            log.info("A step cannot be captured: %s", error)
            return None
