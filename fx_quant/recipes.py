"""Recipes: the precision of each of a linear's three products. Presets are functions that build one."""

from collections.abc import Callable
from dataclasses import dataclass

from fx_quant import checks
from fx_quant.spec import Spec

__all__ = ["Product", "Recipe", "fp8_rowwise"]


@dataclass(frozen=True)
class Product:
    """One matrix product. In the forward product, `left` is the input and `right` the weight."""

    left: Spec
    right: Spec
    fast_accum: bool = True

    def __post_init__(self) -> None:
        checks.instance("Product.left", self.left, Spec, "a Spec")
        checks.instance("Product.right", self.right, Spec, "a Spec")
        checks.flag("fast_accum", self.fast_accum)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The products of a linear. A backward product that is None runs in the model's own precision."""

    forward: Product
    dgrad: Product | None = None
    wgrad: Product | None = None

    def __post_init__(self) -> None:
        checks.instance("Recipe.forward", self.forward, Product, "a Product")
        for field in ("dgrad", "wgrad"):
            if getattr(self, field) is not None:
                raise ValueError(f"Recipe.{field} must be None: gradients are computed in high precision.")

    def __str__(self) -> str:
        for name, preset in PRESETS.items():
            if self == preset():
                return name
        left, right = self.forward.left.format, self.forward.right.format
        return f"{left} x {right}" + ("" if self.forward.fast_accum else ", exact accumulation")


def fp8_rowwise(*, fast_accum: bool = True) -> Recipe:
    """e4m3, with one scale per row of the input and one per output channel of the weight."""
    return Recipe(forward=Product(Spec("e4m3"), Spec("e4m3"), fast_accum))


PRESETS: dict[str, Callable[..., Recipe]] = {"fp8_rowwise": fp8_rowwise}
