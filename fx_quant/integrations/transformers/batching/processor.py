"""Stands between transformers' scheduler and the steps. The host schedules one while the last still runs."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import continuous_api

from fx_quant.integrations.transformers.batching import admission, private
from fx_quant.integrations.transformers.batching.inputs import Request
from fx_quant.integrations.transformers.batching.steps import Steps

# On a request's state, which its forks copy: how often the model had been updated when it started.
_UPDATES = "fx_quant_updates"


@dataclass
class _Launched:
    futures: list[Any] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=dict)  # Of the tokens, by the id of a request's state.
    results: Tensor | None = None  # On the host: the tokens, and their log-probabilities or largest logits.
    done: Any = None


class _Exchange:
    """In the place of transformers' inputs and its runner, whose masks and indices we do not need."""

    pad_inputs, compute_stream = False, None

    def __init__(self) -> None:
        self.scheduled: list[Any] = []
        self.results: tuple[list[Any], list[int], list[float] | None] = [], [], None

    def maybe_pad_inputs(self, *sizes: Any) -> tuple[Any, ...]:
        return sizes[:2]

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **_: Any) -> None:
        self.scheduled = requests_in_batch

    def prepare_batch_update(self) -> tuple[Any, ...]:
        return self.results

    def clear_graphs(self) -> None:
        """`Steps` notices for itself that the cache has moved."""


class Processor(continuous_api.ContinuousBatchProcessor):
    def __init__(self, steps: Steps, longest: int, *, overlaps: bool, **given: Any) -> None:
        super().__init__(**given)
        self.steps, self._longest, self._overlaps = steps, longest, overlaps
        self._cache, self._scheduler = given["cache"], given["scheduler"]
        self._exchange = self.inputs_and_outputs = self.model_runner = _Exchange()  # type: ignore[assignment]
        private.use_the_current_stream(self.offloading_manager)
        self._running, self._ready = _Launched(), _Launched()

    def __del__(self) -> None:
        """transformers would collect garbage here, which takes longer than a small job."""

    def warmup(self, model: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self.steps.warm_up()

    def _update_tp_group_state(self) -> bool:
        """transformers takes in new requests and cancellations here, and pauses."""
        cache, scheduler = self._cache, self._scheduler
        scheduler.is_admitting = True
        is_stopping = super()._update_tp_group_state()
        scheduler.is_admitting = False
        if scheduler.has_arrivals or cache.has_paused:
            is_idle = all(map(scheduler.request_is_cancelled, scheduler.active_requests))
            with torch.inference_mode(False):
                self.steps.expect_changes(is_idle=is_idle, has_paused=cache.has_paused)
            scheduler.has_arrivals = cache.has_paused = False
        if not scheduler.active_requests:  # A cancellation does not lift this.
            scheduler.block_new_requests = False
        return is_stopping

    def _handle_request_error(self, error: Exception, state: Any) -> None:
        children = () if private.FAILS_CHILDREN else range(state.num_children)
        super()._handle_request_error(error, state)
        for child in children:
            self.output_router.fail_and_deliver(state.fork(f"{state.request_id}__child#{child}"), error)

    def _generation_step(self, model: Any) -> None:
        launched, requests = _Launched(), []
        for future in self._exchange.scheduled:
            state, carried = future.state, self._running.rows.get(id(future.state), -1)
            is_too_long = state.position_offset + future.query_length > self._longest
            # It is scheduled once more while its last token is on the way.
            if carried >= 0 and (is_too_long or len(state.generated_tokens) + 1 == state.max_new_tokens):
                continue
            if is_too_long:
                self._fail(state, admission.too_long(state, self._longest))
                continue
            tokens, position = state.tokens_to_process, state.position_offset
            requests.append(Request(state.request_id, tokens, position, carried, future.has_new_token))
            state.position_offset += future.query_length
            vars(state).setdefault(_UPDATES, self.steps.updates)
            launched.futures.append(future)
            if future.has_new_token:
                launched.rows[id(state)] = len(launched.rows)
                state.tokens_to_process = tokens[-1:]  # A stand-in for the next, which is carried.
        if requests:
            with torch.inference_mode(False), torch.no_grad():
                self._choose(launched, *self.steps.run(requests))
        self._ready, self._running = (self._running, launched) if self._overlaps else (launched, _Launched())

    def _choose(self, launched: _Launched, logits: Tensor, given: dict[str, Tensor]) -> None:
        if not (count := len(launched.rows)):
            return
        scores, processors = logits[:count], self.logit_processor
        if processors.do_processing:
            options = torch.zeros(
                processors.tensors_required, count, dtype=torch.int32, pin_memory=scores.is_cuda
            )
            processors.prepare_tensor_args(launched.futures, options)
            last = given["tokens"][0, given["rows"][:count]]
            scores = processors(last, scores.float(), options.to(scores.device, non_blocking=True))
        # Either result is finite unless the logits are unusable.
        figures, tokens = scores.max(-1)
        if self.do_sample or self.return_logprobs:
            weights = scores.softmax(-1, dtype=torch.float32)
            if self.do_sample:  # As `multinomial` draws, which would end all requests over one NaN.
                tokens = (weights / torch.empty_like(weights).exponential_()).argmax(-1)
            figures = weights.gather(1, tokens[:, None])[:, 0].log()
        self.steps.chosen[1 : count + 1] = tokens
        results = torch.stack([tokens.double(), figures.double()])
        launched.results = results.to("cpu", non_blocking=scores.is_cuda)
        launched.done = torch.cuda.current_stream(scores.device).record_event() if scores.is_cuda else None

    def update_batch(self) -> None:
        ready, self._ready = self._ready, _Launched()
        if ready.done is not None:
            ready.done.synchronize()
        found = [] if ready.results is None else list(zip(*ready.results.tolist(), strict=True))
        futures, tokens, logprobs, active = [], [], [], self.scheduler.active_requests
        for future in ready.futures:
            if active.get((state := future.state).request_id) is not state:  # It has ended, or waits again.
                continue
            if future.has_new_token:
                token, figure = found[ready.rows[id(state)]]
                if not math.isfinite(figure):
                    self._fail(state, RuntimeError(f"The logits of {state.request_id} are not finite."))
                    continue
                tokens.append(int(token))
                logprobs.append(figure)
            if vars(state)[_UPDATES] != self.steps.updates:
                future.complete_blocks = 0  # So that no later request takes its pages.
            futures.append(future)
        self._exchange.results = futures, tokens, logprobs if self.return_logprobs else None
        super().update_batch()

    def _fail(self, state: Any, error: Exception) -> None:
        self._handle_request_error(error, state)
        self.scheduler.finish_request(state.request_id)
