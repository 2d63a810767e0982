"""The lowering of `rotary`: one program for each token."""

from collections.abc import Sequence

import sympy
import torch

from fx_quant._base.torch_api.inductor import TensorBox, V, ir, lowering
from fx_quant.lowering import inlining, template

_CHANNELS_PER_WARP = 512  # Measured on sm90.


def rotary(
    parts: Sequence[TensorBox],
    weights: Sequence[TensorBox],
    eps: float,
    norm_width: int,
    cos: TensorBox,
    sin: TensorBox,
    out_dtype: torch.dtype,
) -> TensorBox:
    batch, lengths = parts[0].get_size()[0], [part.get_size()[1] for part in parts]
    heads, width = map(V.graph.sizevars.guard_int, parts[0].get_size()[2:])
    tokens, device = sum(lengths), parts[0].get_device_or_error()
    layout = ir.FixedLayout(device, out_dtype, sympy.sympify([batch, tokens, heads, width]))
    if batch * tokens == 0:
        return template.allocate(layout)
    rows = [lowering.view(part, [batch, part.get_size()[1], heads * width]) for part in parts]
    tables = [lowering.expand(table, [batch, tokens, 1, width]) for table in (cos, sin)]
    kept = [index for index, length in enumerate(lengths) if length != 0]
    operands = {
        "parts": [inlining.Input(rows[index]) for index in kept],
        "weights": [inlining.Input(weights[index]) for index in kept if weights],
        "tables": [inlining.Input(table) for table in tables],
    }
    tile = [1 << (size - 1).bit_length() for size in (heads, width)]
    settings = {"tokens": tokens, "heads": heads, "width": width, "tile": tile, "eps": float(eps)}
    settings |= {"norm_width": V.graph.sizevars.guard_int(norm_width), "column_rank": 2, **operands}
    inputs = inlining.buffers_of(each for group in operands.values() for each in group)
    warps = min(max(tile[0] * tile[1] // _CHANNELS_PER_WARP, 1), 16)
    return template.run("rotary", settings, inputs, layout, programs=batch * tokens, warps=warps)
