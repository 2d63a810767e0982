"""The tile tables, and the rules that pick from them. A default compile measures nothing."""

from dataclasses import dataclass, replace

from fx_quant.cards import Card


@dataclass(frozen=True)
class Tile:
    """One way to run a GEMM: each step of a program multiplies m x k of the input by n x k of the weight."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    tma: bool = False

    @property
    def kind(self) -> str:
        # A tensor core wants 64 rows, so with fewer the weight takes the input's place.
        return "tma" if self.tma else "small_m" if self.m < 64 else "plain"

    def count(self, m: int, n: int) -> int:
        return -(-m // self.m) * -(-n // self.n)


@dataclass(frozen=True)
class Regime:
    """The tile for batches of up to `most_rows`, or for all larger ones if that is None."""

    tile: Tile
    most_rows: int | None = None


# Each list is ordered by area. This one is measured on sm90, and fits 227 KiB of shared memory.
_LARGE_MEMORY = [
    Tile(16, 64, 256, warps=4, stages=8),
    Tile(32, 64, 256, warps=4, stages=6),
    Tile(64, 32, 256, warps=4, stages=5),
    Tile(64, 64, 256, warps=4, stages=5),
    Tile(64, 128, 128, warps=4, stages=5),
    Tile(128, 128, 128, warps=8, stages=5),
    Tile(128, 256, 128, warps=8, stages=3, tma=True),
]
# For cards with 99 KiB.
_SMALL_MEMORY = [
    Tile(16, 64, 256, warps=4, stages=4),
    Tile(32, 64, 256, warps=4, stages=4),
    Tile(64, 64, 128, warps=4, stages=4),
    Tile(64, 128, 64, warps=4, stages=4),
    Tile(128, 128, 64, warps=8, stages=4),
    Tile(128, 128, 64, warps=8, stages=3, tma=True),
]
# Rows that do not start at a multiple of 16 bytes are read through registers, a byte at a time.
_UNALIGNED = [Tile(16, 64, 64, warps=4, stages=2), Tile(64, 64, 32, warps=4, stages=2)]
# Exact accumulation keeps a second accumulator, which halves the tile that fits in registers.
_WIDEST_EXACT = 128

_DECODE_ROWS = 16
_MOST_PER_THREAD = 64
_LEAST_PER_PROGRAM = 1536


def gemm_tiles(card: Card, *, aligned: bool, fast_accum: bool) -> list[Tile]:
    """The tiles that can run on `card`. `aligned` says that every row starts at a multiple of 16 bytes."""
    if not aligned:
        return _UNALIGNED
    tiles = _LARGE_MEMORY if card.shared_memory >= 227 * 1024 else _SMALL_MEMORY
    tiles = [tile for tile in tiles if card.has_tma or not tile.tma]
    return tiles if fast_accum else [replace(tile, n=min(tile.n, _WIDEST_EXACT)) for tile in tiles]


def pick(tiles: list[Tile], card: Card, m: int, n: int) -> Tile:
    """The smallest tile that covers the output in one wave of programs, else the largest that it fills."""
    tallest = min((tile.m for tile in tiles if tile.m >= m), default=tiles[-1].m)
    fitting = [tile for tile in tiles if min(tallest, 64) <= tile.m <= tallest and tile.n < 2 * max(n, 64)]
    return next((tile for tile in fitting if tile.count(m, n) <= card.processors), fitting[-1])


def regimes(tiles: list[Tile], card: Card, n: int) -> list[Regime]:
    """For a batch size that only the call knows: tiles for decoding, for mid-sized and for large batches."""
    decode, large = tiles[0], tiles[-1]
    # They share one kernel, so the smaller tiles take the largest one's warps, and more of K to feed them.
    decode = replace(decode, k=2 * decode.k, stages=decode.stages // 2 + 1) if large.tma else decode
    found = [Regime(decode, _DECODE_ROWS)]
    for middle in (tile for tile in tiles if tile.n == 128 and not tile.tma and tile != large):
        one_wave = middle.m * (card.processors // middle.count(1, n))
        most_rows = max(one_wave, middle.m) if len(found) == 1 else one_wave
        if most_rows > (found[-1].most_rows or 0):
            found.append(Regime(middle, most_rows))
    return [*found, Regime(large)]


@dataclass(frozen=True)
class RowPlan:
    """A row kernel holds a row as `chunks` vectors of `chunk` elements, unless it is too wide to hold."""

    warps: int
    chunk: int
    chunks: int

    @property
    def fits_in_registers(self) -> bool:
        return self.chunks <= 8

    @property
    def rows_per_program(self) -> int:
        """The card starts programs too slowly to keep its memory busy with one narrow row each."""
        return max(_LEAST_PER_PROGRAM // (self.chunk * self.chunks), 1)


def row_plan(width: int, *, few_rows: bool) -> RowPlan:
    # With many rows, long runs per thread keep memory busy. With few, more threads cut the latency.
    most_per_thread = 8 if few_rows else _MOST_PER_THREAD
    warps = next((count for count in (1, 2, 4, 8) if width <= 32 * count * most_per_thread), 16)
    chunk = min(32 * warps * 8, 1 << (width - 1).bit_length())  # 16 bytes of 16-bit input per thread.
    return RowPlan(warps, chunk, -(-width // chunk))
