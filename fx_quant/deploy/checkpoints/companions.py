"""The files that a model needs beside its weights: its tokenizer, processor, pooling and the like."""

import json
import re
import shutil
from pathlib import Path, PurePosixPath

from fx_quant.deploy.checkpoints import safety
from fx_quant.deploy.checkpoints.files import CONFIG, MODELOPT_CONFIG
from fx_quant.deploy.checkpoints.sources import Source

# `save` writes the first two itself.
_OUTDATED = {CONFIG, "generation_config.json", MODELOPT_CONFIG, "README.md"}
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt"}
_READ_BY_LOADERS = re.compile(
    r"(chat_template|tokenizer|special_tokens_map|added_tokens|\w*processor_config|modules)\w*\.(json|jinja|model)"
    r"|additional_chat_templates"
)


def check_none_is_stale(source: Source, folder: Path) -> None:
    """What another model left in `folder` would be loaded with this one."""
    present = sorted(path.name for path in folder.glob("*") if _READ_BY_LOADERS.fullmatch(path.name))
    own = {PurePosixPath(name).parts[0] for name in source.names()} if present else set()
    if stale := next((name for name in present if name not in own), None):
        raise FileExistsError(
            f"{folder / stale} is not a file of {source}. Delete it, or choose another --out."
        )


def module_folders(source: Source) -> set[str]:
    """Those that sentence-transformers lists for a model, and for a router in it."""
    modules = source.fetch("modules.json")
    listed = {each.get("path") for each in json.loads(modules.read_bytes())} if modules else set()
    return listed | {*(source.table("router_config.json") or {}).get("types", ())}


def copy(source: Source, folder: Path) -> None:
    needed = module_folders(source)
    for name in map(PurePosixPath, source.names()):
        if len(name.parts) > 1:
            is_needed = name.parts[0] in (*needed, "additional_chat_templates") and ".." not in name.parts
        else:
            is_weights = safety.holds_weights(name.name) or not _WEIGHT_SUFFIXES.isdisjoint(name.suffixes)
            is_needed = not (is_weights or name.name in _OUTDATED or name.name.startswith("."))
        if is_needed and (path := source.fetch(str(name))) and path.resolve() != (folder / name).resolve():
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copyfile(path, folder / name)
