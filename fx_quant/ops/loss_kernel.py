"""`losses.differentiate_rows` on a GPU. It bypasses Inductor, since only a call knows its chunks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 8192, 32  # So few rows are then in flight that most stay in the L2 cache between two reads.


def differentiate_rows(
    logits: Tensor, picked: Tensor, labels: Tensor, lifts: Tensor, smoothing: float, scale: float, cap: float
) -> Tensor:
    losses = torch.empty_like(lifts)
    constants = logits.shape[1], _BLOCK, smoothing, scale, cap
    with torch.cuda.device_of(logits):
        _differentiate[(len(logits),)](logits, picked, labels, lifts, losses, *constants, num_warps=_WARPS)
    return losses


@triton.jit
def _scores(logits: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    scores = logits.to(tl.float32) * SCALE
    if CAP != 0:  # The GPU's own tanh would be too coarse, since the cap multiplies its error.
        scores = CAP * (1 - 2 / (tl.exp(2 * scores) + 1))
    return scores


@triton.jit
def _differentiate(
    LOGITS: tl.tensor,
    PICKED: tl.tensor,
    LABELS: tl.tensor,
    LIFTS: tl.tensor,
    LOSSES: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    SMOOTHING: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    LOGITS += row.to(tl.int64) * N
    # Each thread keeps its own peak, so that the loop needs no exchange between threads.
    offsets = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    peaks = tl.full((BLOCK // 8,), -3e38, tl.float32)
    totals, sums = tl.zeros_like(peaks), tl.zeros_like(peaks)
    for start in tl.range(0, N, BLOCK, num_stages=3):
        is_real = start + offsets < N
        scores = _scores(tl.load(LOGITS + start + offsets, is_real, other=0.0), SCALE, CAP)
        if SMOOTHING != 0:
            sums += tl.sum(scores, 1)
        scores = tl.where(is_real, scores, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        totals = totals * tl.exp(peaks - new_peaks) + tl.sum(tl.exp(scores - new_peaks[:, None]), 1)
        peaks = new_peaks
    peak, label, lift = tl.max(peaks), tl.load(LABELS + row), tl.load(LIFTS + row)
    total = tl.sum(totals * tl.exp(peaks - peak))
    loss = peak - (1 - SMOOTHING) * _scores(tl.load(PICKED + row), SCALE, CAP) + tl.log(total)
    tl.store(LOSSES + row, (loss - SMOOTHING * tl.sum(sums) / N) * lift)
    for step in tl.range(0, N, BLOCK, num_stages=3):
        columns = (N - 1) // BLOCK * BLOCK - step + offsets  # What was read last is likeliest to be cached.
        scores = _scores(tl.load(LOGITS + columns, columns < N, other=0.0), SCALE, CAP)
        grad = (
            tl.exp(scores - peak) * (1 / total)
            - SMOOTHING / N
            - tl.where(columns == label, 1 - SMOOTHING, 0.0)
        )
        if CAP != 0:
            grad *= CAP - scores * scores * (1 / CAP)
        tl.store(LOGITS + columns, grad * (lift * SCALE), columns < N)
