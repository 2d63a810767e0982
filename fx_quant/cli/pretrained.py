"""Hugging Face models and tokenizers, from safetensors and without remote code."""

import inspect
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fx_quant.deploy.checkpoints import folders, hub

_USUAL_LENGTH = 512


def model(name: str, device: torch.device, dtype: torch.dtype | str) -> Any:
    transformers = _transformers()
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise FileNotFoundError(f"There is no folder {name}.")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, hub.SETTINGS, None) or any(Path(name).glob(f"{folders.NATIVE_STEM}.safetensors*")):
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


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("This command needs transformers: pip install 'fx_quant[cli]'.") from None
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers
