"""The decoding loop for greedy search and sampling. The host stays one step ahead of the GPU."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EosTokenCriteria, MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from fx_quant.integrations.transformers import private
from fx_quant.integrations.transformers.decoder import Decoder


class _Calls:
    """The model's calls after the first, each on what the model prepares for it."""

    def __init__(self, decoder: Decoder, arguments: dict[str, Any], outputs: Any) -> None:
        self._decoder, self.arguments, self._outputs, self._pending = decoder, arguments, outputs, 1
        # All that transformers' own methods do for the next token is to move it on by one position.
        self._moves_on = private.prepares_as_usual(decoder.model) and "token_type_ids" not in arguments

    def logits_after(self, sequences: Tensor) -> Tensor:
        decoder, model = self._decoder, self._decoder.model
        if (
            self._moves_on
            and decoder.is_replaying
            and (outputs := decoder.step_on(sequences[:, -1:])) is not None
        ):
            self._pending += 1
            return outputs.logits
        self.arguments = private.update_arguments(model, self._outputs, self.arguments, self._pending)
        count = 1 if self.arguments.get("use_cache", True) else None
        inputs = model.prepare_inputs_for_generation(sequences, next_sequence_length=count, **self.arguments)
        if not any(each is decoder.cache for each in inputs.values()):
            decoder.finish()
            decoder.refuse("the model replaces its cache")
        self._outputs, self._pending = model(**inputs, return_dict=True), 1
        return self._outputs.logits

    @property
    def can_undo(self) -> bool:
        """A model that prepares its own inputs may replace its cache, which cannot be undone."""
        return self._moves_on and self._decoder.can_undo

    @property
    def cache(self) -> Any:
        return next((each for each in self._outputs.values() if isinstance(each, Cache)), None)


def sample(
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
    """Processors, criteria and the generator see just what they would in transformers' own loop.

    The next step is started early only where nobody can tell if it turns out not to be wanted.
    """
    model, config, sequences, decoder.copies_logits = decoder.model, generation_config, prompt, False
    wanted = [name for name in ("scores", "logits") if getattr(config, f"output_{name}")]
    kept: dict[str, tuple[Tensor, ...]] = dict.fromkeys(wanted if config.return_dict_in_generate else (), ())
    stops, host = _Stops(stopping_criteria, private.pad_token(config), prompt), _HostCopy(prompt)
    outputs = private.prefill(model, prompt, config, arguments)
    calls, found, is_ahead = _Calls(decoder, arguments, outputs), outputs.logits, False
    # The caller's streamer runs after the step that is ahead, and may change the model.
    is_unobserved = not (is_cache_visible or (decoder.has_callbacks and streamer is not None))
    with private.decoding_settings(model):
        try:
            while True:
                logits = found[:, -1]
                if logits_processor or kept or config.do_sample or logits.device != prompt.device:
                    logits = logits.to(prompt.device, torch.float32, copy=True)
                scores = logits
                for processor in logits_processor:  # The list's own call would inspect each one every time.
                    scores = processor(sequences, scores)
                kept = {name: (*kept[name], scores if name == "scores" else logits) for name in kept}
                tokens = stops.padded(_choose(scores, config.do_sample))
                sequences = torch.cat([sequences, tokens], -1)
                is_last = stops.update(sequences, tokens, kept.get("scores"))
                host.start(stops.finished, None if streamer is None else tokens)
                if not is_last and decoder.can_run_ahead and (is_unobserved or calls.can_undo):
                    found, is_ahead = calls.logits_after(sequences), True
                is_finished, on_host = host.wait()
                if streamer is not None:
                    streamer.put(on_host)
                if is_last or is_finished:
                    break
                found, is_ahead = found if is_ahead else calls.logits_after(sequences), False
        finally:
            if is_ahead and is_cache_visible:
                decoder.undo()
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    output = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return output(sequences=sequences, **kept, **{private.CACHE: calls.cache})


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
