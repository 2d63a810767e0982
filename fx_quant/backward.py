"""A linear's two backward products, in the precision that its recipe gives them."""

import functools
import json
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fx_quant import config_files, quantization
from fx_quant.op_arguments import encoding_of, stored_as
from fx_quant.recipes import Product, Recipe
from fx_quant.spec import INSTRUCTION_DEPTH, Spec, fit

Stored = tuple[Tensor, Tensor]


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
        return json.dumps(config_files.describe(self))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Backward":
        return Backward(**{key: config_files.product(table) for key, table in json.loads(text).items()})

    def transposed_input(self, x: Tensor) -> Stored:
        assert self.wgrad is not None
        encoding = encoding_of(self.wgrad.right, functools.partial(quantization.new_seed, x.device))
        return torch.ops.fx_quant.quantize_transposed(x, *self._layout(), *encoding)

    def transposed_weight(self, weight: Tensor) -> Stored:
        assert self.dgrad is not None
        encoding = encoding_of(self.dgrad.right, functools.partial(quantization.new_seed, weight.device))
        return torch.ops.fx_quant.quantize_transposed(weight, 1, False, False, *encoding)

    def products(self, grad: Tensor, weight: Stored | None, x: Stored | None) -> list[Tensor | None]:
        """dX if given the weight's transpose, and dW if given the input's. `grad` is read once for both."""
        ops, dgrad, wgrad = torch.ops.fx_quant, weight and self.dgrad, x and self.wgrad
        seed, rows, columns = functools.partial(quantization.new_seed, grad.device), None, None
        if dgrad and wgrad:
            both = ops.quantize_both(
                grad, *self._layout(), *encoding_of(wgrad.left, seed), *encoding_of(dgrad.left, seed)
            )
            columns, rows = both[:2], both[2:]
        elif dgrad:
            rows = ops.quantize(grad, *encoding_of(dgrad.left, seed))
        elif wgrad:
            columns = ops.quantize_transposed(grad, *self._layout(), *encoding_of(wgrad.left, seed))
        return [_multiply(*each, grad.dtype) for each in ((dgrad, rows, weight), (wgrad, columns, x))]

    def _layout(self) -> tuple[int, bool, bool]:
        """How the summed axis is padded: so that rows are aligned, and no tile spans two sequences."""
        assert self.wgrad is not None and self.wgrad.left is not None
        lengths = [length for spec in (self.wgrad.left, self.wgrad.right) if (length := spec.tile[1])]
        return math.lcm(INSTRUCTION_DEPTH, *lengths), bool(lengths), self.wgrad.hadamard


def _within(asked: Any, fitted: Spec, sequence: int | None) -> Spec:
    """A tile that has become the whole axis is one padded sequence."""
    across, along = fitted.tile
    if sequence and asked.tile[1] and (along is None or along > sequence):
        along = -(-sequence // INSTRUCTION_DEPTH) * INSTRUCTION_DEPTH
    return replace(fitted, tile=(across, along))


def _with(product: Product, left: Spec, right: Spec) -> Product:
    # A shortened tile may leave nothing to accumulate.
    return replace(product, left=left, right=right, fast_accum=None if product.fast_accum else False)


def _multiply(product: Any, left: Any, right: Any, dtype: torch.dtype) -> Tensor | None:
    if product is None:
        return None
    options = dtype, product.fast_accum, *stored_as(product.left), *stored_as(product.right)
    return torch.ops.fx_quant.scaled_mm(*left, *right, None, *options)
