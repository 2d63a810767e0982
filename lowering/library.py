"""cuBLASLt, through `torch._scaled_mm`, as a candidate beside the templates."""

import functools
import logging

import torch
from torch import Tensor
from torch._inductor.select_algorithm import ExternKernelChoice
from torch._subclasses.fake_tensor import unset_fake_temporarily

log = logging.getLogger("fx_quant.lowering")


def fx_quant_scaled_mm(
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    fast_accum: bool,
    out: Tensor,
) -> Tensor:
    """Takes the templates' operands, in their order, so that both can be measured on the same inputs."""
    scales = x_scale, weight_scale.view(1, -1)
    return torch._scaled_mm(x, weight.T, *scales, bias, None, out.dtype, fast_accum, out=out)


kernel = ExternKernelChoice(fx_quant_scaled_mm)


@functools.cache
def accepts(device: torch.device, m: int, n: int, k: int, has_bias: bool, fast_accum: bool) -> bool:
    """Whether the library has a kernel for this e4m3 product with bf16 output. Only a call tells."""
    with unset_fake_temporarily():
        empty = functools.partial(torch.empty, device=device)
        try:
            x, weight = empty(m, k, dtype=torch.float8_e4m3fn), empty(n, k, dtype=torch.float8_e4m3fn)
            scales = empty(m, 1, dtype=torch.float32), empty(n, 1, dtype=torch.float32)
            bias = empty(n, dtype=torch.bfloat16) if has_bias else None
            out = empty(m, n, dtype=torch.bfloat16)
            fx_quant_scaled_mm(x, scales[0], weight, scales[1], bias, fast_accum=fast_accum, out=out)
        except RuntimeError as error:
            log.info("cuBLASLt refuses %d x %d x %d, so a template runs it: %s", m, n, k, error)
            return False
    return True
