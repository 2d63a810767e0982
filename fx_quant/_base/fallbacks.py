"""How fx_quant says that it is doing less than it was asked to."""

import warnings


class FallbackWarning(UserWarning):
    """The result is right, but the config was not followed in full, or not at full speed."""


class FallbackError(RuntimeError):
    """Raised in place of a `FallbackWarning` under ``Config(strict=True)``."""


class Announcer:
    """Warns once per message. If strict, it raises every time."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if self._strict:
            raise FallbackError(message)
        self.warn(message)

    def warn(self, message: str) -> None:
        if message not in self._said:
            warnings.warn(f"fx_quant: {message}", FallbackWarning, stacklevel=2)
            self._said.add(message)
