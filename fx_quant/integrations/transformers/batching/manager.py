"""What `init_continuous_batching`, and so `generate_batch`, gives for a compiled model."""

import contextlib
import copy
import time
import weakref
from typing import Any

import torch
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import continuous_api, scheduler

from fx_quant.integrations.transformers import obstacles, workspaces
from fx_quant.integrations.transformers.batching import admission, private, refusals, survey
from fx_quant.integrations.transformers.batching.pages import Pages
from fx_quant.integrations.transformers.batching.processor import Processor
from fx_quant.integrations.transformers.batching.steps import Steps
from fx_quant.model import reporting
from fx_quant.runtime import in_place
from fx_quant.runtime.python_state import PythonState

_MOST_TOKENS = 8192  # In a step, unless the settings say otherwise.
# The model is compiled already, and our attention needs neither padded keys nor a table of fixed width.
_NOT_NEEDED = ["varlen_compile_config", "decode_compile_config", "default_compile_level"]
_NOT_NEEDED += ["q_padding_interval_size", "kv_padding_interval_size", "max_blocks_per_request"]
# The manager's attributes that its processor takes.
_SHARED = ["generation_config", "continuous_batching_config", "logit_processor", "distributed_helper"]
_SHARED += ["input_queue", "cancel_queue", "output_router", "background_thread_status"]


def manager_for(model: Any, generation_config: Any, settings: Any, hints: Any) -> Any:
    """None if transformers' own must serve."""
    compiler, config = in_place.compiler_of(model), generation_config or model.generation_config
    if compiler is None or compiler.is_disabled():
        return None
    refusals.check(model, config)
    try:
        _surveyed(model.eval())
    except survey.Unsuited as reason:
        message = f"continuous batching is left to transformers, which is slow or may fail, because {reason}."
        compiler.backend.ledger.announce(message)
        obstacles.announce_exact_cache(model, str(reason))
        return None
    settings = settings or getattr(config, "continuous_batching_config", None) or ContinuousBatchingConfig()
    model.destroy_cached_continuous_batching_manager()  # From before the model was compiled.
    return Manager(model, config, settings, hints)


def _surveyed(model: Any) -> list[survey.CachedLayer]:
    with workspaces.lent(model) as workspace:
        if workspace.survey is None or not workspace.survey[1].holds():
            workspace.survey = survey.cached_layers(model), PythonState(model)
            workspace.has_batched = False
        return workspace.survey[0]


class Manager(continuous_api.ContinuousBatchingManager):
    def __init__(self, model: Any, config: Any, settings: Any, hints: Any) -> None:
        self._hints, self._lease = hints, contextlib.ExitStack()
        weakref.finalize(self, self._lease.close)  # If it is never stopped.
        self._replays = (True, True) if settings.use_cuda_graph is None else settings.cuda_graph_booleans
        self._overlaps, settings = settings.use_async_batching is not False, copy.copy(settings)
        for name in _NOT_NEEDED:
            if getattr(settings, name):
                obstacles.warn(model, f"ContinuousBatchingConfig.{name} has no effect on a compiled model.")
            setattr(settings, name, getattr(ContinuousBatchingConfig, name))
        settings.use_cuda_graph = settings.use_async_batching = False
        settings.max_batch_tokens = settings.max_batch_tokens or _MOST_TOKENS
        super().__init__(model, config, settings, hints)
        settings = self.continuous_batching_config
        settings.max_requests_per_batch = min(settings.max_requests_per_batch, settings.max_batch_tokens)
        settings.max_blocks_per_request, settings.varlen_compile_config, settings.decode_compile_config = (
            0,
            None,
            None,
        )

    def add_request(
        self, input_ids: Any, request_id: Any = None, max_new_tokens: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """transformers' own takes no notice of `max_length`."""
        config = self.generation_config
        if max_new_tokens is None and config.max_new_tokens is None and config.max_length is not None:
            max_new_tokens = config.max_length - len(input_ids)
        return super().add_request(input_ids, request_id, max_new_tokens, *args, **kwargs)

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """Each step does that for itself."""

    def _get_batch_processor(self) -> Any:
        if self.batch_processor is not None:
            return self.batch_processor
        model, settings = self.model, self.continuous_batching_config
        compiler: Any = in_place.compiler_of(model)
        in_8_bits, layers = compiler.backend.config.kv_cache == "8bit", _surveyed(model)
        with torch.inference_mode(False):
            pages = Pages(self, layers, self._hints, in_8_bits=in_8_bits)
            steps = Steps(
                model, pages, self._lease.enter_context(workspaces.lent(model)), settings, self._replays
            )
        self._lease.callback(steps.close)
        reporting.remember_cache(model, len(layers) if in_8_bits else 0)
        if settings.scheduler_type not in scheduler.SCHEDULER_MAPPING:
            raise ValueError(f"scheduler_type must be one of {list(scheduler.SCHEDULER_MAPPING)}.")
        kind = admission.checking(scheduler.SCHEDULER_MAPPING[settings.scheduler_type])
        queue = kind(pages.cache, settings.safety_margin, settings.max_requests_per_batch)
        queue.longest, queue.vocabulary = pages.longest, model.get_input_embeddings().weight.shape[0]
        self._use_prefix_sharing = pages.cache.use_prefix_sharing
        given = {name: getattr(self, name) for name in _SHARED}
        given |= {"cache": pages.cache, "config": pages.cache.config}
        given |= {"model_device": model.device, "model_dtype": model.dtype, "scheduler": queue}
        return Processor(steps, pages.longest, overlaps=self._overlaps, **given)

    _create_batch_processor = _get_batch_processor  # Its name in older versions.

    def start(self) -> None:
        if not self.is_running():
            self.warmup()  # In this thread, where the caller sees the progress and any error.
        super().start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """It frees the cache without collecting garbage. The model keeps all that a next session can use."""
        if private.is_pausing(self):
            raise RuntimeError("The manager cannot stop from inside a pause. Leave the pause first.")
        if self._generation_thread is not None:
            status = self.background_thread_status
            status.request_stop(status.HARD_STOP if hard_stop else status.FLUSH_AND_STOP, 0)
            private.wake(self)
            if block:
                self.join(time.perf_counter(), timeout)
        if not self.is_running():
            self._release()

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        try:
            super()._run_generation_loop(*args, **kwargs)
        finally:
            self._release()

    def _release(self) -> None:
        """A later session gets a new cache: it may have other requests, and the model other weights."""
        self.batch_processor, self._hints, self.warmed_up = None, None, False
        self._lease.close()
