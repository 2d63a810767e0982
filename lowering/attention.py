"""The lowerings of `attention`, of its passes in training, and of attention on a cache."""

import math
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api.inductor import FloorDiv, TensorBox, V, ir, lowering
from fx_quant.lowering import inlining, template
from fx_quant.lowering.operands import ceil_div
from fx_quant.ops.cached_attention import LONGEST_CHUNK, MOST_SHARES, MOST_SPLITS

# With so few queries, a program takes the rows of all the heads that share keys, and the keys are split.
_MOST_DECODED_QUERIES, _MOST_DECODED_ROWS = 32, 64
_DECODED_ROWS = 32  # In a program, if only the call knows how many there are.
_OPERANDS = "query", "key", "value", "result", "grad"


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    keys: int
    warps: int
    stages: int


def tile_for(gpu: Gpu, width: int, decoded_rows: int | None, *, is_additive: bool) -> AttentionTile:
    """Measured on sm90. `width` is that of a head, padded to a power of two."""
    is_tight = gpu.shared_memory < 227 * 1024
    if decoded_rows is not None:
        return AttentionTile(_padded(decoded_rows), 32 if width > 128 else 64, 4, 2 if is_tight else 3)
    if width > 128 or is_tight:
        return AttentionTile(64, 32 if width > 64 else 64, 8 if width > 128 else 4, 2)
    if width > 64:
        return AttentionTile(128, 64, 8, 3)
    return AttentionTile(64 if is_additive else 128, 64, 4, 3)  # An additive mask's tile takes registers too.


def backward_tiles(gpu: Gpu, width: int) -> tuple[AttentionTile, AttentionTile]:
    """For the queries' gradients, and for those of the keys and values. Measured on sm90."""
    if width > 128 or gpu.shared_memory < 227 * 1024:
        short, warps = (32, 4) if width <= 128 else (16, 8)
        return AttentionTile(64, short, warps, 2), AttentionTile(short, 64, warps, 2)
    if width > 64:
        return AttentionTile(128, 64, 8, 3), AttentionTile(32, 128, 8, 3)
    return AttentionTile(64, 64, 4, 3), AttentionTile(128, 64, 4, 2)


class _Attention:
    """What the kernels of one call share."""

    def __init__(
        self, scale: float, is_causal: bool, cap: float, *, inlines_query: bool = False, **given: Any
    ) -> None:
        query = given["query"]
        inlined = [inlining.Input(given.pop("query"), inlining.CONCATENATION)] if inlines_query else []
        self.inputs = {
            name.upper(): realized(tensor, is_operand=name in _OPERANDS)
            for name, tensor in given.items()
            if tensor is not None
        }
        key, value = self.inputs["KEY"], self.inputs["VALUE"]
        self.device, self.dtype = query.get_device_or_error(), query.get_dtype()
        self.gpu, self.keys = template.gpu(self.device), key.get_size()[2]
        self.batch, heads, self.queries, width = query.get_size()
        self.heads, self.kv_heads, self.width, self.value_width = map(
            V.graph.sizevars.guard_int, (heads, key.get_size()[1], width, value.get_size()[3])
        )
        self.group, self.widest = self.heads // self.kv_heads, _padded(max(self.width, self.value_width))
        self.is_additive = "MASK" in self.inputs and self.inputs["MASK"].get_dtype() != torch.bool
        self.settings = {
            name: getattr(self, name) for name in ("queries", "keys", "heads", "group", "is_additive")
        }
        self.settings |= {
            "strides": {name: strides_of(tensor) for name, tensor in self.inputs.items()},
            "widths": dict.fromkeys(["QUERY", "KEY", "CENTRE"], self.width)
            | dict.fromkeys(["VALUE", "RESULT", "GRAD"], self.value_width),
            "query_scale": float(scale),
            "scale": float(cap or scale) * math.log2(math.e),
            "before_cap": cap and 2 * math.log2(math.e) * float(scale) / float(cap),
            "is_causal": is_causal,
            "decodes": False,
            "page_size": 0,
            "window": 0,
            "most_splits": MOST_SPLITS,
            "inlined": inlined,
            "column_rank": 2,
            "dtype": self.dtype,
        }
        self.inputs |= inlining.buffers_of(inlined)
        self.settings["padded"] = {name: _padded(each) for name, each in self.settings["widths"].items()}
        self.has_codes = "KEY_SCALE" in self.inputs
        if self.has_codes:
            self._read_codes_in_pairs(needs_centre=bool(cap) or "SINKS" in self.inputs)

    def _read_codes_in_pairs(self, *, needs_centre: bool) -> None:
        if self.width % 2 or self.value_width % 2:
            raise ValueError("An 8-bit cache needs heads of even width.")
        widths, strides = self.settings["widths"], self.settings["strides"]
        for name in ("KEY", "VALUE"):
            widths[name], strides[name] = widths[name] // 2, [FloorDiv(each, 2) for each in strides[name][:3]]
        keys, values = _padded(widths["KEY"]), _padded(widths["VALUE"])
        self.settings["padded"] = {"KEY": keys, "VALUE": values, "RESULT": 2 * values}
        self.settings["padded"] |= dict.fromkeys(["QUERY", "CENTRE"], 2 * keys)
        self.settings |= {"bfloat16": torch.bfloat16, "needs_centre": needs_centre}

    def layout(self, *sizes: Any, dtype: torch.dtype | None = None) -> ir.FixedLayout:
        return ir.FixedLayout(self.device, dtype or self.dtype, sympy.sympify(list(sizes)))

    def run(self, name: str, tile: AttentionTile, layout: ir.FixedLayout, **launch: Any) -> TensorBox:
        """By default, a program takes a tile of one head's queries."""
        launch.setdefault("programs", self.batch * self.heads * ceil_div(self.queries, tile.rows))
        settings = self.settings | {"tile": tile}
        return template.run(
            name, settings, self.inputs, layout, warps=tile.warps, stages=tile.stages, **launch
        )

    def prefill(self, **also_writes: TensorBox) -> TensorBox:
        tile = tile_for(self.gpu, self.widest, None, is_additive=self.is_additive)
        layout = self.layout(self.batch, self.queries, self.heads, self.value_width)
        return self.run("attention", tile, layout, also_writes=also_writes)

    def _decoding_tile(self, rows: int, **for_codes: int) -> AttentionTile:
        tile = tile_for(self.gpu, self.widest, rows, is_additive=self.is_additive)
        # Codes take arithmetic between the loads, which small programs hide better than large ones.
        return replace(tile, **for_codes) if self.has_codes and tile.rows * self.widest <= 2048 else tile

    def decode(self) -> TensorBox:
        shared = self.queries * self.group
        most_rows = min(int(shared), _MOST_DECODED_ROWS) if shared.is_number else _DECODED_ROWS
        has_an_sm_each = V.graph.sizevars.statically_known_leq(
            self.batch * self.kv_heads * MOST_SPLITS, self.gpu.sms
        )
        tile = self._decoding_tile(most_rows, warps=4 if has_an_sm_each else 2)
        row_tiles, rows = ceil_div(shared, tile.rows), self.batch * self.queries * self.heads
        per_sm = 8 if self.has_codes else 2
        splits = sympy.Min(FloorDiv(per_sm * self.gpu.sms - 1, self.batch * self.kv_heads) + 1, MOST_SPLITS)
        self.settings |= {"decodes": True, "splits": splits, "row_tiles": row_tiles}
        sinks = {"SINKS": self.inputs.pop("SINKS")} if "SINKS" in self.inputs else {}
        totals = template.allocate(self.layout(rows, splits, 2, dtype=torch.float32))
        parts = self.run(
            "attention",
            tile,
            self.layout(rows, splits, self.value_width, dtype=torch.float32),
            programs=self.batch * self.kv_heads * splits * row_tiles,
            also_writes={"TOTALS": totals},
        )
        inputs = {"PARTS": template.contiguous(parts), "TOTALS": template.contiguous(totals)} | sinks
        layout = self.layout(self.batch, self.queries, self.heads, self.value_width)
        return template.run("attention_join", self.settings, inputs, layout, programs=rows, warps=4)

    def in_pages(self, singles: TensorBox, chunks: TensorBox, window: int) -> TensorBox:
        """One kernel takes the chunks of prompts, and one the single tokens, whose shares a third joins."""
        static = V.graph.sizevars.guard_int
        self.settings |= {"page_size": static(self.keys), "window": static(window)}
        layout = self.layout(1, self.queries, self.heads, self.value_width)
        result = self._run_each(chunks, None, layout)
        self.settings["decodes"], rows = True, MOST_SHARES * self.heads
        totals = template.allocate(self.layout(rows, 2, dtype=torch.float32))
        layout = self.layout(rows, self.value_width, dtype=torch.float32)
        parts = self._run_each(singles, self.group, layout, also_writes={"TOTALS": totals, "OUT": result})
        inputs = {"PARTS": template.contiguous(parts), "TOTALS": template.contiguous(totals)}
        inputs |= {name: self.inputs[name] for name in ("RUNS", "SINKS") if name in self.inputs}
        launch = {"programs": sympy.Min(singles.get_size()[0], MOST_SHARES) * self.heads, "warps": 4}
        template.run(
            "attention_join", self.settings, inputs, self.layout(1), also_writes={"OUT": result}, **launch
        )
        return result

    def _run_each(
        self, runs: TensorBox, rows: int | None, layout: ir.FixedLayout, **launch: Any
    ) -> TensorBox:
        tile = tile_for(self.gpu, self.widest, None, is_additive=False)
        if rows:  # With the most programs, one warp each is faster still.
            tile = self._decoding_tile(min(rows, _MOST_DECODED_ROWS), keys=32, warps=1)
        if self.has_codes or not rows:
            # A tile's page is loaded before its keys, so as many tiles in flight take more stages.
            tile = replace(tile, stages=2 * tile.stages - 1)
        self.inputs["RUNS"] = template.contiguous(runs)
        self.settings["row_tiles"] = row_tiles = ceil_div(rows or LONGEST_CHUNK * self.group, tile.rows)
        return self.run(
            "attention", tile, layout, programs=runs.get_size()[0] * self.kv_heads * row_tiles, **launch
        )


def paged_attention(singles: TensorBox, chunks: TensorBox, window: int, **given: Any) -> TensorBox:
    given |= {name: template.contiguous(given[name]) for name in ("starts", "pages")}
    return _Attention(is_causal=False, **given).in_pages(singles, chunks, window)


def attention(**given: Any) -> TensorBox:
    decodes = V.graph.sizevars.statically_known_leq(given["query"].get_size()[2], _MOST_DECODED_QUERIES)
    # Inductor turns the query in the launch that writes a 16-bit cache, but not in one that finds scales.
    call = _Attention(inlines_query=decodes and "key_scale" in given, **given)
    return call.decode() if decodes else call.prefill()


def attention_forward(**given: Any) -> tuple[TensorBox, TensorBox]:
    call = _Attention(**given)
    totals = template.allocate(call.layout(call.batch, call.heads, call.queries, 2, dtype=torch.float32))
    return call.prefill(TOTALS=totals), totals


def attention_backward(grad: TensorBox, result: TensorBox, **given: Any) -> tuple[TensorBox, ...]:
    """Each gradient is summed by the one program that stores it, so a result never varies between runs."""
    grad, result = (lowering.permute(each, [0, 2, 1, 3]) for each in (grad, result))
    call = _Attention(grad=grad, result=result, **given)
    batch, (for_queries, for_keys) = call.batch, backward_tiles(call.gpu, call.widest)
    by_row = call.layout(batch, call.heads, call.queries, dtype=torch.float32)
    found = {name: template.allocate(by_row) for name in ("MEANS", "LOGS", "D_SINKS")}
    layout = call.layout(batch, call.queries, call.heads, call.width)
    d_query = call.run("attention_queries_gradient", for_queries, layout, also_writes=found)
    call.inputs |= {name: template.contiguous(found[name]) for name in ("MEANS", "LOGS")}
    d_value = template.allocate(call.layout(batch, call.keys, call.kv_heads, call.value_width))
    d_key = call.run(
        "attention_keys_gradient",
        for_keys,
        call.layout(batch, call.keys, call.kv_heads, call.width),
        programs=batch * call.kv_heads * ceil_div(call.keys, for_keys.keys),
        also_writes={"D_VALUE": d_value},
    )
    return d_query, d_key, d_value, found["D_SINKS"]


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


def realized(tensor: TensorBox, *, is_operand: bool) -> Any:
    """In memory, in whatever layout it has, but that an operand's rows must be contiguous."""
    stored: Any = ir.ExternKernel.realize_input(tensor)
    if ir.is_storage_and_layout(stored):
        ir.as_storage_and_layout(stored, freeze=True)
    return template.contiguous(tensor) if is_operand and stored.get_stride()[-1] != 1 else stored


def strides_of(tensor: Any) -> list[Any]:
    """An axis of length 1 is broadcast."""
    return [
        0 if size == 1 else stride
        for size, stride in zip(tensor.get_size(), tensor.get_stride(), strict=True)
    ]
