"""Recipes: the precision of each of a linear's three products. Presets are functions that build one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

from fx_quant._base import checks
from fx_quant.numerics.formats import FORMATS
from fx_quant.numerics.methods import method_for
from fx_quant.numerics.spec import INSTRUCTION_DEPTH, NVFP4, Spec, is_integer


@dataclass(frozen=True)
class Product:
    """One matrix product. In the forward product, `left` is the input and `right` the weight.

    In dgrad they are the gradient and the weight, and in wgrad the gradient and the input. A `left` of None
    is not quantized. `fast_accum=True` leaves a whole FP8 sum in the tensor cores, which keep too few bits
    for a long one. By default they keep only as much of it as a bound on the error allows. `hadamard` rotates
    both operands along the summed axis before they are quantized, which spreads out their outliers.
    """

    left: Spec | None
    right: Spec
    fast_accum: bool | None = None
    hadamard: bool = False

    def __post_init__(self) -> None:
        checks.instance("Product.left", self.left, Spec | None, "a Spec or None")
        checks.instance("Product.right", self.right, Spec, "a Spec")
        checks.flag("Product.hadamard", self.hadamard)
        if self.left and FORMATS[self.left.format].has_zero_point:
            raise ValueError(f"{self.left.format} is for weights, so it cannot be Product.left.")
        if (self.left and self.left.rotation) != self.right.rotation:
            raise ValueError(f"Both operands need the same rotation, or it would not cancel; got {self}.")
        if self.fast_accum is not None:
            checks.flag("fast_accum", self.fast_accum)
        if offers_fast_accum(self.left, self.right):
            return
        if self.fast_accum:
            raise ValueError(
                f"fast_accum needs two FP8 operands, with fp32 scales in tiles that are a multiple of "
                f"{2 * INSTRUCTION_DEPTH} long. {self} is always summed in fp32 or int32."
            )
        object.__setattr__(self, "fast_accum", False)

    def __str__(self) -> str:
        return f"{self.left} by {self.right}" if self.left else f"{self.right}, weight only"

    def __reduce__(self) -> tuple[Any, ...]:
        return Product, (self.left, self.right, self.fast_accum, self.hadamard)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only pickles from releases whose default was `fast_accum=True` come here. They get today's."""
        vars(self).update(state, fast_accum=None if state["fast_accum"] else False)


def offers_fast_accum(left: Spec | None, right: Spec) -> bool:
    lengths = [spec.tile[1] or 0 for spec in (left, right) if spec]
    spans_instructions = math.gcd(*lengths, 2 * INSTRUCTION_DEPTH) > INSTRUCTION_DEPTH
    return spans_instructions and method_for(left, right).needs_fp8_units


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The products of a linear. A backward product that is None runs in the model's own precision."""

    forward: Product
    dgrad: Product | None = None
    wgrad: Product | None = None

    def __post_init__(self) -> None:
        checks.instance("Recipe.forward", self.forward, Product, "a Product")
        for field in ("dgrad", "wgrad"):
            product = getattr(self, field)
            checks.instance(f"Recipe.{field}", product, Product | None, "a Product or None")
            if product and product.left is None:
                raise ValueError(f"Recipe.{field} must quantize both operands, or be None.")
            if product and (is_integer(product.left) or is_integer(product.right)):
                raise ValueError(f"Recipe.{field} cannot be in an integer format. None keeps it in 16 bits.")
            if product and NVFP4 in (product.left, product.right):
                raise ValueError(f"Recipe.{field} cannot be in NVFP4. None keeps it in 16 bits.")
        if self.forward.hadamard or (self.dgrad and self.dgrad.hadamard):
            raise ValueError("hadamard is for Recipe.wgrad only.")

    def __str__(self) -> str:
        for name, preset in PRESETS.items():
            if self == preset():
                return name
        if self == ATTENTION_IN_8_BITS:
            return "8bit"
        if self.forward == Product(self.forward.left, self.forward.right):
            return str(self.forward)
        return f"{self.forward}, {'fast' if self.forward.fast_accum else 'exact'} accumulation"


class BackwardKnobs(TypedDict, total=False):
    """What the presets that quantize both operands also take."""

    use_gradient_sr: bool
    use_gradient_rht: bool
    high_precision_wgrad: bool
    fast_accum_backward: bool


def fp8_rowwise(
    *,
    tile_size: int | None = None,
    use_2d_block_weight_scaling: bool = False,
    fast_accum: bool | None = None,
    **knobs: Unpack[BackwardKnobs],
) -> Recipe:
    """e4m3, with one scale per row of the input and per output channel, or per `tile_size` of each."""
    weight = _weight("e4m3", tile_size, use_2d_block_weight_scaling)
    return _trainable(Product(Spec("e4m3", (1, tile_size)), weight, fast_accum), "e4m3", knobs)


def fp8_tensorwise(*, fast_accum: bool | None = None, **knobs: Unpack[BackwardKnobs]) -> Recipe:
    """e4m3, with one scale per tensor, and gradients in e5m2."""
    spec = Spec("e4m3", (None, None))
    return _trainable(Product(spec, spec, fast_accum), "e5m2", knobs)


def fp8_blockwise(
    *,
    tile_size: int = 128,
    use_2d_block_weight_scaling: bool = True,
    fast_accum: bool | None = None,
    **knobs: Unpack[BackwardKnobs],
) -> Recipe:
    """e4m3, with the input in tiles of 1 x 128 and the weight in blocks of 128 x 128."""
    weight = _weight("e4m3", tile_size, use_2d_block_weight_scaling, remainder="partial")
    x = Spec("e4m3", (1, tile_size), remainder="partial")
    return _trainable(Product(x, weight, fast_accum), "e4m3", knobs)


def mxfp8(
    *, tile_size: int = 32, use_2d_block_weight_scaling: bool = False, **knobs: Unpack[BackwardKnobs]
) -> Recipe:
    """e4m3, with a power of two for every 32 values."""
    return _trainable(_mx("e4m3", tile_size, use_2d_block_weight_scaling), "e4m3", knobs)


def mxfp4(
    *, tile_size: int = 32, use_2d_block_weight_scaling: bool = False, **knobs: Unpack[BackwardKnobs]
) -> Recipe:
    """e2m1, with a power of two for every 32 values."""
    return _trainable(_mx("e2m1", tile_size, use_2d_block_weight_scaling), "e2m1", knobs)


def fp8_weight_only(*, tile_size: int | None = None, use_2d_block_weight_scaling: bool = False) -> Recipe:
    """The weight in e4m3, with one scale per output channel. The input is not quantized."""
    return Recipe(forward=Product(None, _weight("e4m3", tile_size, use_2d_block_weight_scaling)))


def mxfp4_weight_only() -> Recipe:
    """The weight in e2m1, with a power of two for every 32 values, as gpt-oss's experts are."""
    return Recipe(forward=Product(None, _mx("e2m1", INSTRUCTION_DEPTH, square=False).right))


def nvfp4() -> Recipe:
    """The weight in e2m1, with an e4m3 scale for every 16 values and an fp32 one for each output channel."""
    return Recipe(forward=Product(None, NVFP4))


def nf4(*, tile_size: int = 64, use_2d_block_weight_scaling: bool = False) -> Recipe:
    """The weight in bitsandbytes' NF4, in blocks of 64. The input is not quantized."""
    return _code_book("nf4", tile_size, use_2d_block_weight_scaling)


def fp4(*, tile_size: int = 64, use_2d_block_weight_scaling: bool = False) -> Recipe:
    """The weight in bitsandbytes' FP4, in blocks of 64. The input is not quantized."""
    return _code_book("fp4", tile_size, use_2d_block_weight_scaling)


def int8(*, rotation: int | None = 16) -> Recipe:
    """INT8, with one scale per row and per output channel, after a Hadamard rotation in groups this long."""
    spec = Spec("int8", rotation=None if rotation == 0 else rotation)
    return Recipe(forward=Product(spec, spec))


def int4(*, tile_size: int = 128) -> Recipe:
    """The weight in 4-bit integers, in groups with a scale and a zero point. The input is not quantized."""
    if type(tile_size) is not int or tile_size < INSTRUCTION_DEPTH or tile_size % INSTRUCTION_DEPTH:
        raise ValueError(f"tile_size must be a multiple of {INSTRUCTION_DEPTH} for int4; got {tile_size!r}.")
    return Recipe(forward=Product(None, Spec("int4", (1, tile_size))))


def _trainable(forward: Product, gradient_format: str, knobs: BackwardKnobs) -> Recipe:
    """Each backward product is scaled as the forward one is, along its own summed axis."""
    for knob, setting in knobs.items():
        if knob not in BackwardKnobs.__annotations__:
            known = [*BackwardKnobs.__annotations__, "tile_size", "fast_accum", "use_2d_block_weight_scaling"]
            hint = checks.suggestion(knob, [each for each in known if each != knob])
            raise TypeError(f"This preset has no knob {knob!r}.{hint}")
        checks.flag(knob, setting)
    x, rotates = forward.left, knobs.get("use_gradient_rht", False)
    assert x is not None
    if rotates and knobs.get("high_precision_wgrad"):
        raise ValueError(
            "use_gradient_rht acts on a quantized wgrad, so it cannot go with high_precision_wgrad."
        )
    rounding = "stochastic" if knobs.get("use_gradient_sr") else "nearest"
    gradient = replace(x, format=gradient_format, rounding=rounding)
    # Within a tile, exact accumulation costs far more than it does over a whole row.
    fast_accum = knobs.get("fast_accum_backward", None if x.tile[1] else False)
    wgrad = None if knobs.get("high_precision_wgrad") else Product(gradient, x, fast_accum, rotates)
    return Recipe(forward=forward, dgrad=Product(gradient, forward.right, fast_accum), wgrad=wgrad)


def _mx(format: str, tile_size: int, square: bool) -> Product:
    if type(tile_size) is not int or tile_size % INSTRUCTION_DEPTH:
        raise ValueError(f"tile_size must be a multiple of {INSTRUCTION_DEPTH} for MX; got {tile_size!r}.")
    weight = _weight(format, tile_size, square, scale="e8m0", remainder="partial")
    return Product(Spec(format, (1, tile_size), "e8m0", "partial"), weight)


def _code_book(format: str, tile_size: int, square: bool) -> Recipe:
    if type(tile_size) is not int or not 32 <= tile_size <= 4096:
        raise ValueError(f"tile_size must be from 32 to 4096 for {format}; got {tile_size!r}.")
    return Recipe(forward=Product(None, _weight(format, tile_size, square)))


def _weight(format: str, tile_size: int | None, square: bool, **fields: Any) -> Spec:
    checks.flag("use_2d_block_weight_scaling", square)
    if tile_size is not None:
        checks.positive("tile_size", tile_size)
    if square and tile_size is None:
        raise ValueError("use_2d_block_weight_scaling needs a tile_size, the side of its blocks.")
    return Spec(format, (tile_size if square else 1, tile_size), **fields)


# What the report gives as the recipe of an attention in 8 bits. It describes only the product of Q and K.
ATTENTION_IN_8_BITS = Recipe(forward=Product(Spec("int8"), Spec("int8", (128, None), remainder="partial")))

_ALL = (fp8_rowwise, fp8_tensorwise, fp8_blockwise, mxfp8, mxfp4, fp8_weight_only, nf4, fp4, int8, int4)
PRESETS: dict[str, Callable[..., Recipe]] = {
    each.__name__: each for each in (*_ALL, nvfp4, mxfp4_weight_only)
}
