"""What a model does to its head's product before the cross-entropy, whether in a graph or in eager code."""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fx_quant import ops
from fx_quant.graph.nodes import CASTS, RESHAPES, same
from fx_quant.numerics.references import FLOAT_DTYPES

# The parameters of `F.cross_entropy`, with their defaults.
CROSS_ENTROPY = {"input": None, "target": None, "weight": None, "size_average": None, "ignore_index": -100}
CROSS_ENTROPY |= {"reduce": None, "reduction": "mean", "label_smoothing": 0.0}  # type: ignore[dict-item]
STEPS = CASTS | RESHAPES | {"contiguous", "getitem", "mul", "div", "tanh", "transpose", "permute"}


@dataclass(frozen=True)
class Logits:
    """Some rows of ``scale * product``, or of `cap` times the tanh of that."""

    indices: tuple[Any, ...] = ()  # Those that picked the rows, one after another.
    scale: float = 1.0
    cap: float = 0.0
    is_reshaped: bool = False
    is_turned: bool = False  # Its classes lie along the second of three axes.

    def after(self, name: str, others: tuple[Any, ...], before: Tensor, after: Tensor) -> Self | None:
        """These logits after one more op, which took `others` beside them. None if it cannot be fused."""
        if after.dtype not in FLOAT_DTYPES:
            return None
        if name in CASTS or name == "contiguous":
            return self if before.device == after.device else None
        if name == "tanh":
            return None if self.cap else replace(self, cap=1.0)
        if name in ("mul", "div") and len(others) == 1 and _is_factor(others[0]):
            field, factor = "cap" if self.cap else "scale", others[0] if name == "mul" else 1 / others[0]
            return replace(self, **{field: getattr(self, field) * factor})
        if self.is_turned or not after.dim():
            return None
        if name in ("transpose", "permute") and before.dim() == 3:
            axes = tuple(axis % 3 for axis in (others[0] if isinstance(others[0], list | tuple) else others))
            return replace(self, is_turned=True) if axes in ((1, 2), (2, 1), (0, 2, 1)) else None
        if not same(before.shape[-1:], after.shape[-1:]):
            return None
        if name in RESHAPES and before.dtype == after.dtype:
            return replace(self, is_reshaped=True)
        is_sliced = name == "getitem" and not self.is_reshaped and _are_slices(others[0])
        return replace(self, indices=(*self.indices, others[0])) if is_sliced else None

    def can_fuse(self, logits: Tensor, given: dict[str, Any]) -> bool:
        """`given` holds the arguments of `F.cross_entropy`."""
        rows, target = [logits.shape[0], *logits.shape[2:]], given["target"]
        return (
            logits.dim() == 2 + self.is_turned
            and given["weight"] is given["size_average"] is given["reduce"] is None
            and given["reduction"] in ("mean", "sum")
            and type(given["ignore_index"]) is int
            and type(given["label_smoothing"]) in (int, float)
            and (target.dtype, target.device, target.dim()) == (torch.int64, logits.device, len(rows))
            and list(target.shape) == rows
        )


def fused_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, indices: Any, dtype: Any, **options: Any
) -> Tensor:
    """The product is in `dtype`. Rows that `indices` leave out count as having no label."""
    labels = target.new_full((*x.shape[:-1], 1), options["ignore_index"])
    picked = functools.reduce(operator.getitem, indices, labels)
    picked.copy_(target.reshape(picked.shape))
    bias = None if bias is None else bias.to(dtype)
    return ops.head_loss(x.to(dtype), weight.to(dtype), bias, labels[..., 0], **options)


def options_of(logits: Logits, given: dict[str, Any]) -> dict[str, Any]:
    """For `fused_loss`."""
    kept = {name: given[name] for name in ("ignore_index", "reduction", "label_smoothing")}
    return kept | {"indices": logits.indices, "scale": float(logits.scale), "cap": float(logits.cap)}


def is_worth_fusing(weight: Tensor) -> bool:
    """With fewer classes than inputs, the logits are smaller than the states that they come from."""
    return weight.dtype in FLOAT_DTYPES and weight.dim() == 2 and weight.shape[0] > weight.shape[1]


def _is_factor(number: object) -> bool:
    return isinstance(number, int | float) and 0 < number < math.inf


def _are_slices(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is Ellipsis or isinstance(part, slice) for part in parts)
