"""`save` and `load`: compressed models as safetensors files. docs/checkpoints.md gives the formats."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fx_quant._base import checks
from fx_quant._base.fallbacks import Announcer
from fx_quant.deploy.checkpoints import folders, hub, hub_layers, native, ownership, schemes
from fx_quant.deploy.checkpoints.contents import Contents, contents_of, first_fault
from fx_quant.deploy.checkpoints.filling import Mismatch, fill
from fx_quant.deploy.checkpoints.ownership import CONFIG
from fx_quant.deploy.compression import Model
from fx_quant.model import libraries
from fx_quant.model.naming import unwrap
from fx_quant.numerics.references import FLOAT_DTYPES

LAYOUTS = ("native", *schemes.LAYOUTS)
SHARD_BYTES = 5 * 10**9
MODELOPT_CONFIG = "hf_quant_config.json"
_CANNOT_LOAD = "Cannot load"


def save(
    model: nn.Module, dir: str | os.PathLike[str], layout: str = "native", *, shard_bytes: int = SHARD_BYTES
) -> None:
    """Write a compressed model to the folder `dir`. If that fails, what was there stays as it was.

    `layout` is "native", or one of the Hugging Face hub's: "compressed-tensors" or "fp8".
    """
    checks.instance("model", model, nn.Module, "an nn.Module")
    layout = checks.choice("layout", layout, LAYOUTS)
    checks.positive("shard_bytes", shard_bytes)
    _write(model, contents_of(model), Path(dir), layout, shard_bytes, is_exact=False)


def save_exactly(
    model: nn.Module, contents: Contents, folder: Path, shard_bytes: int, layouts: tuple[str, ...]
) -> None:
    """In the first of `layouts` that gives the model back bit for bit, or else in the native one."""
    misfits = []
    for layout in layouts:
        try:
            return _write(model, contents, folder, layout, shard_bytes, is_exact=True)
        except hub.DoesNotFit as misfit:
            misfits.append(misfit)
    _write(model, contents, folder, "native", shard_bytes, is_exact=True)
    if misfits:
        Announcer(strict=False)(
            f"{folder} is in the native layout, which only fx_quant reads. {_most_telling(misfits).reason}"
        )
    return None


def standard_layout_for(model: nn.Module) -> str:
    """The first that holds the model as it is. If there is none, it raises `DoesNotFit`."""
    misfits = []
    for layout in schemes.LAYOUTS:
        try:
            hub.pack(contents_of(model), model, layout, is_exact=True)
            return layout
        except hub.DoesNotFit as misfit:
            misfits.append(misfit)
    raise _most_telling(misfits)


def _most_telling(misfits: list[hub.DoesNotFit]) -> hub.DoesNotFit:
    """That of a layout which takes the recipe, if one does."""
    return next((each for each in misfits if not isinstance(each, hub.OtherRecipe)), misfits[-1])


def load(model: Model, dir: str | os.PathLike[str], device: torch.device | str | None = None) -> Model:
    """Fill `model`, which may be on the meta device, from a checkpoint in any layout, and return it.

    Tensors take the checkpoint's dtypes. They go to `device`; by default each stays where it is, and one on
    the meta device goes to the CPU. If the checkpoint is refused, the model stays as it was.
    """
    checks.instance("model", model, nn.Module, "an nn.Module")
    folder, target, inner = Path(dir), None if device is None else torch.device(device), unwrap(model)
    if target is not None and target.type == "meta":
        raise ValueError("device cannot be the meta device, which holds no values.")
    library = libraries.library_of(type(inner))
    dtype = next((each.dtype for each in model.parameters() if each.dtype in FLOAT_DTYPES), torch.float32)
    with loading(folder), torch.device("cpu"):
        contents, restored = read(folder, dtype), library.restored(inner, lambda name: table_in(folder, name))
        try:
            fill(model, contents, target)
        except Mismatch:
            is_native = folders.find(folder) == folders.NATIVE_STEM
            if is_native or (twin := library.rebuilt(inner, contents)) is None:
                raise
            converted = contents_of(twin)
            for name in converted.transient:
                del converted.tensors[name]
            fill(model, converted, target)
    for attribute, value in restored.items():
        setattr(inner, attribute, value)
    libraries.after_compress(model)
    return model


def read(folder: Path, dtype: torch.dtype) -> Contents:
    """Under the files' names. `dtype` is the compressed weights', if the files do not tell."""
    stem = folders.find(folder)
    tensors, metadata = folders.read(folder, stem)
    if stem == folders.NATIVE_STEM:
        contents = native.unpack(tensors, metadata)
        if others := ownership.foreign_weights(folder):
            raise ValueError(
                f"it holds two models: {folders.entry_of(folder, stem).name}, and {others[0].name}, which "
                "fx_quant did not write. Move the one that you do not mean to another folder."
            )
    elif (settings := hub_settings(folder)) is not None:
        stated = native.DTYPES.get(str(folders.read_json(folder / CONFIG).get("dtype")))
        contents = hub.unpack(tensors, metadata, settings, stated or dtype)
    else:
        hub_layers.check_has_no_codes(tensors)
        raise ValueError(
            f"{CONFIG} has no {schemes.SETTINGS}. fx_quant.from_pretrained quantizes such a model."
        )
    if fault := first_fault(contents):
        raise ValueError(f"{folders.entry_of(folder, stem).name} is damaged: {fault}.")
    return contents


def hub_settings(folder: Path) -> Any:
    """How the hub checkpoint in `folder` is quantized, or None."""
    found, separate = (
        schemes.settings_in(folders.read_json(folder / CONFIG)),
        table_in(folder, MODELOPT_CONFIG),
    )
    return {"quant_method": "modelopt"} | separate if found is None and separate else found


def table_in(folder: Path, name: str) -> dict[str, Any] | None:
    return folders.read_json(folder / name) if (folder / name).exists() else None


@contextlib.contextmanager
def loading(source: object) -> Iterator[None]:
    """Puts the source's name in errors."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except (ValueError, RecursionError) as error:
        is_named = str(error).startswith(_CANNOT_LOAD)
        raise ValueError(error if is_named else f"{_CANNOT_LOAD} {source}: {error}") from None


def _write(
    model: nn.Module, contents: Contents, folder: Path, layout: str, shard_bytes: int, *, is_exact: bool
) -> None:
    if not contents.storages:
        raise ValueError("The model has no compressed weight. Call fx_quant.compress on it first.")
    if fault := first_fault(contents):
        raise ValueError(f"The model cannot be saved: {fault}. Check the weight that it was compressed from.")
    tables = libraries.library_of(type(unwrap(model))).settings(unwrap(model))
    if CONFIG in tables:
        tables[CONFIG] = schemes.without_settings(tables[CONFIG])
    if layout == "native":
        stem, (tensors, metadata) = folders.NATIVE_STEM, native.pack(contents)
    else:
        stem, (tensors, metadata, settings) = (
            folders.HUB_STEM,
            hub.pack(contents, model, layout, is_exact=is_exact),
        )
        tables.setdefault(CONFIG, {})[schemes.SETTINGS] = settings
    if CONFIG in tables:
        _check_replaceable(folder / CONFIG)
    folders.write(folder, stem, tensors, metadata, tables, shard_bytes)


def _check_replaceable(path: Path) -> None:
    if path.exists() and not folders.read_json(path).keys() & {"model_type", "_class_name", schemes.SETTINGS}:
        raise FileExistsError(f"{path} is not a Hugging Face model config. Save to another folder.")
