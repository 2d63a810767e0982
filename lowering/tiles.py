"""The tile tables, and the rules that pick from them. A default compile measures nothing."""

from dataclasses import dataclass, replace

from fx_quant._base.gpus import Gpu
from fx_quant.numerics.methods import Method


@dataclass(frozen=True)
class Tile:
    """One way to run a GEMM: each step of a program multiplies m x k of the input by n x k of the weight."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    tma: bool = False
    # Programs that fit on an SM at once. With two, one stores while the other multiplies.
    residents: int = 1
    # Each warp sums its own part of a step, so that few rows of the weight keep many warps busy.
    splits: int = 1
    # A step multiplies the rows in this many pieces, so that only one's partial sums take registers.
    pieces: int = 1
    # The weight is the left operand at any height, so the tensor cores take it straight from registers.
    is_swapped: bool = False
    is_interleaved: bool = False  # See `interleaving`.

    @property
    def piece(self) -> "Tile":
        return replace(self, m=self.m // self.pieces, pieces=1)

    @property
    def kind(self) -> str:
        if self.m == 1:
            return "one_row"
        # Tensor-core instructions take 64 rows, so for smaller batches the operands are swapped.
        return "tma" if self.tma else "small_m" if self.m < 64 or self.is_swapped else "plain"

    def extent(self, operand: str) -> int:
        return self.m if operand == "x" else self.n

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
    Tile(128, 128, 128, warps=4, stages=3, tma=True, residents=2),
]
# For GPUs with 99 KiB.
_SMALL_MEMORY = [
    Tile(16, 64, 256, warps=4, stages=4),
    Tile(32, 64, 256, warps=4, stages=4),
    Tile(64, 64, 128, warps=4, stages=4),
    Tile(64, 128, 64, warps=4, stages=4),
    Tile(128, 128, 64, warps=8, stages=4),
    Tile(128, 128, 64, warps=8, stages=3, tma=True),
]
# For experts, on the GPUs of `_LARGE_MEMORY`. Many small matrices need several programs on each SM.
_GROUPED = [
    Tile(16, 64, 256, warps=4, stages=4, residents=2),
    Tile(32, 64, 256, warps=4, stages=4, residents=2),
    Tile(64, 128, 128, warps=4, stages=4, residents=2),
    Tile(128, 256, 128, warps=8, stages=4),
]
# Rows that do not start at a multiple of 16 bytes are read through registers, a byte at a time.
_UNALIGNED = [Tile(16, 64, 64, warps=4, stages=2), Tile(64, 64, 32, warps=4, stages=2)]
# For operands that are decoded to 16 bits. Decoding takes arithmetic, so small batches need every warp.
_DECODED = [
    Tile(8, 16, 1024, warps=4, stages=3, residents=4, splits=4),
    Tile(8, 32, 512, warps=4, stages=3, splits=4),
    Tile(16, 16, 1024, warps=4, stages=3, residents=2, splits=4),
    Tile(16, 16, 512, warps=4, stages=3, residents=4, splits=4),
    Tile(16, 32, 512, warps=4, stages=3, splits=4),
    Tile(32, 32, 256, warps=4, stages=3, residents=2, splits=4),
    Tile(32, 64, 128, warps=4, stages=4),
    Tile(64, 64, 128, warps=4, stages=4, is_swapped=True),
    Tile(128, 64, 128, warps=4, stages=3, is_swapped=True),
]
_DECODED_TO_FP32 = [Tile(16, 32, 64, warps=4, stages=2), Tile(64, 32, 32, warps=4, stages=2)]
# Block-scaled instructions take 128 rows.
_MX = [Tile(128, 128, 128, warps=8, stages=3)]
# The partial sums of a step that fit in a warp's registers, beside the totals that they are added to.
_MOST_PARTIAL_SUMS = 2048
# Tensor cores cut each FP8 product to 13 bits of the running sum, so a run of L products can lose L / 8192
# of it. These are the longest runs before a partial sum is added in fp32, by `fast_accum`.
LONGEST_RUN = {None: 256, False: 128}

_DECODE_ROWS = 16
_MOST_PER_THREAD = 64
_LEAST_PER_PROGRAM = 2048


@dataclass(frozen=True)
class Needs:
    """What decides which tiles can multiply two operands."""

    aligned: bool = True  # Every row starts at a multiple of 16 bytes.
    fast_accum: bool | None = None
    longest_step: int = 128  # The longest step along K that stays within one scale tile.
    wide: bool = False  # The result is fp32.


def gemm_tiles(gpu: Gpu, method: Method, needs: Needs) -> list[Tile]:
    return _BY_METHOD[method.name](gpu, method, needs)


def _sums_each_step(method: Method, needs: Needs) -> bool:
    return method.scales_each_step or (method.needs_fp8_units and not needs.fast_accum)


def _for_partial_sums(tile: Tile, method: Method, needs: Needs) -> Tile:
    """`tile`, for a kernel that adds the product of each step to its totals outside the tensor cores."""
    pieces = max(tile.m * tile.n // tile.warps // _MOST_PARTIAL_SUMS, 1)
    if method.scales_each_step:  # Its scales take the registers that a second piece would need.
        return replace(_shortened(tile, needs.longest_step), m=tile.m // pieces)
    return replace(_shortened(tile, LONGEST_RUN[needs.fast_accum]), pieces=pieces)


def _8_bit_tiles(gpu: Gpu, method: Method, needs: Needs) -> list[Tile]:
    tiles = _LARGE_MEMORY if gpu.shared_memory >= 227 * 1024 else _SMALL_MEMORY
    tiles = [tile for tile in tiles if gpu.has_tma or not tile.tma] if needs.aligned else _UNALIGNED
    if not _sums_each_step(method, needs):
        return tiles
    return [_for_partial_sums(tile, method, needs) for tile in tiles]


def _decoding_tiles(gpu: Gpu, method: Method, needs: Needs) -> list[Tile]:
    # Very short tiles bring so many scales that only short steps fit in shared memory.
    is_usual = needs.aligned and needs.longest_step >= 16
    tiles = _DECODED_TO_FP32 if needs.wide else _DECODED if is_usual else _UNALIGNED
    if gpu.shared_memory >= 227 * 1024:
        return tiles
    return [
        replace(tile, stages=min(tile.stages, 3), k=min(tile.k, 64) if tile.is_swapped else tile.k)
        for tile in tiles
    ]


_BY_METHOD = dict.fromkeys(["fp8", "tiled", "int8"], _8_bit_tiles) | {
    "mx": lambda *_: _MX,
    "decode": _decoding_tiles,
}


def one_row_tile(gpu: Gpu, n: int, k: int, packing: int) -> Tile:
    """Measured on sm90. A warp takes 512 bytes of each column at a step."""
    columns, per_warp = 4 * packing, 512 * packing
    programs_per_sm = n / columns / gpu.sms
    warps = next((count for count in (1, 2) if k <= per_warp * count), 4)
    if packing == 1 and programs_per_sm < 4 and k >= 8 * per_warp:  # Few programs need more loads in flight.
        warps = 8
    if packing == 2 and programs_per_sm > 8:  # Fewer warps have fewer sums to join.
        warps = max(warps // 2, 1)
    return Tile(1, columns, per_warp * warps, warps, stages=1)


def _shortened(tile: Tile, k: int) -> Tile:
    # Shorter steps get more stages, up to 12, to keep the same number of bytes in flight.
    return tile if tile.k <= k else replace(tile, k=k, stages=min(tile.stages * tile.k // k, 12))


def pick(tiles: list[Tile], gpu: Gpu, m: int, n: int) -> Tile:
    """The smallest tile that covers the output in one wave of programs, else the largest that it fills."""
    tallest = min((tile.m for tile in tiles if tile.m >= m), default=max(tile.m for tile in tiles))
    fitting = [tile for tile in tiles if min(tallest, 32 if tile.splits > 1 else 64) <= tile.m <= tallest]
    fitting = [tile for tile in fitting if tile.n < 2 * max(n, 64)] or fitting
    return next((tile for tile in fitting if tile.count(m, n) <= tile.residents * gpu.sms), fitting[-1])


def regimes(tiles: list[Tile], gpu: Gpu, n: int) -> list[Regime]:
    """For a batch size that only the call knows: a tile each for decoding, mid-sized and large batches."""
    large = tiles[-1]

    def sharing(tile: Tile) -> Tile:
        """They are one kernel, so each takes the largest one's warps and its share of shared memory."""
        return replace(tile, warps=large.warps, stages=min(tile.stages, _room(tile, gpu, large.residents)))

    if len(tiles) == 1:
        return [Regime(large)]
    # Each regime takes time to compile. Beside the persistent one, 32 rows also stand in for fewer.
    rungs = {(32, 64), (64, 128)} | (set() if large.tma else {(_DECODE_ROWS, 64)})
    found: list[Regime] = []
    for tile in (each for each in tiles[:-1] if (each.m, each.n) in rungs):
        one_wave = 1 if tile.m == _DECODE_ROWS else large.residents * gpu.sms // tile.count(1, n)
        rows = tile.m * max(one_wave, 1)
        found += [Regime(sharing(tile), rows)] if not found or rows > (found[-1].most_rows or 0) else []
    return [*found, Regime(large)]


def for_few_rows(tiles: list[Tile], gpu: Gpu) -> list[Tile]:
    """Up to 128 rows, two tiles of 64 are as fast as one that is persistent."""
    lower = [tile for tile in tiles if tile.m <= 64 and tile.warps == tiles[-1].warps]
    if not (lower and tiles[-1].tma):
        return tiles
    last, residents = lower[-1], tiles[-1].residents
    stages = min(last.stages, _room(last, gpu, residents))
    return [*lower[:-1], replace(last, stages=stages, residents=residents)]


def decoding_regimes(tiles: list[Tile], gpu: Gpu, n: int) -> list[Regime]:
    """`regimes`, for a kernel that decodes. Its tiles have the same warps, and none is persistent."""
    *lower, tallest = sorted({tile.m for tile in tiles})
    found = [Regime(pick(tiles, gpu, rows, n), rows) for rows in lower]
    return [*found, Regime(pick(tiles, gpu, tallest, n))]


def grouped_tiles(gpu: Gpu, method: Method, needs: Needs) -> list[Tile]:
    """One tile of each height."""
    by_height = {tile.m: tile for tile in gemm_tiles(gpu, method, needs) if not tile.tma}
    if not (method.is_for_speed and needs.aligned and gpu.shared_memory >= 227 * 1024):
        return [
            replace(tile, residents=max(tile.residents, 2 if tile.warps == 4 else 1))
            for tile in by_height.values()
        ]
    if not _sums_each_step(method, needs):
        return _GROUPED
    large = replace(_GROUPED[-1], n=128) if method.scales_each_step else _LARGE_MEMORY[-1]
    return [_for_partial_sums(tile, method, needs) for tile in (*_GROUPED[:-1], large)]


def grouped_regimes(tiles: list[Tile], gpu: Gpu, experts: int, m: int | None) -> list[Regime]:
    """The lowest tile that holds most experts' rows at once. If only the call knows `m`, several."""
    found = [Regime(tile, tile.m * experts * 2 // 3) for tile in tiles[:-1]]
    if m is not None:
        return [Regime(next((each.tile for each in found if m <= (each.most_rows or 0)), tiles[-1]))]
    # They are one kernel, so each takes the largest one's warps, and a wider tile to keep them busy.
    large = tiles[-1]
    widened = [
        replace(each, tile=_for_warps(each.tile, large.warps, gpu))
        for each in found
        if each.tile.m in (16, 64)
    ]
    return [*widened, Regime(large)]


def _for_warps(tile: Tile, warps: int, gpu: Gpu) -> Tile:
    tile = replace(tile, n=max(tile.n, 16 * warps) if warps > tile.warps else tile.n, warps=warps)
    return replace(tile, stages=min(tile.stages, _room(tile, gpu) - 1))


def _room(tile: Tile, gpu: Gpu, residents: int = 1) -> int:
    """The stages of 8-bit operands that fit in one program's share of shared memory."""
    return gpu.shared_memory // residents // ((tile.m + tile.n) * tile.k)


@dataclass(frozen=True)
class RowPlan:
    """A row kernel holds a row as `chunks` vectors of `chunk` elements, unless it is too wide to hold."""

    warps: int
    chunk: int
    chunks: int

    @property
    def fits_in_registers(self) -> bool:
        return self.chunk * self.chunks <= 32 * self.warps * _MOST_PER_THREAD

    @property
    def rows_per_program(self) -> int:
        """The GPU starts programs too slowly to keep its memory busy with one narrow row each."""
        return max(_LEAST_PER_PROGRAM // (self.chunk * self.chunks), 1)


def row_plan(width: int, *, few_rows: bool, rotation: int | None = None) -> RowPlan:
    # A thread takes 16 bytes of 16-bit input at a time, or more if it can then rotate a group on its own.
    run = 8 if (rotation or 0) <= 8 else 16
    # With many rows, long runs per thread keep memory busy. With few, more threads cut the latency.
    most_per_thread = run if few_rows else _MOST_PER_THREAD
    warps = next((count for count in (1, 2, 4, 8) if width <= 32 * count * most_per_thread), 16)
    chunk = min(32 * warps * run, max(1 << (width - 1).bit_length(), 16))
    return RowPlan(warps, chunk, -(-width // chunk))
