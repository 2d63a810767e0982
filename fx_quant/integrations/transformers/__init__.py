"""Hugging Face's transformers, and PEFT's wrappers around its models."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor, nn

from fx_quant._base import versions
from fx_quant.deploy import pretrained
from fx_quant.deploy.checkpoints.files import ADAPTER_CONFIG
from fx_quant.integrations.transformers import hub_kernels
from fx_quant.model import extensions
from fx_quant.model.libraries import Library, Table, callers
from fx_quant.model.naming import HEAD, TOWER
from fx_quant.runtime import in_place

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_LOOP = (
    "its experts run in a Python loop, outside the compiled code; "
    "model.set_experts_implementation('grouped_mm') avoids that"
)


class Transformers(Library):
    packages = "transformers", "peft", "kernels"
    marker = ADAPTER_CONFIG
    has_standard_layouts = True
    index_attribute = "layer_idx"

    def entry_points(self, module: Any) -> list[nn.Module]:
        return (
            [module.get_encoder()]
            if hasattr(type(module), "generate") and _is_encoder_decoder(module)
            else []
        )

    def compiled_members(self, plain: type[nn.Module]) -> dict[str, Any]:
        if hasattr(plain, "active_peft_config") and hasattr(plain, "generate"):
            from fx_quant.integrations.transformers.batching import refusals

            return refusals.members_of_a_wrapper(plain)
        if not hasattr(plain, "get_compiled_call"):
            return {}
        from fx_quant.integrations.transformers import generation

        def loss_of(model: nn.Module) -> Any:
            return in_place.compiled_beside(model, loss.fget(model))

        loss: Any = getattr(plain, "loss_function", None)
        members = {"loss_function": loss.getter(loss_of)} if isinstance(loss, property) else {}
        return members | (generation.members(plain) if hasattr(plain, "generate") else {})

    def hides_work(self, module: nn.Module) -> bool:
        return _is_pretrained(module) and hub_kernels.hide_work(module)

    def expose_work(self, module: nn.Module) -> None:
        if _is_pretrained(module):
            hub_kernels.expose_work(module)

    def call_kind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
        cache = next((each for each in kwargs.values() if hasattr(each, "get_seq_length")), None)
        if cache is None:
            return None
        ones = (
            (name, *(size == 1 for size in each.shape[:2]))
            for name, each in kwargs.items()
            if isinstance(each, Tensor)
        )
        state = (getattr(cache, name, None) for name in ("is_compileable", "is_initialized"))
        kind: tuple[Any, ...] = (type(cache), *state, *ones)
        return kind

    def hidden_inputs(self) -> Hashable:
        from fx_quant.integrations.transformers import private

        return private.collected_outputs()

    def before_tracing(self, model: nn.Module) -> None:
        from fx_quant.integrations.transformers import collectors

        collectors.hide_idle_hooks(model)

    def stand_in(self, module: nn.Module, kwargs: Mapping[str, Any]) -> Callable[..., Any] | None:
        if not hasattr(module, "get_compiled_call"):
            return None
        from fx_quant.integrations.transformers import workspaces

        return workspaces.stand_in(module, kwargs)

    def rounding_cache(self, model: Any) -> tuple[dict[str, Any], Callable[[], int]]:
        if not hasattr(model, "generate"):
            return super().rounding_cache(model)
        from fx_quant.integrations.transformers import coded_layers, private

        own = coded_layers.RoundingCache(model.config.get_text_config(decoder=True))
        return {private.CACHE: own.for_model(model), "use_cache": True}, lambda: own.rounded

    def focus(self, state: Any, index: int, undo: ExitStack) -> list[Tensor]:
        if not (hasattr(state, "get_seq_length") or hasattr(state, "attend")):
            return []
        from fx_quant.integrations.transformers import own_layer

        return own_layer.focus(state, index, undo)

    def obstacle(self, module: nn.Module) -> str | None:
        # Only the experts that have several implementations say how they are laid out.
        if "is_transposed" not in vars(module):
            return None
        from fx_quant.integrations.transformers import private

        return _LOOP if private.loops_over_experts(module) else None

    def roles(self, module: nn.Module) -> dict[str, str]:
        if not _is_pretrained(module):
            return {}
        from fx_quant.integrations.transformers import parts

        return dict.fromkeys(parts.heads_of(module), HEAD) | dict.fromkeys(parts.towers_of(module), TOWER)

    def is_whole_model(self, module: nn.Module) -> bool:
        return _is_pretrained(module)

    def saves_without_scales(self, module: nn.Module) -> bool:
        from fx_quant.integrations.transformers import private

        return _is_pretrained(module) and not private.has_adapter(module)

    def trains_copies(self, module: nn.Module) -> bool:
        return type(module).__name__ == "ModulesToSaveWrapper"

    def after_compress(self, module: nn.Module) -> None:
        if _is_pretrained(module) and pretrained.is_compressed(module):
            vars(module).pop("save_pretrained", None)
            extensions.extend(module, model_members)

    def hub_names(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        from fx_quant.integrations.transformers import private

        return private.as_saved(model, tensors) if _is_pretrained(model) else tensors

    def misreading(self, model: nn.Module, packed: Any) -> tuple[str, str] | None:
        from fx_quant.integrations.transformers import readers

        return next(readers.faults(model, packed), None) if _is_pretrained(model) else None

    def rebuilt(self, model: Any, contents: Any) -> nn.Module | None:
        versions.require("transformers")
        from fx_quant.integrations.transformers import loading

        if not _is_pretrained(model):
            return None
        as_stored = replace(contents, has_own_dtypes=True)
        return loading.assemble(extensions.plain_class(model), model.config, as_stored, {})[0]

    def loader(self, model_class: type) -> Callable[..., tuple[Any, Any]]:
        versions.require("transformers")
        from fx_quant.integrations.transformers import loading

        is_model = hasattr(model_class, "from_config") or hasattr(model_class, "base_model_prefix")
        return loading.load if is_model else super().loader(model_class)

    def mask_argument(self, model: nn.Module) -> str:
        return "decoder_attention_mask" if _is_encoder_decoder(model) else "attention_mask"

    def settings(self, model: Any) -> dict[str, Table]:
        if not _is_pretrained(model):
            return {}
        identity = {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
        tables = {_CONFIG: json.loads(model.config.to_json_string()) | identity}
        if getattr(model, "generation_config", None) is not None:
            # As in transformers, how a model is compiled is not saved with it.
            text = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
            tables[_GENERATION_CONFIG] = json.loads(text)
        return tables

    def restored(self, model: Any, read: Callable[[str], Table | None]) -> dict[str, Any]:
        # A model that was built from its config alone lacks these settings, such as its stop tokens.
        current = getattr(model, "generation_config", None)
        if current is None:
            return {}
        if (table := read(_GENERATION_CONFIG)) is not None:
            return {"generation_config": current.from_dict(table)}
        table = read(_CONFIG)  # Older folders have them among the model's own.
        return {"generation_config": current.from_model_config(table)} if table else {}

    def initializer(self, module: nn.Module) -> Callable[[nn.Module], object] | None:
        return getattr(module, "_init_weights", None)


def model_members(plain: Any) -> dict[str, Any]:
    """What the class of a compressed model gains."""

    def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        from fx_quant.integrations.transformers import private

        # With an adapter, transformers saves that alone.
        if private.has_adapter(model) or not pretrained.is_compressed(model):
            return plain.save_pretrained(model, save_directory, *args, **kwargs)
        pretrained.save_pretrained(model, save_directory, *args, **kwargs)
        return private.save_own_code(model, save_directory)

    # transformers refuses these casts for a model that `is_quantized`, but a compressed weight takes them.
    casts = {"half": nn.Module.half, "float": nn.Module.float}
    for_trainers = {"is_quantized": IS_QUANTIZED, "quantization_method": _MethodForPeft()}
    return {"save_pretrained": save_pretrained, **for_trainers, **casts}


class _MethodForPeft:
    """Told this, PEFT's `prepare_model_for_kbit_training` turns on checkpointing, and casts nothing.

    Otherwise it casts the parameters to fp32, which the compressed weights could not follow.
    """

    def __get__(self, model: Any, kind: Any = None) -> str:
        if not list(callers("prepare_model_for_kbit_training", object)):
            raise AttributeError("quantization_method")
        return "gptq"


def _would_train_in_part(model: Any) -> bool:
    """Whether the backbone is compressed, has no adapter, and is not frozen as it is for prompt tuning."""
    if any("peft_config" in vars(each) for each in model.modules()):
        return False
    backbones = (each.base_model for each in model.modules() if _is_pretrained(each))
    return any(
        pretrained.is_compressed(each) and any(parameter.requires_grad for parameter in each.parameters())
        for each in backbones
    )


# What a Trainer asks before it refuses a model. Otherwise it would train only the norms and embeddings.
IS_QUANTIZED = property(_would_train_in_part, lambda model, value: None)


def refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    """What the first release's pickles have in the place of `save_pretrained`."""
    raise RuntimeError(
        "save_pretrained would lose this unpickled model's compressed weights. Use fx_quant.save(model, dir)."
    )


def _is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def _is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
