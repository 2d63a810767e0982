"""The decoding loop that checks several guessed tokens in one step.

It chooses each token as the plain loop would, from the model's own logits. A guess only decides whether the
logits after that token are there already, so no guess can change the result.
"""

import contextlib
import itertools
import logging
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from fx_quant.integrations.transformers import guessers, private, step_cache
from fx_quant.integrations.transformers.choosing import NO_TOKEN, Dice, Stops, is_stateless, processed
from fx_quant.integrations.transformers.continuation import Continuation, HostCopy
from fx_quant.integrations.transformers.decoder import Decoder
from fx_quant.integrations.transformers.sampling import Results, may_run_ahead

log = logging.getLogger("fx_quant")

_NARROWEST = 4  # A step with guesses is padded to this many tokens, or the next power of two.
tokens_a_step = weakref.WeakKeyDictionary[Any, float]()  # In a model's last request.


def serves(prompt: Tensor, cache: Any, config: Any) -> bool:
    """An ensemble changes the result on purpose. transformers' loop runs or refuses the other cases."""
    is_dynamic = type(step_cache.self_and_cross(cache)[0]) is DynamicCache
    return len(prompt) == 1 and is_dynamic and getattr(config, "assistant_ensemble_weight", None) is None


def speculate(
    decoder: Decoder,
    prompt: Tensor,
    is_cache_visible: bool,
    /,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    model, dice = decoder.model, Dice(bool(generation_config.do_sample))
    stops, results = Stops(stopping_criteria, None, prompt), Results(generation_config)
    if not results.reads_all_logits:
        decoder.want_only_the_largest_logit(logits_processor)
    with contextlib.ExitStack() as stack:
        guesser = guessers.made_for(
            model, prompt, generation_config, logits_processor, arguments, dice, stack
        )
        loop = _Loop(prompt, logits_processor, dice, stops, results, streamer, is_cache_visible)
        calls = guesser.start(decoder, prompt, generation_config, arguments)
        stack.enter_context(private.restoring_records(decoder.cache))
        stack.callback(decoder.finish, gives_back=is_cache_visible)
        calls.allow_taking_back(guesser.most)
        stack.callback(lambda: calls.crop(loop.cached))
        with private.decoding_settings(model):
            steps = loop.run(calls, guesser)
        guesser.finish()
    tokens_a_step[model] = (loop.length - prompt.shape[1] - 1) / steps if steps else 1.0
    log.info("generate() made %.2f tokens a step.", tokens_a_step[model])
    if streamer is not None:
        streamer.end()
    return results.output(loop.sequence, calls)


class _Loop:
    def __init__(
        self,
        prompt: Tensor,
        processors: Any,
        dice: Dice,
        stops: Stops,
        results: Results,
        streamer: Any,
        is_cache_visible: bool,
    ) -> None:
        self.sequence, self._processors, self._dice, self._stops = prompt, processors, dice, stops
        self._results, self._streamer, self._is_cache_visible = results, streamer, is_cache_visible
        self.cached = self.length  # The tokens that the plain loop's cache would hold by now.
        self._ends, self._is_finished = stops.end_tokens, False
        # Other processors see only tokens that are sure to stay, which costs a wait for each.
        self._chooses_at_once = all(map(is_stateless, processors))
        self._ahead: Tensor | None = None  # The logits of a step that was started before its token was read.

    @property
    def length(self) -> int:
        return self.sequence.shape[1]

    def run(self, calls: Continuation, guesser: guessers.Guesser) -> int:
        """Returns the number of steps."""
        guessed, logits, steps = self.sequence, calls.outputs.logits[:, -1:], 0
        while True:
            count = guessed.shape[1] - self.length
            may_go_on = guesser.is_resting and not count and self.length + 1 < self._stops.longest
            tokens = self._accept(guessed, logits[0, : count + 1], calls if may_go_on else None)
            if self._is_finished:
                return steps
            guesser.learn(self.sequence, tokens, count)
            if self._ahead is None:
                guessed, logits = self._step(calls, guesser)
            else:
                guessed, logits, self._ahead = self.sequence, self._ahead, None
            steps += 1

    def _step(self, calls: Continuation, guesser: guessers.Guesser) -> tuple[Tensor, Tensor]:
        """The sequence with its guesses, and the logits from its last sure token on."""
        calls.crop(self.length - 1)
        widest = min(calls.room, guesser.most + 1)
        guessed = guesser.extend(self.sequence, int(min(widest, self._stops.longest - self.length)) - 1)
        count = guessed.shape[1] - calls.length
        width = min(max(1 << (count - 1).bit_length(), _NARROWEST), widest)
        if 1 < count < width and calls.decoder.may_replay_guesses:
            return guessed, calls.logits_after(torch.cat([guessed, *[guessed[:, -1:]] * (width - count)], -1))
        return guessed, calls.logits_after(guessed)

    def _accept(self, guessed: Tensor, found: Tensor, calls: Continuation | None) -> list[int]:
        """Add tokens up to the first that was not guessed. With `calls`, the next step may be started."""
        accepted = []
        for rows in [found] if self._chooses_at_once else found.split(1):
            first = self.cached = self.length
            logits, scores = self._scores(guessed, rows)
            tokens = self._dice.choose(scores, first).view(1, -1)
            grown = torch.cat([self.sequence, tokens], -1)
            copy = HostCopy(tokens[0], guessed[0, first : first + len(rows)])
            if calls is not None and may_run_ahead(calls, self._is_cache_visible, self._streamer):
                calls.crop(first)
                self._ahead = calls.logits_after(grown)
            on_host = itertools.zip_longest(*(each.tolist() for each in copy.wait()))
            for row, (token, guess) in enumerate(on_host):
                if self._results.kept:
                    self._results.add(scores[row, None].clone(), logits[row, None].clone())
                self._add(token, grown[:, : first + row + 1])
                accepted.append(token)
                if self._is_finished or token != guess:
                    return accepted
        return accepted

    def _scores(self, guessed: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self._results.reads_all_logits or self._processors or logits.device != guessed.device:
            logits = logits.to(guessed.device, torch.float32, copy=True)
        if not self._processors:
            return logits, logits
        rows = enumerate(logits.split(1), self.length)
        return logits, torch.cat([processed(self._processors, guessed[:, :end], row) for end, row in rows])

    def _add(self, token: int, sequence: Tensor) -> None:
        if token == NO_TOKEN:
            raise RuntimeError("No token can be drawn, since the scores are NaN or rule out every token.")
        self._dice.forget(self.length)
        self.cached, self.sequence, stops = self.length, sequence, self._stops
        is_stopped = stops.ask_others(sequence, self._results.kept.get("scores")) and bool(stops.finished)
        self._is_finished = is_stopped or token in self._ends or self.length >= stops.longest
        if self._streamer is not None:
            self._streamer.put(torch.tensor([token], device="cpu"))
