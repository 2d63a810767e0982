"""A fusion from outside the package: an FP8 linear and the ReLU after it, as one op with its own kernel.

docs/fusions.md walks through this file.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

import fx_quant
from fx_quant.graph import Builder, PassContext, Quantizer, match_activation, replace, value
from fx_quant.lowering import Kernel
from fx_quant.passes import quantize_linears

BLOCK = 64


def reference(
    x_data: Tensor,
    x_scale: Tensor,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    product = fx_quant.ops.scaled_mm(x_data, x_scale, weight_data, weight_scale, bias, torch.float32)
    return product.relu().to(dtype)


def lower(kernel: Kernel, dtype: torch.dtype, **operands: Any) -> Any:
    *leading, _ = operands["x_data"].shape
    n, k = map(kernel.static, operands["weight_data"].shape)
    m = operands["x_scale"].get_numel()
    return kernel.launch(
        inputs={name.upper(): tensor for name, tensor in operands.items()},
        outputs={"OUT": ([*leading, n], dtype)},
        programs=kernel.ceil_div(m, BLOCK) * kernel.ceil_div(n, BLOCK),
        settings={"m": m, "n": n, "k": k, "block": BLOCK},
    )


gemm_relu = fx_quant.ops.register(
    "example::gemm_relu",
    reference,
    lowering=lower,
    template=Path(__file__).with_name("gemm_relu.py.jinja"),
)


def fuse_relus(gm: GraphModule, ctx: PassContext) -> None:
    quantizer = Quantizer(gm, ctx)
    for linear, recipe in ctx.select(gm):
        if recipe != fx_quant.recipes.fp8_rowwise() or linear.needs_gradient or len(linear.node.users) != 1:
            continue  # `quantize_linears` takes these.
        (user,) = linear.node.users
        activation = match_activation(user)
        if activation and activation.kind == "relu" and activation.multiplier is None:
            operands = quantizer.operands(linear, recipe)
            fused = Builder(linear.node).call(gemm_relu, **operands, dtype=value(user).dtype)
            ctx.rewrite(linear, fused, recipe)
            replace(user, fused)


def passes() -> list[Any]:
    found = fx_quant.default_passes()
    found.insert(found.index(quantize_linears), fuse_relus)
    return found


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)).to(device)
    backend = fx_quant.backend(fx_quant.Config(select="all"), passes=passes())
    with torch.no_grad():
        torch.compile(model, backend=backend)(torch.randn(100, 256, device=device))
    print(backend.report())


if __name__ == "__main__":
    main()
