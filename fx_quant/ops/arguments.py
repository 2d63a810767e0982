"""The arguments of ops: read by name, and checked.

Schemas hold only plain values, so a Spec travels as several. There, 0 stands for a whole axis, no tile means
one scale per row, and a last tile may be shorter.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_quant._base import checks
from fx_quant._base.torch_api.operators import schema_of
from fx_quant._base.torch_api.tensors import FakeTensor
from fx_quant.numerics.formats import FORMATS, stored_length
from fx_quant.numerics.quantization import Quantized, scale_shape
from fx_quant.numerics.references import ACTIVATIONS
from fx_quant.numerics.spec import ROWWISE, Spec

# The schemas let callers leave out the format of 8-bit data. Any other format must be named.
_DEFAULT_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.int8: "int8"}
# How a stored scale is read depends only on its dtype, so one rule represents each dtype.
_READ_AS = {torch.float32: "fp32", torch.uint8: "e8m0"}


def by_name(
    op: object, args: Sequence[Any], kwargs: Mapping[str, Any] = MappingProxyType({})
) -> dict[str, Any]:
    """Every argument of a call to `op`, in the schema's order, with the defaults filled in."""
    parameters = schema_of(op).arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def tile_of(spec: Spec) -> tuple[int, ...] | None:
    return None if spec.tile == ROWWISE else tuple(length or 0 for length in spec.tile)


def encoding_of(spec: Any, new_seed: Callable[[], Any], prefix: str = "") -> dict[str, Any]:
    """The arguments that tell an op how to quantize."""
    seed = new_seed() if spec.rounding == "stochastic" else None
    return {
        **stored_as(spec, prefix),
        f"{prefix}scale": spec.scale,
        f"{prefix}seed": seed,
        **rotation_of(spec),
    }


def rotation_of(spec: Spec) -> dict[str, int]:
    """Left out if there is none, as the ops of the backward pass take none."""
    return {"rotation": spec.rotation} if spec.rotation else {}


def stored_as(spec: Spec | None, prefix: str = "") -> dict[str, Any]:
    """The arguments that tell an op how an operand is stored."""
    return {f"{prefix}format": spec and spec.format, f"{prefix}tile": spec and tile_of(spec)}


def spec_of(format: str, tile: Sequence[int] | None, scale: str = "fp32", rotation: int = 0) -> Spec:
    lengths: Any = ROWWISE if tile is None else [int(length) or None for length in tile]
    return Spec(format, lengths, scale, "partial", rotation=int(rotation) or None)


def stored_spec(
    data: torch.dtype, scale: torch.dtype, format: str | None, tile: Sequence[int] | None, rotation: int = 0
) -> Spec:
    """The Spec of a stored operand, checked against the dtypes of its data and scales."""
    name = format or _DEFAULT_FORMATS.get(data)
    if name not in FORMATS or FORMATS[name].dtype != data or scale not in _READ_AS:
        raise ValueError(
            "The op takes FP8 data, INT8, or 4-bit data as bytes with its format, and fp32 or byte scales; "
            f"got {data} in the format {format!r}, and {scale}."
        )
    return spec_of(name, tile, _READ_AS[scale], rotation)


def summed_length(left: Spec | None, left_length: Any, right: Spec, right_length: Any) -> Any:
    """K, from the lengths of stored rows. If both are packed, an odd K counts its padding, which is zero."""
    if left is None or FORMATS[left.format].bits == 8:
        return left_length
    return right_length if FORMATS[right.format].bits == 8 else 2 * left_length


def checked_operands(
    x_data: Tensor,
    x_scale: Tensor | None,
    weight_data: Tensor,
    weight_scale: Tensor,
    out_dtype: torch.dtype,
    x_format: str | None,
    x_tile: Sequence[int] | None,
    weight_format: str | None,
    weight_tile: Sequence[int] | None,
) -> tuple[Quantized | Tensor, Quantized]:
    """The two sides of a product."""
    if x_scale is None and x_data.dtype != out_dtype:
        raise ValueError(
            f"With no x_scale, x_data must be {out_dtype}, as the result is; got {x_data.dtype}."
        )
    x_spec = None if x_scale is None else stored_spec(x_data.dtype, x_scale.dtype, x_format, x_tile)
    weight_spec = stored_spec(weight_data.dtype, weight_scale.dtype, weight_format, weight_tile)
    width = summed_length(x_spec, x_data.shape[-1], weight_spec, weight_data.shape[-1])
    right = checked_operand("weight_", weight_data, weight_scale, weight_spec, width)
    if x_scale is None or x_spec is None:
        return x_data, right
    return checked_operand("x_", x_data, x_scale, x_spec, width), right


def checked_operand(prefix: str, data: Tensor, scale: Tensor, spec: Spec, width: int) -> Quantized:
    check_shape(f"{prefix}data", data, (*data.shape[:-1], stored_length(FORMATS[spec.format], width)))
    check_shape(f"{prefix}scale", scale, scale_shape((*data.shape[:-1], width), spec.tile))
    return Quantized(data, scale, spec, width)


def check_activation(kind: str) -> None:
    if kind not in ACTIVATIONS:
        raise ValueError(f"kind must be one of {list(ACTIVATIONS)}.{checks.suggestion(kind, ACTIVATIONS)}")


def check_broadcast(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None:
        sizes = zip(tensor.shape[::-1], shape[::-1], strict=False)
        check_shape(
            name, tensor, tuple(1 if statically_known_true(own == 1) else size for own, size in sizes)[::-1]
        )


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(tensor.shape)}.")


def is_shape_only(x: Tensor) -> bool:
    return x.is_meta or isinstance(x, FakeTensor)
