"""What a Hugging Face model needs beyond its tensors. transformers itself is never imported."""

from typing import Any, NoReturn

from torch import nn

from fx_quant.naming import unwrap
from fx_quant.storage import Storage

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"

Table = dict[str, Any]


def settings_of(model: nn.Module) -> dict[str, Table]:
    """The JSON files that describe the model, by name. Empty for a model of another kind."""
    inner: Any = unwrap(model)
    if not _is_pretrained(inner):
        return {}
    identity = {"architectures": [type(inner).__name__], "dtype": str(inner.dtype).removeprefix("torch.")}
    tables = {CONFIG: inner.config.to_diff_dict() | identity}
    if getattr(inner, "generation_config", None) is not None:
        tables[GENERATION_CONFIG] = inner.generation_config.to_diff_dict()
    return tables


def is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(unwrap(model), "config", None), "is_encoder_decoder", False)


def forbid_save_pretrained(model: nn.Module) -> None:
    for module in filter(_is_pretrained, model.modules()):
        if any(isinstance(each, Storage) for each in module.modules()):
            vars(module)["save_pretrained"] = _refuse_saving


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "save_pretrained would write a checkpoint that loads with random weights in place of the compressed "
        "ones. Use fx_quant.save(model, dir), with layout='compressed-tensors' or 'fp8' for transformers."
    )


def _is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
