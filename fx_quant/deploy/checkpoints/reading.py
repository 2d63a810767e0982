"""`load`: finding a folder's layout, and reading its contents."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fx_quant._base import checks
from fx_quant.deploy.checkpoints import files, native, safety
from fx_quant.deploy.checkpoints.contents import Contents, contents_of, first_fault
from fx_quant.deploy.checkpoints.files import CONFIG
from fx_quant.deploy.checkpoints.filling import Mismatch, fill
from fx_quant.deploy.checkpoints.hub import layers, layout, schemes
from fx_quant.deploy.compression import Model, after_compress
from fx_quant.model import libraries
from fx_quant.model.naming import unwrap
from fx_quant.numerics.references import FLOAT_DTYPES

_CANNOT_LOAD = "Cannot load"


def load(model: Model, dir: str | os.PathLike[str], device: torch.device | str | None = None) -> Model:
    """Fill `model`, which may be on the meta device, from a checkpoint in any layout, and return it.

    Tensors take the checkpoint's dtypes. They go to `device`; by default each stays where it is, and one on
    the meta device goes to the CPU. If the checkpoint is refused, the model stays as it was.
    """
    checks.instance("model", model, nn.Module, "an nn.Module")
    folder, target, inner = Path(dir), None if device is None else torch.device(device), unwrap(model)
    if target is not None and target.type == "meta":
        raise ValueError("device cannot be the meta device, which holds no values.")
    library = libraries.library_of(inner)
    dtype = next((each.dtype for each in model.parameters() if each.dtype in FLOAT_DTYPES), torch.float32)
    with loading(folder), torch.device("cpu"):
        contents, restored = read(folder, dtype), library.restored(inner, lambda name: table_in(folder, name))
        try:
            fill(model, contents, target)
        except Mismatch:
            is_native = files.entry_in(folder).name.startswith(files.NATIVE_STEM)
            if is_native or (twin := library.rebuilt(inner, contents)) is None:
                raise
            converted = contents_of(twin)
            for name in converted.transient:
                del converted.tensors[name]
            fill(model, converted, target)
    for attribute, value in restored.items():
        setattr(inner, attribute, value)
    after_compress(model)
    return model


def read(folder: Path, dtype: torch.dtype) -> Contents:
    """Under the files' names. `dtype` is the compressed weights', if the files do not tell."""
    entry = files.entry_in(folder)
    tensors, metadata = files.read_tensors(files.shards_of(entry))
    if entry.name.startswith(files.NATIVE_STEM):
        contents = native.unpack(tensors, metadata)
        if others := safety.foreign_weights(folder):
            raise ValueError(
                f"it holds two models: {entry.name}, and {others[0].name}, which fx_quant did not write. "
                "Move the one that you do not mean to another folder."
            )
    elif (settings := hub_settings(folder)) is not None:
        stated = native.DTYPES.get(str(files.read_json(folder / CONFIG).get("dtype")))
        contents = layout.unpack(tensors, metadata, settings, stated or dtype)
    else:
        layers.check_has_no_codes(tensors)
        raise ValueError(
            f"{CONFIG} has no {schemes.SETTINGS}. fx_quant.from_pretrained quantizes such a model."
        )
    if fault := first_fault(contents):
        raise ValueError(f"{entry.name} is damaged: {fault}.")
    return contents


def hub_settings(folder: Path) -> Any:
    """How the hub checkpoint in `folder` is quantized, or None."""
    found = schemes.settings_in(files.read_json(folder / CONFIG))
    separate = table_in(folder, files.MODELOPT_CONFIG)
    return {"quant_method": "modelopt"} | separate if found is None and separate else found


def table_in(folder: Path, name: str) -> dict[str, Any] | None:
    return files.read_json(folder / name) if (folder / name).exists() else None


@contextlib.contextmanager
def loading(source: object) -> Iterator[None]:
    """Puts the source's name in errors."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except (ValueError, RecursionError) as error:
        is_named = str(error).startswith(_CANNOT_LOAD)
        raise ValueError(error if is_named else f"{_CANNOT_LOAD} {source}: {error}") from None
