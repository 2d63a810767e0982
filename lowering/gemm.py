"""The lowering of `scaled_mm` and `gated_mm`."""

import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api.inductor import CeilDiv, FloorDiv, TensorBox, V, config, fastest, ir, lowering
from fx_quant.lowering import dequantize, inlining, library, products, template, tiles
from fx_quant.lowering.operands import Side
from fx_quant.lowering.rows import converted
from fx_quant.lowering.tiles import Regime, Tile
from fx_quant.numerics.methods import DECODE, Method
from fx_quant.numerics.prefill import PREFILLS
from fx_quant.ops.arguments import Operand, summed_length

# From this many rows on, decoding the operands once costs less than doing so in every tile.
_DECODE_AHEAD_ROWS = 512
_FEW_ROWS = 32
_USUAL_ROWS = 4096  # Stands for a number of rows that only the call knows.
_ANY_ROWS = range(sys.maxsize)
_PREFETCHED = 1024  # Bytes of each row of the weight, by a kernel that starts early.
# With a longer K, the library's faster main loop gains more than a fused epilogue saves.
_LONGEST_FUSED_SUM = 12288


@dataclass(frozen=True)
class _Gate:
    kind: str
    is_first: bool


@dataclass(frozen=True)
class _Problem:
    gpu: Gpu
    tensors: dict[str, TensorBox]
    inputs: dict[str, Any]  # The same, as contiguous buffers.
    layout: ir.FixedLayout
    m: sympy.Expr
    n: int
    x: Side
    weight: Side
    method: Method
    fast_accum: bool | None
    gate: _Gate | None
    has_epilogue: bool = False
    # Its kernels run only for these numbers of rows, and others for the rest.
    rows: range = _ANY_ROWS

    @property
    def k(self) -> Any:
        return self.weight.width

    @property
    def is_aligned(self) -> bool:
        return products.are_aligned(self.x, self.weight, self.inputs)

    @property
    def table(self) -> list[Tile]:
        needs = products.tile_needs(
            self.x, self.weight, self.inputs, self.layout.dtype, fast_accum=self.fast_accum
        )
        table = tiles.gemm_tiles(self.gpu, self.method, needs)
        if self.m == 1 and products.suits_one_row(self.method, self.x, self.weight, self.inputs):
            return [tiles.one_row_tile(self.gpu, self.n, self.k, self.weight.packing), *table]
        return table

    @property
    def decoded_dtype(self) -> torch.dtype:
        return products.decoded_dtype(self.x, self.layout.dtype)

    @property
    def is_one_element(self) -> bool:
        """Inductor's store then drops its mask, so the kernel stores the result itself, with no epilogue."""
        return math.prod(self.layout.size) == 1

    @property
    def can_store_by_tma(self) -> bool:
        return (
            not self.has_epilogue
            and int(self.layout.size[-1]) * self.layout.dtype.itemsize % products.ALIGNMENT == 0
        )

    @property
    def may_use_library(self) -> bool:
        return not (
            self.gate or V.graph.current_node.meta.get(template.TEMPLATES_ONLY) or V.graph.cpp_wrapper
        )

    @property
    def is_static(self) -> bool:
        return self.m.is_number and isinstance(self.k, int)

    @property
    def expects_many_rows(self) -> bool:
        """Training has no decoding steps. The library then serves any size, and takes no time to compile."""
        return not self.is_static and not V.graph.is_inference and self.rows == _ANY_ROWS

    @property
    def decodes(self) -> bool:
        return self.method is DECODE


def scaled_mm(
    x: Operand,
    weight: Operand,
    bias: Any,
    out_dtype: torch.dtype,
    fast_accum: Any,
    prefill: str | None,
    gate: _Gate | None = None,
) -> TensorBox:
    *leading, _ = x.data.get_size()
    n = V.graph.sizevars.guard_int(weight.data.get_size()[0])
    size = [*leading, sympy.Integer(n // 2 if gate else n)]
    if math.prod(size) == 0:
        return lowering.empty_strided(size, None, dtype=out_dtype, device=x.data.get_device())
    problem = _posed(x, weight, bias, out_dtype, fast_accum, gate)
    large = PREFILLS[prefill] if prefill else None
    if large:
        least_rows = large.least_rows
    else:
        least_rows = _DECODE_AHEAD_ROWS if problem.decodes and _suits_plain_library(problem) else sys.maxsize

    def for_many_rows(rows: range) -> _Problem:
        if not large:
            return replace(problem, rows=rows)
        width = V.graph.sizevars.guard_int(problem.k)
        left, right = (converted(each, width, large.spec) for each in (x, weight))
        return replace(_posed(left, right, bias, out_dtype, None, gate), rows=rows)

    if V.graph.sizevars.statically_known_geq(problem.m, least_rows):
        many = for_many_rows(_ANY_ROWS)
        return _whole(many, size) if large else lowering.view(_decoded_ahead(many), size)
    if (
        problem.m.is_number
        or not problem.decodes
        or V.graph.sizevars.statically_known_leq(problem.m, _FEW_ROWS)
    ):
        return _whole(problem, size)
    ahead = _choose if large else _decoded_ahead
    return lowering.view(_by_range(problem, least_rows, lambda rows: ahead(for_many_rows(rows))), size)


def _by_range(problem: _Problem, least_rows: int, ahead: Callable[[range], TensorBox]) -> TensorBox:
    """Kernels for each range of a symbolic batch size. Those for the other ranges get no programs.

    From `least_rows` on, `ahead` converts the weight before its product. Few rows have their own kernel,
    since beside larger tiles they would lose their occupancy.
    """

    def reaches(rows: int) -> Any:
        return 0 if rows == sys.maxsize else sympy.Min(FloorDiv(problem.m, rows), 1) if rows else 1

    if V.graph.sizevars.statically_known_lt(problem.m, least_rows):
        least_rows = sys.maxsize
    result: Any = None
    for start, stop in reversed(
        list(itertools.pairwise(sorted({0, _FEW_ROWS + 1, least_rows, sys.maxsize})))
    ):
        some = replace(problem, rows=range(start, stop))
        with template.launching_if(reaches(start) - reaches(stop)):
            found = (
                ahead(some.rows)
                if start == least_rows
                else _template(some, _regimes(some), result).output_node()
            )
        template.forbid_epilogue(found)
        result = found if result is None else result
    return result


def _posed(
    x: Operand, weight: Operand, bias: Any, out_dtype: torch.dtype, fast_accum: Any, gate: _Gate | None
) -> _Problem:
    device = x.data.get_device_or_error()
    gpu, (*leading, x_length) = template.gpu(device), x.data.get_size()
    m = math.prod(leading, start=sympy.S.One)
    n, k = V.graph.sizevars.guard_int(weight.data.get_size()[0]), summed_length(x, weight)
    # Only a padded K stays symbolic: with no known alignment, the main loop would lose its pipelining.
    if k.is_number or not V.graph.sizevars.statically_known_multiple_of(k, 2 * products.ALIGNMENT):
        k = V.graph.sizevars.guard_int(k)
    method, left, right = products.sides(gpu, x, weight, k)
    if fast_accum is None and isinstance(k, int) and k <= tiles.LONGEST_RUN[None]:
        fast_accum = True
    scale_rows = m if x.scale is None or left.across == 1 else x.scale.get_size()[0]
    scale = None if x.scale is None else lowering.view(x.scale, [scale_rows, left.scales_per_row])
    tensors = products.pointers(Operand(lowering.view(x.data, [m, x_length]), scale, x.spec), weight, bias)
    inputs = {name: template.contiguous(tensor) for name, tensor in tensors.items()}
    layout = ir.FixedLayout(device, out_dtype, [m, sympy.Integer(n // 2 if gate else n)])
    return _Problem(gpu, tensors, inputs, layout, m, n, left, right, method, fast_accum, gate)


def _whole(problem: _Problem, size: list[Any]) -> TensorBox:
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
    return scaled_mm(**operands, gate=_Gate(kind, gate_first))


def _choose(problem: _Problem) -> TensorBox:
    if problem.expects_many_rows and _suits_library(problem):
        return _by_library(problem)
    if not problem.m.is_number:
        return _template(problem, _regimes(problem)).output_node()
    table, m = problem.table, int(problem.m)
    if (config.max_autotune or config.max_autotune_gemm) and isinstance(problem.k, int):
        choices = [_template(problem, [Regime(tile)]) for tile in table if m <= 64 * tile.m or tile.m >= 64]
        # Candidates are measured on the same inputs, which a tensor's one scale would not be.
        if _suits_library(problem) and problem.x.across and problem.weight.across:
            choices.append(_library(problem))
        return fastest("fx_quant_gemm", choices, list(problem.inputs.values()), problem.layout)
    if _library_wins(problem):
        return _by_library(problem)
    return _template(problem, [Regime(tiles.pick(table, problem.gpu, m, problem.n))]).output_node()


def _regimes(problem: _Problem) -> list[Regime]:
    """Measuring would favour whichever batch size came first, so the kernel picks at run time."""
    table = problem.table
    if problem.rows.stop <= _FEW_ROWS + 1 or V.graph.sizevars.statically_known_leq(problem.m, _FEW_ROWS):
        table = [tile for tile in table if tile.m <= _FEW_ROWS] or table
    found = (tiles.decoding_regimes if problem.decodes else tiles.regimes)(table, problem.gpu, problem.n)
    return [each for each in found if (each.most_rows or sys.maxsize) >= problem.rows.start]


def _by_library(problem: _Problem) -> TensorBox:
    is_exact_by_row = not (problem.fast_accum or problem.method.scales_each_step)
    if is_exact_by_row and inlining.is_read_inline(V.graph.current_node):
        return _scaled_by_readers(problem)
    return _library(problem).output_node()


def _library_wins(problem: _Problem) -> bool:
    """cuBLASLt has a high fixed cost, so it wins only on shapes that need a tile of the largest size."""
    tile, largest = tiles.pick(problem.table, problem.gpu, int(problem.m), problem.n), problem.table[-1]
    return tile.m * tile.n >= largest.m * largest.n and _suits_library(problem)


def _is_faster_unfused(problem: _Problem) -> bool:
    if problem.expects_many_rows:
        return _suits_library(problem)
    return problem.is_static and problem.k > _LONGEST_FUSED_SUM and _library_wins(problem)


def _template(problem: _Problem, regimes: list[Regime], into: TensorBox | None = None) -> Any:
    """With `into`, it fills that, and has no result of its own."""
    smallest, largest = regimes[0].tile, regimes[-1].tile
    counts = (
        CeilDiv(sympy.Min(problem.m, each.most_rows or sympy.oo), each.tile.m)
        * math.ceil(problem.n / each.tile.n)
        for each in regimes
    )
    programs = (
        sympy.Max(*counts)
        if problem.decodes
        else CeilDiv(problem.m, smallest.m) * math.ceil(problem.n / smallest.n)
    )
    if largest.tma or (len(regimes) > 1 and not problem.decodes):
        programs = sympy.Min(programs, largest.residents * problem.gpu.sms)

    def is_ragged(side: Side, tile: Tile) -> bool:
        size = problem.m if side is problem.x else sympy.Integer(problem.n)
        return not size.is_number or size % tile.extent(side.name) != 0

    settings = {
        name: getattr(problem, name)
        for name in ("m", "n", "k", "x", "weight", "method", "fast_accum", "gate", "is_one_element")
    }
    settings |= {"regimes": regimes, "is_ragged": is_ragged, "store_by_tma": problem.can_store_by_tma}
    settings |= {"leading": problem.layout.size[:-1], "dtype": problem.decoded_dtype}
    settings |= {"out_dtype": problem.layout.dtype, "uses_tma": largest.tma}
    can_prefetch = (
        smallest.kind == "small_m" and isinstance(problem.k, int) and problem.weight.length >= _PREFETCHED
    )
    settings["prefetched"] = _PREFETCHED if can_prefetch and problem.is_aligned else 0
    options = {"programs": programs, "warps": largest.warps, "stages": largest.stages}
    # Kernels that decode, with several programs on each SM, measure slower when they start early.
    options["may_start_early"] = not problem.decodes
    layout = problem.layout
    if into is not None:
        layout, options["also_writes"] = (
            ir.FixedLayout(layout.device, layout.dtype, [sympy.S.One]),
            {"RESULT": into},
        )
    return template.choice("gemm", settings, problem.inputs, layout, **options)


def _suits_plain_library(problem: _Problem) -> bool:
    dtypes = {problem.inputs["BIAS"].get_dtype()} if "BIAS" in problem.inputs else set()
    is_decodable = problem.may_use_library and isinstance(problem.k, int)
    return is_decodable and dtypes | {problem.layout.dtype} == {problem.decoded_dtype}


def _decoded_ahead(problem: _Problem) -> TensorBox:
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


def _library(problem: _Problem) -> Any:
    inputs = dict(problem.inputs)
    for name, side, rows in (("X_SCALE", problem.x, problem.m), ("WEIGHT_SCALE", problem.weight, problem.n)):
        if side.across is None:
            inputs[name] = template.contiguous(lowering.expand(problem.tensors[name], [rows, 1]))
    return library.scaled_mm.bind(list(inputs.values()), problem.layout, fast_accum=bool(problem.fast_accum))


def _scaled_by_readers(problem: _Problem) -> TensorBox:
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


def _suits_library(problem: _Problem) -> bool:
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


def _fills_blocks(problem: _Problem) -> bool:
    """The library reads tile scales four at a time, and has no exact accumulation within a tile."""
    is_whole = not (problem.m % 4 or problem.n % library.BLOCK or problem.k % (4 * library.BLOCK))
    is_tiled_across = None not in (problem.x.across, problem.weight.across)
    return is_whole and is_tiled_across and problem.fast_accum is not False
