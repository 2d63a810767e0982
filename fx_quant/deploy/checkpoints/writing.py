"""`save`: choosing a layout, and writing its files."""

import json
import operator
import os
import uuid
from pathlib import Path

import safetensors.torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import nn

from fx_quant._base import checks
from fx_quant._base.fallbacks import Announcer
from fx_quant.deploy.checkpoints import files, native, safety
from fx_quant.deploy.checkpoints.contents import Contents, contents_of, first_fault
from fx_quant.deploy.checkpoints.files import CONFIG, Metadata, Tensors
from fx_quant.deploy.checkpoints.hub import schemes
from fx_quant.deploy.checkpoints.hub.layout import HUB_LAYOUTS, DoesNotFit, OtherRecipe, Packed, pack
from fx_quant.model.libraries import callers, library_of
from fx_quant.model.naming import unwrap

LAYOUTS = ("native", *HUB_LAYOUTS)
SHARD_BYTES = 5 * 10**9


def save(
    model: nn.Module, dir: str | os.PathLike[str], layout: str = "native", *, shard_bytes: int = SHARD_BYTES
) -> None:
    """Write a compressed model to the folder `dir`. If that fails, what was there stays as it was.

    `layout` is "native", or one of the Hugging Face hub's: "compressed-tensors", "fp8" or "mxfp4".
    """
    checks.instance("model", model, nn.Module, "an nn.Module")
    layout, contents = checks.choice("layout", layout, LAYOUTS), checked_contents(model)
    checks.positive("shard_bytes", shard_bytes)
    write(
        model, contents, None if layout == "native" else pack(contents, model, layout), Path(dir), shard_bytes
    )


def save_exactly(model: nn.Module, folder: Path, shard_size: int | str) -> None:
    """In a standard layout if one gives the model back bit for bit, and else in the native one."""
    contents, packed, reason = checked_contents(model), None, None
    try:
        packed = pack_exactly(contents, model) if library_of(unwrap(model)).has_standard_layouts else None
    except DoesNotFit as misfit:
        reason = misfit.reason
    is_resumable = next(callers("_save_checkpoint", object), None) is not None
    write(model, contents, packed, folder, shard_size, is_resumable=is_resumable)
    if reason:
        Announcer(strict=False)(f"{folder} is in the native layout, which only fx_quant reads. {reason}")


def pack_exactly(contents: Contents, model: nn.Module) -> Packed:
    """In the first standard layout that fits. If none does, the error is of one that takes the recipe."""
    misfits = []
    for layout in HUB_LAYOUTS:
        try:
            return pack(contents, model, layout, is_exact=True)
        except DoesNotFit as misfit:
            misfits.append(misfit)
    raise next((each for each in misfits if not isinstance(each, OtherRecipe)), misfits[-1])


def checked_contents(model: nn.Module) -> Contents:
    contents = contents_of(model)
    if not contents.storages:
        raise ValueError("The model has no compressed weight. Call fx_quant.compress on it first.")
    if fault := first_fault(contents):
        raise ValueError(f"The model cannot be saved: {fault}. Check the weight that it was compressed from.")
    return contents


def write(
    model: nn.Module,
    contents: Contents,
    packed: Packed | None,
    folder: Path,
    shard_size: int | str,
    *,
    is_resumable: bool = False,
) -> None:
    """In the layout of `packed`, or else in the native one. A Trainer can find one that `is_resumable`."""
    tables = library_of(unwrap(model)).settings(unwrap(model))
    if CONFIG in tables or packed:
        tables[CONFIG] = schemes.without_settings(tables.get(CONFIG, {}))
        tables[CONFIG] |= {schemes.SETTINGS: packed.settings} if packed else {}
    tensors, metadata = (packed.tensors, packed.metadata) if packed else native.pack(contents)
    stem, save_id = files.HUB_STEM if packed else files.NATIVE_STEM, uuid.uuid4().hex[:8]
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=operator.attrgetter("nbytes"),
        filename_pattern=f"{stem}-{save_id}{{suffix}}.safetensors",
        max_shard_size=shard_size,
    )
    entry = files.entry_names(stem)[split.is_sharded]
    shards = split.filename_to_tensors if split.is_sharded else {entry: list(tensors)}
    if split.is_sharded:
        tables[entry] = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    if is_resumable and not packed:
        # With no "metadata", transformers' from_pretrained fails, and cannot leave compressed weights random.
        tables[files.entry_names(files.HUB_STEM)[1]] = {
            safety.FOR_A_TRAINER: "Open this folder with fx_quant.from_pretrained.",
            "weight_map": {key: name for name, keys in shards.items() for key in keys},
        }
    with safety.replacing_save(folder, [*shards, *tables], entry) as drafts:
        for name, keys in shards.items():
            own = {"format": "pt", files.SAVE_ID: save_id} | (metadata if name == min(shards) else {})
            _write_shard({key: tensors[key] for key in keys}, drafts / name, own)
        for name, table in tables.items():
            (drafts / name).write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")


def _write_shard(tensors: Tensors, path: Path, metadata: Metadata) -> None:
    # safetensors would leave the file readable by its owner alone, whatever the umask.
    path.touch()
    mode = path.stat().st_mode
    # One shard at a time is copied to the host, which also separates tensors that share a buffer.
    copies = {name: tensor.detach().contiguous().to("cpu", copy=True) for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, path, metadata)
    path.chmod(mode)
