"""Turn each selected linear into `quantize`, then `scaled_mm` with the bias inside."""

from torch.fx import GraphModule

from fx_quant.graph import Linear, PassContext
from fx_quant.graph.layers import Convolution, selection


def quantize_linears(gm: GraphModule, ctx: PassContext) -> None:
    """Rewrite the linears that the config selects. Those with a common input share one `quantize`."""
    if convolutions := selection.select(ctx.find(gm, Convolution), ctx):
        Convolution.rewrite(gm, convolutions, ctx)
    Linear.rewrite(gm, ctx.select(gm), ctx)
