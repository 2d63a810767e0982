"""A cost model: whether FP8 makes a group of linears faster. Times are in microseconds."""

from collections.abc import Sequence

from fx_quant.cards import Card

DEFAULT_TOKENS = 8192

# Fitted on sm90; `python -m benchmarks sweep` checks them.
_GEMM_START = 3.0
_ROW_KERNEL_START = 2.0
_FP8_RATE = 1.85  # Over the 16-bit rate.
_SMALLEST_GAIN = 1.05


def speed_up(card: Card, tokens: int, width: int, outputs: Sequence[int], *, fused: bool) -> float:
    """The 16-bit time over the FP8 time, for linears that share an input.

    `fused` says that the input is quantized by a kernel that would run anyway.
    """
    plain = sum(_gemm(card, tokens, count, width, operand_bytes=2, rate=1.0) for count in outputs)
    fp8 = _gemm(card, tokens, sum(outputs), width, operand_bytes=1, rate=_FP8_RATE)
    if not fused:
        fp8 += _ROW_KERNEL_START + 3 * tokens * width / card.bandwidth
    return plain / fp8


def pays_off(gain: float) -> bool:
    return gain >= _SMALLEST_GAIN


def _gemm(card: Card, m: int, n: int, k: int, *, operand_bytes: int, rate: float) -> float:
    arithmetic = 2 * m * n * k / (card.flops * rate)
    loads = operand_bytes * (m + n) * k / card.bandwidth
    stores = 2 * m * n / card.bandwidth
    # Stores overlap the main loop only in part.
    return _GEMM_START + max(arithmetic + stores / 2, loads + stores)
