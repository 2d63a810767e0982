"""A head of which only the largest logit matters, at half the bytes.

An 8-bit copy of the weight bounds each logit. Those that may be the largest are computed from the weight
itself, and all others are minus infinity.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant._base import gpus
from fx_quant._base.torch_api.modules import has_forward_hooks
from fx_quant._base.torch_api.tensors import version_of
from fx_quant.runtime import between, calls
from fx_quant.runtime.cache import entries

_FEWEST_WEIGHTS = 2**27  # A smaller head gains little more than the further launches cost.
_MOST_ROWS = 8
_SPARE_COPIES = 4  # The copy is made only if the GPU has this many times its size free.
_TILE, _STEP, _STAGES = 64, 256, 4  # The rows of the weight that a program takes, and its steps along them.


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

    def __init__(self, head: nn.Linear, memory: list[Tensor], barred: Sequence[Tensor]) -> None:
        """The logits of `barred` tokens are always computed, and the largest of the others too."""
        self.head, self._memory, self._barred, self._is_encoded = head, memory, barred, False
        self._kernels = _compiling(head.in_features, head.weight.dtype, head.weight.device)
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
                memory += _memory_for(weight)
            self._kernels.result()
            _encode(weight, *memory)
            for tokens in self._barred:
                memory[-1].index_fill_(
                    0, tokens.to(weight.device, torch.long).view(-1).clamp(0, len(weight) - 1), torch.inf
                )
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


@functools.cache
def _compiling(width: int, dtype: torch.dtype, device: torch.device) -> Future[Tensor]:
    """The kernels, on a thread, while the model's own blocks compile."""

    def run() -> Tensor:
        weight = torch.zeros(1, width, dtype=dtype, device=device)
        _encode(weight, *(memory := _memory_for(weight)))
        return _screened(weight, weight, *memory)

    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(run)
    finally:
        pool.shutdown(wait=False)


def _memory_for(weight: Tensor) -> list[Tensor]:
    """The codes, the scales and the radii."""
    return [
        torch.empty_like(weight, dtype=torch.int8),
        *(weight.new_empty(len(weight), dtype=torch.float32) for _ in range(2)),
    ]


def _for_whole_rows(k: int) -> dict[str, int]:
    width = 1 << (k - 1).bit_length()
    return {"K": k, "WIDTH": width, "num_warps": max(min(width // 1024, 8), 1)}


def _encode(weight: Tensor, *memory: Tensor) -> None:
    from fx_quant.runtime import screening_kernels as kernels  # Triton is not installed everywhere.

    with torch.cuda.device_of(weight):
        kernels.encode[len(weight),](weight, *memory, **_for_whole_rows(weight.shape[1]))


def _screened(x: Tensor, weight: Tensor, *memory: Tensor) -> Tensor:
    from fx_quant.runtime import screening_kernels as kernels

    n, k = weight.shape
    rows, logits, tiles = x.reshape(-1, k).contiguous(), x.new_empty(*x.shape[:-1], n), math.ceil(n / _TILE)
    count, digits = len(rows), x.new_empty(len(rows), 2, k, dtype=torch.int8)
    facts, ceilings, floors = (x.new_empty(count, each, dtype=torch.float32) for each in (3, n, tiles))
    with torch.cuda.device_of(weight):
        kernels.split[count,](rows, digits, facts, **_for_whole_rows(k))
        sizes = count, n, k, _TILE, math.gcd(k, _STEP)
        kernels.bound[tiles,](digits, facts, *memory, ceilings, floors, *sizes, num_stages=_STAGES)
        kernels.settle[tiles, count](
            rows, weight, ceilings, floors.amax(-1), logits, n, TILE=_TILE, **_for_whole_rows(k)
        )
    return logits
