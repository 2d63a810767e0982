"""Turn each selected linear into `quantize`, then `scaled_mm` with the bias inside."""

from torch.fx import GraphModule

from fx_quant.graph import Linear, PassContext


def quantize_linears(gm: GraphModule, ctx: PassContext) -> None:
    """Rewrite the linears that the config selects. Those with a common input share one `quantize`."""
    Linear.rewrite(gm, ctx.select(gm), ctx)
