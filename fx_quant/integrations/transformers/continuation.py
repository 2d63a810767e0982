"""The calls of a model that follow the prompt's, each on what the model prepares for it."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from fx_quant.integrations.transformers import obstacles, private
from fx_quant.integrations.transformers.decoder import Decoder
from fx_quant.integrations.transformers.kv_cache import LARGEST_FIRST_POSITION
from fx_quant.runtime.compiler import LONGEST_STEP


class Continuation:
    """It runs the prompt when it is made. Lengths count the tokens of the loop's own sequences."""

    def __init__(self, decoder: Decoder, prompt: Tensor, config: Any, arguments: dict[str, Any]) -> None:
        self.decoder, self.length, decoder.copies_logits = decoder, prompt.shape[1], False
        self.outputs = private.prefill(decoder.model, prompt, config, arguments)
        # The arguments at the latest lengths, since a draft model may go back to any of them.
        self._arguments = deque([(self.length, arguments)], maxlen=LONGEST_STEP + 2)
        # All that transformers' own methods do for the next token is to move it on by one position.
        self._moves_on = private.prepares_as_usual(decoder.model) and "token_type_ids" not in arguments
        self._most_taken_back, self._recording, self._has_a_new_cache = 0, None, False
        self._edges: list[float] = []

    @property
    def cache(self) -> Any:
        return next((each for each in self.outputs.values() if isinstance(each, Cache)), None)

    @property
    def can_undo(self) -> bool:
        """A model that prepares its own inputs may replace its cache, which cannot be undone."""
        return self._moves_on and self.decoder.can_undo

    def logits_after(self, sequences: Tensor) -> Tensor:
        """For each token that the model has not seen, or just the first. The next call may overwrite them."""
        count = sequences.shape[1] - self.length
        if self._moves_on and (outputs := self.decoder.step_on(sequences[:, -count:])) is not None:
            self.outputs = outputs
        else:
            inputs = self._prepared(sequences, count)
            if count > 1 and private.tokens_in(inputs).shape[1] != count:
                self._refuse_guesses("the model takes only one new token at a time")
                inputs, count = self._prepared(sequences[:, : self.length + 1], 1), 1
            self._call(inputs)
        self.length += count
        return self.outputs.logits[:, -count:]

    def arguments_at(self, length: int) -> dict[str, Any]:
        while self._arguments[-1][0] >= length:
            self._arguments.pop()
        known, arguments = self._arguments[-1]
        self._arguments.append((length, self._longer(arguments, length - known)))
        return self._arguments[-1][1]

    def allow_taking_back(self, most: int) -> None:
        """From now on, `crop` may remove this many tokens."""
        self._most_taken_back, self._recording = most, self.cache
        private.record_past(self.cache, most)
        config = self.decoder.model.config.get_text_config(decoder=True)
        table = getattr(config, "max_position_embeddings", None) or math.inf
        unseen = int(self.cache.get_seq_length()) - self.length  # In a caller's cache, or as embeddings.
        end = table - LARGEST_FIRST_POSITION
        self._edges = sorted(min(each, end) - unseen for each in (*private.rotary_switches(config), end))
        if private.counts_from_the_end(self.decoder.model):
            self._refuse_guesses("an activated LoRA would skip some of them")

    @property
    def room(self) -> int:
        """The most tokens in the next step. Some tables of positions end, or change with the last token."""
        edge = next((each for each in self._edges if each >= self.length), self.length)
        return 1 if self._has_a_new_cache else int(min(max(edge - self.length, 1), LONGEST_STEP))

    @property
    def has_positions(self) -> bool:
        return self.length < self._edges[-1]

    def crop(self, length: int) -> None:
        """Keep no more than this many tokens in the cache."""
        count, self.length = max(self.length - length, 0), min(length, self.length)
        self.cache.crop(-count)

    def _refuse_guesses(self, reason: str) -> None:
        self._edges = [-math.inf]
        obstacles.warn(self.decoder.model, f"generate() makes no guesses, because {reason}.")

    def _prepared(self, sequences: Tensor, count: int) -> dict[str, Any]:
        model = self.decoder.model
        arguments = self._longer(self.arguments_at(self.length + 1), count - 1)
        new = count if arguments.get("use_cache", True) else None
        inputs = model.prepare_inputs_for_generation(sequences, next_sequence_length=new, **arguments)
        if count > 1 and "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0  # All of them, with no number that a graph would depend on.
        return inputs

    def _call(self, inputs: dict[str, Any]) -> None:
        decoder, model = self.decoder, self.decoder.model
        if not any(each is decoder.cache for each in inputs.values()):
            decoder.finish()
            decoder.refuse("the model replaces its cache")
        self.outputs = model(**inputs, return_dict=True)
        self._has_a_new_cache = self._recording is not None and self.cache is not self._recording
        if self._has_a_new_cache:
            self._recording = self.cache
            private.record_past(self.cache, self._most_taken_back)

    def _longer(self, arguments: dict[str, Any], count: int) -> dict[str, Any]:
        """A model's own method may only know how to add one token."""
        for more in [count] if self._moves_on and count else [1] * count:
            arguments = private.update_arguments(self.decoder.model, self.outputs, dict(arguments), more)
        return arguments


class HostCopy:
    """Brings a step's outcome to the host without making it wait for later work."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies, device = [each.to("cpu", non_blocking=True) for each in tensors], tensors[0].device
        self._copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> list[Tensor]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copies
