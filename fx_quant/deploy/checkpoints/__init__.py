"""`save` and `load`: compressed models as safetensors files. docs/deployment.md gives the formats."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fx_quant._base import checks
from fx_quant.deploy.checkpoints import folders, hub, native
from fx_quant.deploy.checkpoints.contents import contents_of, first_fault
from fx_quant.deploy.checkpoints.filling import fill
from fx_quant.deploy.checkpoints.ownership import CONFIG
from fx_quant.deploy.compression import Model
from fx_quant.model import libraries
from fx_quant.model.naming import unwrap

LAYOUTS = ("native", *hub.LAYOUTS)


def save(
    model: nn.Module, dir: str | os.PathLike[str], layout: str = "native", *, shard_bytes: int = 5 * 10**9
) -> None:
    """Write a compressed model to the folder `dir`. If that fails, what was there stays as it was.

    `layout` is "native", or one of the Hugging Face hub's: "compressed-tensors" for `fp8_rowwise`, and "fp8"
    for `fp8_blockwise`.
    """
    checks.instance("model", model, nn.Module, "an nn.Module")
    layout = checks.choice("layout", layout, LAYOUTS)
    checks.positive("shard_bytes", shard_bytes)
    contents = contents_of(model)
    if not contents.storages:
        raise ValueError("The model has no compressed weight. Call fx_quant.compress on it first.")
    if fault := first_fault(contents):
        raise ValueError(f"The model cannot be saved: {fault}. Check the weight that it was compressed from.")
    folder, tables = Path(dir), libraries.library_of(type(unwrap(model))).settings(unwrap(model))
    tables.get(CONFIG, {}).pop(hub.SETTINGS, None)
    if layout == "native":
        stem, (tensors, metadata) = folders.NATIVE_STEM, native.pack(contents)
    else:
        stem, (tensors, settings), metadata = folders.HUB_STEM, hub.pack(contents, model, layout), {}
        tables.setdefault(CONFIG, {})[hub.SETTINGS] = settings
    if CONFIG in tables:
        _check_replaceable(folder / CONFIG)
    folders.write(folder, stem, tensors, metadata, tables, shard_bytes)


def load(model: Model, dir: str | os.PathLike[str], device: torch.device | str | None = None) -> Model:
    """Fill `model`, which may be on the meta device, from a checkpoint in any layout, and return it.

    Tensors take the checkpoint's dtypes. They go to `device`; by default each stays where it is, and one on
    the meta device goes to the CPU. If the checkpoint is refused, the model stays as it was.
    """
    checks.instance("model", model, nn.Module, "an nn.Module")
    folder, target = Path(dir), None if device is None else torch.device(device)
    if target is not None and target.type == "meta":
        raise ValueError("device cannot be the meta device, which holds no values.")
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        stem = folders.find(folder)
        try:
            tensors, metadata = folders.read(folder, stem)
            if stem == folders.NATIVE_STEM:
                contents = native.unpack(tensors, metadata)
            else:
                contents = hub.unpack(tensors, folders.read_json(folder / CONFIG), model)
            if fault := first_fault(contents):
                raise ValueError(f"{folders.entry_of(folder, stem).name} is damaged: {fault}.")
            inner = unwrap(model)
            restored = libraries.library_of(type(inner)).restored(
                inner, lambda name: _read_if_there(folder / name)
            )
            fill(model, contents, target)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Cannot load {folder}: {error}") from None
    for attribute, value in restored.items():
        setattr(inner, attribute, value)
    libraries.after_compress(model)
    return model


def _check_replaceable(path: Path) -> None:
    if path.exists() and not folders.read_json(path).keys() & {"model_type", hub.SETTINGS}:
        raise FileExistsError(f"{path} is not a Hugging Face model config. Save to another folder.")


def _read_if_there(path: Path) -> dict[str, Any] | None:
    return folders.read_json(path) if path.exists() else None
