"""QK-norm and a rotary embedding, as one op."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fx_quant.numerics import references
from fx_quant.ops.arguments import check_broadcast, check_shape, is_shape_only
from fx_quant.ops.gradients import refuse_gradient
from fx_quant.ops.table import define


@define(refuse_gradient("rotary"), inlines_input=True)
def rotary(
    parts: Sequence[Tensor],
    weights: Sequence[Tensor],
    eps: float,
    norm_width: int,
    cos: Tensor,
    sin: Tensor,
    out_dtype: torch.dtype,
) -> Tensor:
    """The parts, each [batch, tokens, heads, width], joined along their tokens, with each pair turned.

    Unless `norm_width` is 0, each run of that many channels first gets an RMSNorm, with its part's weight.
    """
    if not parts or any(part.dim() != 4 or part.shape[3] % 2 for part in parts):
        raise ValueError("rotary takes parts of shape [batch, tokens, heads, width], with an even width.")
    (batch, _, heads, width), tokens = parts[0].shape, sum(part.shape[1] for part in parts)
    if norm_width not in (0, width, heads * width) or len(weights) not in (0, len(parts) * bool(norm_width)):
        raise ValueError("A norm is over one head or over all, and has a weight for every part or for none.")
    for part in parts:
        check_shape("each part", part, (batch, part.shape[1], heads, width))
    for weight in weights:
        check_shape("each weight", weight, (norm_width,))
    for name, table in (("cos", cos), ("sin", sin)):
        check_broadcast(name, table, (batch, tokens, 1, width))
    if is_shape_only(parts[0]):
        return parts[0].new_empty((batch, tokens, heads, width), dtype=out_dtype)
    if norm_width:
        rows = (part.flatten(2).unflatten(2, (-1, norm_width)) for part in parts)
        pairs = itertools.zip_longest(rows, weights)
        parts = [references.norm(each, weight, None, eps, centred=False) for each, weight in pairs]
    x = torch.cat([part.float() for part in parts], 1).reshape(batch, tokens, heads, width)
    turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(3)
    return (x * cos.float() + turned * sin.float()).to(out_dtype).contiguous()
