"""Choosing tokens from logits, and telling when to stop."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, generation

NO_TOKEN = -1  # Drawn from probabilities that are NaN.
# These give the same scores for the same tokens, however often and in whatever order they are called.
_STATELESS = {
    *(f"{each}LogitsWarper" for each in ("Temperature", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")),
    *(f"{each}LogitsProcessor" for each in ("MinLength", "MinNewTokensLength", "RepetitionPenalty")),
    *(f"{each}LogitsProcessor" for each in ("NoRepeatNGram", "NoBadWords", "SequenceBias", "InfNanRemove")),
    *(f"{each}LogitsProcessor" for each in ("SuppressTokens", "SuppressTokensAtBegin")),
    *(f"{each}LogitsProcessor" for each in ("ForcedBOSToken", "ForcedEOSToken")),
    "LogitNormalization",
}
# These only rule out the tokens in one attribute.
_BARRING = {
    generation.MinLengthLogitsProcessor: "eos_token_id",
    generation.MinNewTokensLengthLogitsProcessor: "eos_token_id",
    generation.SuppressTokensLogitsProcessor: "suppress_tokens",
    generation.SuppressTokensAtBeginLogitsProcessor: "begin_suppress_tokens",
}


def choose(scores: Tensor, at_random: bool) -> Tensor:
    return torch.multinomial(scores.softmax(-1), 1) if at_random else _argmax(scores)


def _argmax(scores: Tensor) -> Tensor:
    """In two steps, since torch gives each row of the vocabulary to a single SM."""
    run = math.gcd(scores.shape[-1], 256)
    if run < 32:
        return scores.argmax(-1, keepdim=True)
    peaks, places = scores.unflatten(-1, (-1, run)).max(-1)
    best = peaks.argmax(-1, keepdim=True)
    return places.gather(-1, best).add_(best, alpha=run)


def is_stateless(processor: Any) -> bool:
    name = type(processor).__name__
    return name in _STATELESS and type(processor) is getattr(generation, name)


def barred_by(processors: Any) -> list[Tensor] | None:
    """The tokens that they may rule out. None if they do anything else."""
    only_bar = all(type(each) in _BARRING for each in processors)
    return [getattr(each, _BARRING[type(each)]) for each in processors] if only_bar else None


def processed(processors: Any, sequences: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:  # The list's own call would inspect each one every time.
        scores = processor(sequences, scores)
    return scores


class Dice:
    """Draws as `torch.multinomial` does, with one throw for each position of one sequence.

    A draft model that draws with the same throws tends to get the same tokens, and cannot change the result.
    """

    def __init__(self, at_random: bool) -> None:
        self.at_random, self._throws = at_random, dict[int, Tensor]()

    def choose(self, scores: Tensor, first: int) -> Tensor:
        """A token for each row of `scores`, which are for the positions from `first` on."""
        if not self.at_random:
            return _argmax(scores)
        positions, odds = range(first, first + len(scores)), scores.softmax(-1)
        for position in positions:
            if position not in self._throws:
                self._throws[position] = torch.empty_like(odds[:1]).exponential_()
        tokens = _argmax(odds / torch.cat([self._throws[each] for each in positions]))
        return tokens.masked_fill_(odds[:, :1].isnan(), NO_TOKEN)

    def forget(self, position: int) -> None:
        self._throws.pop(position, None)


class Stops:
    """The stopping criteria. The two usual ones are worked out here, in fewer launches."""

    def __init__(self, criteria: Any, pad: Tensor | None, prompt: Tensor) -> None:
        self.finished = torch.zeros(len(prompt), 1, dtype=torch.bool, device=prompt.device)
        self._lengths = [each for each in criteria if type(each) is MaxLengthCriteria]
        self.longest = min((each.max_length for each in self._lengths), default=math.inf)
        ends = [each.eos_token_id.view(-1) for each in criteria if type(each) is EosTokenCriteria]
        self._ends = torch.cat([each.to(prompt.device) for each in ends]) if ends else None
        self._others = [each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)]
        pads = len(prompt) > 1 and pad is not None and any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = pad.to(prompt.device) if pads and pad is not None else None

    @property
    def end_tokens(self) -> list[int]:
        return [] if self._ends is None else self._ends.tolist()

    def padded(self, tokens: Tensor) -> Tensor:
        return tokens if self._pad is None else torch.where(self.finished, self._pad, tokens)

    def look_for_ends(self, tokens: Tensor) -> None:
        if (ends := self._ends) is not None:
            self.finished |= tokens == ends if len(ends) == 1 else (tokens == ends).any(-1, keepdim=True)

    def ask_others(self, sequences: Tensor, scores: Any) -> bool:
        """Returns whether there are any, which may have changed `finished`."""
        for criterion in self._others:
            self.finished[:, 0] = self.finished[:, 0] | criterion(sequences, scores)
        for criterion in self._lengths:
            # Asked about no rows, it still warns of a length that the model was not made for.
            if sequences.shape[1] >= (criterion.max_position_embeddings or math.inf):
                criterion(sequences[:0], scores)
        return bool(self._others)
