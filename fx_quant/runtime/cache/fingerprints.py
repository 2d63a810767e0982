"""Noticing on the GPU that a weight has changed, by comparing a sample of its bytes with an earlier one.

Every dense update shows in the sample, however it was made: by a foreach op, a replayed CUDA graph or
another process.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx_quant._base.torch_api.tensors import extent

_RUNS, _RUN_BYTES = 32, 32


def sample(weight: Tensor) -> Tensor:
    with torch.cuda.device(weight.device.index), torch.inference_mode(False):
        taken = torch.empty(_RUNS * _RUN_BYTES, dtype=torch.uint8, device=weight.device)
        _taking(weight.device)(*extent(weight), taken, _RUNS, _RUN_BYTES)
    return taken


@functools.cache
def _taking(device: torch.device) -> Any:
    """The compiled kernel, since Triton's look-up for each launch takes longer than a weight's refresh."""
    from fx_quant.runtime.cache import sampling  # Triton is not installed everywhere.

    return sampling.take.warmup(0, 0, torch.uint8, _RUNS, _RUN_BYTES, grid=(1,))[1, 1, 1]


class SampleCheck:
    """Compares weights of one GPU with their samples, in one launch."""

    def __init__(self, weights: Sequence[Tensor], samples: Sequence[Tensor]) -> None:
        self.device, self._samples = weights[0].device, samples
        self.rows = rows_for(weights, samples)
        with torch.inference_mode(False):
            self._table = (
                torch.tensor(self.rows, device="cpu").pin_memory().to(self.device, non_blocking=True)
            )
            # The kernel writes straight to the host's memory.
            self._differs = torch.zeros(len(weights), dtype=torch.int8, device="cpu", pin_memory=True)
        self._flags = self._differs.numpy()
        self._launch: Any = None

    def start(self, stream: torch.cuda.Stream) -> None:
        """The weights must still lie where they did."""
        arguments = self._table, self._differs, _RUNS, _RUN_BYTES
        if torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self.start(stream)
        if self._launch is None:
            from fx_quant.runtime.cache import sampling

            grid = len(self.rows), 1, 1
            self._launch = sampling.compare[grid](*arguments)[grid]  # From now on, with no look-up.
        else:
            self._launch(*arguments, stream=stream.cuda_stream)

    def changed(self) -> list[int]:
        """The indices of the weights that have differed since this was last asked."""
        found = self._flags.nonzero()[0].tolist()
        for index in found:
            self._flags[index] = 0
        return found


def rows_for(weights: Sequence[Tensor], samples: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    return [(*extent(weight), taken.data_ptr()) for weight, taken in zip(weights, samples, strict=True)]
