"""Open up the ops of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, which hide their linears."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from fx_quant import ops
from fx_quant._base.torch_api.operators import fused_encoder_layer, fused_multi_head_attention
from fx_quant.graph.builder import tracing_on
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import inline
from fx_quant.graph.nodes import value
from fx_quant.graph.weights import is_parameter

# How torch's fast path says that a mask is [batch, keys].
_PADDING_MASK = 1


def expand_attention(gm: GraphModule, ctx: PassContext) -> None:
    """Replace each opaque attention op by the ops that it stands for."""
    for target, reference in _REFERENCES.items():
        for call in gm.graph.find_nodes(op="call_function", target=target):
            if not any(getattr(value(source), "is_nested", False) for source in call.all_input_nodes):
                _expand(call, reference)


def _expand(call: Node, reference: Callable[..., Any]) -> None:
    # Each input is traced once, however often it is passed: `query is key` selects the packed projection.
    inputs = call.all_input_nodes

    def run(*values: Any) -> Any:
        args, kwargs = map_arg((call.args, call.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        return reference(*args, **kwargs)

    examples = [value(source) for source in inputs]
    result = value(call)[0] if isinstance(value(call), tuple) else value(call)
    # Autocast leaves no node, but shows in a result that is narrower than the weights.
    weights = [value(node) for node in inputs if is_parameter(node) or node.target is ops.dequantize]
    is_cast = any(weight.dtype != result.dtype for weight in weights)
    autocast = torch.autocast(result.device.type, result.dtype if is_cast else None, is_cast, False)
    with tracing_on(examples), torch.set_grad_enabled(result.requires_grad), autocast:
        body = make_fx(run, pre_dispatch=True)(*examples).graph
        _Annotator(torch.nn.Module(), graph=body).run(*examples)
    for node in body.nodes:
        node.meta["nn_module_stack"] = call.meta.get("nn_module_stack", {})
    inline(body, call, inputs)


class _Annotator(torch.fx.Interpreter):
    """Leaves example values as Dynamo would: with their aliases, and whether they need a gradient."""

    def run_node(self, n: Node) -> Any:
        n.meta = {"example_value": super().run_node(n)}
        return value(n)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`torch._native_multi_head_attention`, which only ever serves self-attention."""
    q, k, v = (
        F.linear(query, in_weight, in_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    )
    if mask is not None:
        # The fast path reads any mask as booleans, true where attention is barred.
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    weights = None
    if need_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
        mixed = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """`torch._transformer_encoder_layer_fwd`."""
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norm1, norm2, up, down = (rest[start : start + 2] for start in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *up)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), *down)

    for block, (weight, bias) in ((attend, norm1), (feed_forward, norm2)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


_REFERENCES: dict[Callable[..., Any], Callable[..., Any]] = {
    F.multi_head_attention_forward: F.multi_head_attention_forward,
    fused_multi_head_attention: _attention,
    fused_encoder_layer: _encoder_layer,
}
