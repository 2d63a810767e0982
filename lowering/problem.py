"""One product with a weight, as the GEMM's lowering sees it, and its kernel from the template."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api.inductor import CeilDiv, TensorBox, V, ir, lowering
from fx_quant.lowering import products, template, tiles
from fx_quant.lowering.operands import Side
from fx_quant.lowering.tiles import Regime, Tile
from fx_quant.numerics.methods import DECODE, Method
from fx_quant.ops.arguments import Operand, summed_length

ANY_ROWS = range(sys.maxsize)
_PREFETCHED = 1024  # Bytes of each row of the weight, by a kernel that starts early.


@dataclass(frozen=True)
class Gate:
    kind: str
    is_first: bool


@dataclass(frozen=True)
class Problem:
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
    gate: Gate | None
    has_epilogue: bool = False
    # Its kernels run only for these numbers of rows, and others for the rest.
    rows: range = ANY_ROWS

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
        return not self.is_static and not V.graph.is_inference and self.rows == ANY_ROWS

    def has_at_most(self, rows: int) -> bool:
        return self.rows.stop <= rows + 1 or V.graph.sizevars.statically_known_leq(self.m, rows)

    @property
    def decodes(self) -> bool:
        return self.method is DECODE


def posed(
    x: Operand, weight: Operand, bias: Any, out_dtype: torch.dtype, fast_accum: Any, gate: Gate | None
) -> Problem:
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
    return Problem(gpu, tensors, inputs, layout, m, n, left, right, method, fast_accum, gate)


def kernel(problem: Problem, regimes: list[Regime], into: TensorBox | None = None, **more: Any) -> Any:
    """With `into`, it fills that, and has no result of its own. `more` are settings of the template."""
    smallest, largest = regimes[0].tile, regimes[-1].tile

    def is_ragged(side: Side, tile: Tile) -> bool:
        size = problem.m if side is problem.x else sympy.Integer(problem.n)
        return not size.is_number or size % tile.extent(side.name) != 0

    settings = {
        name: getattr(problem, name)
        for name in ("m", "n", "k", "x", "weight", "method", "fast_accum", "gate", "is_one_element")
    }
    settings |= {"regimes": regimes, "is_ragged": is_ragged, "store_by_tma": problem.can_store_by_tma}
    settings |= {"leading": problem.layout.size[:-1], "dtype": problem.decoded_dtype}
    settings |= {"out_dtype": problem.layout.dtype, "uses_tma": largest.tma, "shares": 1, "joins": False}
    is_long = isinstance(problem.k, int) and problem.weight.length >= _PREFETCHED
    can_prefetch = smallest.kind == "small_m" and is_long and not problem.decodes
    settings["prefetched"] = _PREFETCHED if can_prefetch and problem.is_aligned else 0
    settings |= more
    return template.choice(
        "gemm",
        settings,
        problem.inputs,
        problem.layout if into is None else ir.FixedLayout(problem.layout.device, torch.uint8, [sympy.S.One]),
        programs=_programs(problem, regimes) * (1 if settings["joins"] else settings["shares"]),
        warps=largest.warps,
        stages=largest.stages,
        also_writes={} if into is None else {"RESULT": into},
        # Kernels that decode, with several programs on each SM, measure slower when they start early.
        may_start_early=not problem.decodes,
    )


def _programs(problem: Problem, regimes: list[Regime]) -> sympy.Expr:
    counts = [
        CeilDiv(sympy.Min(problem.m, each.most_rows or sympy.oo), each.tile.m) * -(-problem.n // each.tile.n)
        for each in regimes
    ]
    largest = regimes[-1].tile
    is_persistent = largest.tma or (len(regimes) > 1 and not problem.decodes)
    return sympy.Min(sympy.Max(*counts), largest.residents * problem.gpu.sms if is_persistent else sympy.oo)
