"""Recognize the ways in which models multiply rows by stacked experts."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.fx import Node

from fx_quant.graph.matchers.linears import Linear
from fx_quant.graph.nodes import arguments, has_shape, is_tensor, op_name, operand, same, value
from fx_quant.graph.weights import Weights, is_parameter, owner_of
from fx_quant.numerics.spec import Spec
from fx_quant.numerics.stacks import fit_stack, grouped_linear
from fx_quant.recipes import Recipe

GROUPED_ARGUMENTS = "x", "weight", "bias", "experts", "repeats"  # Of `grouped_linear`.

_GROUPED = {"_grouped_mm", "grouped_mm"}
_TRANSFORMERS = "transformers.grouped_mm_fallback"  # It stands in for torch's, which traces only in bf16.
_BATCHED = {"bmm", "matmul", "__matmul__"}


@dataclass(frozen=True)
class Spelling:
    """With neither `offsets` nor `ids`, the input is [E, M, K]: M rows for each expert."""

    input: Node
    stack: Node
    is_transposed: bool  # The stack is [E, K, N].
    offsets: Node | None = None  # Where the rows of each expert end.
    ids: Node | None = None  # The expert of each row.
    picked: Node | None = None  # The model's copy of each row's expert.
    bias: Node | None = None


class Experts(Linear):
    """A product of rows with a stack of weights, in any spelling."""

    @classmethod
    def at(cls, node: Node, weights: Weights) -> Self | None:
        spelling = _spelling_of(node)
        source = spelling and weights.main_source(spelling.stack)
        if not (spelling and source and is_parameter(source)) or weights.sources(spelling.input):
            return None
        if value(source).dim() != 3 or value(source).shape[0] != value(spelling.stack).shape[0]:
            return None
        picked, effects = spelling.picked, weights.effects
        if picked and (effects.is_written(picked) or not effects.can_move([spelling.stack], picked, node)):
            return None
        return cls(node, owner_of(source, node), source)

    @property
    def spelling(self) -> Any:
        return _spelling_of(self.node)

    @property
    def _operands(self) -> Sequence[Any]:
        return self.spelling.input, self.spelling.stack, self.spelling.bias

    @property
    def in_features(self) -> int:
        return value(self.weight).shape[1 if self.spelling.is_transposed else 2]

    @property
    def out_features(self) -> int:
        return value(self.weight).shape[2 if self.spelling.is_transposed else 1]

    @property
    def family(self) -> Hashable:
        # The sort around a model's products goes only if all of them are rewritten.
        return self.spelling.offsets or self.spelling.ids or self.node

    @property
    def rows_per_token(self) -> int:
        """How many consecutive rows of its result belong to one token, as far as that is known."""
        ids = self.spelling.ids
        alike = [user for user in ids.users if user.target is grouped_linear] if ids else []
        return max((arguments(each, *GROUPED_ARGUMENTS)[-1] for each in alike), default=1)

    def obstacle(self) -> str | None:
        if not all(isinstance(size, int) and size for size in value(self.weight).shape):
            return "its weight is empty, or its shape varies"
        return super().obstacle()

    def fit(self, recipe: Recipe) -> tuple[tuple[Spec | None, Spec], list[str]]:
        (left, _), notes = super().fit(recipe)
        if left and left.tile[0] != 1:
            left = replace(left, tile=(1, left.tile[1]))
            notes.append("the rows of an input to experts cannot share a scale, so each has its own")
        return (left, fit_stack(recipe.forward.right, self.out_features, self.in_features)[0]), notes


def _spelling_of(node: Node) -> Spelling | None:
    """How `node` is spelled, if it could be a product with experts. Its stack need not be a weight."""
    if node.op not in ("call_function", "call_method") or not is_tensor(node) or "out" in node.kwargs:
        return None
    if node.target is grouped_linear:
        x, stack, bias, ids, _ = arguments(node, *GROUPED_ARGUMENTS)
        return Spelling(x, stack, False, ids=ids, bias=bias)
    if op_name(node) in _GROUPED or str(node.target).removesuffix(".default") == _TRANSFORMERS:
        return _grouped(node)
    return _batched(node) if op_name(node) in _BATCHED else None


def index_of(node: Any) -> tuple[Node, Node] | None:
    """The tensor and the indices, if `node` picks along the first axis by a vector of indices."""
    if op_name(node) == "getitem":
        tensor, indices = node.args
    elif op_name(node) == "index_select" and arguments(node, "input", "dim")[1] == 0:
        tensor, _, indices = arguments(node, "input", "dim", "index")
    else:
        return None
    is_vector = is_tensor(tensor) and is_tensor(indices) and value(indices).dim() == 1
    return (tensor, indices) if is_vector and value(indices).dtype in (torch.int32, torch.int64) else None


def _grouped(node: Node) -> Spelling | None:
    x, stack, offsets, bias = arguments(node, "input", "mat2", "offs", "bias")
    named: Any = node.kwargs  # Each of these functions has its own names.
    x, stack = x or named.get("mat_a"), stack or named.get("mat_b") or named.get("weight")
    if not (is_tensor(x) and is_tensor(stack)) or bias is not None or value(stack).dim() != 3:
        return None
    return Spelling(x, stack, True, offsets) if value(x).dim() == (3 if offsets is None else 2) else None


def _batched(node: Node) -> Spelling | None:
    left, right, mat2 = arguments(node, "input", "other", "mat2")
    right = right or mat2
    if not all(is_tensor(each) and value(each).dim() == 3 for each in (left, right)):
        return None
    if not same(value(left).shape[:1], value(right).shape[:1]):
        return None
    count, rows, width = value(left).shape
    candidates = [(right, left, False)] if has_shape(right, (count, width, 1)) else []
    if same([rows], [1]):
        candidates.append((left, operand(right), False) if _is_transpose(right) else (left, right, True))
    for x, picked, is_transposed in candidates:
        if found := index_of(picked):
            return Spelling(x, found[0], is_transposed, ids=found[1], picked=picked)
    return Spelling(left, right, True)


def _is_transpose(node: Node) -> bool:
    """Of the last two of three axes."""
    if op_name(node) == "transpose":
        return {axis % 3 for axis in arguments(node, "input", "dim0", "dim1")[1:]} == {1, 2}
    return op_name(node) == "mT"
