"""Quantizing weights on a GPU, bit for bit as the reference does.

One small kernel serves every shape of a Spec. It bypasses Inductor, whose compile would outlast the work.
"""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant._base import gpus
from fx_quant._base.torch_api.inductor import PyCodeCache
from fx_quant._base.torch_api.tensors import first_address
from fx_quant.lowering import encoders, template
from fx_quant.lowering.operands import Side
from fx_quant.numerics import quantization
from fx_quant.numerics.quantization import Quantized
from fx_quant.numerics.spec import Spec

_CHUNK, _LARGEST_TILE = 2048, 128 * 128
_DTYPES = torch.bfloat16, torch.float16, torch.float32


def quantize(weight: Tensor, spec: Spec) -> Quantized:
    """As `quantization.quantize`, for a `spec` that has been fitted to the weight."""
    if not has_kernel(spec, [weight]):
        return quantization.quantize(weight, spec)
    data, scale = quantize_joined([weight], spec)
    return Quantized(data, scale, spec, weight.shape[-1])


def has_kernel(spec: Spec, weights: Sequence[Tensor]) -> bool:
    return _fits(spec, weights[0].device) and all(
        type(each) in (Tensor, nn.Parameter) and each.dtype in _DTYPES and each.numel() for each in weights
    )


def quantize_joined(parts: Sequence[Tensor], spec: Spec, reusable: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """The data and scales of the parts, concatenated. They go into `reusable` if it has their shapes."""
    (across, along), device, width = spec.tile, parts[0].device, parts[0].shape[-1]
    assert across is not None
    shape = torch.Size([sum(map(len, parts)), *parts[0].shape[1:]])
    blanks = _blanks(shape, spec)
    fits = [(each.shape, each.device) for each in reusable] == [(each.shape, device) for each in blanks]
    data, scale = results = reusable if fits else [torch.empty_like(each, device=device) for each in blanks]
    codes, scales = data.data_ptr(), scale.data_ptr()
    with torch.cuda.device(device.index):
        for part in map(Tensor.contiguous, parts):
            rows = part.numel() // width
            grid = math.ceil(rows / across), math.ceil(width / math.prod(_tiles(spec))) if along else 1
            start, launch = first_address(part), _kernel(spec, part.dtype, device)[grid]
            launch(
                start, codes, scales, rows, width, math.gcd(start, codes, 16), num_warps=4 + 4 * (across > 1)
            )
            codes, scales = codes + rows * data.shape[-1], scales + grid[0] * scale.shape[-1] * scale.itemsize
    return results


def source(spec: Spec, dtype: torch.dtype, gpu: gpus.Gpu) -> str:
    groups, length = _tiles(spec)
    settings = {"has_fp8": gpu.has_fp8, "capability": gpu.capability, **encoders.SETTINGS}
    return template.environment.get_template("quantizing.py.jinja").render(
        side=Side("weight", spec, sys.maxsize), dtype=dtype, groups=groups, length=length, **settings
    )


def _tiles(spec: Spec) -> tuple[int, int]:
    """How many tiles a program takes at once, and how much of each."""
    across, length = spec.tile[0] or 1, spec.tile[1] or _CHUNK
    return max(_CHUNK // (across * length), 1), length


@functools.cache
def _blanks(shape: torch.Size, spec: Spec) -> tuple[Tensor, Tensor]:
    return quantization.allocate(torch.empty(shape, device="meta"), spec)


@functools.cache
def _fits(spec: Spec, device: torch.device) -> bool:
    gpu, size = gpus.gpu_of(device), (spec.tile[0] or sys.maxsize) * _tiles(spec)[1]
    is_supported = gpu is not None and not gpus.obstacle(device, gpu)
    return is_supported and size <= _LARGEST_TILE and size.bit_count() == 1 and spec.rounding == "nearest"


@functools.cache
def _kernel(spec: Spec, dtype: torch.dtype, device: torch.device) -> Any:
    return PyCodeCache.load(source(spec, dtype, template.gpu(device))).quantize
