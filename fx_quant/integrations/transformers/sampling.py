"""The decoding loop for greedy search and sampling. The host stays one step ahead of the GPU."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from fx_quant.integrations.transformers import private
from fx_quant.integrations.transformers.choosing import Stops, choose, processed
from fx_quant.integrations.transformers.continuation import Continuation, HostCopy
from fx_quant.integrations.transformers.decoder import Decoder


class Results:
    """What a request asks to be given besides its sequences."""

    def __init__(self, config: Any) -> None:
        self._is_dict = config.return_dict_in_generate
        wanted = [
            name for name in ("scores", "logits") if self._is_dict and getattr(config, f"output_{name}")
        ]
        self.kept: dict[str, tuple[Tensor, ...]] = dict.fromkeys(wanted, ())
        self.reads_all_logits = bool(wanted or config.do_sample)  # And not just the largest.

    def add(self, scores: Tensor, logits: Tensor) -> None:
        self.kept = {
            name: (*each, scores if name == "scores" else logits) for name, each in self.kept.items()
        }

    def output(self, sequences: Tensor, calls: Continuation) -> Any:
        is_pair = calls.decoder.model.config.is_encoder_decoder
        kind = GenerateEncoderDecoderOutput if is_pair else GenerateDecoderOnlyOutput
        return kind(sequences, **self.kept, **{private.CACHE: calls.cache}) if self._is_dict else sequences


def may_run_ahead(calls: Continuation, is_cache_visible: bool, streamer: Any) -> bool:
    """The next step is started early only where nobody can tell if it turns out not to be wanted."""
    # The caller's streamer runs after the step that is ahead, and may change the model.
    is_observed = is_cache_visible or (calls.decoder.has_callbacks and streamer is not None)
    return calls.decoder.can_run_ahead and (not is_observed or calls.can_undo)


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
    """Processors, criteria and the generator see just what they would in transformers' own loop."""
    config, sequences, results = generation_config, prompt, Results(generation_config)
    stops = Stops(stopping_criteria, private.pad_token(config), prompt)
    if not results.reads_all_logits:
        decoder.want_only_the_largest_logit(logits_processor)
    calls = Continuation(decoder, prompt, config, arguments)
    found, is_ahead = calls.outputs.logits, False
    with private.decoding_settings(decoder.model):
        try:
            while True:
                logits = found[:, -1]
                if results.reads_all_logits or logits_processor or logits.device != prompt.device:
                    logits = logits.to(prompt.device, torch.float32, copy=True)
                scores = processed(logits_processor, sequences, logits)
                results.add(scores, logits)
                tokens = stops.padded(choose(scores, config.do_sample))
                sequences = torch.cat([sequences, tokens], -1)
                stops.look_for_ends(tokens)
                stops.ask_others(sequences, results.kept.get("scores"))
                copy = HostCopy(stops.finished, *[] if streamer is None else [tokens[:, 0]])
                is_last = sequences.shape[1] >= stops.longest
                if not is_last and may_run_ahead(calls, is_cache_visible, streamer):
                    found, is_ahead = calls.logits_after(sequences), True
                finished, *on_host = copy.wait()
                if streamer is not None:
                    streamer.put(*on_host)
                if is_last or finished.all():
                    break
                found, is_ahead = found if is_ahead else calls.logits_after(sequences), False
        finally:
            if is_ahead and is_cache_visible:
                decoder.undo()
    if streamer is not None:
        streamer.end()
    return results.output(sequences, calls)
