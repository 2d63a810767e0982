"""Hugging Face's transformers, and PEFT's wrappers around its models."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from fx_quant.model.libraries import Library, Table
from fx_quant.model.storage import Storage

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_LOOP = (
    "its experts run in a Python loop, outside the compiled code; "
    "model.set_experts_implementation('grouped_mm') avoids that"
)


class Transformers(Library):
    def entry_points(self, module: Any) -> list[nn.Module]:
        return (
            [module.get_encoder()]
            if hasattr(type(module), "generate") and _is_encoder_decoder(module)
            else []
        )

    def compiled_members(self, plain: type[nn.Module]) -> dict[str, Any]:
        if not hasattr(plain, "get_compiled_call") or not hasattr(plain, "generate"):
            return {}
        from fx_quant.integrations.transformers import generation

        return generation.members(plain)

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

    def obstacle(self, module: nn.Module) -> str | None:
        # Only the experts that have several implementations say how they are laid out.
        if "is_transposed" not in vars(module):
            return None
        from fx_quant.integrations.transformers import private

        return _LOOP if private.loops_over_experts(module) else None

    def after_compress(self, module: nn.Module) -> None:
        if _is_pretrained(module) and any(isinstance(each, Storage) for each in module.modules()):
            vars(module)["save_pretrained"] = refuse_saving

    def mask_argument(self, model: nn.Module) -> str:
        return "decoder_attention_mask" if _is_encoder_decoder(model) else "attention_mask"

    def settings(self, model: Any) -> dict[str, Table]:
        if not _is_pretrained(model):
            return {}
        identity = {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
        tables = {_CONFIG: model.config.to_diff_dict() | identity}
        if getattr(model, "generation_config", None) is not None:
            tables[_GENERATION_CONFIG] = model.generation_config.to_diff_dict()
        return tables

    def restored(self, model: Any, read: Callable[[str], Table | None]) -> dict[str, Any]:
        # A model that was built from its config alone lacks these settings, such as its stop tokens.
        current = getattr(model, "generation_config", None)
        if current is None or (table := read(_GENERATION_CONFIG)) is None:
            return {}
        return {"generation_config": current.from_dict(table)}

    def initializer(self, module: nn.Module) -> Callable[[nn.Module], object] | None:
        return getattr(module, "_init_weights", None)


LIBRARY = Transformers()


def refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "save_pretrained would write a checkpoint that loads with random weights in place of the compressed "
        "ones. Use fx_quant.save(model, dir), with layout='compressed-tensors' or 'fp8' for transformers."
    )


def _is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def _is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
