"""GEMM methods: the ways in which tensor cores can multiply two stored operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fx_quant._base.gpus import Gpu
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.spec import INSTRUCTION_DEPTH, NVFP4, Spec, has_byte_scales


@dataclass(frozen=True)
class Method:
    """A row of `METHODS`. `name` is its key in lowering/tiles.py and its macro in gemm_step.py.jinja."""

    name: str
    accepts: Callable[[Spec | None, Spec], bool]
    # The first compute capability with instructions for it. Elsewhere, operands are decoded to 16 bits.
    native_from: int | None
    rate: float  # Throughput relative to a 16-bit GEMM, on sm90.
    is_for_speed: bool = False  # It is chosen to speed up large batches, so the cost model always checks it.
    # Such a method has no use on a GPU without FP8 units, and offers fast accumulation on one with them.
    needs_fp8_units: bool = False
    scales_each_step: bool = False
    has_one_row_schedule: bool = False  # A single row can be multiplied without tensor cores.
    keeps_tiles: bool = False  # Whether a tile that covers all of K must still be given as a tile.
    accumulator: torch.dtype = torch.float32
    longest_sum: float = math.inf  # Beyond this K the accumulator could overflow, so operands are decoded.

    def decodes_on(self, gpu: Gpu) -> bool:
        return self.native_from is None or gpu.capability < self.native_from


def method_for(left: Spec | None, right: Spec) -> Method:
    return next(method for method in METHODS if method.accepts(left, right))


def _fit_tensor_cores(*specs: Spec | None) -> bool:
    return all(
        spec and FORMATS[spec.format].has_tensor_cores and not (spec.tile[1] or 0) % INSTRUCTION_DEPTH
        for spec in specs
    )


def _are_mx(*specs: Spec | None) -> bool:
    have_exponents = all(spec and spec.tile[1] and has_byte_scales(spec) for spec in specs)
    return (have_exponents and _fit_tensor_cores(*specs)) or all(spec == NVFP4 for spec in specs)


def _are_fp8(*specs: Spec | None) -> bool:
    return _fit_tensor_cores(*specs) and all(spec and FORMATS[spec.format].bits == 8 for spec in specs)


def _are_untiled_fp8(*specs: Spec | None) -> bool:
    return _are_fp8(*specs) and not any(spec and spec.tile[1] for spec in specs)


def _are_untiled_int8(*specs: Spec | None) -> bool:
    return all(spec and spec.format == "int8" and not spec.tile[1] for spec in specs)


DECODE = Method("decode", lambda left, right: True, None, 0.8)
# The first that accepts a pair of operands multiplies them.
METHODS = (
    Method("mx", _are_mx, 100, 1.85, keeps_tiles=True),
    Method(
        "fp8", _are_untiled_fp8, 89, 1.85, is_for_speed=True, needs_fp8_units=True, has_one_row_schedule=True
    ),
    Method("tiled", _are_fp8, 89, 1.4, is_for_speed=True, needs_fp8_units=True, scales_each_step=True),
    Method(
        "int8",
        _are_untiled_int8,
        80,
        1.7,
        is_for_speed=True,
        has_one_row_schedule=True,
        accumulator=torch.int32,
        longest_sum=(2**31 - 1) // 128**2,
    ),
    DECODE,
)
