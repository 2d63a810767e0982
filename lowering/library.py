"""cuBLAS, as a candidate beside the templates."""

import functools
import logging

import torch
from torch import Tensor

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api import operators
from fx_quant._base.torch_api.inductor import ExternKernelChoice
from fx_quant._base.torch_api.tensors import unset_fake_temporarily
from fx_quant.numerics.quantization import scale_shape
from fx_quant.numerics.spec import ROWWISE, Spec, Tile

log = logging.getLogger("fx_quant.lowering")

BLOCK = 128
# The tiles of the input and of the weight that the library has kernels for.
TILES = [(ROWWISE, ROWWISE), ((1, BLOCK), (BLOCK, BLOCK)), ((1, BLOCK), (1, BLOCK))]


def fx_quant_scaled_mm(
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    fast_accum: bool,
    least_rows: int = 0,
    out: Tensor,
) -> Tensor:
    """Takes the templates' operands, in their order, so that both can be measured on the same inputs."""
    if len(x) < least_rows:  # A template fills `out` instead.
        return out
    if x_scale.shape[1] == 1:
        scales = x_scale, weight_scale.view(1, -1)
    else:
        # It reads the scales of single rows column by column, and leaves the tensor cores after each tile.
        by_row = len(weight_scale) == len(weight)
        scales = x_scale.T.contiguous().T, weight_scale.T.contiguous() if by_row else weight_scale.T
        fast_accum = False
    return operators.scaled_mm(x, weight.T, *scales, bias, None, out.dtype, fast_accum, out=out)


def fx_quant_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, least_rows: int, out: Tensor
) -> Tensor:
    """With fewer than `least_rows`, a template fills `out` instead."""
    if len(x) < least_rows:
        return out
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


scaled_mm = ExternKernelChoice(fx_quant_scaled_mm)
linear = ExternKernelChoice(fx_quant_linear)


def is_safe_on(gpu: Gpu) -> bool:
    """On sm89, older versions clear the kernel's workspace on the default stream, so others can hang."""
    return gpu.capability != 89 or torch.__version__ >= (2, 12)  # type: ignore[operator]


@functools.cache
def accepts(
    device: torch.device,
    shape: tuple[int, int, int],
    dtypes: tuple[torch.dtype, torch.dtype],
    tiles: tuple[Tile, Tile],
    has_bias: bool,
    fast_accum: bool,
) -> bool:
    """Whether cuBLASLt has a kernel for this GEMM with bf16 output. The only way to know is to call it."""
    m, n, k = shape
    with unset_fake_temporarily():
        empty = functools.partial(torch.empty, device=device)
        try:
            x, weight = (empty(rows, k, dtype=dtype) for rows, dtype in zip((m, n), dtypes, strict=True))
            x_scale = empty(scale_shape((m, k), Spec("e4m3", tiles[0])), dtype=torch.float32)
            weight_scale = empty(scale_shape((n, k), Spec("e4m3", tiles[1])), dtype=torch.float32)
            bias = empty(n, dtype=torch.bfloat16) if has_bias else None
            out = empty(m, n, dtype=torch.bfloat16)
            fx_quant_scaled_mm(x, x_scale, weight, weight_scale, bias, fast_accum=fast_accum, out=out)
        except (RuntimeError, ValueError) as error:
            log.info("cuBLASLt refuses %d x %d x %d, so a template runs it: %s", m, n, k, error)
            return False
    return True
