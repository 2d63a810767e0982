"""One quantized linear as the hub's layouts store it: its tensors, by their names inside the layer."""

import json
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant.deploy.checkpoints.files import CONFIG, Metadata, Tensors
from fx_quant.deploy.checkpoints.hub import nvfp4, schemes
from fx_quant.deploy.checkpoints.hub.readers import Reader, as_bytes, checked, reordered
from fx_quant.deploy.checkpoints.native import blaming_the_manifest
from fx_quant.model.reporting import DYNAMIC_INPUT_SCALES
from fx_quant.model.storage import Packing, Storage
from fx_quant.numerics import formats
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.scales import SMALLEST_SCALE, join_zero_point, real_scale, split_zero_point
from fx_quant.numerics.spec import NVFP4, has_byte_scales
from fx_quant.recipes import tables

WEIGHT, PACKED, SHAPE = "weight", "weight_packed", "weight_shape"
SCALE, INVERSE_SCALE, ZERO_POINT = "weight_scale", "weight_scale_inv", "weight_zero_point"
G_IDX = "weight_g_idx"
STATIC_INPUTS = "input_scale", "input_zero_point", "activation_scale", "input_global_scale", "input_scale_ub"

# In the files' metadata, for the options that the layout has no words for, such as fast_accum. The first is
# for all weights, and the second by their names.
RECIPE, RECIPES = "fx_quant_recipe", "fx_quant_recipes"

# What only a quantized layer has, in any of the hub's kinds.
_GIVEAWAYS = (
    PACKED,
    SCALE,
    INVERSE_SCALE,
    G_IDX,
    nvfp4.DIVISOR,
    nvfp4.MULTIPLIER,
    "qweight",
    "qzeros",
    "quant_map",
)
_NO_SETTINGS = f"{CONFIG} has no {schemes.SETTINGS} to say how it is stored"
_INT4 = FORMATS["int4"]
_SIGN = 0x80  # Packed integers are stored with half their range added.


def check_has_no_codes(tensors: Tensors, reason: str = _NO_SETTINGS) -> None:
    """For tensors that are about to be read as plain values."""
    for name, tensor in tensors.items():
        part = name.rpartition(".")[2]
        is_code = tensor.itemsize == 1 and tensor.dtype not in (torch.bool, torch.uint8)  # Those are masks.
        is_weight = part == WEIGHT or part.endswith(("_proj", "_blocks"))
        if is_code or part in _GIVEAWAYS or (is_weight and not tensor.is_floating_point()):
            raise ValueError(f"{name} belongs to a quantized weight, but {reason}.")


def write(storage: Storage, layout: str, *, is_exact: bool) -> Tensors:
    data, scale, packing = storage.data, storage.scale, storage.packing
    if layout == schemes.FP8:
        return {WEIGHT: data, INVERSE_SCALE: scale}
    if not schemes.is_packed(packing.recipe):
        parts = {WEIGHT: data}
    elif packing.spec.format == "e2m1":
        parts = {PACKED: data}
    elif FORMATS[packing.spec.format].has_zero_point:
        scale, zeros = split_zero_point(scale)
        zeros = _as_words(formats.store(_INT4, zeros.T.contiguous(), None)).T
        parts = {PACKED: _as_words(data), ZERO_POINT: zeros, SHAPE: torch.tensor(packing.shape)}
    else:
        parts = {PACKED: _as_words(data.view(torch.uint8) ^ _SIGN), SHAPE: torch.tensor(packing.shape)}
    if packing.spec == NVFP4:  # Its scales depend on its siblings'.
        return parts
    if not has_byte_scales(packing.spec):
        scale = _narrowed(scale, storage.dtype, is_exact=is_exact)
    is_shared = packing.recipe.forward.right.tile == (None, None)
    return parts | {SCALE: scale.expand(len(data), 1) if is_shared else scale}


@dataclass(frozen=True)
class Layers(Reader):
    by_target: schemes.Schemes
    parts = (
        WEIGHT,
        PACKED,
        SHAPE,
        SCALE,
        INVERSE_SCALE,
        ZERO_POINT,
        G_IDX,
        nvfp4.DIVISOR,
        nvfp4.MULTIPLIER,
        *STATIC_INPUTS,
    )

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        part = name.rpartition(".")[2]
        return (
            name.removesuffix(part) if part == PACKED or (part == WEIGHT and tensor.itemsize == 1) else None
        )

    def read(self, stem: str, parts: Tensors, metadata: Metadata) -> tuple[Packing, Tensors]:
        scheme = _with_its_options(schemes.scheme_for(stem.removesuffix("."), self.by_target), stem, metadata)
        name, spec = f"{stem}{WEIGHT}", scheme.recipe.forward.right
        data, scale = parts.get(PACKED, parts.get(WEIGHT)), parts.get(SCALE, parts.get(INVERSE_SCALE))
        if data is None or data.dim() != 2 or scale is None:
            raise ValueError(f"{name} is quantized, but is no matrix with a {stem}{SCALE}.")
        shape, zeros = (len(data), data.shape[1] * (2 if spec.format == "e2m1" else 1)), parts.get(ZERO_POINT)
        if PACKED in parts and spec.format != "e2m1":
            if SHAPE not in parts or parts[SHAPE].shape != (2,) or data.dtype != torch.int32:
                raise ValueError(f"{stem}{PACKED} must be in int32, and come with a {stem}{SHAPE}.")
            shape = int(parts[SHAPE][0]), int(parts[SHAPE][1])
            data = _as_bytes(data, formats.stored_length(FORMATS[spec.format], shape[1]))
            data = data if spec.format == "int4" else (data ^ _SIGN).view(torch.int8)
        if spec != NVFP4 and (stray := parts.keys() & {nvfp4.DIVISOR, nvfp4.MULTIPLIER}):
            raise ValueError(
                f"{stem}{stray.pop()} is NVFP4's, and {CONFIG} has that layer in {scheme.recipe}."
            )
        scale = nvfp4.read(stem, parts, shape, metadata) if spec == NVFP4 else _scales(name, scale, scheme)
        if spec.tile[1] is None and scale.numel() in (1, len(data)):
            scale = scale.reshape(-1, 1)
            scale = scale.expand(len(data), 1).contiguous() if spec.tile[0] else scale.unique(dim=0)
        if spec.format == "int4":
            if zeros is None and scheme.has_zero_points:
                raise ValueError(f"{name} is quantized asymmetrically, but it lacks {stem}{ZERO_POINT}.")
            scale = join_zero_point(scale, _zero_points(name, zeros, scale))
        elif zeros is not None and zeros.float().any():
            raise ValueError(f"{name} has zero points, which fx_quant reads only for 4-bit integers.")
        stored = {"data": data}
        # The library leaves it at -1 where it is not used.
        if scheme.has_g_idx or (G_IDX in parts and (parts[G_IDX] != -1).any()):
            if spec.format != "int4" or not spec.tile[1]:
                raise ValueError(
                    f"{name} has an actorder by group, which fx_quant reads only for 4-bit integers."
                )
            groups = checked(stem, parts, G_IDX, (torch.int32, torch.int64), shape[1])
            stored = reordered(data, groups, spec.tile[1], stem + G_IDX)
        is_static = scheme.recipe.forward.left and any(part in parts for part in STATIC_INPUTS)
        notes = scheme.notes or (DYNAMIC_INPUT_SCALES,) * bool(is_static)
        return Packing(scheme.recipe, shape, notes=notes), stored | {"scale": scale}


def _with_its_options(scheme: schemes.Scheme, stem: str, metadata: Metadata) -> schemes.Scheme:
    """In a folder of ours."""
    with blaming_the_manifest("model"):
        table = json.loads(metadata.get(RECIPES, "{}")).get(
            f"{stem}weight", json.loads(metadata.get(RECIPE, "null"))
        )
        own = tables.resolve_recipe(tables.recipe(table))
    spellings = map(schemes.operands_of, (own, schemes.as_written(own)) if own else ())
    return replace(scheme, recipe=own) if own and schemes.operands_of(scheme.recipe) in spellings else scheme


def _scales(name: str, stored: Tensor, scheme: schemes.Scheme) -> Tensor:
    """As the recipe keeps them: exponents in bytes, or else real values in fp32."""
    keeps_exponents = has_byte_scales(scheme.recipe.forward.right)
    if stored.dtype == torch.float8_e8m0fnu or (
        stored.dtype == torch.uint8 and (keeps_exponents or scheme.allows_exponents)
    ):
        exponents = stored.view(torch.uint8)
        return exponents if keeps_exponents else real_scale(exponents)
    if not stored.is_floating_point():
        raise ValueError(
            f"the scale of {name} is in {stored.dtype}, and no setting says what that stands for."
        )
    return stored.float()


def _zero_points(name: str, stored: Tensor | None, scale: Tensor) -> Tensor:
    if stored is None:
        return torch.tensor(8)
    if (
        stored.dtype != torch.int32
        or scale.dim() != 2
        or stored.shape != (-(-len(scale) // 8), scale.shape[1])
    ):
        raise ValueError(f"the zero points of {name} do not fit its scales.")
    return formats.load(_INT4, _as_bytes(stored.T, -(-len(scale) // 2)), len(scale)).T.contiguous()


def _as_words(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % 4)).flatten().view(torch.int32).view(len(rows), -1)


def _as_bytes(words: Tensor, length: int) -> Tensor:
    return as_bytes(words)[:, :length].contiguous()


def _narrowed(scale: Tensor, dtype: torch.dtype, *, is_exact: bool) -> Tensor:
    """In the model's type, as is usual in the layout, unless that would lose too much."""
    narrow = scale.to(dtype)
    if is_exact:
        return narrow if torch.equal(narrow.float(), scale) else scale
    # fp16 would flush such a row's scale towards zero.
    is_tiny = (scale.abs() < torch.finfo(dtype).tiny / 8) & (scale.abs() > SMALLEST_SCALE)
    return scale if is_tiny.any() else narrow
