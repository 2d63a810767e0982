"""Mid-sized batches on 4-bit weights, which sm90's tensor cores take from registers.

They want each thread to hold every fourth pair of a row, and reading those a byte at a time is slow. So a
thread takes a run of codes as it lies, and a first kernel interleaves the input's columns to match.
"""

from dataclasses import replace

import sympy
import torch

from fx_quant._base.torch_api.inductor import TensorBox, ir
from fx_quant.lowering import dequantize, template
from fx_quant.lowering.operands import Side
from fx_quant.lowering.problem import ANY_ROWS, Problem, kernel
from fx_quant.lowering.tiles import Regime, Tile

_TILES = [
    Tile(16, 64, 256, warps=4, stages=4, residents=2, is_swapped=True, is_interleaved=True),
    Tile(32, 64, 256, warps=4, stages=4, residents=2, is_swapped=True, is_interleaved=True),
    Tile(64, 128, 128, warps=4, stages=3, residents=2, is_swapped=True, is_interleaved=True),
    # With a longer step, the decoded weight would not fit in registers beside the sums.
    Tile(128, 128, 64, warps=4, stages=5, residents=2, is_swapped=True, is_interleaved=True),
]
_JOINING_TILE = Tile(4, 256, 0, warps=4, stages=1)
_MOST_SHARES, _SHORTEST_SHARE = 8, 1024


def suits(problem: Problem) -> bool:
    sides = problem.x, problem.weight
    return (
        problem.decodes
        and problem.gpu.capability == 90
        and problem.weight.packing == 2
        and isinstance(problem.k, int)
        and problem.is_aligned
        and problem.layout.dtype.itemsize == 2
        and not (problem.weight.along or 0) % 16
        and not any(side.spec and side.spec.rotation for side in sides)
    )


def fewest_rows(problem: Problem) -> int:
    """With fewer, the further launches cost more than they save. They save more on a quantized input."""
    return 9 if problem.x.spec else 17


def product(problem: Problem, into: TensorBox | None = None) -> TensorBox:
    """Where the output has too few tiles to fill the GPU, programs also share the sum along K."""
    regimes, device = _regimes(problem), problem.layout.device
    rows, tile = sympy.Min(problem.m, problem.rows.stop - 1), regimes[-1].tile
    x = dequantize.interleaved(problem.inputs, problem.x, rows, problem.decoded_dtype, regimes)
    scales = {name: each for name, each in problem.inputs.items() if name in ("WEIGHT_SCALE", "BIAS")}
    operands = {"X": template.contiguous(x), "WEIGHT": problem.inputs["WEIGHT"]}
    problem = replace(problem, x=Side("x", None, int(x.get_size()[1])), inputs=operands | scales)
    dtype = x.get_dtype()
    # The shares' sums take memory, so they need a bound on the rows.
    is_bounded = rows.is_number or problem.rows.stop < ANY_ROWS.stop or problem.has_at_most(tile.m)
    spare = tile.residents * problem.gpu.sms // tile.count(int(rows) if rows.is_number else 1, problem.n)
    shares = min(spare, problem.k // _SHORTEST_SHARE, _MOST_SHARES)
    if shares < 2 or not is_bounded:
        return kernel(problem, regimes, into, dtype=dtype).output_node()
    layout = ir.FixedLayout(device, torch.float32, [shares * rows, sympy.Integer(problem.n)])
    parts = kernel(replace(problem, layout=layout), regimes, shares=shares, dtype=dtype).output_node()
    template.forbid_epilogue(parts)
    problem = replace(problem, inputs={"PARTS": template.contiguous(parts)} | scales)
    return kernel(problem, [Regime(_JOINING_TILE)], into, shares=shares, joins=True).output_node()


def _regimes(problem: Problem) -> list[Regime]:
    last = next((tile for tile in _TILES if problem.has_at_most(tile.m)), _TILES[-1])
    lower = [] if problem.m.is_number else [tile for tile in _TILES if problem.rows.start <= tile.m < last.m]
    return [*(Regime(tile, tile.m) for tile in lower), Regime(last)]
