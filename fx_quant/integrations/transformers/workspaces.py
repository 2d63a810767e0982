"""Lending each request a `Workspace`, and finding the `Decoder` that serves a call of the model."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fx_quant.integrations.transformers.decoder import Decoder, Workspace

_IDLE = "_fx_quant_workspaces"
_LARGEST_KEPT = 2**31  # Bytes. A request that needs more takes long enough to capture its steps again.
_lock = threading.Lock()
_decoders: dict[int, Decoder] = {}  # By the id of the request's cache.


class _Idle(list[Workspace]):
    """A model's workspaces that no request is using. Threads that overlap each get their own."""

    def __init__(self, model: Any = None) -> None:
        # They refer to the model's attributes, which would otherwise outlive it until garbage is collected.
        self._watcher = None if model is None else weakref.ref(model, lambda _: self.clear())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, ()

    def is_of(self, model: Any) -> bool:
        return self._watcher is not None and self._watcher() is model


def stand_in(model: Any, kwargs: Mapping[str, Any]) -> Callable[..., Any] | None:
    found = (_decoders.get(id(each)) for each in kwargs.values())
    return next((each.forward for each in found if each is not None and each.model is model), None)


def free(model: Any) -> None:
    vars(model).get(_IDLE, []).clear()


@contextlib.contextmanager
def lent(model: Any) -> Iterator[Workspace]:
    device = model.device
    with _lock:
        if not (isinstance(idle := vars(model).get(_IDLE), _Idle) and idle.is_of(model)):
            idle = vars(model)[_IDLE] = _Idle(model)
        idle[:] = [each for each in idle if each.replays.device == device]
        workspace = idle.pop() if idle else Workspace(device)
    if workspace.finished is not None:  # Its last step may still be running, on another stream.
        torch.cuda.current_stream(device).wait_event(workspace.finished)
    try:
        yield workspace
    finally:
        if device.type == "cuda":
            workspace.finished = torch.cuda.current_stream(device).record_event()
        if workspace.arena.size() <= _LARGEST_KEPT:
            with _lock:
                idle.append(workspace)


@contextlib.contextmanager
def decoding(
    model: Any, cache: Any, most: int, *, is_visible: bool = False, has_callbacks: bool = False
) -> Iterator[Decoder]:
    """The cache `is_visible` if anyone will read it afterwards."""
    with lent(model) as workspace:
        decoder = _decoders[id(cache)] = Decoder(model, cache, workspace, most, has_callbacks=has_callbacks)
        try:
            yield decoder
        finally:
            _decoders.pop(id(cache), None)
            decoder.finish(gives_back=is_visible)
