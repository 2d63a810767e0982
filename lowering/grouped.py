"""The lowerings of `grouped_mm`, and of the ops that give its weights their gradient."""

import math
import weakref
from typing import Any

import sympy
import torch

from fx_quant._base.torch_api.inductor import CeilDiv, FloorDiv, TensorBox, V, ir, lowering
from fx_quant.lowering import products, template, tiles
from fx_quant.numerics.methods import DECODE
from fx_quant.ops.arguments import Operand, by_name, summed_length
from fx_quant.ops.grouped_backward import RUN

# Up to this many rows fit in one tile, so they need no sort.
_MOST_UNSORTED = 16
_MOST_ALONE = 8  # So few seldom share an expert.
_SORTED_AT_ONCE, _GATHERED_AT_ONCE = 4096, 8

# For each graph being lowered, the sorts that it has, by the node of the ids and the number of experts.
_sorts: "weakref.WeakKeyDictionary[Any, dict[object, dict[str, Any]]]" = weakref.WeakKeyDictionary()


def grouped_mm(
    x: Operand, weight: Operand, bias: Any, experts: Any, repeats: int, outputs: int, **options: Any
) -> TensorBox:
    device, static, out_dtype = x.data.get_device_or_error(), V.graph.sizevars.guard_int, options["out_dtype"]
    gpu, m, n = template.gpu(device), sympy.sympify(experts.get_size()[0]), static(outputs)
    count, stored_rows, _ = map(static, weight.data.get_size())
    layout = ir.FixedLayout(device, out_dtype, [m, sympy.Integer(n)])
    if m == 0:
        return template.allocate(layout)
    k, fast_accum = static(summed_length(x, weight)), options["fast_accum"]
    method, left, right = products.sides(gpu, x, weight, k)
    inputs = {
        name: template.contiguous(tensor) for name, tensor in products.pointers(x, weight, bias).items()
    }

    needs = products.tile_needs(left, right, inputs, out_dtype, fast_accum=fast_accum)
    table = tiles.grouped_tiles(gpu, method, needs)
    is_sorted = not (m.is_number and m <= min(_MOST_UNSORTED, table[-1].m))
    if is_sorted:
        inputs |= _sorted(experts, m, count)
        regimes = tiles.grouped_regimes(table, gpu, count, int(m) if m.is_number else None)
        least_rows = max(regime.most_rows or 0 for regime in regimes)  # Of the last regime.
        if regimes[-1].tile.tma and V.graph.sizevars.statically_known_leq(m, least_rows):
            regimes.pop()  # So that decoding launches no gather.
        # Each expert's last tile may be nearly empty.
        down = sympy.Min(m, CeilDiv(m, regimes[0].tile.m) + count)
        programs = down * math.ceil(n / min(regime.tile.n for regime in regimes))
        programs = sympy.Min(programs, regimes[-1].tile.residents * gpu.sms)
    else:
        inputs["EXPERTS"] = template.contiguous(experts)
        regimes = [tiles.Regime(next(tile for tile in table if tile.m >= m))]
        if m <= _MOST_ALONE and method is DECODE and products.suits_one_row(method, left, right, inputs):
            regimes = [tiles.Regime(tiles.one_row_tile(gpu, int(m) * n, k, right.packing))]
        programs = m * math.ceil(n / regimes[0].tile.n)
    settings = {
        "m": m,
        "n": n,
        "k": k,
        "x": left,
        "weight": right,
        "method": method,
        "fast_accum": fast_accum,
    }
    settings |= {"count": count, "stored_rows": stored_rows, "repeats": static(repeats), "regimes": regimes}
    settings |= {"is_sorted": is_sorted, "dtype": products.decoded_dtype(left, out_dtype)}
    # Indices past an edge are clamped, so no load needs a mask for its rows.
    settings |= {"is_ragged": lambda side, tile: False, "gate": None}
    tile = regimes[-1].tile
    settings["uses_tma"] = tile.tma
    if tile.tma:
        inputs["X_SORTED"] = _gathered(inputs, settings, least_rows)
    return template.run(
        "grouped",
        settings,
        inputs,
        layout,
        programs=programs,
        warps=tile.warps,
        stages=tile.stages,
        may_start_early=False,
    )


def sort_by_expert(experts: TensorBox, count: int, multiple: int) -> tuple[TensorBox, TensorBox]:
    device, m = experts.get_device_or_error(), sympy.sympify(experts.get_size()[0])
    count, multiple = map(V.graph.sizevars.guard_int, (count, multiple))
    if multiple % RUN:
        raise ValueError(f"sort_by_expert pads to a multiple of {RUN}; got {multiple}.")
    length = (FloorDiv(m + multiple - 1, multiple) + count) * multiple
    ends = template.allocate(ir.FixedLayout(device, torch.int32, [sympy.Integer(count)]))
    order = template.run(
        "grouped_order",
        {"m": m, "count": count, "multiple": multiple, "run": RUN},
        _sorted(experts, m, count),
        ir.FixedLayout(device, torch.int32, [length]),
        programs=FloorDiv(length, RUN),
        warps=4,
        also_writes={"ENDS": ends},
    )
    return order, ends


def grouped_sums(x: Operand, weight: Operand, ends: TensorBox, out_dtype: Any, fast_accum: Any) -> TensorBox:
    device, k = ends.get_device_or_error(), summed_length(x, weight)
    count, m, n = (V.graph.sizevars.guard_int(each.get_size()[0]) for each in (ends, x.data, weight.data))
    gpu = template.gpu(device)
    method, left, right = products.sides(gpu, x, weight, int(k) if k.is_number else k)
    tensors = products.pointers(x, weight, None) | {"ENDS": ends}
    inputs = {name: template.contiguous(tensor) for name, tensor in tensors.items()}
    tile = tiles.gemm_tiles(
        gpu, method, products.tile_needs(left, right, inputs, out_dtype, fast_accum=fast_accum)
    )[-1]
    settings = {
        "m": m,
        "n": n,
        "k": k,
        "count": count,
        "x": left,
        "weight": right,
        "method": method,
        "tile": tile,
    }
    settings |= {"fast_accum": fast_accum, "dtype": products.decoded_dtype(left, out_dtype), "gate": None}
    settings |= {"uses_tma": tile.tma, "is_ragged": lambda side, tile: m % tile.m or n % tile.n}
    layout = ir.FixedLayout(device, out_dtype, sympy.sympify([count, m, n]))
    programs = min(count * tile.count(m, n), tile.residents * gpu.sms)
    return template.run(
        "grouped_sums", settings, inputs, layout, programs=programs, warps=tile.warps, stages=tile.stages
    )


def _gathered(inputs: dict[str, Any], settings: dict[str, Any], least_rows: int) -> Any:
    """TMA cannot gather, and is worth a copy. A batch of up to `least_rows` needs none."""
    x, m = inputs["X"], settings["m"]
    copy = template.run(
        "grouped_gather",
        settings | {"least_rows": least_rows, "height": _GATHERED_AT_ONCE, "uses_tma": False},
        {name: inputs[name] for name in ("X", "COUNTS", "MEMBERS")},
        ir.FixedLayout(x.get_device(), x.get_dtype(), [m, sympy.Integer(settings["k"])]),
        programs=CeilDiv(m, _GATHERED_AT_ONCE),
        warps=4,
        may_start_early=False,
    )
    return template.contiguous(copy)


def _sorted(experts: TensorBox, m: sympy.Expr, count: int) -> dict[str, Any]:
    """How many rows each expert has, and which. One more entry is for the rows that have no expert."""
    node, known = V.graph.current_node, _sorts.setdefault(V.graph, {})
    key = by_name(node.target, node.args, node.kwargs)["experts"], count
    if key not in known:
        device, groups = experts.get_device_or_error(), sympy.Integer(count + 1)
        # With room for all rows under each expert, one pass suffices. Most of it is never touched.
        members = lowering.empty_strided([groups, m], None, dtype=torch.int32, device=device)
        chunk = (
            min(max(1 << (int(m) - 1).bit_length(), 32), _SORTED_AT_ONCE)
            if m.is_number
            else _SORTED_AT_ONCE // 2
        )
        counts = template.run(
            "grouped_sort",
            {"m": m, "count": count, "chunk": chunk},
            {"EXPERTS": template.contiguous(experts)},
            ir.FixedLayout(device, torch.int32, [groups]),
            programs=groups,
            warps=max(min(chunk // 256, 16), 1),
            also_writes={"MEMBERS": members},
        )
        known[key] = {"COUNTS": template.contiguous(counts), "MEMBERS": template.contiguous(members)}
    return known[key]
