"""A stand-in for compressed weights, which a library's own code can stack, split and rename.

The hub keeps each expert apart, and a model keeps them in one stack. Such conversions move whole rows, so
it is enough to follow where each row came from, and to gather its codes and scales at the end.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fx_quant._base.torch_api.tensors import (
    no_torch_function,
    tree_leaves,
    tree_map,
    tree_map_only,
    wrapper_like,
)
from fx_quant.model.storage import Packing, Storage
from fx_quant.numerics import quantization, stacks
from fx_quant.recipes import Recipe

_COPIES = {"detach", "alias", "clone", "_to_copy"}
_RESHAPES = {"view", "_unsafe_view", "squeeze"}
_MOVES = {
    *("cat", "stack", "split", "split_with_sizes", "unbind", "slice", "select", "index_select"),
    *("t", "transpose", "permute", "unsqueeze"),
}
_ROW_BITS = 32


class NotRows(ValueError):
    """A conversion did more than move whole rows."""


class Rows(Tensor):
    """`ids` has this tensor's shape, but for a summed axis of 1. Each id names a source and a row of it."""

    ids: Tensor
    sources: list[Storage]
    __torch_function__ = no_torch_function

    def __new__(cls, ids: Tensor, sources: list[Storage], like: Tensor, device: torch.device) -> "Rows":
        rows = wrapper_like(cls, like.contiguous(), device)
        rows.ids, rows.sources = ids, sources
        return rows

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"compressed rows of shape {tuple(self.shape)}"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        inputs = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        first = next(each for each in inputs if isinstance(each, Rows))
        if name in _COPIES:
            like = first.blank().to(kwargs.get("dtype") or first.dtype)
            return Rows(first.ids, first.sources, like, kwargs.get("device") or first.device)
        if name == "equal":  # A loader ties two stored weights only if they are the same.
            return torch.equal(*tree_map_only(Rows, lambda rows: rows.stored().dequantized(), args))
        refusal = NotRows(f"the model's weight conversion applies {name} to a quantized weight's values.")
        if name not in _RESHAPES | _MOVES or any(
            each.is_floating_point() and not isinstance(each, Rows) for each in inputs
        ):
            raise refusal
        likes = op(
            *tree_map_only(
                Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), args
            ),
            **kwargs,
        )
        try:
            if name in _RESHAPES:
                ids = first.ids.reshape(*likes.shape[:-1], 1)
            else:
                ids = op(*tree_map_only(Rows, lambda rows: rows.ids, args), **kwargs)
            results = tree_map(lambda part, like: Rows(part, first.sources, like, first.device), ids, likes)
        except (RuntimeError, ValueError, IndexError):
            raise refusal from None
        if (name in _RESHAPES and first.is_transposed) or any(
            each.width != first.width for each in tree_leaves(results)
        ):
            raise refusal
        return results

    def blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @property
    def width(self) -> int:
        """0 if the rows are no longer whole."""
        cut = [(few, size) for few, size in zip(self.ids.shape, self.shape, strict=True) if few != size]
        return 1 if not cut else cut[0][1] if len(cut) == 1 and cut[0][0] == 1 else 0

    @property
    def is_transposed(self) -> bool:
        return self.ids.shape[-1] != 1 or (self.shape[-1] == 1 and self.width != 1)

    def origins(self) -> list[Storage]:
        return [self.sources[index] for index in (self.ids >> _ROW_BITS).unique().tolist()]

    def stored(self) -> Storage:
        first, *others = self.origins()
        if not others and torch.equal(self.ids & 2**_ROW_BITS - 1, _row_numbers(first.packing)):
            packing, parts = first.packing, dict(first.named_buffers())
        elif any(
            each.calibration or each.packing.recipe != first.packing.recipe for each in (first, *others)
        ):
            raise ValueError(
                "weights that are calibrated, or in different recipes, cannot be joined or split."
            )
        else:
            shape = {"shape": tuple(self.shape), "is_transposed": self.is_transposed}
            packing, parts = _tiled(replace(first.packing, **shape), *self._gathered())  # type: ignore[arg-type]
            if any(each.is_reordered for each in (first, *others)):
                parts["order"] = self._orders(packing)
        return Storage(packing, self.dtype, **{name: part.to(self.device) for name, part in parts.items()})

    def _orders(self, packing: Packing) -> Tensor:
        """The order of each matrix's columns, which all of its rows must share."""

        def order_at(id: int) -> Tensor:
            source, row = self.sources[id >> _ROW_BITS], id & 2**_ROW_BITS - 1
            orders = source.order.cpu() if source.is_reordered else torch.arange(packing.width, device="cpu")
            return orders.view(-1, packing.width)[row // source.packing.outputs]

        found = []
        for ids in self.ids.reshape(-1, packing.outputs):
            starts = ids[ids.diff(prepend=ids[:1]) != 1]
            first, *others = map(order_at, starts.tolist())
            if not all(torch.equal(first, other) for other in others):
                raise ValueError("weights whose g_idx differ cannot be joined into one, as this model needs.")
            found.append(first)
        return torch.stack(found).view(*packing.shape[:-2], -1)

    def _gathered(self) -> tuple[Tensor, Tensor]:
        """The codes and the scales of each row."""
        ids, data, scales = self.ids.flatten(), [], []
        indices, counts = (ids >> _ROW_BITS).unique_consecutive(return_counts=True)
        for index, rows in zip(
            indices.tolist(), (ids & 2**_ROW_BITS - 1).split(counts.tolist()), strict=True
        ):
            source = self.sources[index]
            packing, codes = source.packing, source.data.reshape(-1, *source.data.shape[-2:])
            expert, row = rows // packing.outputs, rows % packing.outputs
            tile = row // (packing.spec.tile[0] or packing.outputs)
            data.append(codes.view(torch.uint8)[expert, row].view(codes.dtype))
            scales.append(stacks.scales_by_expert(source.scale, len(codes))[expert, tile])
        return torch.cat(data), torch.cat(scales)


def as_rows(storages: Mapping[str, Storage]) -> dict[str, Rows]:
    sources = list(storages.values())
    return {
        name: Rows(
            _row_numbers(storage.packing) | index << _ROW_BITS,
            sources,
            torch.empty(storage.packing.shape, dtype=storage.dtype, device="meta"),
            storage.data.device,
        )
        for index, (name, storage) in enumerate(storages.items())
    }


def _row_numbers(packing: Packing) -> Tensor:
    shape = *packing.shape[:-2], packing.outputs
    numbers = torch.arange(math.prod(shape), device="cpu").view(*shape, 1)
    return numbers.mT if packing.is_transposed else numbers


def _tiled(packing: Packing, data: Tensor, scales: Tensor) -> tuple[Packing, dict[str, Tensor]]:
    """Rows keep a shared scale if they still fill whole tiles, and else each gets its own."""
    scales, height = scales.unflatten(0, (-1, packing.outputs)), packing.spec.tile[0] or packing.outputs
    shared = scales[:, ::height]
    if not torch.equal(shared.repeat_interleave(height, 1)[:, : packing.outputs], scales):
        packing, shared = replace(packing, recipe=_by_row(packing.recipe)), scales
    codes = packing.padded(data.view(torch.uint8).view(*packing.shape[:-2], packing.outputs, -1))
    shape = quantization.scale_shape((*codes.shape[:-1], packing.width), packing.spec)
    return packing, {"data": codes.view(data.dtype), "scale": shared.reshape(shape).contiguous()}


def _by_row(recipe: Recipe) -> Recipe:
    weight = replace(recipe.forward.right, tile=(1, recipe.forward.right.tile[1]))
    dgrad = recipe.dgrad and replace(recipe.dgrad, right=weight)
    return replace(recipe, forward=replace(recipe.forward, right=weight), dgrad=dgrad)
