"""The arguments of ops: read by name, grouped, and checked.

A schema holds only tensors and plain values, so an `Operand` or an `Encoding` takes several of its arguments.
There, 0 stands for a whole axis, no tile means one scale per row, and a last tile may be shorter.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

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
_READ_AS = {torch.float32: "fp32", torch.uint8: "e8m0", torch.int32: "e4m3"}

# The parts of schemas that hold two `Operand`s, `x` and `weight`, and an `Encoding`.
OPERANDS = "Tensor x_data, Tensor? x_scale, Tensor weight_data, Tensor weight_scale, Tensor? bias"
FORMATS_OF_OPERANDS = (
    "str? x_format=None, SymInt[]? x_tile=None, str? weight_format=None, SymInt[]? weight_tile=None"
)
ENCODING = (
    'str format="e4m3", SymInt[]? tile=None, str scale="fp32", Tensor? seed=None, Tensor? mean=None, '
    "SymInt rotation=0, Tensor? balance=None"
)


@dataclass(frozen=True)
class Operand:
    """One side of a product, as tensors, nodes or Inductor's buffers. Without a `spec`, it has no scales."""

    data: Any
    scale: Any
    spec: Spec | None

    @classmethod
    def read(cls, name: str, arguments: Mapping[str, Any]) -> Self:
        data, scale, format, tile = (
            arguments[f"{name}_{part}"] for part in ("data", "scale", "format", "tile")
        )
        return cls(data, scale, None if scale is None else stored_spec(data.dtype, scale.dtype, format, tile))

    def arguments(self, name: str) -> dict[str, Any]:
        return {f"{name}_data": self.data, f"{name}_scale": self.scale, **stored_as(self.spec, f"{name}_")}


@dataclass(frozen=True)
class Encoding:
    """How an op quantizes. The values lose `mean` and are multiplied by `balance` first."""

    spec: Spec
    seed: Any = None
    mean: Any = None
    balance: Any = None

    @classmethod
    def read(cls, name: str, arguments: Mapping[str, Any]) -> Self:
        format, tile, scale, seed = (
            arguments[name.replace("encoding", part)] for part in ("format", "tile", "scale", "seed")
        )
        spec = spec_of(format, tile, scale, arguments.get("rotation", 0))
        return cls(spec, seed, arguments.get("mean"), arguments.get("balance"))


def by_name(
    op: object, args: Sequence[Any], kwargs: Mapping[str, Any] = MappingProxyType({})
) -> dict[str, Any]:
    """Every argument of a call to `op`, in the schema's order, with the defaults filled in."""
    parameters = schema_of(op).arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def encoding_of(spec: Any, new_seed: Callable[[], Any], prefix: str = "") -> dict[str, Any]:
    """The arguments that tell an op how to quantize. The ops of the backward pass take no rotation."""
    given = {
        f"{prefix}scale": spec.scale,
        f"{prefix}seed": new_seed() if spec.rounding == "stochastic" else None,
    }
    return stored_as(spec, prefix) | given | ({"rotation": spec.rotation} if spec.rotation else {})


def stored_as(spec: Spec | None, prefix: str = "") -> dict[str, Any]:
    """The arguments that tell an op how an operand is stored."""
    tile = None if spec is None or spec.tile == ROWWISE else tuple(length or 0 for length in spec.tile)
    return {f"{prefix}format": spec and spec.format, f"{prefix}tile": tile}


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
            "The op takes FP8 data, INT8, or 4-bit data as bytes with its format, and scales as a Spec has; "
            f"got {data} in the format {format!r}, and {scale}."
        )
    return spec_of(name, tile, _READ_AS[scale], rotation)


def summed_length(x: Operand, weight: Operand) -> Any:
    """K, from the lengths of stored rows. If both are packed, an odd K counts its padding, which is zero."""
    unpacked = (each for each in (x, weight) if each.spec is None or FORMATS[each.spec.format].bits == 8)
    return next((each.data.shape[-1] for each in unpacked), 2 * x.data.shape[-1])


def checked_operands(x: Operand, weight: Operand, out_dtype: torch.dtype) -> tuple[Any, Quantized]:
    if x.spec is None and x.data.dtype != out_dtype:
        raise ValueError(
            f"With no x_scale, x_data must be {out_dtype}, as the result is; got {x.data.dtype}."
        )
    width = summed_length(x, weight)
    right = checked_operand("weight_", weight, width)
    return checked_operand("x_", x, width) if x.spec else x.data, right


def checked_operand(prefix: str, operand: Operand, width: int) -> Quantized:
    data, spec = operand.data, operand.spec
    assert spec is not None
    check_shape(f"{prefix}data", data, (*data.shape[:-1], stored_length(FORMATS[spec.format], width)))
    check_shape(f"{prefix}scale", operand.scale, scale_shape((*data.shape[:-1], width), spec))
    return Quantized(data, operand.scale, spec, width)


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
