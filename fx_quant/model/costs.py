"""A cost model: whether a recipe makes a group of linears faster. Times are in microseconds."""

from collections.abc import Sequence

from fx_quant._base.gpus import Gpu
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.methods import DECODE, method_for
from fx_quant.recipes import Product

DEFAULT_TOKENS = 8192
# Tensor cores read rows of FP8 at full speed only if they start at a multiple of this many bytes.
_ALIGNMENT = 16

# Fitted on sm90; `python -m benchmarks sweep` checks them.
_GEMM_START = 3.0
_ROW_KERNEL_START = 2.0
_SMALLEST_GAIN = 1.05
# For attention in 8 bits: its rate over that in 16, and the widest head that gains nothing.
_ATTENTION_RATE, _NARROW_HEAD = 1.3, 64


def why_no_gain(
    gpu: Gpu,
    product: Product,
    tokens: int | None,
    width: int,
    outputs: Sequence[int],
    *,
    fused: bool,
    moved: int = 0,
) -> str | None:
    """The reason not to quantize these linears, which share an input, or None if there is none.

    `fused` says that the input is quantized by a kernel that would run anyway. `moved` counts the values of
    each token that must be copied into another layout.
    """
    method = method_for(product.left, product.right)
    if not method.is_for_speed and tokens is None:
        return None  # Such a recipe is chosen for small batches, for memory or as a preview.
    if not gpu.has_fp8 and method.needs_fp8_units:
        return f"the target {gpu.name} has no FP8 units; the recipe int8 needs none"
    what = "FP8" if method.needs_fp8_units else "the recipe"
    if width % _ALIGNMENT:
        return f"{what} would be slower: its {width} inputs are not a multiple of {_ALIGNMENT}"
    tokens, rate = tokens or DEFAULT_TOKENS, DECODE.rate if method.decodes_on(gpu) else method.rate
    sizes = [FORMATS[spec.format].bits / 8 if spec else 2 for spec in (product.left, product.right)]
    ours = _gemm(gpu, tokens, sum(outputs), width, sizes, rate=rate)
    ours += 2 * _ROW_KERNEL_START + 4 * tokens * moved / gpu.bandwidth if moved else 0
    if product.left and not fused:
        ours += _ROW_KERNEL_START + 3 * tokens * width / gpu.bandwidth
    if product.left and product.left.tile[0] != 1:  # A scale shared by several rows needs an extra read.
        ours += 2 * _ROW_KERNEL_START + 2 * tokens * width / gpu.bandwidth
    gain = sum(_gemm(gpu, tokens, count, width, (2, 2), rate=1.0) for count in outputs) / ours
    if gain >= _SMALLEST_GAIN:
        return None
    return f"{what} would be no faster ({gain:.2f}x predicted at {tokens} tokens on {gpu.name})"


def why_attention_gains_nothing(
    gpu: Gpu, heads: int, kv_heads: int, queries: int, keys: int, width: int, *, is_causal: bool
) -> str | None:
    """The reason to keep an attention exact, or None."""
    if not gpu.has_fp8:
        return f"the target {gpu.name} has no FP8 units"
    padded = 1 << (width - 1).bit_length()
    if padded <= _NARROW_HEAD:
        return f"8 bits would be no faster: with heads {width} wide, the softmax takes the time"
    plain = _GEMM_START + (2 if is_causal else 4) * heads * queries * keys * width / gpu.flops
    # Queries are read once in 16 bits, keys and values twice, and all are written in 8.
    moved = (3 * heads * queries + 10 * kv_heads * keys) * width
    # Fitted to whole models, in which this work takes half as long again as its bytes would.
    quantizing = 3 * _ROW_KERNEL_START + 1.5 * moved / gpu.bandwidth
    gain = plain / (plain * padded / width / _ATTENTION_RATE + quantizing)
    return (
        None if gain >= _SMALLEST_GAIN else f"8 bits would be no faster ({gain:.2f}x predicted on {gpu.name})"
    )


def _gemm(gpu: Gpu, m: int, n: int, k: int, operand_bytes: Sequence[float], *, rate: float) -> float:
    arithmetic = 2 * m * n * k / (gpu.flops * rate)
    loads = (operand_bytes[0] * m + operand_bytes[1] * n) * k / gpu.bandwidth
    stores = 2 * m * n / gpu.bandwidth
    # Stores overlap the main loop only in part.
    return _GEMM_START + max(arithmetic + stores / 2, loads + stores)
