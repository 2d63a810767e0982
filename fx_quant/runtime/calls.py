"""One call of a model that is compiled in place. The graphs that run in it share what it holds."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fx_quant.model.naming import Names
from fx_quant.model.reporting import Run
from fx_quant.runtime.progress import Progress
from fx_quant.runtime.replay import Trace


@dataclass
class Call:
    compiler: object = None
    # Calls of each kind get their own graphs. Those of any kind but None keep state from call to call.
    kind: Hashable = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # Inductor's, as defaults for the user's.
    trace: Trace | None = None
    is_plain: bool = False  # Nothing is compiled or quantized.
    is_whole: bool = False  # The model is compiled as one graph, even if it has blocks.
    is_packed: bool = False  # Its one row holds the tokens of many requests, so one graph serves any length.
    has_graph_break: bool = False  # In one of its regions.
    progress: Progress | None = None
    block: nn.Module | None = None  # The one that is running, if its index is symbolic.
    # For a region, what is called in its place, with a function that runs it and its positional arguments.
    wrappers: Mapping[nn.Module, Callable[..., Any]] = field(default_factory=dict)
    # The module whose eager code is running, and the products of its heads that have been deferred.
    between: tuple[nn.Module, list[Any]] | None = None
    has_deferred: bool = False
    before_tracing: Callable[[], None] | None = None
    # The graphs that have run, each with whether it is a whole frame.
    runs: dict[Run, bool] = field(default_factory=dict)
    # The weight cache's entries that have been used, and those that were checked at the start.
    entries: set[Any] = field(default_factory=set)
    checked: set[Any] = field(default_factory=set)
    summaries: dict[Hashable, tuple[Tensor, Any]] = field(default_factory=dict)
    names: dict[nn.Module, Names] = field(default_factory=dict)


class _Thread(threading.local):
    call: Call | None = None


_thread = _Thread()


def current() -> Call | None:
    return _thread.call


@contextlib.contextmanager
def running(call: Call) -> Iterator[Call]:
    outer, _thread.call = _thread.call, call
    try:
        yield call
    finally:
        _thread.call = outer
        if call.progress is not None:
            call.progress.finish()


def names_in(model: nn.Module, weights: Any = ()) -> Names:
    """Found once in a call, and again if the model has been given other `weights` since."""
    known = {} if _thread.call is None else _thread.call.names
    if model not in known or not all(map(known[model].still_holds, weights)):
        known[model] = Names(model)
    return known[model]
