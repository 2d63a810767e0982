"""The kernels of fingerprints.py and digests.py. They take addresses, so one launch serves many tensors."""

import triton
import triton.language as tl


@triton.jit
def _sampled(address: tl.tensor, length: tl.tensor, RUNS: tl.constexpr, RUN_BYTES: tl.constexpr) -> tl.tensor:
    run = tl.arange(0, RUNS).to(tl.int64)[:, None]
    spacing = tl.maximum(length.to(tl.int64) // RUNS, RUN_BYTES)
    # Evenly spaced runs would all fall in the same columns.
    start = run * spacing + run * 2654435761 % (spacing // RUN_BYTES) * RUN_BYTES
    places = (start + tl.arange(0, RUN_BYTES)[None, :]).reshape(RUNS * RUN_BYTES)
    return tl.load(address.to(tl.int64).to(tl.pointer_type(tl.uint8)) + places, places < length, other=0)


@triton.jit(do_not_specialize=["address", "length"])
def take(
    address: tl.int64, length: tl.int64, SAMPLE: tl.tensor, RUNS: tl.constexpr, RUN_BYTES: tl.constexpr
) -> None:
    tl.store(SAMPLE + tl.arange(0, RUNS * RUN_BYTES), _sampled(address, length, RUNS, RUN_BYTES))


@triton.jit
def compare(TABLE: tl.tensor, DIFFERS: tl.tensor, RUNS: tl.constexpr, RUN_BYTES: tl.constexpr) -> None:
    """Each row of TABLE is a weight's address and length, and the address of its sample."""
    row = TABLE + 3 * tl.program_id(0)
    earlier = tl.load(tl.load(row + 2).to(tl.pointer_type(tl.uint8)) + tl.arange(0, RUNS * RUN_BYTES))
    now = _sampled(tl.load(row), tl.load(row + 1), RUNS, RUN_BYTES)
    tl.store(DIFFERS + tl.program_id(0), 1, tl.max((now != earlier).to(tl.int32)) > 0)


@triton.jit
def hash_whole(TABLE: tl.tensor, SUMS: tl.tensor, PARTS: tl.constexpr, WORDS: tl.constexpr) -> None:
    """Each row of TABLE is an address and a length, which are rounded out to whole words."""
    row, part = tl.program_id(0), tl.program_id(1)
    address, length = tl.load(TABLE + 2 * row), tl.load(TABLE + 2 * row + 1)
    words = (address - address % 4).to(tl.pointer_type(tl.uint32))
    count = tl.where(length > 0, (address % 4 + length + 3) // 4, 0)
    sums, start = tl.zeros([WORDS], tl.uint32), part.to(tl.int64) * WORDS
    while start < count:
        places = start + tl.arange(0, WORDS)
        # A word is mixed with its place, so that neither a swap nor a pair of flipped signs cancels.
        mixed = tl.load(words + places, places < count, other=0) + places.to(tl.uint32) * 0x1E3779B1
        mixed = (mixed ^ (mixed >> 16)) * 0x2C1B3C6D
        mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
        sums += mixed ^ (mixed >> 15)
        start += PARTS * WORDS
    tl.store(SUMS + row * PARTS + part, tl.sum(sums).to(tl.int64))
