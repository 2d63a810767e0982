"""What a compiled model's `generate()` gains: a `Decoder` under each loop, and quicker loops."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationMixin, StaticCache

from fx_quant._base.torch_api import dynamo
from fx_quant.integrations.transformers import obstacles, private, sampling, speculation, workspaces
from fx_quant.model.libraries import callers
from fx_quant.runtime import in_place
from fx_quant.runtime.compiler import LONGEST_STEP


class _HeldBackEnd:
    """A streamer's reader may start the next request as soon as it is told of the end."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self.has_ended = streamer, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def end(self) -> None:
        self.has_ended = True


def members(plain: Any) -> dict[str, Any]:
    """What the class of a model that can generate gains from `fx_quant.compile`."""
    encode, apply = getattr(plain, private.ENCODE), getattr(plain, private.APPLY)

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
        workspaces.free(model)  # A model that leaves the GPU leaves no KV cache there.
        return apply(model, *args, **kwargs)

    def init_continuous_batching(
        model: Any,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Any:
        from fx_quant.integrations.transformers.batching import manager

        given = model, generation_config, continuous_batching_config, workload_hints
        return manager.manager_for(*given) or plain.init_continuous_batching(*given)

    loops = {name: _served(getattr(plain, name)) for name in private.LOOPS if hasattr(plain, name)}
    loops["init_continuous_batching"] = init_continuous_batching
    return loops | {private.ENCODE: encode_any_length, private.APPLY: move, "get_compiled_call": _own_call}


def _served(loop: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(loop)
    def served(model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        config, compiler = kwargs.get("generation_config"), in_place.compiler_of(model)
        if args or config is None or _is_turned_off(config) or compiler is None or compiler.is_disabled():
            obstacles.announce_exact_cache(model, "compiling is turned off")
            return loop(model, input_ids, *args, **kwargs)
        name = next((name for name, each in kwargs.items() if isinstance(each, Cache)), "")
        if reason := obstacles.of_request(model, kwargs.get(name), kwargs):
            obstacles.refuse(model, reason)
            return loop(model, input_ids, **kwargs)
        is_visible = config.return_dict_in_generate or private.is_the_callers(kwargs[name])
        if type(kwargs[name]) is StaticCache and not (is_visible or kwargs[name].offloading):
            kwargs[name] = DynamicCache(config=model.config.get_text_config(decoder=True))
        streamer = kwargs.get("streamer")
        if streamer is not None:
            kwargs["streamer"] = held_back = _HeldBackEnd(streamer)
        callbacks = (*kwargs["logits_processor"], *kwargs["stopping_criteria"], streamer)
        most = (kwargs["stopping_criteria"].max_length or config.max_length) - input_ids.shape[1]
        is_assisted = loop is getattr(GenerationMixin, private.ASSISTED)
        most += LONGEST_STEP if is_assisted else 0
        # Trainers wrap the forward. Our loops would skip such a wrapper, and transformers' calls it.
        is_wrapped = "forward" in vars(model)
        has_callbacks = is_wrapped or any(map(_is_the_callers, callbacks))
        has_callbacks |= private.has_own_code_between_steps(model, loop)
        with workspaces.decoding(
            model, kwargs[name], most, is_visible=is_visible, has_callbacks=has_callbacks
        ) as decoder:
            is_alone = not (is_wrapped or kwargs.get("synced_gpus"))
            if is_alone and loop is getattr(GenerationMixin, private.SAMPLE):
                result = sampling.sample(decoder, input_ids, is_visible, **kwargs)
            elif is_alone and is_assisted and speculation.serves(input_ids, kwargs[name], config):
                result = speculation.speculate(decoder, input_ids, is_visible, **kwargs)
            else:
                result = loop(model, input_ids, **kwargs)
        if streamer is not None and held_back.has_ended:
            streamer.end()
        return result

    return served


def _is_turned_off(config: Any) -> bool:
    """TRL's trainers always set `disable_compile`, only so that transformers compiles nothing unasked."""
    trainers = callers("_prepare_inputs", object)
    return config.disable_compile and not any(
        kind.__module__.startswith("trl.") for each in trainers for kind in type(each).__mro__
    )


def _is_the_callers(callback: Any) -> bool:
    """Whether calling it may run the caller's own code."""
    if callback is None:
        return False
    is_ours = type(callback).__module__.startswith("transformers.")
    return not is_ours or any(map(inspect.isroutine, vars(callback).values()))


def _own_call(self: Any, compile_config: object = None) -> Any:
    """With a static cache, transformers' loop would compile the model again, in 16 bits."""
    return self.__call__


def _varying(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)  # The caller's own tensor is left unmarked.
    dynamo.mark_varying(copy, axes)
    return copy
