"""Our own layout: every tensor bit for bit, and a manifest in the files' metadata."""

import contextlib
import json
import reprlib
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from fx_quant._base import checks
from fx_quant.deploy.checkpoints.contents import Contents, first_names
from fx_quant.deploy.checkpoints.files import NATIVE_STEM, Metadata, Tensors
from fx_quant.model.storage import PARTS, Packing, Storage
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.recipes import tables
from fx_quant.recipes.tables import resolve_recipe

# Version 2 adds stacks of experts, and version 3 reordered columns. Each reads earlier ones as they are.
VERSIONS = 1, 2, 3

_MANIFEST = "fx_quant"


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {name_of(dtype): dtype for dtype in FLOAT_DTYPES}


def pack(contents: Contents) -> tuple[Tensors, Metadata]:
    first = first_names(contents.tensors) | first_names(contents.storages)
    tensors = {name: tensor for name, tensor in contents.tensors.items() if first[name] == name}
    layers = {}
    for name, storage in contents.storages.items():
        if first[name] == name:
            tensors |= {f"{name}.{part}": tensor for part, tensor in storage.named_buffers()}
            layers[name] = {
                "recipe": tables.describe(storage.packing.recipe),
                "shape": storage.packing.shape,
                "transposed": storage.packing.is_transposed,
                "dtype": name_of(storage.dtype),
            }
    ties = {name: other for name, other in first.items() if other != name}
    manifest = {
        "version": 3 if any(each.is_reordered for each in contents.storages.values()) else 2,
        "layers": layers,
        "ties": ties,
        "transient": sorted(contents.transient),
    }
    return tensors, {_MANIFEST: json.dumps(manifest)}


def unpack(tensors: Tensors, metadata: Metadata) -> Contents:
    with blaming_the_manifest(NATIVE_STEM):
        manifest = json.loads(metadata[_MANIFEST])
        version = manifest["version"]
    if version not in VERSIONS:
        raise ValueError(
            f"{NATIVE_STEM}.safetensors has format version {reprlib.repr(version)}, and this release of "
            f"fx_quant reads versions up to {VERSIONS[-1]}. Upgrade fx_quant."
        )
    with blaming_the_manifest(NATIVE_STEM):
        storages = {name: _storage(name, layer, tensors) for name, layer in manifest["layers"].items()}
        for name, other in manifest["ties"].items():
            named: dict[str, Any] = storages if other in storages else tensors
            named[name] = named[other]
        return Contents(tensors, storages, set(manifest["transient"]))


@contextlib.contextmanager
def blaming_the_manifest(stem: str) -> Iterator[None]:
    """Any value in it may be of the wrong type or size. Deep nesting and torch both raise `RuntimeError`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        cause = textwrap.shorten(str(error) if type(error) is ValueError else repr(error), 300)
        raise ValueError(f"the manifest in {stem}.safetensors is damaged: {cause}") from None


def _storage(name: str, layer: dict[str, Any], tensors: Tensors) -> Storage:
    recipe = resolve_recipe(tables.recipe(layer["recipe"]))
    if recipe is None:
        raise ValueError(f"{name} has no recipe.")
    shape = tuple(layer["shape"])
    if len(shape) not in (2, 3) or not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise ValueError(f"the shape of {name} is {layer['shape']}, which is no matrix's or stack's.")
    checks.flag(f"'transposed' of {name}", layer["transposed"])
    packing, dtype = Packing(recipe, shape, layer["transposed"]), DTYPES[layer["dtype"]]
    parts = {part: tensors.pop(f"{name}.{part}") for part in PARTS if f"{name}.{part}" in tensors}
    packing.check(name, parts)
    return Storage(packing, dtype, **parts)
