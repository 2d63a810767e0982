"""Hugging Face models and tokenizers, from safetensors and without remote code."""

import inspect
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fx_quant._base import versions
from fx_quant.config import Config
from fx_quant.deploy.checkpoints.files import ADAPTER_CONFIG, CONFIG, read_json
from fx_quant.deploy.checkpoints.sources import Source
from fx_quant.deploy.pretrained import from_pretrained

_USUAL_LENGTH = 512
_HUB_PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/?#]+(?:/[^/?#]+)?)")
_WHAT_TO_GIVE = "Give a folder that holds a model's config.json, or a hub name such as openai-community/gpt2."


class Checkpoint:
    """A model of transformers or diffusers. For a pipeline, that is its transformer or UNet."""

    def __init__(self, name: str) -> None:
        _check_is_folder_or_hub_name(name)
        transformers, self.source = _transformers(), _source(name)
        self._options: dict[str, Any] = {"use_safetensors": True, **self.source.options}
        self._base = self.source.base()
        self.is_diffusion = "_class_name" in read_json(self._base.folder / CONFIG)
        if self.is_diffusion:
            self._kind = _diffusers().AutoModel
        else:
            config = transformers.AutoConfig.from_pretrained(
                self._base.name, trust_remote_code=False, **self._base.options
            )
            # The checkpoint's own class keeps its head, whatever the task.
            kind = getattr(transformers, (config.architectures or [""])[0], None)
            is_known = transformers.PreTrainedModel in getattr(kind, "__mro__", ())
            self._kind = kind if is_known else transformers.AutoModel
        self.is_quantized = self._base.fetch_if_quantized()

    def original(self, device: torch.device, dtype: torch.dtype | str) -> Any:
        if self.is_quantized:
            raise ValueError(f"{self.source} is already quantized. Give the original model.")
        if self.is_diffusion:
            raise ValueError(
                "This command feeds text, and a diffusion model takes latents. Use the Python API."
            )
        self._base.check_has_no_codes()
        options = self._options | {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
        return self._whole(*self._kind.from_pretrained(self.source.name, **options)).to(device)

    def compressed(self, device: torch.device, config: Config | None) -> Any:
        """In the checkpoint's own dtype."""
        options = self._options | {"dtype": "auto", "output_loading_info": True}
        options |= {} if device.type == "cpu" else {"device_map": device}
        return self._whole(*from_pretrained(self._kind, self.source.name, config, **options))

    def _whole(self, model: Any, found: dict[str, Any]) -> Any:
        if missing := sorted(found["missing_keys"]):
            raise ValueError(f"{self.source} lacks {len(missing)} of its weights, such as {missing[0]}.")
        return model


def tokenizer(name: str) -> Any:
    """None if the model has none. An adapter may have its own."""
    return _tokenizer_in(name) or _tokenizer_in(_source(name).base().name)


def _tokenizer_in(name: str) -> Any:
    try:
        found = _transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    # With no files, some classes come up with their special tokens alone.
    return found if len(found) > len(found.all_special_ids) else None


def other_input(model: Any) -> str | None:
    """What the model needs besides text."""
    if model.main_input_name != "input_ids":
        return model.main_input_name
    return "images or sound as well" if hasattr(model, "get_text_features") else None


def batch_for(model: Any) -> int:
    """A decoder's classifier finds each sequence's end by the padding token, unless there is one sequence."""
    return 1 if hasattr(model, "score") and getattr(model.config, "pad_token_id", None) is None else 2


def length_for(model: Any, asked: int | None) -> int:
    if other := other_input(model):
        raise ValueError(f"This command feeds text, and the model takes {other}. Use the Python API.")
    most = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
    # RoBERTa and its like count positions from the padding index.
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(positions, "padding_idx", None)) is not None:
        most -= padding + 1
    if asked is not None and asked > most:
        raise ValueError(f"--length is {asked}, and the model takes at most {most} tokens.")
    return asked or min(_USUAL_LENGTH, most)


def arguments(model: Any, tokens: Tensor, **wanted: Any) -> dict[str, Any]:
    """For a call with no cache. Of `wanted`, those that the model takes."""
    tokens, accepted = tokens.to(model.device), inspect.signature(model.forward).parameters
    offered = {"input_ids": tokens, "decoder_input_ids": tokens, "use_cache": False, **wanted}
    return {name: value for name, value in offered.items() if name in accepted}


def _check_is_folder_or_hub_name(name: str) -> None:
    path = Path(name)
    if path.is_file():
        is_in_a_model = (path.parent / "config.json").is_file()
        advice = f"Give its folder: {shlex.quote(str(path.parent))}" if is_in_a_model else _WHAT_TO_GIVE
        raise NotADirectoryError(f"{name} is a file, and a model is a folder. {advice}")
    if path.is_dir():
        if not any((path / each).is_file() for each in (CONFIG, "model_index.json", ADAPTER_CONFIG)):
            # The hub's cache keeps a model under snapshots/.
            inside = sorted([*path.glob("*/config.json"), *path.glob("snapshots/*/config.json")])
            advice = f"Did you mean {shlex.quote(str(inside[0].parent))}?" if inside else _WHAT_TO_GIVE
            raise FileNotFoundError(f"The folder {path} has no config.json. {advice}")
    elif page := _HUB_PAGE.match(name):
        raise ValueError(f"{name} is a web address. Give the model's name: {page[1]}")
    elif name.startswith((".", "/", "~")) or name.count("/") > 1 or path.suffix in (".json", ".safetensors"):
        raise FileNotFoundError(f"There is no folder {name}. {_WHAT_TO_GIVE}")


def _source(name: str) -> Source:
    errors = []
    for subfolder in (None, "transformer", "unet"):
        try:
            return Source(name, {"subfolder": subfolder} if subfolder else {}, ADAPTER_CONFIG)
        except FileNotFoundError as error:
            errors.append(error)
    raise errors[0]


def _diffusers() -> Any:
    try:
        import diffusers
    except ImportError:
        raise ImportError("This model needs diffusers: pip install diffusers.") from None
    if not sys.stderr.isatty():
        diffusers.utils.logging.disable_progress_bar()
    return diffusers


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("This command needs transformers: pip install 'fx_quant[cli]'.") from None
    versions.require("transformers")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers
