"""The lowering of `scaled_mm`."""

import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.ir import TensorBox
from torch._inductor.select_algorithm import autotune_select_algorithm
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._sympy.functions import CeilDiv

from fx_quant.cards import Card, card_of
from fx_quant.lowering import TEMPLATES_ONLY, library, template, tiles
from fx_quant.lowering.tiles import Regime

_ALIGNMENT = 16  # Bytes, for TMA and for the library.


@dataclass(frozen=True)
class _Problem:
    card: Card
    inputs: dict[str, Any]
    layout: ir.FixedLayout
    m: sympy.Expr
    n: int
    k: int
    fast_accum: bool
    has_epilogue: bool

    @property
    def is_aligned(self) -> bool:
        return self.k % _ALIGNMENT == 0 and all(map(_starts_aligned, self.inputs.values()))

    @property
    def can_store_by_tma(self) -> bool:
        return not self.has_epilogue and self.n * self.layout.dtype.itemsize % _ALIGNMENT == 0


def scaled_mm(
    x_data: TensorBox,
    x_scale: TensorBox,
    weight_data: TensorBox,
    weight_scale: TensorBox,
    bias: TensorBox | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    *gradient_edges: TensorBox | None,
) -> TensorBox:
    device = x_data.get_device_or_error()
    leading = x_data.get_size()[:-1]
    m = math.prod(leading, start=sympy.S.One)
    # Symbolic, N and K would cost the main loop its pipelining.
    n, k = map(V.graph.sizevars.guard_int, weight_data.get_size())
    size = [*leading, sympy.Integer(n)]
    if m * n == 0:
        return lowering.empty_strided(size, None, dtype=out_dtype, device=device)

    tensors = {
        "X": lowering.view(x_data, [m, k]),
        "X_SCALE": lowering.view(x_scale, [m, 1]),
        "WEIGHT": weight_data,
        "WEIGHT_SCALE": weight_scale,
        "BIAS": bias,
    }
    inputs = {name: _contiguous(tensor) for name, tensor in tensors.items() if tensor is not None}
    has_epilogue = config.epilogue_fusion and _has_epilogue(V.graph.current_node)
    # A view between the template and pointwise work would keep Inductor from fusing them.
    layout = ir.FixedLayout(device, out_dtype, size if has_epilogue else [m, size[-1]])
    card = card_of(device)
    assert card is not None
    result = _choose(_Problem(card, inputs, layout, m, n, k, fast_accum, has_epilogue))
    if not has_epilogue:
        template.forbid_epilogue(result)
    return lowering.view(result, size)


def _choose(problem: _Problem) -> TensorBox:
    table = tiles.gemm_tiles(problem.card, aligned=problem.is_aligned, fast_accum=problem.fast_accum)
    if not problem.m.is_number:
        # Measuring would favour whichever batch size came first, so the kernel picks at run time.
        return _template(problem, tiles.regimes(table, problem.card, problem.n)).output_node()
    m = int(problem.m)
    if config.max_autotune or config.max_autotune_gemm:
        choices = [_template(problem, [Regime(tile)]) for tile in table if m <= 64 * tile.m or tile.m >= 64]
        choices += [_library(problem)] if _suits_library(problem) else []
        inputs = list(problem.inputs.values())
        best = autotune_select_algorithm(
            "fx_quant_gemm", choices, inputs, problem.layout, return_multi_template=False
        )
        return best[0] if isinstance(best, tuple) else best  # Later versions add the choice itself.
    tile = tiles.pick(table, problem.card, m, problem.n)
    # The library starts slowly, and is ahead only once the largest tile is the right one.
    if tile == table[-1] and _suits_library(problem):
        return _library(problem).output_node()
    return _template(problem, [Regime(tile)]).output_node()


def _template(problem: _Problem, regimes: list[Regime]) -> Any:
    smallest, largest = regimes[0].tile, regimes[-1].tile
    programs = CeilDiv(problem.m, smallest.m) * math.ceil(problem.n / smallest.n)
    if largest.tma or len(regimes) > 1:
        programs = sympy.Min(programs, largest.residents * problem.card.processors)
    settings = {
        "regimes": regimes,
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "leading": problem.layout.size[:-1],
        "is_static": problem.m.is_number,
        "fast_accum": problem.fast_accum,
        "store_by_tma": problem.can_store_by_tma,
        "out_dtype": problem.layout.dtype,
    }
    options = {"programs": programs, "warps": largest.warps, "stages": largest.stages}
    return template.choice("gemm", settings, problem.inputs, problem.layout, **options)


def _library(problem: _Problem) -> Any:
    return library.kernel.bind(list(problem.inputs.values()), problem.layout, fast_accum=problem.fast_accum)


def _suits_library(problem: _Problem) -> bool:
    dtypes = {name: tensor.get_dtype() for name, tensor in problem.inputs.items()}
    shape = int(problem.m), problem.n, problem.k
    return (
        not (V.graph.current_node.meta.get(TEMPLATES_ONLY) or problem.has_epilogue or V.graph.cpp_wrapper)
        and problem.is_aligned
        and problem.n % _ALIGNMENT == 0
        and dtypes["X"] == dtypes["WEIGHT"] == torch.float8_e4m3fn
        and problem.layout.dtype == dtypes.get("BIAS", torch.bfloat16) == torch.bfloat16
        and library.accepts(problem.layout.device, *shape, "BIAS" in dtypes, problem.fast_accum)
    )


def _has_epilogue(node: Node) -> bool:
    """Whether pointwise work follows that would otherwise be a kernel of its own."""
    chain = [node]
    for step in chain:
        for user in step.users:
            tags = getattr(user.target, "tags", ())
            if step is not node and (torch.Tag.reduction in tags or _is_ours(user)):
                return False  # That kernel takes the work in.
            is_cast = user.target is torch.ops.prims.convert_element_type.default
            if (torch.Tag.pointwise in tags or is_cast) and user not in chain:
                chain.append(user)
    return len(chain) > 1


def _is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "fx_quant"


def _contiguous(tensor: TensorBox) -> Any:
    return ir.ExternKernel.realize_input(
        ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(tensor))
    )


def _starts_aligned(tensor: Any) -> bool:
    offset = tensor.get_layout().offset * tensor.get_dtype().itemsize
    is_multiple = V.graph.sizevars.statically_known_multiple_of(offset, _ALIGNMENT)
    return is_multiple and tensor.get_name() not in V.graph.unaligned_buffers
