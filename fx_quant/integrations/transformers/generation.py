"""The fast path of `generate()`. It replaces only the decoding loop of transformers."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from fx_quant._base.torch_api import dynamo
from fx_quant.integrations.transformers import private, sampling
from fx_quant.integrations.transformers.decoder import Decoder, settings_of
from fx_quant.integrations.transformers.request import NotCovered, Request, request_of

log = logging.getLogger("fx_quant")

_OWN_LOOP = "generate() runs transformers' own loop, still quantized, because %s."

# For each model, the decoders that no request is using. Threads that overlap each get their own.
_idle = WeakIdKeyDictionary()
_idle_lock = threading.Lock()


def members(plain: Any) -> dict[str, Any]:
    """What the class of a model that can generate gains from `fx_quant.compile`."""
    own_loop, encode, apply = (getattr(plain, name) for name in (private.SAMPLE, private.ENCODE, "_apply"))

    @functools.wraps(own_loop)
    def sample(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        rules = logits_processor, stopping_criteria, generation_config
        try:
            if synced_gpus:
                raise NotCovered("its GPUs must stay in step")
            sources = {
                type(each).__module__.split(".")[0] for each in (*logits_processor, *stopping_criteria)
            }
            if private.is_the_callers(arguments.get(private.CACHE)) and sources - {"transformers"}:
                raise NotCovered("the caller's own processors or criteria may use the caller's cache")
            request = request_of(model, plain, input_ids, generation_config, arguments)
            decoder = _take_decoder(model, request)
        except NotCovered as reason:
            log.info(_OWN_LOOP, reason)
            return own_loop(model, input_ids, *rules, synced_gpus=synced_gpus, streamer=streamer, **arguments)
        with _using(decoder, model):
            most = (stopping_criteria.max_length or generation_config.max_length) - input_ids.shape[1]
            logits = decoder.prefill(model, request, most)
            try:
                with private.decoding_settings(model):
                    found = sampling.sample(decoder, logits, input_ids, *rules, streamer)
            finally:
                if generation_config.return_dict_in_generate or private.is_the_callers(request.cache):
                    decoder.fill_cache()
        if streamer is not None:  # Last, because its reader may start the next request at once.
            streamer.end()
        if not generation_config.return_dict_in_generate:
            return found.sequences
        output = (
            GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
        )
        return output(**vars(found), **{private.CACHE: request.cache})

    @functools.wraps(encode)
    def encode_any_length(
        model: Any, inputs_tensor: Tensor, model_kwargs: dict[str, Any], *rest: Any, **more: Any
    ) -> Any:
        is_text = inputs_tensor.dim() == 2 and not inputs_tensor.is_floating_point()
        mask = model_kwargs.get("attention_mask")
        if is_text or mask is not None:  # With or without padding, one graph serves.
            model_kwargs["attention_mask"] = _varying(
                torch.ones_like(inputs_tensor) if mask is None else mask, (0, 1)
            )
        return encode(
            model, _varying(inputs_tensor, (0, 1) if is_text else (0,)), model_kwargs, *rest, **more
        )

    @functools.wraps(apply)
    def move(model: Any, *args: Any, **kwargs: Any) -> Any:
        _idle.pop(model, None)  # A model that leaves the GPU leaves no KV cache there.
        return apply(model, *args, **kwargs)

    others = {private.BEAM_SEARCH: "it is a beam search", private.ASSISTED: "it is assisted"}
    found = {name: _announced(getattr(plain, name), why) for name, why in others.items()}
    return found | {
        private.SAMPLE: sample,
        private.ENCODE: encode_any_length,
        "_apply": move,
        "get_compiled_call": _own_call,
    }


def _own_call(self: Any, compile_config: object = None) -> Any:
    """With a static cache, transformers' loop would compile the model again, in 16 bits."""
    return self.__call__


def _announced(loop: Callable[..., Any], why: str) -> Callable[..., Any]:
    @functools.wraps(loop)
    def announced(*args: Any, **kwargs: Any) -> Any:
        log.info(_OWN_LOOP, why)
        return loop(*args, **kwargs)

    return announced


def _varying(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)  # The caller's own tensor is left unmarked.
    dynamo.mark_varying(copy, axes)
    return copy


def _take_decoder(model: Any, request: Request) -> Decoder:
    with _idle_lock:
        idle = _idle.setdefault(model, [])
        idle[:] = [each for each in idle if each[0].settings == settings_of(model)]
        decoder, finished = idle.pop() if idle else (None, None)
    if finished is not None:  # Its last step may still be running, on another stream.
        torch.cuda.current_stream(model.device).wait_event(finished)
    return decoder or Decoder(model, request)


@contextlib.contextmanager
def _using(decoder: Decoder, model: Any) -> Iterator[None]:
    try:
        yield
    finally:
        decoder.finish()
        finished = (
            torch.cuda.current_stream(model.device).record_event() if model.device.type == "cuda" else None
        )
        with _idle_lock:
            _idle.setdefault(model, []).append((decoder, finished))
