"""The gradient of `scaled_mm`: a linear's two backward products, in the precision of its recipe."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fx_quant.numerics import quantization
from fx_quant.numerics.spec import INSTRUCTION_DEPTH, Spec, fit
from fx_quant.ops.arguments import encoding_of, stored_as
from fx_quant.ops.encoding import dequantize, quantize, quantize_both, quantize_transposed
from fx_quant.ops.gradients import Gradient, Gradients
from fx_quant.recipes import Product, Recipe, offers_fast_accum, tables

Stored = tuple[Tensor, Tensor]

# The end of the schema of `scaled_mm`, which only its gradient reads.
FOR_GRADIENTS = (
    'Tensor? x=None, Tensor? weight=None, str backward="{}", Tensor? transposed_data=None, '
    "Tensor? transposed_scale=None, SymInt rotation=0, Tensor? balance=None"
)
# How `quantize_transposed` lays out a weight.
UNPADDED = {"multiple": 1, "per_sequence": False, "hadamard": False}


@dataclass(frozen=True)
class Backward:
    """The products, with their tiles fitted to one layer. As text, it is an argument of `scaled_mm`."""

    dgrad: Product | None = None
    wgrad: Product | None = None

    @classmethod
    def fitted(
        cls, recipe: Recipe, outputs: int, width: int, sequence: int | None
    ) -> tuple["Backward", list[str]]:
        """`sequence` is the length of the input's last leading axis, if that is static."""
        notes: list[str] = []

        def fitting(spec: Any, rows: int | None, length: int | None) -> Spec:
            spec, found = fit(spec, rows, length)
            notes.extend(found)
            return spec

        dgrad, wgrad = recipe.dgrad, recipe.wgrad
        if dgrad is not None:
            dgrad = _with(dgrad, fitting(dgrad.left, None, outputs), fitting(dgrad.right, width, outputs))
        if wgrad is not None:
            pairs = (wgrad.left, outputs), (wgrad.right, width)
            specs = [_within(spec, fitting(spec, rows, sequence), sequence) for spec, rows in pairs]
            wgrad = _with(wgrad, *specs)
        return cls(dgrad, wgrad), notes

    def __str__(self) -> str:
        return json.dumps(tables.describe(self))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Backward":
        return Backward(**{key: tables.product(table) for key, table in json.loads(text).items()})

    def transposed_input(self, x: Tensor) -> Stored:
        assert self.wgrad is not None
        return quantize_transposed(x, **self.layout(), **encoding_for(self.wgrad.right, x))

    def transposed_weight(self, weight: Tensor) -> Stored:
        assert self.dgrad is not None
        return quantize_transposed(weight, **UNPADDED, **encoding_for(self.dgrad.right, weight))

    def products(self, grad: Tensor, weight: Stored | None, x: Stored | None) -> list[Tensor | None]:
        """dX if given the weight's transpose, and dW if given the input's. `grad` is read once for both."""
        dgrad, wgrad = weight and self.dgrad, x and self.wgrad
        rows, columns = None, None
        if dgrad and wgrad:
            encodings = encoding_for(wgrad.left, grad, "transposed_") | encoding_for(dgrad.left, grad)
            both = quantize_both(grad, **self.layout(), **encodings)
            columns, rows = both[:2], both[2:]
        elif dgrad:
            rows = quantize(grad, **encoding_for(dgrad.left, grad))
        elif wgrad:
            columns = quantize_transposed(grad, **self.layout(), **encoding_for(wgrad.left, grad))
        return [_multiply(*each, grad.dtype) for each in ((dgrad, rows, weight), (wgrad, columns, x))]

    def layout(self) -> dict[str, Any]:
        """How the summed axis is padded: so that rows are aligned, and no tile spans two sequences."""
        assert self.wgrad is not None and self.wgrad.left is not None
        lengths = [length for spec in (self.wgrad.left, self.wgrad.right) if (length := spec.tile[1])]
        multiple = math.lcm(INSTRUCTION_DEPTH, *lengths)
        return {"multiple": multiple, "per_sequence": bool(lengths), "hadamard": self.wgrad.hadamard}


def _within(asked: Any, fitted: Spec, sequence: int | None) -> Spec:
    """A tile that has become the whole axis is one padded sequence."""
    across, along = fitted.tile
    if sequence and asked.tile[1] and (along is None or along > sequence):
        along = -(-sequence // INSTRUCTION_DEPTH) * INSTRUCTION_DEPTH
    return replace(fitted, tile=(across, along))


def _with(product: Product, left: Spec, right: Spec) -> Product:
    # A shortened tile may leave nothing to accumulate.
    fast_accum = product.fast_accum if offers_fast_accum(left, right) else False
    return replace(product, left=left, right=right, fast_accum=fast_accum)


def _multiply(product: Any, left: Any, right: Any, dtype: torch.dtype) -> Tensor | None:
    if product is None:
        return None
    return torch.ops.fx_quant.scaled_mm(*left, *right, None, dtype, product.fast_accum, **formats_of(product))


def formats_of(product: Product) -> dict[str, Any]:
    return stored_as(product.left, "x_") | stored_as(product.right, "weight_")


def encoding_for(spec: Spec | None, tensor: Tensor, prefix: str = "") -> dict[str, Any]:
    return encoding_of(spec, functools.partial(quantization.new_seed, tensor.device), prefix)


def weight_stored_as(x: Tensor, operands: dict[str, Any]) -> dict[str, Any]:
    """What `dequantize` needs to know of a product's weight."""
    stored = {"format": operands["weight_format"], "tile": operands["weight_tile"]}
    return stored | {"width": x.shape[-1], "rotation": operands["rotation"]}


def _forward(
    ctx: Any,
    run: Callable[..., Tensor],
    *,
    x: Any,
    weight: Tensor | None,
    backward: str,
    transposed_data: Tensor | None,
    transposed_scale: Tensor | None,
    **operands: Any,
) -> Tensor:
    if x is None and weight is not None:
        raise ValueError("scaled_mm needs x as well as weight to compute gradients.")
    is_weight_only = operands["x_scale"] is None
    stored = {"weight_data", "weight_scale"} | (
        set() if is_weight_only and x is not None else {"x_data", "x_scale"}
    )
    if ctx.needs & stored:
        raise ValueError("No gradient flows along FP8 data or scales: pass x and weight to scaled_mm.")
    ctx.products = products = Backward() if x is None or _is_empty(x) else Backward.parse(backward)
    ctx.weight_stored_as = None

    # Each is a 16-bit tensor and None, or quantized data and scales.
    kept_x: tuple[Any, ...] = None, None
    kept_weight, needs_x = kept_x, "x" in ctx.needs
    if "weight" in ctx.needs:
        kept_x = products.transposed_input(x) if products.wgrad else (x, None)
    if needs_x and products.dgrad and weight is not None:
        if transposed_data is None or transposed_scale is None:
            raise ValueError("scaled_mm needs the weight's quantized transpose for a quantized dgrad.")
        kept_weight = transposed_data, transposed_scale
    elif needs_x and (is_weight_only or weight is None):  # A compressed weight has only its stored form.
        kept_weight = operands["weight_data"], operands["weight_scale"]
        ctx.weight_stored_as = weight_stored_as(x, operands)
    elif needs_x:
        kept_weight = weight, None
    ctx.save_for_backward(*kept_x, *kept_weight, operands["balance"] if ctx.weight_stored_as else None)
    return run(**operands)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    x, x_scale, weight, weight_scale, balance = ctx.saved_tensors
    if torch.is_grad_enabled() and (x_scale is not None or weight_scale is not None):
        raise RuntimeError("fx_quant does not support double backward through a quantized linear.")
    if ctx.weight_stored_as:
        weight = dequantize(weight, weight_scale, dtype=grad.dtype, balance=balance, **ctx.weight_stored_as)
        weight, weight_scale = (
            ctx.products.transposed_weight(weight) if ctx.products.dgrad else (weight, None)
        )
    d_x, d_weight = ctx.products.products(
        grad,
        None if weight_scale is None else (weight, weight_scale),
        None if x_scale is None else (x, x_scale),
    )
    rows = grad.reshape(-1, grad.shape[-1])
    with torch.autocast(grad.device.type, enabled=False):
        if d_x is None and weight is not None:
            d_x = grad @ weight.to(grad.dtype)
        if d_weight is None and x is not None:
            d_weight = rows.T @ x.reshape(-1, x.shape[-1]).to(grad.dtype)
        d_bias = rows.sum(0) if "bias" in ctx.needs else None
    return {"x": d_x, "weight": d_weight, "bias": d_bias}


def _is_empty(x: Tensor) -> bool:
    return isinstance(count := x.numel(), int) and count == 0


# Rounding counts as the identity, so the gradients are those of the linear.
STRAIGHT_THROUGH = Gradient(_forward, _backward)
