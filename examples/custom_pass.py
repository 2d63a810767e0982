"""A custom pass that keeps attention's queries and keys out of FP8, whatever the model calls them.

Softmax exponentiates their errors, so they are the first layers to spare. A rule would need each model's
own names; a pass can follow the graph.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

import fx_quant
from fx_quant.passes import PassContext, quantize_linears


def spare_queries_and_keys(gm: GraphModule, ctx: PassContext) -> None:
    linears = {linear.node: linear for linear in ctx.linears(gm)}
    attentions = gm.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    pending: list[Node] = [node for attention in attentions for node in attention.all_input_nodes[:2]]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node in linears:
            ctx.leave_alone(linears[node], "it feeds attention's softmax")
        else:  # Look through reshapes and rotary embeddings.
            pending += set(node.all_input_nodes) - seen
            seen.update(node.all_input_nodes)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, 32)).transpose(1, 2) for layer in (self.a, self.b, self.c))
        return self.d(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def main() -> None:
    passes = fx_quant.default_passes()
    passes.insert(passes.index(quantize_linears), spare_queries_and_keys)
    backend = fx_quant.backend(fx_quant.Config(select="all"), passes=passes)
    with torch.no_grad():
        torch.compile(Attention(128), backend=backend)(torch.randn(2, 16, 128))
    print(backend.report())


if __name__ == "__main__":
    main()
