"""The kernels of screening.py. WEIGHT and CODES have N rows of K elements, and X has up to 16."""

import triton
import triton.language as tl


@triton.jit
def encode(
    WEIGHT: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    RADII: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A row's radius is the most that a unit vector's products with it and with its codes can differ."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    weight = tl.load(WEIGHT + row * K + columns, columns < K, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(weight)) / 127, 1e-30)
    codes = tl.floor(weight * (1 / scale) + 0.5)
    lost = weight - codes * scale
    rounding = tl.sqrt(tl.sum(weight * weight)) * (K * 2.0**-22)  # Of two sums in fp32.
    tl.store(CODES + row * K + columns, codes.to(tl.int8), columns < K)
    tl.store(SCALES + row, scale)
    tl.store(RADII + row, tl.sqrt(tl.sum(lost * lost)) + rounding)


@triton.jit
def _products(
    X: tl.tensor,
    ROWS: tl.tensor,
    is_wanted: tl.tensor,
    is_real: tl.tensor,
    K: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((ROWS.shape[0], 16), tl.float32)
    for start in range(0, K, STEP):
        depth = start + tl.arange(0, STEP)[None, :]
        x = tl.load(X + tl.arange(0, 16)[:, None] * K + depth, is_real[:, None], other=0.0)
        total = tl.dot(tl.load(ROWS + depth, is_wanted, other=0).to(x.dtype), x.T, total)
    return total


@triton.jit(do_not_specialize=["count"])
def bound(
    X: tl.tensor,
    NORMS: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    RADII: tl.tensor,
    CEILINGS: tl.tensor,
    FLOORS: tl.tensor,
    count: int,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The most that each logit can be, and for each tile the least that its largest can be."""
    rows, inputs = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, 16)
    is_row, is_real = rows < N, inputs < count
    scores = _products(X, CODES + rows * K, is_row, is_real, K, STEP) * tl.load(SCALES + rows, is_row)
    doubt = tl.load(RADII + rows, is_row) * tl.load(NORMS + inputs, is_real)[None, :]
    tl.store(CEILINGS + inputs[None, :] * N + rows, scores + doubt, is_row & is_real[None, :])
    floors = tl.max(tl.where(is_row, scores - doubt, float("-inf")), 0)
    tl.store(FLOORS + inputs * tl.num_programs(0) + tl.program_id(0), floors, is_real)


@triton.jit(do_not_specialize=["count"])
def settle(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    CEILINGS: tl.tensor,
    FLOORS: tl.tensor,
    LOGITS: tl.tensor,
    count: int,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The logits that may reach their row's floor, or round to the same 16 bits as one that does."""
    rows, inputs = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, 16)
    is_real, places = inputs < count, inputs[None, :] * N + rows
    exists, floors = (rows < N) & is_real[None, :], tl.load(FLOORS + inputs, is_real)[None, :]
    is_out = tl.load(CEILINGS + places, exists) < floors - tl.abs(floors) / 128  # A NaN stays in.
    is_wanted = tl.max((exists & ~is_out).to(tl.int32), 1)[:, None]
    logits = tl.full((TILE, 16), float("-inf"), tl.float32)
    if tl.max(is_wanted) > 0:
        logits = tl.where(is_out, logits, _products(X, WEIGHT + rows * K, is_wanted > 0, is_real, K, STEP))
    tl.store(LOGITS + places, logits, exists)
