"""Makes a model's calls during one `generate()`, under any loop, and replays those that are seen to repeat.

The first call runs as it is, on transformers' own cache. Later ones are steps: their cache and their inputs
lie in memory that stays in place.
"""

import contextlib
import copy
import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_bidirectional_mask

from fx_quant._base.fallbacks import FallbackError
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.tensors import storage_address, tree_flatten, tree_unflatten
from fx_quant.integrations.transformers import choosing, coded_layers, obstacles, private, step_cache
from fx_quant.integrations.transformers.kv_cache import Arena, Loan
from fx_quant.lowering.template import DEPENDENT_LAUNCH
from fx_quant.model import reporting
from fx_quant.model.libraries import library_of
from fx_quant.runtime import in_place, replay, screening
from fx_quant.runtime.cache import entries, watch
from fx_quant.runtime.compiler import LONGEST_STEP, guard_on_few_rows
from fx_quant.runtime.replay import Replays, Trace
from fx_quant.runtime.steps import Proofs, Step

_MOST_LOANS = 4


class Workspace:
    """The memory and the CUDA graphs that one request at a time uses, and leaves to the next."""

    def __init__(self, device: torch.device) -> None:
        self.arena, self.replays, self.proofs = Arena(), Replays(device), Proofs()
        self.head: list[Tensor] = []  # The memory of a screened head.
        self.finished: Any = None  # An event that follows the last request's work.
        self.survey: Any = None  # What continuous batching found out, and the state of the model then.
        self.has_batched = False  # Since that survey.


@dataclass
class _Fed:
    """A step, and the inputs that it reads."""

    key: Hashable  # Of the model's call.
    name: Hashable  # Of its proof.
    step: Step
    inputs: dict[str, Any]
    length: int = 0  # Of the cache, when those were last set.
    is_checked: bool = False  # Whether its proof has outlasted the library's own code between two steps.


class Decoder:
    def __init__(
        self, model: Any, cache: Any, workspace: Workspace, most: int, *, has_callbacks: bool
    ) -> None:
        """`most` is the length that `cache` may reach. Callbacks are the caller's code between the steps."""
        self.model, self.cache, self._workspace, self._most = model, cache, workspace, most
        self.has_callbacks, self.copies_logits = has_callbacks, True
        compiler: Any = in_place.compiler_of(model)
        self._compiler, self._in_8_bits = compiler, compiler.backend.config.kv_cache == "8bit"
        self._mask_name = library_of(model).mask_argument(model)
        self._first: Any = None  # The first call. Its graphs and weights went through all checks.
        self._loans: list[Loan] = []
        self._steps: dict[int, _Fed] = {}  # By their number of tokens.
        self._last: Step | None = None
        self._loans_made, self._is_refused = 0, False
        self._screen: screening.Screen | None = None

    def want_only_the_largest_logit(self, processors: Any) -> None:
        """Before the first call. Steps may then give minus infinity for logits that cannot win."""
        barred, head = choosing.barred_by(processors), self.model.get_output_embeddings()
        if barred is not None and not self.has_callbacks and screening.suits(head):
            self._screen = screening.Screen(head, self._workspace.head, barred)

    def forward(self, inner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """``inner(model, *args, **kwargs)``."""
        tokens, self._last = private.tokens_in(kwargs), None
        if self._first is not None and self._can_step(tokens, args, kwargs):
            try:
                return self._step(inner, tokens, kwargs)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                # Keys that a step wrote past the end do no harm, but a recurrent state has moved on.
                if isinstance(error, FallbackError) or not self._loans[0].has_only_keys:
                    raise
                self.refuse(f"a step fails on a static cache with {type(error).__name__}")
        self.finish()
        outputs = self._run_as_it_is(inner, args, kwargs)
        if tokens is not None and self.cache.is_compileable and step_cache.has_only_keys(self.cache):
            self._lend(tokens[:, :1])  # Or transformers would next make a mask that fits a static cache.
        return outputs

    def refuse(self, reason: str | None) -> bool:
        """With a `reason`, later calls run as they are."""
        if reason and not self._is_refused:
            self._is_refused = True
            obstacles.refuse(self.model, reason)
        return self._is_refused

    @property
    def may_replay_guesses(self) -> bool:
        return not self._is_refused and replay.can_capture(self.model.device) and self._has_only_keys

    @property
    def can_run_ahead(self) -> bool:
        is_replaying = self._last is not None and self._last.proof is not None and self._loans[0].is_open
        return is_replaying and self._loans[0].has_a_spare_step

    @property
    def can_undo(self) -> bool:
        return self._loans[0].has_only_keys and not self.has_callbacks

    def undo(self) -> None:
        """Take the last token out of the cache."""
        if self._loans and self._loans[0].is_open:
            self._loans[0].crop(1)

    def step_on(self, tokens: Tensor) -> Any:
        """An earlier step, on these tokens at the next positions. None if that takes a call of the model."""
        count = tokens.shape[1]
        if (fed := self._steps.get(count)) is None or not all(each.is_open for each in self._loans):
            return None
        loan, step = self._loans[0], fed.step
        if self.has_callbacks:
            step.check()
        # After a step back, a window takes in keys that the mask has hidden.
        is_behind = loan.length <= fed.length and len(loan.bands) > 1
        if step.proof is None or is_behind or not (loan.has_a_spare_step and loan.has_room(count)):
            return None
        private.tokens_in(fed.inputs).copy_(tokens)
        for positions in (each for name, each in fed.inputs.items() if name.endswith("position_ids")):
            positions.add_(loan.length - fed.length)
        return self._outputs_of(fed, count)

    def finish(self, *, gives_back: bool = True) -> None:
        for loan in self._loans:
            if loan.is_open:
                loan.end(gives_back=gives_back)
        self._loans, self._steps, self._last = [], {}, None
        for layer in getattr(step_cache.self_and_cross(self.cache)[0], "layers", ()) if gives_back else ():
            coded_layers.unpack(layer)

    def _run_as_it_is(self, inner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._compiler.new_call(self.model, kind=library_of(self.model).call_kind(args, kwargs))
        call.wrappers = {} if self._screen is None else {self._screen.head: self._screen.watch}
        with contextlib.ExitStack() as stack:
            if self._first is None and step_cache.is_new(self.cache):
                stack.enter_context(_without_gradients())
                if self._in_8_bits and not obstacles.of_cache(self.cache):
                    own = vars(step_cache.self_and_cross(self.cache)[0])
                    stack.callback(own.pop, coded_layers.PACKS, own.setdefault(coded_layers.PACKS, True))
            for each in kwargs.values() if call.is_whole else ():
                if isinstance(each, Tensor) and each.dim() == 2:
                    stack.enter_context(dynamo.varying(each, (0, 1)))
            outputs = in_place.run_call(call, self.model, inner, args, kwargs)
        self._first = self._first or call
        if self._screen is not None and not self._screen.gave(getattr(outputs, "logits", None)):
            self._screen = None
        if call.has_graph_break and not private.declares_a_static_cache(self.model):
            self.refuse("its blocks have a graph break")  # Such code may read the mask's values.
        return outputs

    @property
    def _has_only_keys(self) -> bool:
        return self._loans[0].has_only_keys if self._loans else step_cache.has_only_keys(self.cache)

    def _can_step(self, tokens: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if self.refuse("the model is not given its tokens by name" if tokens is None or args else None):
            return False
        count, mask = tokens.shape[1], kwargs.get(self._mask_name)
        if not all(loan.is_open for loan in self._loans):
            self.finish()
        if count > (LONGEST_STEP if self._has_only_keys else 1) or not (self._loans or self._lend(tokens)):
            return False
        loan = self._loans[0]
        shape = len(tokens), loan.length + count if loan.grows else getattr(mask, "shape", [0])[-1]
        is_usual = mask is None or getattr(mask, "shape", None) == shape
        return (
            not self.refuse(None if is_usual else "its mask is unusual") and loan.length + count <= loan.limit
        )

    def _lend(self, tokens: Tensor) -> bool:
        self._loans_made += 1
        is_shared = self._loans_made > _MOST_LOANS
        if self.refuse(
            "other code uses its cache between steps" if is_shared else obstacles.of_cache(self.cache)
        ):
            return False
        config, (own, cross) = (
            self.model.config.get_text_config(decoder=True),
            step_cache.self_and_cross(self.cache),
        )
        arena, replays = self._workspace.arena, self._workspace.replays
        with _without_gradients():
            self._screen = self._screen if self._screen and self._screen.encode() else None
            self._loans = [Loan(own, arena, replays, config, self._most, in_8_bits=self._in_8_bits)]
            reporting.remember_cache(self.model, self._loans[0].coded)
            if self._in_8_bits and not self._loans[0].coded:
                obstacles.announce_exact_cache(self.model, "it has no keys and values that 8 bits can hold")
            self._loans[0].lay_out(*tokens.shape[:2])
            self._loans += [] if cross is None else [Loan(cross, arena, replays)]
        halves = [loan.stepped for loan in self._loans]
        self._stepped = halves[0] if cross is None else step_cache.pair_like(self.cache, *halves)
        return True

    def _step(self, inner: Any, tokens: Tensor, kwargs: dict[str, Any]) -> Any:
        loan, (rows, count) = self._loans[0], tokens.shape[:2]
        with _without_gradients():
            if not loan.has_room(count):
                loan.lay_out(rows, count)
                self._steps = {}
            fed = self._fed(inner, count, kwargs)
            outputs, step = self._outputs_of(fed, count), fed.step
        if step.proof is not None:
            self._workspace.proofs.keep(fed.name, step.proof, self._addresses_in_place)
            if self.copies_logits and "logits" in outputs:
                outputs["logits"] = outputs["logits"].clone()
        elif step.obstacle:
            obstacles.announce(self.model, step.obstacle)
        return outputs

    def _outputs_of(self, fed: _Fed, count: int) -> Any:
        """Runs the step. Its outputs hold the caller's cache, and keys as that would have returned them."""
        loan, found = self._loans[0], fed.step()
        fed.length, loan.length = loan.length, loan.length + count
        self._last = fed.step if count == 1 else None
        outputs = copy.copy(found)
        for field, each in found.items():
            if each is self._stepped or hasattr(each, "get_seq_length"):
                outputs[field] = self.cache
            elif isinstance(each, Mapping):
                outputs[field] = {name: loan.as_returned(name, parts, count) for name, parts in each.items()}
        return outputs

    def _fed(self, inner: Any, count: int, kwargs: dict[str, Any]) -> _Fed:
        """The step for these inputs, which are copied to where it reads them."""
        loan, workspace, given = self._loans[0], self._workspace, dict(kwargs)
        mask, cache_name = given.pop(self._mask_name, None), next(n for n in given if given[n] is self.cache)
        del given[cache_name]
        for name in private.TOKEN_TYPES & given.keys():  # Older versions pass some for all tokens.
            given[name] = given[name] if given[name] is None else given[name][..., -count:]
        leaves, tree = tree_flatten(given)
        leaves = [
            workspace.arena.copy_of((count, index), each) if isinstance(each, Tensor) else each
            for index, each in enumerate(leaves)
        ]
        if loan.grows:  # Given no mask, some models would make one of the cache's length, on the host.
            loan.show_padding(mask, count)
        described = ((each.shape, each.dtype) if isinstance(each, Tensor) else repr(each) for each in leaves)
        checked = frozenset(self._first.runs), watch.counts.changes, workspace.arena.moves
        key = inner, self._screen and storage_address(workspace.head[0]), loan.layout, *given, *described
        if count in self._steps and self._steps[count].key != key:
            self.refuse("an input of the model changes its shape or value from step to step")
            del self._steps[count]
        if count not in self._steps:
            inputs = {name: each for name, each in tree_unflatten(leaves, tree).items() if each is not None}
            nothing = {name: None for name in kwargs if name not in inputs}
            ours = {cache_name: self._stepped} | ({self._mask_name: loan.mask} if loan.grows else {})
            run = functools.partial(self._run, inner, nothing | inputs | ours, count)
            caches = [vars(each) for each in (self._stepped, *(loan.stepped for loan in self._loans))]
            step = Step(run, workspace.replays, self.model, caches)
            proof = key, checked, *(each.shapes for each in self._loans)
            self._steps[count] = _Fed(key, proof, step, inputs)
            workspace.proofs.recall(proof, step)
        elif self.has_callbacks or not self._steps[count].is_checked:
            self._steps[count].step.check()
            self._steps[count].is_checked = self._steps[count].step.proof is not None
        return self._steps[count]

    def _run(self, inner: Any, inputs: dict[str, Any], count: int, trace: Trace | None) -> Any:
        settings = step_settings(self._workspace.replays.device)
        kind, checked = (len(private.tokens_in(inputs)) == 1, count == 1), self._first.checked
        checked |= self._first.entries  # The weights are compared once in a request.
        call = self._compiler.new_call(self.model, kind=kind, settings=settings, trace=trace, checked=checked)
        arguments = inner, inputs, self._loans[0].mask, self._loans[0].bands
        call.wrappers = {} if self._screen is None else {self._screen.head: self._screen}
        try:
            with _without_gradients(), _without_cached_casts(self._workspace.replays.device.type):
                outputs = in_place.run_call(call, self.model, _step, arguments, {})
            if self._screen is not None and not self._screen.gave(outputs.logits):
                raise RuntimeError("The model changes its head's logits in a step, and not after the prompt.")
            return outputs
        finally:
            checked |= call.entries
            step_cache.forget_writes(self._loans[0].stepped)

    def _addresses_in_place(self) -> list[int]:
        copies = (tensor for entry in entries.entries_of(self.model) for tensor in entry.tensors)
        return list(
            map(storage_address, (*copies, *self._workspace.arena.tensors.values(), *self._workspace.head))
        )


def step_settings(device: torch.device) -> dict[str, bool]:
    # Combined, the rotary embedding and the two writes to the cache take one launch instead of three.
    return dict.fromkeys([DEPENDENT_LAUNCH, "combo_kernels"], device.type == "cuda")


def _step(model: Any, inner: Any, inputs: dict[str, Any], mask: Tensor, bands: list[Any]) -> Any:
    tokens = private.tokens_in(inputs)
    if torch.compiler.is_compiling():
        guard_on_few_rows(tokens)
    elif "encoder_outputs" in inputs and model.config.is_encoder_decoder and in_place.has_regions(model):
        inputs = inputs | _cross_mask(model, inputs, tokens.shape[1])
    step_cache.hide_old_keys(mask, bands)
    outputs = inner(model, **inputs)
    for band in bands:
        band.slot.add_(tokens.shape[1])
    return outputs


def _cross_mask(model: Any, inputs: dict[str, Any], count: int) -> dict[str, Any]:
    """Given a mask of tokens, eager code would wait for the GPU to see whether it has any padding."""
    mask, encoded = inputs.get("attention_mask"), inputs["encoder_outputs"][0]
    if model.main_input_name != "input_ids" or mask is None or mask.shape != encoded.shape[:-1]:
        return {}
    queries, config = (
        encoded[:, :1].expand(-1, count, -1),
        getattr(model.get_decoder(), "config", model.config),
    )
    made = create_bidirectional_mask(config, queries, mask, encoded, allow_is_bidirectional_skip=False)
    return {} if made is None else {"attention_mask": made}


@contextlib.contextmanager
def _without_gradients() -> Iterator[None]:
    """Outside inference mode, so that requests in either mode find the same graphs."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _without_cached_casts(device: str) -> contextlib.AbstractContextManager[Any]:
    """Autocast frees its copies of weights when it ends, and a replay would go on reading them."""
    is_on = torch.is_autocast_enabled(device)
    return torch.autocast(device, cache_enabled=False) if is_on else contextlib.nullcontext()
