"""Where guessed tokens come from. The candidate generator that transformers makes says which kind."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList
from transformers.generation import AssistedCandidateGenerator, PromptLookupCandidateGenerator

from fx_quant.integrations.transformers import drafts, obstacles, private, step_cache, workspaces
from fx_quant.integrations.transformers.choosing import Dice, is_stateless, processed
from fx_quant.integrations.transformers.continuation import Continuation
from fx_quant.integrations.transformers.decoder import Decoder
from fx_quant.runtime import in_place
from fx_quant.runtime.compiler import LONGEST_STEP

_OPTIONS = "inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer"
_PATIENCE = 3  # After this many steps in a row with no right guess, prompt lookup rests.


def made_for(
    model: Any,
    prompt: Tensor,
    config: Any,
    processors: Any,
    arguments: dict[str, Any],
    dice: Dice,
    stack: ExitStack,
) -> "Guesser":
    """It takes its own options out of `arguments`, and works until `stack` closes."""
    options = {name: arguments.pop(name, None) for name in _OPTIONS}
    options["target_tokenizer"] = options.pop("tokenizer")
    if options["assistant_model"] is not None:
        options["assistant_model"] = drafts.compiled_like(model, options["assistant_model"])
    shared = LogitsProcessorList(filter(is_stateless, processors))
    generator = private.candidate_generator(model, prompt, config, shared, arguments, options)
    if type(generator) is PromptLookupCandidateGenerator:
        return _Lookup(generator, prompt)
    if type(generator) is AssistedCandidateGenerator and (
        own := _arguments_of_draft(generator, prompt.device)
    ):
        most = config.max_length - prompt.shape[1]
        decoder = stack.enter_context(
            workspaces.decoding(generator.assistant_model, own[private.CACHE], most)
        )
        return _Draft(generator, prompt, decoder, own, shared, dice)
    return Guesser(generator, prompt)


class Guesser:
    """Any of transformers' generators, such as a model's own draft heads, as it is."""

    def __init__(self, generator: Any, prompt: Tensor) -> None:
        self._generator, self._prompt, self._right = generator, prompt, 0
        self.most = private.most_guesses(generator, LONGEST_STEP - 1)

    @property
    def is_resting(self) -> bool:
        """Whether it will make no guess after the next token."""
        return False

    def start(self, decoder: Decoder, prompt: Tensor, config: Any, arguments: dict[str, Any]) -> Continuation:
        """Run the prompt through the model whose tokens are guessed."""
        if self._generator.requires_model_outputs:
            config, arguments = copy.copy(config), arguments | self._generator.model_kwargs_overrides
            config.prefill_chunk_size = None  # A head reads the states of the whole prompt.
        self._target = Continuation(decoder, prompt, config, arguments)
        return self._target

    def extend(self, sequence: Tensor, most: int) -> Tensor:
        """`sequence`, followed by up to `most` guesses."""
        given = {}
        if self._generator.requires_model_outputs:
            given = {
                "model_kwargs": self._target.arguments_at(sequence.shape[1]),
                "n_last_matches": self._right,
            }
            given |= {"model_outputs": self._target.outputs, "is_first_iteration": False}
        elif sequence.shape[1] == self._prompt.shape[1] + 1:
            self._generator.get_candidates(self._prompt)  # Its own arguments start there.
        guessed = self._generator.get_candidates(sequence, **given)[0]
        return guessed[:, : sequence.shape[1] + most].to(sequence.device)

    def learn(self, sequence: Tensor, tokens: list[int], guesses: int) -> None:
        """A step with this many `guesses` has added `tokens` to the sequence."""
        self._right = len(tokens) - 1
        if guesses:
            self._generator.update_candidate_strategy(sequence, torch.empty(1, guesses + 1, 0), self._right)

    def finish(self) -> None:
        private.keep_schedule(self._generator)


class _Lookup(Guesser):
    """Searches a copy of the sequence on the host. While it rests, its guesses are checked for free."""

    def __init__(self, generator: Any, prompt: Tensor) -> None:
        super().__init__(generator, prompt)
        generator.logits_processor = generator.eos_token_id = None  # They would wait for the GPU.
        self._sequence, self._guesses, self._misses = prompt.cpu(), prompt[:, :0], 0

    @property
    def is_resting(self) -> bool:
        return self._misses >= _PATIENCE

    def extend(self, sequence: Tensor, most: int) -> Tensor:
        if self.is_resting or not (most and self._guesses.numel()):
            return sequence
        return torch.cat([sequence, self._guesses[:, :most].to(sequence.device, non_blocking=True)], -1)

    def learn(self, sequence: Tensor, tokens: list[int], guesses: int) -> None:
        self._misses = 0 if self._guesses[0, :1].tolist() == tokens[:1] else self._misses + 1
        self._sequence = torch.cat([self._sequence, self._sequence.new_tensor([tokens])], -1)
        self._guesses = self._generator.get_candidates(self._sequence)[0][:, sequence.shape[1] :]


class _Draft(Guesser):
    """Steps a draft model directly. transformers' generator would call its `generate()` in each step."""

    def __init__(
        self, generator: Any, prompt: Tensor, decoder: Decoder, arguments: Any, processors: Any, dice: Dice
    ) -> None:
        super().__init__(generator, prompt)
        self._decoder, self._arguments, self._processors, self._dice = decoder, arguments, processors, dice
        self._calls: Continuation | None = None
        if not (dice.at_random or generator.assistant_confidence_threshold):
            decoder.want_only_the_largest_logit(processors)

    def extend(self, sequence: Tensor, most: int) -> Tensor:
        generator, length = self._generator, sequence.shape[1]
        if self._calls is None:  # Only now, so that the first token does not wait for it.
            self._calls = Continuation(
                self._decoder, self._prompt, generator.generation_config, self._arguments
            )
            self._calls.allow_taking_back(self.most)
        calls, least = self._calls, generator.assistant_confidence_threshold
        calls.crop(length - 1)
        with private.decoding_settings(self._decoder.model):
            while calls.length < length - 1 and calls.has_positions:
                calls.logits_after(sequence[:, : calls.length + 1])
            for left in reversed(range(min(most, int(generator.num_assistant_tokens)))):
                if not calls.has_positions:
                    break
                scores = calls.logits_after(sequence)[:, -1]
                if self._processors or self._dice.at_random:
                    scores = processed(self._processors, sequence, scores.to(torch.float32, copy=True))
                token = self._dice.choose(scores, sequence.shape[1])
                token = token.clamp_(min=0) if self._dice.at_random else token
                sequence = torch.cat([sequence, token], -1)
                if least and left and scores.softmax(-1, torch.float32).gather(-1, token).item() < least:
                    break
        return sequence


def _arguments_of_draft(generator: Any, device: torch.device) -> dict[str, Any] | None:
    """With a new cache. None if the draft model needs its own `generate()`."""
    model, arguments = generator.assistant_model, dict(generator.assistant_kwargs)
    compiler = in_place.compiler_of(model)
    if compiler is None or compiler.is_disabled() or not isinstance(model, GenerationMixin):
        return None
    if model.device != device or ("encoder_outputs" in arguments and not model.config.is_encoder_decoder):
        return None
    cache = private.new_cache(model, generator.generation_config, arguments)
    return (
        None
        if obstacles.of_request(model, cache, arguments) or not step_cache.has_only_keys(cache)
        else arguments
    )
