"""The kernels of screening.py. WEIGHT and CODES have n rows of K elements, and X has up to 8."""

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
def split(X: tl.tensor, DIGITS: tl.tensor, FACTS: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """A row of X as two 8-bit digits. Its facts are their unit, its norm, and the most that they lose."""
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    x = tl.load(X + row * K + columns, columns < K, other=0.0).to(tl.float32)
    unit = tl.maximum(tl.max(tl.abs(x)) / (127 * 128), 1e-30)
    whole = tl.floor(x * (1 / unit) + 0.5)
    high, lost = tl.floor(whole / 128 + 0.5), x - whole * unit
    tl.store(DIGITS + 2 * row * K + columns, high.to(tl.int8), columns < K)
    tl.store(DIGITS + (2 * row + 1) * K + columns, (whole - 128 * high).to(tl.int8), columns < K)
    tl.store(FACTS + 3 * row, unit)
    tl.store(FACTS + 3 * row + 1, tl.sqrt(tl.sum(x * x)))
    tl.store(FACTS + 3 * row + 2, 127 * tl.sqrt(K * tl.sum(lost * lost)))


@triton.jit(do_not_specialize=["count", "n"])
def bound(
    DIGITS: tl.tensor,
    FACTS: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    RADII: tl.tensor,
    CEILINGS: tl.tensor,
    FLOORS: tl.tensor,
    count: int,
    n: int,
    K: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The most that each logit can be, and for each tile the least that its largest can be."""
    rows, inputs = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, 8)
    is_row, is_real, digits = rows < n, inputs < count, tl.arange(0, 16)[:, None]
    sums = tl.zeros((TILE, 16), tl.int32)
    for start in range(0, K, STEP):
        depth = start + tl.arange(0, STEP)[None, :]
        x = tl.load(DIGITS + digits * K + depth, digits < 2 * count, other=0)
        sums = tl.dot(tl.load(CODES + rows * K + depth, is_row, other=0), x.T, sums, out_dtype=tl.int32)
    highs, lows = sums.to(tl.float32).reshape(TILE, 8, 2).split()
    facts, scales = FACTS + 3 * inputs[None, :], tl.load(SCALES + rows, is_row)
    scores = (128 * highs + lows) * scales * tl.load(facts, is_real[None, :])
    doubt = tl.load(RADII + rows, is_row) * tl.load(facts + 1, is_real[None, :])
    doubt += scales * tl.load(facts + 2, is_real[None, :])
    tl.store(CEILINGS + inputs[None, :] * n + rows, scores + doubt, is_row & is_real[None, :])
    floors = tl.max(tl.where(is_row, scores - doubt, float("-inf")), 0)
    tl.store(FLOORS + inputs * tl.num_programs(0) + tl.program_id(0), floors, is_real)


@triton.jit(do_not_specialize=["n"])
def settle(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    CEILINGS: tl.tensor,
    FLOORS: tl.tensor,
    LOGITS: tl.tensor,
    n: int,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The logits that may reach their row's floor, or round to the same 16 bits as one that does."""
    # Likely tokens lie close together, so a program takes tokens that lie far apart.
    tokens, row = tl.program_id(0) + tl.arange(0, TILE) * tl.num_programs(0), tl.program_id(1)
    floor, columns = tl.load(FLOORS + row), tl.arange(0, WIDTH)
    is_out = tl.load(CEILINGS + row * n + tokens, tokens < n) < floor - tl.abs(floor) / 128  # A NaN stays in.
    logits, wanted = tl.full((TILE,), float("-inf"), tl.float32), tl.where(is_out, n, tokens)
    token = tl.min(wanted)
    while token < n:
        x = tl.load(X + row * K + columns, columns < K, other=0.0).to(tl.float32)
        weight = tl.load(WEIGHT + token.to(tl.int64) * K + columns, columns < K, other=0.0).to(tl.float32)
        logits = tl.where(tokens == token, tl.sum(x * weight), logits)
        token = tl.min(tl.where(wanted > token, wanted, n))
    tl.store(LOGITS + row * n + tokens, logits, tokens < n)
