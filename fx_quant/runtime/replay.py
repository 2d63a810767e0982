"""CUDA graphs of a step that is seen to repeat: the same graphs, ops, scalars and addresses, twice."""

import logging
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from fx_quant._base.cuda_graphs import Recorder
from fx_quant._base.torch_api.tensors import has_own_dispatch, storage_address

log = logging.getLogger("fx_quant")

GRAPH_BREAK = "a step has a graph break"
_MOST_GRAPHS = 32
# These wait for the GPU, and what the host then does with their result would not be replayed.
_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "allclose", "is_nonzero"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__format__", "__repr__"}
# cuBLAS keeps a workspace for each stream for good, so recorders are used again instead of being dropped.
_spare: dict[torch.device, list[Recorder]] = defaultdict(list)


class Deviation(RuntimeError):
    """The step did not do what it did before."""


class Trace:
    """All that one run of a step does. A run that is `expected` to repeat another stops where it does not."""

    def __init__(self, device: torch.device, expected: "Trace | None" = None) -> None:
        self.device, self.expected, self.events = device, expected, list[object]()
        self.obstacle: str | None = None  # Why it cannot be replayed.
        self.held: dict[int, Tensor] = {}  # What it reads and did not make, by address.
        self._made: set[int] = set()

    def run_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(op, "__name__", "")
        if name == "__get__" and op.__self__.__name__ in ("shape", "dtype", "device", "ndim"):
            return op(*args, **kwargs)
        if name in _READS:
            self.obstacle = "a step reads a tensor's values on the host"
        if op is torch.tensor and len(args) == 1 and isinstance(args[0], int | float):
            op, args = torch.full, ((), args[0])  # A copy from the host cannot be captured.
        return self.run(name, op, args, kwargs)

    def run(
        self, name: object, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        event = name, *map(self._described, flat([*args, *kwargs.values()]))
        if self.expected and self.expected.events[len(self.events) : len(self.events) + 1] != [event]:
            raise Deviation("a step does something else each time")
        self.events.append(event)
        result = function(*args, **kwargs)
        made = {storage_address(debug_unwrap(each)) for each in flat([result]) if _has_memory(each)}
        self._made |= made - self.held.keys()
        return result

    def _described(self, operand: Any) -> object:
        if not isinstance(operand, Tensor):
            return operand if isinstance(operand, int | torch.dtype | None) else repr(operand)
        operand = debug_unwrap(operand)  # Under vmap, as in some masks.
        is_made = not _has_memory(operand) or (address := storage_address(operand)) in self._made
        # Dynamo passes a Python float as a new scalar on the CPU, which a kernel takes by value.
        if operand.device != self.device and (
            operand.dim() or not (is_made or operand.dtype == torch.double)
        ):
            self.obstacle = f"a step uses tensors on both {self.device} and {operand.device}"
        if operand.is_cpu and not operand.dim() and operand.dtype == torch.double:
            return operand.item()
        if is_made:
            return operand.shape
        self.held[address] = operand
        return address, operand.storage_offset(), operand.shape, operand.stride(), operand.dtype


def flat(values: Sequence[Any]) -> list[Any]:
    """As `tree_leaves`, which is slow for the hundreds of plain tensors that a step takes."""
    found = []
    for each in values:
        is_slice = isinstance(each, slice)
        parts = (each.start, each.stop, each.step) if is_slice else each
        found += flat(parts) if is_slice or isinstance(each, list | tuple) else [each]
    return found


def _has_memory(value: object) -> bool:
    return isinstance(value, Tensor) and not has_own_dispatch(value) and value.layout == torch.strided


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class Replays:
    """The graphs share scratch memory, so one's result must be read before another runs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: OrderedDict[object, tuple[Callable[[], None], Any] | str] = OrderedDict()
        self._recorder: Recorder | None = None

    def of(self, step: Callable[[Trace], Any], trace: Trace) -> Callable[[], Any]:
        """What repeats the run of `step` that gave `trace`. The caller keeps `trace.held` in place.

        That run went through Dynamo's guards and the weight cache, so a stale graph is never found.
        """
        key = tuple(trace.events)
        if key not in self._graphs:
            self._graphs[key] = self._capture(step, trace)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        if isinstance(graph := self._graphs[key], str):
            raise Deviation(graph)

        def repeat() -> Any:
            graph[0]()
            return graph[1]

        return repeat

    def _capture(self, step: Callable[[Trace], Any], trace: Trace) -> tuple[Callable[[], None], Any] | str:
        if self._recorder is None:
            spare = _spare[self.device]
            self._recorder = spare.pop() if spare else Recorder(self.device)
            weakref.finalize(self, spare.append, self._recorder)

        def again() -> Any:
            result = step(second := Trace(self.device, trace))
            if len(second.events) < len(trace.events):
                raise Deviation("a step does less the second time")
            return result

        try:
            return self._recorder.capture(again)
        except RuntimeError as error:
            cause = getattr(error, "inner_exception", error)
            log.info("A step cannot be captured: %s", cause)
            return str(cause) if isinstance(cause, Deviation) else "a step cannot be captured"
