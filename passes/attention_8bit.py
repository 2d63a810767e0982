"""Turn each selected attention into `quantize_for_attention`, then `attention_8bit`."""

from torch.fx import GraphModule

from fx_quant.graph import PassContext, sdpa
from fx_quant.graph.layers import attention


def quantize_attention(gm: GraphModule, ctx: PassContext) -> None:
    """Under ``Config(attention="8bit")``, rewrite the attentions that the config selects."""
    if selected := attention.select(gm, ctx):
        replacer = sdpa.Replacer(gm)
        for each in selected:
            each.record(ctx)
            each.rewrite(replacer)
