"""Which files a save may replace or delete. Anyone else's may be the only copy of a model."""

import re
from pathlib import Path

import safetensors

from fx_quant._base import files

# In the metadata of each file that we write: an id that the files of one save share.
SAVE_ID = "fx_quant_save"
# The native one is not the hub's: transformers would open it, and leave the compressed weights random.
NATIVE_STEM, HUB_STEM = STEMS = "fx_quant", "model"
CONFIG = "config.json"

_STEM = f"(?:{NATIVE_STEM}|{HUB_STEM})"
_SHARD = re.compile(rf"{_STEM}-[0-9a-f]{{8}}-\d{{5,}}-of-\d{{5,}}\.safetensors")
# What this and earlier releases write in a save's folder under another name first.
_DRAFTED = re.compile(rf"{_STEM}[-.].*|(generation_)?config\.json")
# The names by which loaders know a model's weights.
_WEIGHTS = re.compile(
    r"""
    (\w+_)?(model|weights|consolidated)([-._].*)?
        \.(safetensors|bin|pt|pth|ckpt|h5|msgpack|npz|ot|pb|pdparams)(\.index\.json)?
    | .*\.(gguf|ggml|onnx|keras|tflite|mlmodel|mlpackage|nemo|pt2)
    | fx_quant\.safetensors(\.index\.json)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PRETRAINED = re.compile(r"((diffusion_)?pytorch_)?model([-.].*)?\.(safetensors|bin)")
# A config's calibration vectors, which take the config's name.
_VECTORS = re.compile(r".*\.[0-9a-f]{12}\.safetensors")
# Settings, tokenizers and documents.
_NOT_WEIGHTS = re.compile(
    r"""
    \..* | LICENSE | NOTICE | additional_chat_templates
    | .*\.(json|jsonl|toml|ya?ml|txt|md|log|csv|py|jinja|model|tiktoken|spm|png|jpe?g|svg|pdf)
    """,
    re.VERBOSE | re.IGNORECASE,
)


def earlier_saves(folder: Path, *, writes_config: bool) -> list[Path]:
    """The weights and indexes that we wrote in `folder`. Raises if it holds another model."""
    paths = sorted(folder.iterdir())
    ours = {path for path in paths if path.is_file() and _is_ours(path)}
    # A config.json that no save of ours explains is another model's, whatever format its weights are in.
    has_foreign_config = writes_config and not ours and (folder / CONFIG).exists()
    for path in (path for path in paths if path not in ours and not _VECTORS.fullmatch(path.name)):
        if holds_weights(path.name) or (has_foreign_config and not _NOT_WEIGHTS.fullmatch(path.name)):
            raise FileExistsError(
                f"{path} was not written by fx_quant, and may hold another model. Save to another folder."
            )
    return sorted(ours)


def foreign_weights(folder: Path) -> list[Path]:
    """Those that another tool's `save_pretrained` wrote for a whole model."""
    paths = (path for path in sorted(folder.iterdir()) if path.is_file() and _PRETRAINED.fullmatch(path.name))
    return [path for path in paths if not _is_ours(path)]


def holds_weights(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def is_draft(path: Path) -> bool:
    return _DRAFTED.fullmatch(files.drafted_name(path)) is not None


def _is_ours(path: Path) -> bool:
    """Judged by the file itself, since an index can name any file."""
    if path.name == f"{NATIVE_STEM}.safetensors.index.json":
        return True
    if path.name == f"{HUB_STEM}.safetensors.index.json":
        return _SHARD.search(path.read_text("utf-8", "replace")) is not None
    if not _SHARD.fullmatch(path.name) and path.name not in (f"{stem}.safetensors" for stem in STEMS):
        return False
    try:
        with safetensors.safe_open(path, "pt") as file:
            return SAVE_ID in (file.metadata() or {})
    except safetensors.SafetensorError:
        # Under a name that only we use, a damaged file is no reason to refuse a new save.
        return path.name != f"{HUB_STEM}.safetensors"
