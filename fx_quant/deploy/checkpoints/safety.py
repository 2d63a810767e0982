"""Keeping a folder safe: which files a save may replace or delete, and in what order.

Anyone else's file may be the only copy of a model. A save renames its entry last, so at any moment the folder
holds one whole checkpoint.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import safetensors
from filelock import FileLock

from fx_quant._base.files import replacing
from fx_quant.deploy.checkpoints.files import CONFIG, HUB_STEM, NATIVE_STEM, SAVE_ID, STEMS, read_json

FOR_A_TRAINER = "fx_quant_resumable"  # A key of the index by which a Trainer finds a native checkpoint.
_DRAFTS = ".fx_quant-drafts-"
_SHARD = re.compile(rf"(?:{NATIVE_STEM}|{HUB_STEM})-[0-9a-f]{{8}}-\d{{5,}}-of-\d{{5,}}\.safetensors")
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
_OF_A_MODEL = {"model_type", "_class_name", "quantization_config"}
_PRETRAINED = re.compile(r"((diffusion_)?pytorch_)?model([-.].*)?\.(safetensors|bin)")
# A config's calibration vectors, which take the config's name.
_VECTORS = re.compile(r".*\.[0-9a-f]{12}\.safetensors")
# Table, tokenizers and documents.
_NOT_WEIGHTS = re.compile(
    r"""
    \..* | LICENSE | NOTICE | additional_chat_templates
    | .*\.(json|jsonl|toml|ya?ml|txt|md|log|csv|py|jinja|model|tiktoken|spm|png|jpe?g|svg|pdf)
    """,
    re.VERBOSE | re.IGNORECASE,
)


@contextlib.contextmanager
def replacing_save(folder: Path, names: list[str], entry: str) -> Iterator[Path]:
    """Gives a folder to write these files in. If all are written, they replace the earlier save."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock := folder / ".fx_quant.lock"), contextlib.ExitStack() as last:
        if os.name == "posix":  # On Windows, filelock removes its file itself.
            last.callback(lock.unlink, missing_ok=True)
        earlier = earlier_saves(folder, writes_config=CONFIG in names)
        for drafts in folder.glob(f"{_DRAFTS}*"):  # Of a save that was killed.
            shutil.rmtree(drafts, ignore_errors=True)
        with replacing(folder, sorted(names, key=entry.__eq__), _DRAFTS) as drafts:
            yield drafts
        for path in earlier:
            if path.name not in names:
                path.unlink(missing_ok=True)


def earlier_saves(folder: Path, *, writes_config: bool) -> list[Path]:
    """The weights and indexes that we wrote in `folder`. Raises if it holds another model."""
    paths, config = sorted(folder.iterdir()), folder / CONFIG
    if writes_config and config.exists() and not read_json(config).keys() & _OF_A_MODEL:
        raise FileExistsError(f"{config} is not a Hugging Face model config. Save to another folder.")
    ours = {path for path in paths if path.is_file() and _is_ours(path)}
    # A config.json that no save of ours explains is another model's, whatever format its weights are in.
    has_foreign_config = writes_config and not ours and config.exists()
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


def _is_ours(path: Path) -> bool:
    """Judged by the file itself, since an index can name any file."""
    if path.name == f"{NATIVE_STEM}.safetensors.index.json":
        return True
    if path.name == f"{HUB_STEM}.safetensors.index.json":
        text = path.read_text("utf-8", "replace")
        return _SHARD.search(text) is not None or FOR_A_TRAINER in text
    if not _SHARD.fullmatch(path.name) and path.name not in (f"{stem}.safetensors" for stem in STEMS):
        return False
    try:
        with safetensors.safe_open(path, "pt") as file:
            return SAVE_ID in (file.metadata() or {})
    except safetensors.SafetensorError:
        # Under a name that only we use, a damaged file is no reason to refuse a new save.
        return path.name != f"{HUB_STEM}.safetensors"
