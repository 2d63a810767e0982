"""A checkpoint's files: ``<stem>.safetensors``, or shards and an index, as on the Hugging Face hub."""

import contextlib
import json
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from fx_quant._base.files import beside, reading

# The native one is not the hub's: transformers would open it, and leave the compressed weights random.
NATIVE_STEM, HUB_STEM = STEMS = "fx_quant", "model"
CONFIG, ADAPTER_CONFIG, MODELOPT_CONFIG = "config.json", "adapter_config.json", "hf_quant_config.json"
# In the metadata of each file that we write: an id that the files of one save share.
SAVE_ID = "fx_quant_save"

Tensors = dict[str, Tensor]
Metadata = dict[str, str]


def entry_names(stem: str) -> tuple[str, str]:
    """A reader starts from the first of these that exists."""
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json"


def entry_in(folder: Path) -> Path:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}.")
    names = [name for stem in STEMS for name in entry_names(stem)]
    if found := next((name for name in names if (folder / name).exists()), None):
        return folder / found
    raise FileNotFoundError(
        f"{folder} holds no checkpoint: it has none of {', '.join(names)}. "
        "Quantized weights are read only from safetensors files."
    )


def shards_of(entry: Path) -> list[Path]:
    if entry.suffix != ".json":
        return [entry]
    locations = read_json(entry).get("weight_map")
    if not isinstance(locations, dict) or not locations:
        raise ValueError(f"{entry} has no weight_map.")
    return sorted({beside(entry, name) for name in locations.values()})


def read_tensors(paths: list[Path]) -> tuple[Tensors, Metadata]:
    """The tensors are mapped from their files, so they take no memory until they are read."""
    tensors: Tensors = {}
    first: Metadata | None = None
    for path in paths:
        with reading(path), safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            first = metadata if first is None else first
            if metadata.get(SAVE_ID) != first.get(SAVE_ID) or tensors.keys() & names:
                raise ValueError(f"{path} does not belong with the other shards.")
            tensors |= {name: file.get_tensor(name) for name in names}
    return tensors, first or {}


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = path.read_bytes()
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(table := json.loads(content), dict):
            return table
    raise ValueError(f"{path} is truncated, or is not a JSON object.")
