"""A head of which only the largest logit matters, at half the bytes.

An 8-bit copy of the weight bounds each logit. Those that may be the largest are computed from the weight
itself, and all others are minus infinity.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant._base import gpus
from fx_quant._base.torch_api.modules import has_forward_hooks
from fx_quant._base.torch_api.tensors import version_of
from fx_quant.runtime import between, calls
from fx_quant.runtime.cache import entries

_FEWEST_WEIGHTS = 2**27  # A smaller head gains little more than the further launches cost.
_MOST_ROWS = 16
_SPARE_COPIES = 4  # The copy is made only if the GPU has this many times its size free.
# The rows of the weight that a program takes, the most columns in a step, and its stages.
_BOUNDING, _SETTLING = (64, 256, 4), (128, 64, 4)


def suits(head: Any) -> bool:
    if type(head) is not nn.Linear or head.bias is not None or "forward" in vars(head):
        return False
    weight = head.weight
    is_plain = type(weight) is nn.Parameter and weight.is_contiguous() and weight.dtype.itemsize == 2
    is_large = weight.numel() >= _FEWEST_WEIGHTS and not weight.shape[1] % 64
    return is_plain and is_large and _has_kernels(weight.device) and not has_forward_hooks([head])


def _has_kernels(device: torch.device) -> bool:
    gpu = gpus.gpu_of(device)
    return gpu is not None and not gpus.obstacle(device, gpu) and not torch.is_autocast_enabled("cuda")


def _has_room(weight: Tensor) -> bool:
    return torch.cuda.mem_get_info(weight.device)[0] > _SPARE_COPIES * weight.numel()


class Screen:
    """Serves one request, so its copy of the weight is never stale. `memory` passes from one to the next."""

    def __init__(self, head: nn.Linear, memory: list[Tensor]) -> None:
        self.head, self._memory, self._is_encoded = head, memory, False
        self._result: tuple[Tensor, int | None] | None = None

    def watch(self, run: Callable[[], Tensor], args: Sequence[Tensor]) -> Tensor:
        """Runs the head as it is."""
        return self._noted(run())

    def gave(self, logits: Any) -> bool:
        """Whether the model returned the head's last result untouched, so that their largest is the same."""
        result, self._result = self._result, None
        return (
            result is not None
            and logits is result[0]
            and result[1] is not None
            and version_of(logits) == result[1]
        )

    def encode(self) -> bool:
        """Before the steps. Returns whether the head can be screened."""
        weight, memory = self.head.weight, self._memory
        if not self._is_encoded and not entries.has_a_copy(weight):  # Or a rule has quantized it.
            if not memory or (memory[0].shape, memory[0].device) != (weight.shape, weight.device):
                memory.clear()
                if not _has_room(weight):
                    return False
                memory.append(torch.empty_like(weight, dtype=torch.int8))
                memory += [weight.new_empty(len(weight), dtype=torch.float32) for _ in range(2)]
            _encode(weight, *memory)
            self._is_encoded = True
        return self._is_encoded

    def __call__(self, run: Callable[[], Tensor], args: Sequence[Tensor]) -> Tensor:
        with between.stepping_out():
            weight, call = self.head.weight, calls.current()
            if len(args) != 1 or args[0].dtype != weight.dtype or args[0].shape[:-1].numel() > _MOST_ROWS:
                return self._noted(run())
            operands = [args[0], weight, *self._memory]
            trace = None if call is None else call.trace
            return self._noted(
                _screened(*operands) if trace is None else trace.run("head", _screened, operands, {})
            )

    def _noted(self, logits: Tensor) -> Tensor:
        with between.stepping_out():
            self._result = logits, version_of(logits)
        return logits


def _encode(weight: Tensor, codes: Tensor, scales: Tensor, radii: Tensor) -> None:
    from fx_quant.runtime import screening_kernels  # Triton is not installed everywhere.

    width = 1 << (weight.shape[1] - 1).bit_length()
    with torch.cuda.device_of(weight):
        launch = screening_kernels.encode[len(weight),]
        launch(weight, codes, scales, radii, weight.shape[1], width, num_warps=max(min(width // 1024, 8), 1))


def _screened(x: Tensor, weight: Tensor, codes: Tensor, scales: Tensor, radii: Tensor) -> Tensor:
    from fx_quant.runtime import screening_kernels

    def launch(kernel: Any, tiling: tuple[int, int, int], *tensors: Tensor) -> None:
        tile, step, stages = tiling
        kernel[math.ceil(n / tile),](
            rows, *tensors, len(rows), n, k, tile, math.gcd(k, step), num_stages=stages
        )

    n, k = weight.shape
    rows, logits = x.reshape(-1, k).contiguous(), x.new_empty(*x.shape[:-1], n)
    norms = torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32)
    ceilings, floors = (norms.new_empty(len(rows), each) for each in (n, math.ceil(n / _BOUNDING[0])))
    with torch.cuda.device_of(weight):
        launch(screening_kernels.bound, _BOUNDING, norms, codes, scales, radii, ceilings, floors)
        launch(screening_kernels.settle, _SETTLING, weight, ceilings, floors.amax(-1), logits)
    return logits
