"""A cost model: whether a recipe makes a group of linears faster. Times are in microseconds."""

from collections.abc import Sequence

from fx_quant.cards import Card
from fx_quant.formats import FORMATS
from fx_quant.recipes import Product
from fx_quant.spec import method_for

DEFAULT_TOKENS = 8192
# Tensor cores read rows of FP8 at full speed only if they start at a multiple of this many bytes.
_ALIGNMENT = 16

# Fitted on sm90; `python -m benchmarks sweep` checks them.
_GEMM_START = 3.0
_ROW_KERNEL_START = 2.0
_SMALLEST_GAIN = 1.05
# Of each method, over the 16-bit rate.
_RATES = {"fp8": 1.85, "tiled": 1.4, "mx": 1.85, "decode": 0.8}


def objection(
    card: Card, product: Product, tokens: int | None, width: int, outputs: Sequence[int], *, fused: bool
) -> str | None:
    """Why linears that share an input are better left alone, if they are."""
    if not needs_fp8_units(product) and tokens is None:
        return None  # Such a recipe is chosen for small batches, for memory or as a preview.
    if not card.has_fp8 and needs_fp8_units(product):
        return f"the target {card.name} has no FP8 units"
    if width % _ALIGNMENT:
        return f"FP8 would be slower: its {width} inputs are no multiple of {_ALIGNMENT}"
    tokens = tokens or DEFAULT_TOKENS
    gain = speed_up(card, product, tokens, width, outputs, fused=fused)
    if pays_off(gain):
        return None
    what = "FP8" if needs_fp8_units(product) else "the recipe"
    return f"{what} would be no faster ({gain:.2f}x predicted at {tokens} tokens on {card.name})"


def needs_fp8_units(product: Product) -> bool:
    return method_for(product.left, product.right) in ("fp8", "tiled")


def speed_up(
    card: Card, product: Product, tokens: int, width: int, outputs: Sequence[int], *, fused: bool
) -> float:
    """The 16-bit time over the product's, for linears that share an input.

    `fused` says that the input is quantized by a kernel that would run anyway.
    """
    plain = sum(_gemm(card, tokens, count, width, (2, 2), rate=1.0) for count in outputs)
    method = method_for(product.left, product.right)
    rate = _RATES["decode" if method == "mx" and not card.has_mx else method]
    sizes = [FORMATS[spec.format].bits / 8 if spec else 2 for spec in (product.left, product.right)]
    ours = _gemm(card, tokens, sum(outputs), width, sizes, rate=rate)
    if product.left and not fused:
        ours += _ROW_KERNEL_START + 3 * tokens * width / card.bandwidth
    if product.left and product.left.tile[0] != 1:  # Finding a scale that rows share takes a pass.
        ours += 2 * _ROW_KERNEL_START + 2 * tokens * width / card.bandwidth
    return plain / ours


def pays_off(gain: float) -> bool:
    return gain >= _SMALLEST_GAIN


def _gemm(card: Card, m: int, n: int, k: int, operand_bytes: Sequence[float], *, rate: float) -> float:
    arithmetic = 2 * m * n * k / (card.flops * rate)
    loads = (operand_bytes[0] * m + operand_bytes[1] * n) * k / card.bandwidth
    stores = 2 * m * n / card.bandwidth
    # Stores overlap the main loop only in part.
    return _GEMM_START + max(arithmetic + stores / 2, loads + stores)
