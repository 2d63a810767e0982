"""The parts of a model that `select="auto"` leaves alone: its heads, towers and projectors."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

_MODALITY = re.compile(r"vision|visual|image|img|video|audio|speech|projector|connector|qformer")


def heads_of(model: Any) -> list[str]:
    """The names of the linears that a task adds to the base model, apart from those in lists of blocks."""
    base = set(model.base_model.modules())
    added = (name for name, part in _parts_of(model) if isinstance(part, nn.Linear) and part not in base)
    return [name.removesuffix(".base_layer") for name in added]


def towers_of(model: Any) -> list[str]:
    """The names of its vision and audio parts. A model that only embeds, such as CLIP, has none."""
    is_language_model = (
        model.can_generate()
        or hasattr(model, "language_model")
        or model.config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    if not is_language_model or not _is_multimodal(model.config):
        return []
    parts = dict(_parts_of(model))
    by_name = [name for name in parts if _MODALITY.search(name)]
    text = [
        f"{name}."
        for name, part in parts.items()
        if isinstance(part, PreTrainedModel) and name not in by_name and _is_for_text(part.config)
    ]
    if not text:  # Its blocks are not in a model of their own.
        return by_name
    return [
        name
        for name in parts
        if not any(each.startswith(f"{name}.") or name.startswith(each) for each in text)
    ]


def _parts_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The submodules that are not in a list of blocks."""
    for name, child in module.named_children():
        if not name.isdigit():
            yield prefix + name, child
            yield from _parts_of(child, f"{prefix}{name}.")


def _is_multimodal(config: Any) -> bool:
    return any(
        (_MODALITY.search(name) and name.endswith("config") and value is not None)
        or (isinstance(value, PreTrainedConfig) and _is_multimodal(value))
        for name, value in vars(config).items()
    ) or (config.get_text_config() is not config and not config.is_encoder_decoder)


def _is_for_text(config: Any) -> bool:
    return hasattr(config, "vocab_size") and not _is_multimodal(config)
