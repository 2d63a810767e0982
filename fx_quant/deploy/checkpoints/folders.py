"""A checkpoint's files: ``<stem>.safetensors``, or shards and an index, as on the Hugging Face hub.

A reader starts from one file, the entry. A save writes everything under other names and renames the entry
last, so at any moment the folder holds one whole checkpoint.
"""

import contextlib
import functools
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from fx_quant._base import files
from fx_quant.deploy.checkpoints import ownership
from fx_quant.deploy.checkpoints.ownership import CONFIG, SAVE_ID, STEMS

NATIVE_STEM, HUB_STEM = STEMS

Tensors = dict[str, Tensor]
Metadata = dict[str, str]


def write(
    folder: Path, stem: str, tensors: Tensors, metadata: Metadata, tables: dict[str, Any], shard_bytes: int
) -> None:
    """`tables` are further JSON files, by name."""
    save, shards = uuid.uuid4().hex[:8], list(_split(tensors, shard_bytes))
    single, index = _entries(folder, stem)
    paths = [folder / f"{stem}-{save}-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    paths = paths if len(shards) > 1 else [single]
    texts = {folder / name: table for name, table in tables.items()}
    if len(shards) > 1:
        locations = {name: path.name for path, shard in zip(paths, shards, strict=True) for name in shard}
        size = sum(tensor.nbytes for tensor in tensors.values())
        texts[index] = {"metadata": {"total_size": size}, "weight_map": locations}
    entry = index if index in texts else single
    folder.mkdir(parents=True, exist_ok=True)
    with files.exclusive(folder):
        earlier = ownership.earlier_saves(folder, writes_config=CONFIG in tables)
        for path in filter(ownership.is_draft, list(folder.iterdir())):
            files.remove_draft(path)
        with _replacing([*paths, *texts], entry) as drafts:
            for path, shard in zip(paths, shards, strict=True):
                # Readers take the metadata from the first shard.
                own = metadata if path == paths[0] else {}
                _save_file(shard, drafts[path], {"format": "pt", SAVE_ID: save, **own})
            for path, table in texts.items():
                drafts[path].write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")
        for path in earlier:
            if path not in drafts:
                path.unlink(missing_ok=True)


def find(folder: Path) -> str:
    """The stem of the folder's checkpoint."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}.")
    for stem in STEMS:
        if any(entry.exists() for entry in _entries(folder, stem)):
            return stem
    expected = ", ".join(entry.name for stem in STEMS for entry in _entries(folder, stem))
    raise FileNotFoundError(f"{folder} holds no checkpoint: it has none of {expected}.")


def entry_of(folder: Path, stem: str) -> Path:
    single, index = _entries(folder, stem)
    return single if single.exists() else index


def read(folder: Path, stem: str) -> tuple[Tensors, Metadata]:
    single, index = _entries(folder, stem)
    return read_files([single] if single.exists() else listed_in(index))


def read_files(paths: list[Path]) -> tuple[Tensors, Metadata]:
    """The tensors are mapped from their files, so they take no memory until they are read."""
    tensors: Tensors = {}
    first: Metadata | None = None
    for path in paths:
        with files.reading(path), safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            first = metadata if first is None else first
            if metadata.get(SAVE_ID) != first.get(SAVE_ID) or tensors.keys() & names:
                raise ValueError(f"{path} does not belong with the other shards.")
            tensors |= {name: file.get_tensor(name) for name in names}
    return tensors, first or {}


def read_json(path: Path) -> dict[str, Any]:
    with files.reading(path):
        content = path.read_bytes()
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(table := json.loads(content), dict):
            return table
    raise ValueError(f"{path} is truncated, or is not a JSON object.")


def entry_names(stem: str) -> tuple[str, str]:
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json"


def _entries(folder: Path, stem: str) -> list[Path]:
    return [folder / name for name in entry_names(stem)]


def listed_in(index: Path) -> list[Path]:
    locations = read_json(index).get("weight_map")
    if not isinstance(locations, dict) or not locations:
        raise ValueError(f"{index} has no weight_map.")
    return sorted({files.beside(index, name) for name in locations.values()})


def _save_file(tensors: Tensors, path: Path, metadata: Metadata) -> None:
    # safetensors would leave the file readable by its owner alone, whatever the umask.
    path.touch()
    mode = path.stat().st_mode
    # One shard at a time is copied to the host, which also separates tensors that share a buffer.
    copies = {name: tensor.detach().contiguous().to("cpu", copy=True) for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, path, metadata)
    path.chmod(mode)


def _split(tensors: Tensors, shard_bytes: int) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for name, tensor in tensors.items():
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard


@contextlib.contextmanager
def _replacing(paths: list[Path], entry: Path) -> Iterator[dict[Path, Path]]:
    """Gives a draft for each path. If all are written, they take the paths' places, `entry` last."""
    # A folder, so that it also catches the temporary files that safetensors writes through.
    workspace = files.draft_of(entry)
    drafts = {path: workspace / path.name for path in paths}
    with contextlib.ExitStack() as litter, contextlib.ExitStack() as undo:
        litter.callback(files.remove_draft, workspace)
        workspace.mkdir()
        yield drafts
        for draft in drafts.values():
            files.flush(draft)
        for path in [path for path in paths if path != entry]:
            restore = functools.partial(path.write_bytes, path.read_bytes()) if path.exists() else path.unlink
            drafts[path].replace(path)
            undo.callback(restore)
        drafts[entry].replace(entry)
        undo.pop_all()
