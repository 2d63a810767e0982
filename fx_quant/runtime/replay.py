"""CUDA graphs of a compiled function whose tensors stay where they are from call to call."""

import logging
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from fx_quant._base.cuda_graphs import Recorder
from fx_quant._base.torch_api.tensors import storage_address
from fx_quant.runtime.inductor import Compiled
from fx_quant.runtime.runner import activity

log = logging.getLogger("fx_quant")

_MOST_GRAPHS = 32
# cuBLAS keeps a workspace for each stream for good, so recorders are used again instead of being dropped.
_spare: dict[torch.device, list[Recorder]] = defaultdict(list)


class Replays:
    """The graphs share scratch memory, so one's result must be read before another runs."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[object, tuple[Any, Any]] = OrderedDict()
        self._recorder: Recorder | None = None

    def start(self, call: Callable[[], Any], code: CodeType) -> tuple[Any, Callable[[], Any]]:
        """The result of `call`, and a function that repeats it for as long as no weight or setting changes.

        `call` runs the compiled function `code`. That goes through Dynamo's guards and the weight cache,
        and the graph is looked up by what they arrive at, so a stale one is never found.
        """
        found = []

        def intercept(compiled: Compiled, inputs: Sequence[Any]) -> Any:
            key = (
                compiled,
                *(
                    (storage_address(x), x.storage_offset(), x.shape) if isinstance(x, Tensor) else x
                    for x in inputs
                ),
            )
            if key in self._graphs:
                self._graphs.move_to_end(key)
                replay, outputs = self._graphs[key]
                if replay is None:
                    outputs = compiled(*inputs)
                else:
                    replay()
            else:
                outputs = compiled(
                    *inputs
                )  # Kernels are loaded and tuned now, as a capture would refuse that.
                self._add(key, compiled, inputs)
            # The inputs keep the cached weights alive, whatever happens to the model meanwhile.
            found.append((*self._graphs[key], inputs))
            return outputs

        earlier, activity.interception = activity.interception, (code, intercept)
        try:
            result = call()
        finally:
            activity.interception = earlier
        if not found:
            log.info("The step has a graph break, so it runs without a CUDA graph.")
        if not found or found[0][0] is None:
            return result, call

        def repeat() -> Any:
            replay, outputs, _ = found[0]
            replay()
            return outputs[0]

        return result, repeat

    def _add(self, key: object, compiled: Compiled, inputs: Sequence[Any]) -> None:
        try:
            self._graphs[key] = self._capture(compiled, inputs)
        except RuntimeError as error:
            log.warning("The step cannot be captured, so it runs without a CUDA graph: %s", error)
            self._graphs[key] = None, None
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)

    def _capture(self, compiled: Compiled, inputs: Sequence[Any]) -> tuple[Any, Any]:
        devices = {each.device for each in inputs if isinstance(each, Tensor)}
        if len(devices) != 1:
            raise RuntimeError(f"its tensors are on {len(devices)} devices")
        if self._recorder is None:
            spare = _spare[device := devices.pop()]
            self._recorder = spare.pop() if spare else Recorder(device)
            weakref.finalize(self, spare.append, self._recorder)
        replay, outputs = self._recorder.capture(lambda: compiled(*inputs))
        if len(outputs) != 1:
            raise RuntimeError("it changes Python objects, which a replay would not do")
        return replay, outputs
