"""Hugging Face models and tokenizers, from safetensors and without remote code."""

import inspect
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fx_quant.deploy.checkpoints import folders, schemes

_USUAL_LENGTH = 512
_HUB_PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/?#]+(?:/[^/?#]+)?)")
_WHAT_TO_GIVE = "Give a folder that holds a model's config.json, or a hub name such as openai-community/gpt2."


def model(name: str, device: torch.device, dtype: torch.dtype | str) -> Any:
    _check_is_folder_or_hub_name(name)
    transformers = _transformers()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, schemes.SETTINGS, None) or any(Path(name).glob(f"{folders.NATIVE_STEM}.safetensors*")):
        raise ValueError(f"{name} is already quantized. Give the original model.")
    # The checkpoint's own class keeps its head, whatever the task.
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        kind = transformers.AutoModel
    options = {"trust_remote_code": False, "use_safetensors": True, "output_loading_info": True}
    loaded, found = kind.from_pretrained(name, config=config, dtype=dtype, **options)
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return loaded.to(device)


def tokenizer(name: str) -> Any:
    """None if the model has none."""
    try:
        found = _transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    # With no files, some classes come up with their special tokens alone.
    return found if len(found) > len(found.all_special_ids) else None


def length_for(model: Any, asked: int | None) -> int:
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"This command feeds text, and the model takes {model.main_input_name}. Use the Python API."
        )
    most = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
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
        if not (path / "config.json").is_file():
            # The hub's cache keeps a model under snapshots/.
            inside = sorted([*path.glob("*/config.json"), *path.glob("snapshots/*/config.json")])
            advice = f"Did you mean {shlex.quote(str(inside[0].parent))}?" if inside else _WHAT_TO_GIVE
            raise FileNotFoundError(f"The folder {path} has no config.json. {advice}")
    elif page := _HUB_PAGE.match(name):
        raise ValueError(f"{name} is a web address. Give the model's name: {page[1]}")
    elif name.startswith((".", "/", "~")) or name.count("/") > 1 or path.suffix in (".json", ".safetensors"):
        raise FileNotFoundError(f"There is no folder {name}. {_WHAT_TO_GIVE}")


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("This command needs transformers: pip install 'fx_quant[cli]'.") from None
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers
