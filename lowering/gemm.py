"""The lowering of `scaled_mm` and `gated_mm`."""

import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
import torch

from fx_quant._base.torch_api.inductor import FloorDiv, TensorBox, V, config, fastest, ir, lowering
from fx_quant.lowering import dequantize, inlining, interleaving, library, products, template, tiles
from fx_quant.lowering.problem import ANY_ROWS, Gate, Problem, kernel, posed
from fx_quant.lowering.rows import converted
from fx_quant.lowering.tiles import Regime
from fx_quant.numerics.prefill import PREFILLS
from fx_quant.ops.arguments import Operand

# From this many rows on, decoding the operands once costs less than doing so in every tile.
_DECODE_AHEAD_ROWS = 512
_FEW_ROWS = 32
_STEP_ROWS = 128  # In a step with more, the library is faster than a template that serves any size.
_USUAL_ROWS = 4096  # Stands for a number of rows that only the call knows.
# With a longer K, the library's faster main loop gains more than a fused epilogue saves.
_LONGEST_FUSED_SUM = 12288


def scaled_mm(
    x: Operand,
    weight: Operand,
    bias: Any,
    out_dtype: torch.dtype,
    fast_accum: Any,
    prefill: str | None,
    gate: Gate | None = None,
) -> TensorBox:
    *leading, _ = x.data.get_size()
    n = V.graph.sizevars.guard_int(weight.data.get_size()[0])
    size = [*leading, sympy.Integer(n // 2 if gate else n)]
    if math.prod(size) == 0:
        return lowering.empty_strided(size, None, dtype=out_dtype, device=x.data.get_device())
    problem = posed(x, weight, bias, out_dtype, fast_accum, gate)
    large = PREFILLS[prefill] if prefill else None
    if large:
        least_rows = large.least_rows
    else:
        least_rows = _DECODE_AHEAD_ROWS if problem.decodes and _suits_plain_library(problem) else sys.maxsize

    def for_many_rows(rows: range) -> Problem:
        if not large:
            return replace(problem, rows=rows)
        width = V.graph.sizevars.guard_int(problem.k)
        left, right = (converted(each, width, large.spec) for each in (x, weight))
        return replace(posed(left, right, bias, out_dtype, None, gate), rows=rows)

    if V.graph.sizevars.statically_known_geq(problem.m, least_rows):
        many = for_many_rows(ANY_ROWS)
        return _whole(many, size) if large else lowering.view(_decoded_ahead(many), size)
    if _is_a_step_of_any_size(problem) and _suits_library(problem):
        result = _by_range(
            problem, _STEP_ROWS + 1, lambda rows: _library(replace(problem, rows=rows)).output_node()
        )
        return lowering.view(result, size)
    if problem.m.is_number or not problem.decodes or problem.has_at_most(_FEW_ROWS):
        return _whole(problem, size)
    ahead = _choose if large else _decoded_ahead
    return lowering.view(_by_range(problem, least_rows, lambda rows: ahead(for_many_rows(rows))), size)


def _is_a_step_of_any_size(problem: Problem) -> bool:
    """Steps recur at a few sizes, so the library's work on the host for a new size is soon repaid."""
    is_a_step = V.graph.current_node.meta.get(template.DEPENDENT_LAUNCH, False)
    return is_a_step and not problem.m.is_number and not problem.has_at_most(_STEP_ROWS)


def _by_range(problem: Problem, least_rows: int, ahead: Callable[[range], TensorBox]) -> TensorBox:
    """Kernels for each range of a symbolic batch size. Those for the other ranges get no programs.

    From `least_rows` on, `ahead` gives the product. Where the kernel decodes, few rows have their own,
    since beside larger tiles they would lose their occupancy.
    """

    def reaches(rows: int) -> Any:
        return 0 if rows == sys.maxsize else sympy.Min(FloorDiv(problem.m, rows), 1) if rows else 1

    if V.graph.sizevars.statically_known_lt(problem.m, least_rows):
        least_rows = sys.maxsize
    few = (
        interleaving.fewest_rows(problem)
        if interleaving.suits(problem)
        else (_FEW_ROWS + 1) * problem.decodes
    )
    result: Any = None
    for start, stop in reversed(list(itertools.pairwise(sorted({0, few, least_rows, sys.maxsize})))):
        some = replace(problem, rows=range(start, stop))
        with template.launching_if(reaches(start) - reaches(stop)):
            if start == least_rows:
                found = ahead(some.rows)
            elif start and interleaving.suits(problem):
                found = interleaving.product(some, result)
            else:
                found = kernel(some, _regimes(some), result).output_node()
        template.forbid_epilogue(found)
        result = found if result is None else result
    return result


def _whole(problem: Problem, size: list[Any]) -> TensorBox:
    """By one kernel, with any pointwise work that follows."""
    if (
        config.epilogue_fusion
        and inlining.has_epilogue(V.graph.current_node)
        and not (problem.is_one_element or _is_faster_unfused(problem))
    ):
        # A view between the template and pointwise work would keep Inductor from fusing them.
        layout = ir.FixedLayout(problem.layout.device, problem.layout.dtype, size)
        problem = replace(problem, layout=layout, has_epilogue=True)
    result = _choose(problem)
    if not problem.has_epilogue and ir.is_storage_and_layout(result):
        template.forbid_epilogue(result)
    return lowering.view(result, size)


def gated_mm(kind: str, gate_first: bool, **operands: Any) -> TensorBox:
    return scaled_mm(**operands, gate=Gate(kind, gate_first))


def _choose(problem: Problem) -> TensorBox:
    if problem.expects_many_rows and _suits_library(problem):
        return _by_library(problem)
    if not problem.m.is_number:
        return kernel(problem, _regimes(problem)).output_node()
    table, m = problem.table, int(problem.m)
    if m >= interleaving.fewest_rows(problem) and interleaving.suits(problem):
        return interleaving.product(problem)
    if (config.max_autotune or config.max_autotune_gemm) and isinstance(problem.k, int):
        choices = [kernel(problem, [Regime(tile)]) for tile in table if m <= 64 * tile.m or tile.m >= 64]
        # Candidates are measured on the same inputs, which a tensor's one scale would not be.
        if _suits_library(problem) and problem.x.across and problem.weight.across:
            choices.append(_library(problem))
        return fastest("fx_quant_gemm", choices, list(problem.inputs.values()), problem.layout)
    if _library_wins(problem):
        return _by_library(problem)
    return kernel(problem, [Regime(tiles.pick(table, problem.gpu, m, problem.n))]).output_node()


def _regimes(problem: Problem) -> list[Regime]:
    """Measuring would favour whichever batch size came first, so the kernel picks at run time."""
    table = problem.table
    if problem.has_at_most(_FEW_ROWS):
        table = [tile for tile in table if tile.m <= min(_FEW_ROWS, problem.rows.stop - 1)] or table
    elif problem.has_at_most(_STEP_ROWS) and not problem.decodes:
        table = tiles.for_few_rows(table, problem.gpu)
    found = (tiles.decoding_regimes if problem.decodes else tiles.regimes)(table, problem.gpu, problem.n)
    return [each for each in found if (each.most_rows or sys.maxsize) >= problem.rows.start]


def _by_library(problem: Problem) -> TensorBox:
    is_exact_by_row = not (problem.fast_accum or problem.method.scales_each_step)
    if is_exact_by_row and inlining.is_read_inline(V.graph.current_node):
        return _scaled_by_readers(problem)
    return _library(problem).output_node()


def _library_wins(problem: Problem) -> bool:
    """cuBLASLt has a high fixed cost, so it wins only on shapes that need a tile of the largest size."""
    tile, largest = tiles.pick(problem.table, problem.gpu, int(problem.m), problem.n), problem.table[-1]
    return tile.m * tile.n >= largest.m * largest.n and _suits_library(problem)


def _is_faster_unfused(problem: Problem) -> bool:
    if problem.expects_many_rows:
        return _suits_library(problem)
    return problem.is_static and problem.k > _LONGEST_FUSED_SUM and _library_wins(problem)


def _suits_plain_library(problem: Problem) -> bool:
    dtypes = {problem.inputs["BIAS"].get_dtype()} if "BIAS" in problem.inputs else set()
    is_decodable = problem.may_use_library and isinstance(problem.k, int)
    return is_decodable and dtypes | {problem.layout.dtype} == {problem.decoded_dtype}


def _decoded_ahead(problem: Problem) -> TensorBox:
    tensors, dtype = problem.tensors, problem.layout.dtype
    operands = [
        dequantize.decoded(tensors[name], tensors[f"{name}_SCALE"], side, dtype)
        if side.spec
        else tensors[name]
        for name, side in (("X", problem.x), ("WEIGHT", problem.weight))
    ]
    inputs = [template.contiguous(each) for each in (*operands, tensors.get("BIAS")) if each is not None]
    layout = ir.FixedLayout(problem.layout.device, dtype, [problem.m, sympy.Integer(problem.n)])
    return library.linear.bind(inputs, layout, least_rows=problem.rows.start).output_node()


def _library(problem: Problem) -> Any:
    inputs = dict(problem.inputs)
    for name, side, rows in (("X_SCALE", problem.x, problem.m), ("WEIGHT_SCALE", problem.weight, problem.n)):
        if side.across is None:
            inputs[name] = template.contiguous(lowering.expand(problem.tensors[name], [rows, 1]))
    options = {"fast_accum": bool(problem.fast_accum), "least_rows": problem.rows.start}
    return library.scaled_mm.bind(list(inputs.values()), problem.layout, **options)


def _scaled_by_readers(problem: Problem) -> TensorBox:
    """The library's fastest exact kernel takes no scales of rows, so the kernels after it apply them."""
    device, tensors = problem.layout.device, problem.tensors
    one = template.contiguous(lowering.full([1, 1], 1.0, dtype=torch.float32, device=device))
    operands = [problem.inputs["X"], one, problem.inputs["WEIGHT"], one]
    sums = library.scaled_mm.bind(operands, problem.layout, fast_accum=False).output_node()
    result = lowering.mul(
        lowering.mul(sums, lowering.view(tensors["WEIGHT_SCALE"], [-1])), tensors["X_SCALE"]
    )
    if "BIAS" in tensors:
        result = lowering.add(result, tensors["BIAS"])
    return lowering.to_dtype(result, problem.layout.dtype)


def _suits_library(problem: Problem) -> bool:
    dtypes = {name: tensor.get_dtype() for name, tensor in problem.inputs.items()}
    # A tensor's one scale can serve as each row's.
    found: Any = tuple((side.across or 1, side.along) for side in (problem.x, problem.weight))
    m, k = (int(size) if sympy.sympify(size).is_number else _USUAL_ROWS for size in (problem.m, problem.k))
    shape, formats = (m, problem.n, k), (dtypes["X"], dtypes["WEIGHT"])
    return (
        problem.may_use_library
        and library.is_safe_on(problem.gpu)
        and not problem.has_epilogue
        and problem.is_aligned
        and problem.n % products.ALIGNMENT == 0
        and problem.method.needs_fp8_units
        and (not problem.method.scales_each_step or (problem.is_static and _fills_blocks(problem)))
        and found in library.TILES
        and torch.float8_e4m3fn in formats
        and dtypes["X_SCALE"] == dtypes["WEIGHT_SCALE"] == torch.float32
        and problem.layout.dtype == dtypes.get("BIAS", torch.bfloat16) == torch.bfloat16
        and library.accepts(
            problem.layout.device, shape, formats, found, "BIAS" in dtypes, bool(problem.fast_accum)
        )
    )


def _fills_blocks(problem: Problem) -> bool:
    """The library reads tile scales four at a time, and has no exact accumulation within a tile."""
    is_whole = not (problem.m % 4 or problem.n % library.BLOCK or problem.k % (4 * library.BLOCK))
    is_tiled_across = None not in (problem.x.across, problem.weight.across)
    return is_whole and is_tiled_across and problem.fast_accum is not False
