"""Running a model step by step on tensors that stay in place.

The batch size and all lengths are symbolic, so a few graphs serve every request.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin
from transformers.masking_utils import create_bidirectional_mask
from transformers.modeling_outputs import BaseModelOutput

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.inductor import start_compilers
from fx_quant.integrations.transformers import kv_cache, private
from fx_quant.integrations.transformers.kv_cache import Arena, LayerShape, Pair
from fx_quant.integrations.transformers.request import NotCovered, Request
from fx_quant.lowering.template import DEPENDENT_LAUNCH
from fx_quant.runtime import calls, in_place
from fx_quant.runtime.compiler import guard_on_few_rows
from fx_quant.runtime.in_place import compiler_of
from fx_quant.runtime.replay import Replays, Trace

log = logging.getLogger("fx_quant")

_SHORTEST_CACHE = 256
# A request's cache has room for this many new tokens at first, and grows if it needs more.
_HEADROOM = 1024


@dataclass
class State:
    """All that a step reads and writes."""

    tokens: Tensor
    positions: Tensor | None
    position: Tensor  # Where in the cache `tokens` go.
    mask: Tensor  # As long as the cache, and true after the prompt.
    pairs: list[Pair]
    cross: list[Pair]
    encoded: Tensor | None
    encoder_mask: Tensor | None


def _declare_sizes(state: State) -> None:
    """For a model that is traced whole: sizes that are said to be equal share one symbol."""
    batch, length = state.mask.shape
    own, cross = ([part for pair in pairs for part in pair] for pairs in (state.pairs, state.cross))
    dynamo.assume_equal(batch, state.tokens.shape[0], *(part.shape[0] for part in own + cross))
    dynamo.assume_equal(length, *(part.shape[2] for part in own))
    guard_on_few_rows(state.tokens)
    if state.positions is not None:
        dynamo.assume_equal(batch, state.positions.shape[0])
        dynamo.assume_equal(state.tokens.shape[1], state.positions.shape[1])
    if state.encoded is not None:
        dynamo.assume_equal(batch, state.encoded.shape[0])
        dynamo.assume_equal(state.encoded.shape[1], *(part.shape[2] for part in cross))


def _step(model: Any, state: State, sliding: tuple[bool, ...], options: Any, is_cross_filled: bool) -> Tensor:
    """The logits of the last of `state.tokens`."""
    if torch.compiler.is_compiling():
        _declare_sizes(state)
    arguments = dict(options)
    if state.positions is not None:
        arguments["position_ids" if state.encoded is None else "decoder_position_ids"] = state.positions
    if state.encoded is None:
        arguments["attention_mask"] = state.mask
    else:
        arguments |= {"decoder_attention_mask": state.mask, "attention_mask": _cross_mask(model, state)}
        arguments["encoder_outputs"] = BaseModelOutput(last_hidden_state=state.encoded)
    arguments[private.CACHE] = kv_cache.as_cache(
        state.pairs, sliding, state.position, state.cross, is_cross_filled
    )
    # Older versions of transformers fail to prepare a chunked mask, which the model can build itself.
    # An encoder-decoder model is not asked: it copies its config to answer, which breaks the graph.
    text_config = model.config.get_text_config() if state.encoded is None else None
    is_chunked = getattr(text_config, "attention_chunk_size", None)
    unprepared = {"attention_mask": arguments.pop("attention_mask")} if is_chunked else {}
    inputs = GenerationMixin.prepare_inputs_for_generation(model, state.tokens, **arguments) | unprepared
    logits = model(**inputs, return_dict=True).logits[:, -1].float()
    state.position.add_(state.tokens.shape[1])
    if state.positions is not None:
        state.positions.add_(1)
    return logits


def _cross_mask(model: Any, state: State) -> Any:
    """Given a mask of tokens, eager code would wait for the GPU to see whether it has any padding."""
    mask, encoded = state.encoder_mask, state.encoded
    if mask is None or encoded is None or model.main_input_name != "input_ids":
        return mask
    if torch.compiler.is_compiling() or not in_place.has_regions(model):
        return mask
    queries = encoded[:, :1].expand(-1, state.tokens.shape[1], -1)
    config = model.get_decoder().config
    return create_bidirectional_mask(config, queries, mask, encoded, allow_is_bidirectional_skip=False)


class Decoder:
    """Serves one request at a time, and keeps its memory and its CUDA graphs for the next."""

    def __init__(self, model: Any, request: Request) -> None:
        if model.device.type == "cuda":
            start_compilers()
        self.settings = settings_of(model)
        self._arena, self._replays = Arena(model.device), Replays(model.device)
        self._is_whole = False
        own, cross = kv_cache.self_and_cross(_probed_cache(model, request))
        self._sliding = tuple(layer.is_sliding for layer in own.layers)
        self._shapes = [LayerShape.of(layer) for layer in own.layers]
        self._cross_shapes = [] if cross is None else [LayerShape.of(layer) for layer in cross.layers]

    def prefill(self, model: Any, request: Request, most_new_tokens: int) -> Tensor:
        self._model, self._request = model, request
        self._repeat: Callable[[], Tensor] | None = None
        self._checked: set[Any] = set()  # The weights are compared once in a request.
        self._length = request.past + request.tokens.shape[1]  # Of what the cache holds.
        self._accepted = self._length  # Of that, what transformers' loop would have got to by now.
        self._longest = self._length + most_new_tokens - 1
        with torch.inference_mode(False):
            self._state = state = self._allocate()
            if request.mask is not None:
                state.mask[:, : self._length] = request.mask
            own, cross = kv_cache.self_and_cross(request.cache)
            if request.past:
                kv_cache.copy_in(own, state.pairs, request.past)
                state.position.fill_(request.past)
            self._had_cross = cross is not None and int(cross.get_seq_length()) > 0
            if self._had_cross:
                kv_cache.copy_in(cross, state.cross, state.cross[0][0].shape[2])
            first = replace(state, tokens=request.tokens.clone(memory_format=torch.contiguous_format))
            if state.positions is not None and request.positions is not None:
                wanted = request.positions[:, -first.tokens.shape[1] :].expand_as(first.tokens)
                first.positions = wanted.to(torch.long, copy=True, memory_format=torch.contiguous_format)
                state.positions.copy_(wanted[:, -1:] + 1)
            return self._run(first)

    def step(self, tokens: Tensor) -> Tensor:
        """The next logits, which are valid until the next step."""
        if self._length == self._state.mask.shape[1]:
            self._grow()
        self._state.tokens.copy_(tokens)
        self._length += 1
        if self._repeat is not None:
            return self._repeat()
        trace = Trace()
        logits = self._run(self._state, trace)
        self._repeat = self._repeated(trace)
        return logits

    def accept_step(self) -> None:
        """The last step was wanted. One that ran ahead of the request's end is not."""
        self._accepted = self._length

    def fill_cache(self) -> None:
        """Give the request's own cache what transformers' loop would have put there."""
        request, (own, cross) = self._request, kv_cache.self_and_cross(self._request.cache)
        kv_cache.copy_out(own, self._state.pairs, request.past, self._accepted)
        if cross is not None and not self._had_cross:
            kv_cache.copy_out(cross, self._state.cross, 0, self._state.cross[0][0].shape[2])
            request.cache.is_updated.update(dict.fromkeys(range(len(self._state.cross)), True))

    def finish(self) -> None:
        """Keep nothing of the request, and no reference to the model."""
        for name in ("_model", "_request", "_repeat", "_state", "_checked"):
            vars(self).pop(name, None)

    def _repeated(self, trace: Trace) -> Callable[[], Tensor] | None:
        """What makes the next steps, or None if they are to be traced again, as one graph."""
        ordinary = functools.partial(self._run, self._state)
        if self._model.device.type != "cuda":
            return ordinary
        if not (trace.has_graph_break or trace.reads_gpu) and (replay := self._replays.of(ordinary, trace)):
            return replay
        if not (self._is_whole or trace.has_graph_break) and in_place.has_regions(self._model):
            log.info("The code between the blocks cannot be captured, so the step is compiled as one graph.")
            self._is_whole = True  # Traced, transformers' code waits for nothing.
            return None
        why = "has a graph break" if trace.has_graph_break else "cannot be captured"
        log.info("The step %s, so it runs without a CUDA graph.", why)
        return ordinary

    def _run(self, state: State, trace: Trace | None = None) -> Tensor:
        model, compiler, (batch, count) = self._model, compiler_of(self._model), state.tokens.shape
        assert compiler is not None
        is_step = state is self._state
        is_cross_filled = bool(self._cross_shapes) if is_step else self._had_cross
        decodes_on_gpu = count == 1 and state.tokens.is_cuda
        # Combined, the rotary embedding and the two writes to the cache take one launch instead of three.
        settings = {DEPENDENT_LAUNCH: decodes_on_gpu, "combo_kernels": decodes_on_gpu}
        kind, is_whole = (batch == 1, count == 1, is_cross_filled), self._is_whole and count == 1
        call = compiler.new_call(
            model, kind=kind, settings=settings, trace=trace, is_whole=is_whole, checked=self._checked
        )
        for tensor, axes in _varying(state) if call.is_whole or not in_place.has_regions(model) else ():
            dynamo.mark_varying(tensor, axes)
        arguments = state, self._sliding, self._request.options, is_cross_filled
        with torch.inference_mode(False), torch.no_grad():  # So that either mode finds the same graphs.
            logits = in_place.run_call(call, model, _step, arguments, {})
        self._checked |= call.entries
        return logits

    def _allocate(self) -> State:
        request, zeros, batch = self._request, self._arena.zeros, len(self._request.tokens)
        # A prompt that filled the cache would get no mask, and so need another graph.
        length = _rounded(min(self._longest + 1, self._length + _HEADROOM))
        limit = getattr(self._model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        if limit and self._longest <= limit:
            length = min(length, limit)  # Some models keep tables of that size.

        def held(name: str, tensor: Tensor | None, dtype: torch.dtype | None = None) -> Any:
            return None if tensor is None else zeros(name, tensor.shape, dtype or tensor.dtype).copy_(tensor)

        encoded, arena = held("encoded", request.encoded), self._arena
        return State(
            tokens=zeros("tokens", (batch, 1), torch.long),
            positions=None if request.positions is None else zeros("positions", (batch, 1), torch.long),
            position=zeros("position", (), torch.long),
            mask=zeros("mask", (batch, length), torch.bool).fill_(True),
            pairs=[shape.allocate(arena, index, batch, length) for index, shape in enumerate(self._shapes)],
            cross=[
                s.allocate(arena, ("cross", i), batch, encoded.shape[1])
                for i, s in enumerate(self._cross_shapes)
            ],
            encoded=encoded,
            encoder_mask=held("encoder mask", request.encoder_mask, torch.long),
        )

    @torch.inference_mode(False)
    def _grow(self) -> None:
        state, used = self._state, self._length
        batch, length = len(state.mask), _rounded(min(self._longest, used + _HEADROOM))
        mask = state.mask.clone()
        state.mask = self._arena.zeros("mask", (batch, length), torch.bool).fill_(True)
        state.mask[:, :used] = mask
        self._repeat = None
        for index, shape in enumerate(self._shapes):  # One layer at a time, so that memory does not double.
            kept = [part.clone() for part in state.pairs[index]]
            state.pairs[index] = shape.allocate(self._arena, index, batch, length)
            for old, new in zip(kept, state.pairs[index], strict=True):
                new[:, :, :used] = old


def settings_of(model: Any) -> tuple[Any, ...]:
    """What the shapes and dtypes of a model's keys and values depend on."""
    device = model.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return model.device, model.dtype, autocast, model.config.get_text_config(decoder=True).num_hidden_layers


def _probed_cache(model: Any, request: Request) -> Any:
    """The cache after one eager token. No setting tells the shapes of every model's keys and values."""
    config = model.config.get_text_config(decoder=True)
    cache, token = DynamicCache(config=config), request.tokens[:1, :1]
    inputs = {"input_ids": token}
    if request.encoded is not None:
        cache = EncoderDecoderCache(cache, DynamicCache(config=config))
        inputs = {"decoder_input_ids": token, "encoder_outputs": BaseModelOutput(request.encoded[:1])}
    with calls.running(calls.Call(is_plain=True)):
        model.forward(**inputs, **{private.CACHE: cache}, use_cache=True)
    layers = [layer for half in kv_cache.self_and_cross(cache) if half is not None for layer in half.layers]
    if not all(
        type(each) in kv_cache.PLAIN_LAYERS and each.is_initialized and each.keys.dim() == 4
        for each in layers
    ):
        raise NotCovered("some layers keep no plain keys and values")
    return cache


def _varying(state: State) -> list[tuple[Tensor, tuple[int, ...]]]:
    """Each tensor with its axes of batch and of length."""
    rows = state.tokens, state.positions, state.mask, state.encoded, state.encoder_mask
    heads = [(part, (0, 2)) for pair in (*state.pairs, *state.cross) for part in pair]
    return [*((tensor, (0, 1)) for tensor in rows if tensor is not None), *heads]


def _rounded(length: int) -> int:
    """Up to a power of two, or one and a half times one, so that few CUDA graphs serve all lengths."""
    power = 1 << (max(length, _SHORTEST_CACHE) - 1).bit_length()
    return power * 3 // 4 if _SHORTEST_CACHE < length <= power * 3 // 4 else power
