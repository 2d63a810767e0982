"""A line that says what is being compiled, and for how long the call has waited."""

import time
from typing import Any

from tqdm.auto import tqdm


class Progress:
    """It shows nothing for a call that compiles nothing."""

    def __init__(self, subject: str) -> None:
        self.subject, self._start = subject, time.perf_counter()
        self._compiled: dict[str, None] = {}
        self._line: Any = None

    def start_graph(self) -> None:
        self._compiled[self.subject] = None
        if self._line is None:
            self._line = tqdm(bar_format="{desc}")
        self._line.set_description_str(f"fx_quant: compiling {self.subject}, {self._seconds():.0f} s so far")

    def finish(self) -> None:
        if self._line is not None:
            self._line.set_description_str(
                f"fx_quant: compiled {', '.join(self._compiled)} in {self._seconds():.1f} s"
            )
            self._line.close()

    def _seconds(self) -> float:
        return time.perf_counter() - self._start
