"""Runs the model on a step of many requests, and replays the sizes that recur."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fx_quant._base.torch_api.modules import has_forward_hooks
from fx_quant.integrations.transformers import obstacles
from fx_quant.integrations.transformers.batching import attention, inputs, private
from fx_quant.integrations.transformers.batching.inputs import Request, Sizes
from fx_quant.integrations.transformers.batching.pages import Pages
from fx_quant.integrations.transformers.decoder import Workspace, step_settings
from fx_quant.runtime import in_place
from fx_quant.runtime.cache import watch
from fx_quant.runtime.cache.digests import digest_of
from fx_quant.runtime.python_state import PythonState
from fx_quant.runtime.replay import Trace
from fx_quant.runtime.steps import Step

# In a step with more tokens, the host launches the blocks sooner than the GPU runs them.
_MOST_REPLAYED_TOKENS = 1024
_MOST_BORROWED = 8
_USUAL_TOKENS = 256


class Steps:
    def __init__(
        self, model: Any, pages: Pages, workspace: Workspace, settings: Any, replays: Sequence[bool]
    ) -> None:
        """`replays` says whether to replay the steps that have prompts, and those that have none."""
        self._model, self._pages, self._workspace, self._replays = model, pages, workspace, replays
        self._compiler: Any = in_place.compiler_of(model)
        self._steps: dict[Sizes, tuple[Step, dict[str, Tensor]]] = {}
        self._seen, self._checked_steps, self._checked = Counter[Sizes](), set[Sizes](), set[Any]()
        self._changes = watch.counts.changes
        self._must_check = True  # Whether the caller may have changed the weights since they were compared.
        self._state: PythonState | None = None  # Of the model, when the cached prefixes were computed.
        self._digest: object = None  # Of its tensors, when the GPU was last idle.
        self.updates = 0  # Of the model. Each one outdates the pages of the requests that have started.
        self._has_old_centres = False
        requests, tokens = settings.max_requests_per_batch, settings.max_batch_tokens
        groups = len(pages.groups)
        largest = Sizes(tokens, requests, requests + tokens // inputs.LONGEST_CHUNK).rounded()
        self._usual = Sizes(min(tokens, _USUAL_TOKENS), min(requests, _USUAL_TOKENS), 0).rounded()
        read = (private.most_tokens_read(pages.cache) + tokens) // pages.size + 3 * requests
        self._table = 1 << (groups * read).bit_length()
        size = sum(map(math.prod, largest.shapes(groups).values())) + self._table
        like = torch.empty(0, dtype=torch.int64, device=model.device)
        self._memory = workspace.arena.tensor("packed inputs", (size,), like)
        self.chosen = workspace.arena.tensor("chosen tokens", (largest.requests + 1,), like).zero_()
        self._mask = workspace.arena.tensor("no mask", (1, 1, 1, 1), like.to(model.dtype), ()).fill_(1)
        self._most_rows = min(largest.requests, _MOST_REPLAYED_TOKENS)
        self._logits: Tensor | None = None

    def run(self, requests: Sequence[Request]) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits of each request that wants a token, with more rows after them, and the inputs."""
        self._compare_weights()
        try:
            return self._run_or_replay(requests)
        finally:
            self._state = self._state or PythonState(self._model)

    def expect_changes(self, *, is_idle: bool, has_paused: bool) -> None:
        """Before new requests are scheduled, so that none takes a prefix that other weights computed."""
        self._must_check, digest = True, self._digest
        if has_paused:  # The cache may have moved.
            self._pages.view_memory()
            self._steps.clear()
        if is_idle or has_paused:  # Otherwise this can wait until the GPU has finished its step anyway.
            self._compare_weights()
            self._digest = digest_of(self._model)
        if self._state is not None and not (self._digest == digest and self._state.holds()):
            self._forget_prefixes()
        if is_idle and self._has_old_centres:
            private.forget_prefixes(self._pages.cache)
            self._pages.find_centres(self._model)
            self._has_old_centres = False

    def _run_or_replay(self, requests: Sequence[Request]) -> tuple[Tensor, dict[str, Tensor]]:
        is_wanted = self._replays[all(len(each.tokens) == 1 for each in requests)]
        sizes = self._sizes_for(Sizes.of(requests)) if is_wanted else Sizes.of(requests).rounded()
        self._load(requests, sizes)
        if not (is_wanted and sizes in self._steps):
            given = self._given(sizes)
            if not (is_wanted and self._seen[sizes] > 1 and sizes.tokens <= _MOST_REPLAYED_TOKENS):
                return self._run(given, None), given
            step = Step(functools.partial(self._run, given), self._workspace.replays, self._model)
            self._steps[sizes] = step, given
        step, given = self._steps[sizes]
        if sizes not in self._checked_steps:
            step.check()
            self._checked_steps.add(sizes)
        logits = step()
        if step.obstacle:
            obstacles.announce(self._model, step.obstacle, "Continuous batching")
        return logits, given

    def warm_up(self) -> None:
        """A step of padding compiles all that any step needs. Inductor suits its kernels to that size."""
        if not self._workspace.has_batched:
            self._load([], self._usual)
            self._run(self._given(self._usual), None)
            self._workspace.has_batched, self._changes = True, watch.counts.changes

    def close(self) -> None:
        """The steps refer back to this object, which would otherwise keep the cache until a collection."""
        self._steps.clear()

    def _load(self, requests: Sequence[Request], sizes: Sizes) -> None:
        source = torch.from_numpy(inputs.packed(requests, sizes, self._pages))
        source = source.pin_memory() if self._memory.is_cuda else source
        self._memory[: len(source)].copy_(source, non_blocking=True)

    def _given(self, sizes: Sizes) -> dict[str, Tensor]:
        return inputs.unpacked(self._memory, sizes, len(self._pages.groups), self._table)

    def _sizes_for(self, exact: Sizes) -> Sizes:
        """Until its own sizes recur often enough to repay a capture, a step borrows a larger graph."""
        own = exact.rounded()
        self._seen[own] += 1
        if own in self._steps or self._seen[own] > _MOST_BORROWED:
            return own
        return min((each for each in self._steps if each.can_hold(exact)), default=own)

    def _compare_weights(self) -> None:
        if self._must_check or watch.counts.changes != self._changes:
            self._must_check, self._checked_steps = False, set()
            self._checked = self._compiler.check(self._model)
            if watch.counts.changes != self._changes:
                self._changes = watch.counts.changes
                self._steps.clear()
                self._forget_prefixes()

    def _forget_prefixes(self) -> None:
        private.forget_prefixes(self._pages.cache)
        self._state, self._has_old_centres, self.updates = None, True, self.updates + 1

    def _run(self, given: dict[str, Tensor], trace: Trace | None) -> Tensor:
        layers = [
            replace(layer, starts=given[f"starts {group}"], written=given[f"written {group}"])
            for group, layer in self._pages.layers
        ]
        paged = attention.PagedStep(layers, given["slots"], given["singles"], given["chunks"], given["pages"])
        settings = step_settings(self._model.device)
        call = self._compiler.new_call(
            self._model, kind=Steps, settings=settings, trace=trace, checked=self._checked, is_packed=True
        )
        if trace is not None and has_forward_hooks(list(self._model.modules())):
            trace.obstacle = "the model has forward hooks"
        arguments = given, self.chosen, self._mask, paged, None if trace is None else self._logits
        with attention.switched_on(self._model):
            logits = in_place.run_call(call, self._model, _step, arguments, {})
        self._checked |= call.entries
        if self._logits is None:
            self._logits = self._workspace.arena.tensor("logits", (self._most_rows, logits.shape[1]), logits)
        return logits


def _step(model: Any, given: dict[str, Tensor], chosen: Tensor, mask: Tensor, paged: Any, out: Any) -> Tensor:
    """With `out`, which all graphs share, none keeps logits of its own."""
    tokens, carried, rows = given["tokens"], given["carried"], given["rows"]
    tokens.copy_(torch.where(carried > 0, chosen[carried], tokens))
    options = {attention.ARGUMENT: paged, "attention_mask": mask, "use_cache": False}
    options |= {"logits_to_keep": rows} if private.keeps_some_logits(model) else {}
    logits = model(input_ids=tokens, position_ids=given["positions"], **options).logits[0]
    logits = logits if "logits_to_keep" in options else logits[rows]
    return logits if out is None else out[: len(logits)].copy_(logits)
