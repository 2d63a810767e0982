"""Refusing a request that would spoil or end the others."""

import functools
from typing import Any

import numpy


def too_long(state: Any, longest: int) -> ValueError:
    return ValueError(
        f"Request {state.request_id} is too long: the cache and the model's positions allow {longest} tokens."
    )


@functools.cache
def checking(plain: Any) -> Any:
    """A subclass of one of transformers' schedulers. Its processor fails a request for which this raises."""

    class Checking(plain):
        longest = vocabulary = 0
        is_admitting = False  # Otherwise a request that is added has been here before.
        has_arrivals = False

        def add_waiting_request(self, state: Any) -> None:
            if self.is_admitting:
                if state.request_id in self.active_requests or state.request_id in self.waiting_requests:
                    raise ValueError(f"Another request with the id {state.request_id} has not finished.")
                _check(state, self.longest, self.vocabulary)
                self.has_arrivals = True
            super().add_waiting_request(state)

    return Checking


def _check(state: Any, longest: int, vocabulary: int) -> None:
    tokens, options = numpy.asarray(state.initial_tokens), state.logit_processor_kwargs
    if len(tokens) > longest:
        raise too_long(state, longest)
    are_tokens = (
        tokens.ndim == 1 and tokens.dtype.kind in "iu" and 0 <= tokens.min() <= tokens.max() < vocabulary
    )
    is_whole = isinstance(new := state.max_new_tokens, int | numpy.integer | None)
    needs = {
        f"a prompt of tokens from 0 to {vocabulary - 1}": are_tokens,
        "a whole number for max_new_tokens": is_whole,
        "room for new tokens within max_new_tokens or max_length": not is_whole or new is None or new >= 0,
        "a positive temperature": options.get("temperature", 1) > 0,
    }
    if missing := next((need for need, is_met in needs.items() if not is_met), None):
        raise ValueError(f"Request {state.request_id} needs {missing}.")
    if "top_k" in options:
        options["top_k"] = min(options["top_k"], vocabulary)
