"""`from_pretrained`, and the `save_pretrained` of a compressed model, for Hugging Face's libraries."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fx_quant._base import checks
from fx_quant.config import Config, in_8_bits
from fx_quant.deploy.checkpoints import reading, writing
from fx_quant.deploy.checkpoints.sources import Source
from fx_quant.model.libraries import WANTS_8_BITS, library_of
from fx_quant.model.storage import Storage

# The libraries' options that a compressed model's files can have only one way.
_FIXED = {"variant": None, "safe_serialization": True, "save_original_format": True, "push_to_hub": False}
_FIXED |= {"save_peft_format": True, "use_flashpack": False, "token": None}


def from_pretrained(
    model_class: type, source: str | os.PathLike[str], cfg: Config | None = None, **kwargs: Any
) -> Any:
    """A compressed model of transformers, diffusers or sentence-transformers, from a hub name or a folder.

    A checkpoint is compressed as `cfg` says while it loads, one weight at a time. One that is quantized
    already opens as stored. `kwargs` are those of the class's own `from_pretrained`.
    """
    checks.instance("model_class", model_class, type, "a class, such as transformers.AutoModelForCausalLM")
    checks.instance("source", source, str | os.PathLike, "a name on the hub, or a folder")
    checks.instance("cfg", cfg, Config | None, "a Config or None")
    for option in ("quantization_config", "state_dict", "gguf_file"):
        if kwargs.get(option) is not None:
            raise TypeError(
                f"fx_quant.from_pretrained reads and quantizes the weights itself, so it takes no {option}."
            )
    library = library_of(model_class)
    load, wants_info = library.loader(model_class), kwargs.pop("output_loading_info", False)
    place = Source(source, kwargs, library.marker)
    with reading.loading(place):
        model, info = load(model_class, place, cfg, kwargs)
    vars(model).update({WANTS_8_BITS[field]: True for field in in_8_bits(cfg)})
    return (model, info) if wants_info else model


def is_compressed(model: nn.Module) -> bool:
    return any(isinstance(each, Storage) for each in model.modules())


def save_pretrained(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    state_dict: Mapping[str, Tensor] | None = None,
    max_shard_size: int | str | None = None,
    **others: Any,
) -> None:
    for option, value in others.items():
        if option not in _FIXED or value != _FIXED[option]:
            raise TypeError(f"A compressed model's save_pretrained cannot take {option}={value!r}.")
    if state_dict is not None:
        _check_is_the_models(state_dict, model)
    if isinstance(max_shard_size, str) and not re.fullmatch(r"[\d.]+ *[KMGT]B", max_shard_size.strip(), re.I):
        raise ValueError(
            f"max_shard_size must be a number of bytes, or such as '5GB'; got {max_shard_size!r}."
        )
    if is_main_process:
        writing.save_exactly(model, Path(save_directory), max_shard_size or writing.SHARD_BYTES)


def _check_is_the_models(state_dict: Mapping[str, Tensor], model: nn.Module) -> None:
    """A Trainer may pass the model's own."""
    own = model.state_dict()
    for name in sorted(own.keys() | state_dict.keys()):
        if name not in own or name not in state_dict or not own[name].cpu().equal(state_dict[name].cpu()):
            raise ValueError(
                f"state_dict differs from the compressed model in {name}. Load it into the model first."
            )
