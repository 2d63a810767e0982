"""The decoding loop for greedy search and sampling. The host stays one step ahead of the GPU."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria

from fx_quant.integrations.transformers import private
from fx_quant.integrations.transformers.decoder import Decoder


@dataclass
class Generated:
    sequences: Tensor
    scores: tuple[Tensor, ...] | None
    logits: tuple[Tensor, ...] | None


def sample(
    decoder: Decoder,
    logits: Tensor,
    prompt: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> Generated:
    """`logits` are those of the prompt. Processors, criteria and the generator see just what they would in
    transformers' own loop: the only work done ahead of time is a forward pass."""
    keeps = config.return_dict_in_generate
    found = Generated(
        prompt, () if keeps and config.output_scores else None, () if keeps and config.output_logits else None
    )
    stops, host = _Stops(criteria, private.pad_token(config), prompt), _HostCopy(prompt)
    is_kept = processors or found.scores is not None or found.logits is not None
    while True:
        logits = logits.clone() if is_kept else logits
        scores = processors(found.sequences, logits) if processors else logits
        found.scores = None if found.scores is None else (*found.scores, scores)
        found.logits = None if found.logits is None else (*found.logits, logits)
        tokens = stops.padded(_choose(scores, config.do_sample))
        found.sequences = torch.cat([found.sequences, tokens], -1)
        is_last = stops.update(found.sequences, tokens, found.scores)
        host.start(stops.finished, None if streamer is None else tokens)
        # The first token goes out at once, since the first step may have to be compiled or captured.
        runs_ahead = (
            tokens.is_cuda
            and not is_last
            and (streamer is None or found.sequences.shape[1] > prompt.shape[1] + 1)
        )
        if runs_ahead:
            logits = decoder.step(found.sequences[:, -1:])
        is_finished, on_host = host.wait()
        if streamer is not None:
            streamer.put(on_host)
        if is_last or is_finished:
            break
        if not runs_ahead:
            logits = decoder.step(found.sequences[:, -1:])
        decoder.accept_step()
    return found


def _choose(scores: Tensor, at_random: bool) -> Tensor:
    return torch.multinomial(scores.softmax(-1), 1) if at_random else _argmax(scores)


def _argmax(scores: Tensor) -> Tensor:
    """In two steps, since torch gives each row of the vocabulary to a single SM."""
    run = math.gcd(scores.shape[-1], 256)
    if run < 32:
        return scores.argmax(-1, keepdim=True)
    peaks, places = scores.unflatten(-1, (-1, run)).max(-1)
    best = peaks.argmax(-1, keepdim=True)
    return places.gather(-1, best).add_(best, alpha=run)


class _Stops:
    """The stopping criteria. The two usual ones are worked out here, in fewer launches."""

    def __init__(self, criteria: Any, pad: Tensor | None, prompt: Tensor) -> None:
        self.finished = torch.zeros(len(prompt), 1, dtype=torch.bool, device=prompt.device)
        self._lengths = [each for each in criteria if type(each) is MaxLengthCriteria]
        self._ends = [
            each.eos_token_id.to(prompt.device).view(-1)
            for each in criteria
            if type(each) is EosTokenCriteria
        ]
        self._others = [each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)]
        pads = len(prompt) > 1 and pad is not None and any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = pad.to(prompt.device) if pads and pad is not None else None

    def padded(self, tokens: Tensor) -> Tensor:
        return tokens if self._pad is None else torch.where(self.finished, self._pad, tokens)

    def update(self, sequences: Tensor, tokens: Tensor, scores: Any) -> bool:
        """Returns whether the sequences are as long as they may be."""
        for ends in self._ends:
            self.finished |= tokens == ends if len(ends) == 1 else (tokens == ends).any(-1, keepdim=True)
        for criterion in self._others:
            self.finished[:, 0] = self.finished[:, 0] | criterion(sequences, scores)
        # Asked about no rows, it still warns of a length that the model was not made for.
        for criterion in self._lengths:
            criterion(sequences[:0], scores)
        return any(sequences.shape[1] >= criterion.max_length for criterion in self._lengths)


class _HostCopy:
    """Brings a step's outcome to the host without making it wait for later work."""

    def __init__(self, prompt: Tensor) -> None:
        self._stream = torch.cuda.current_stream(prompt.device) if prompt.is_cuda else None

    def start(self, finished: Tensor, tokens: Tensor | None) -> None:
        self._finished = finished.to("cpu", non_blocking=True)
        self._tokens = None if tokens is None else tokens[:, 0].to("cpu", non_blocking=True)
        self._copied = None if self._stream is None else self._stream.record_event()

    def wait(self) -> tuple[bool, Tensor | None]:
        if self._copied is not None:
            self._copied.synchronize()
        return bool(self._finished.all()), self._tokens
