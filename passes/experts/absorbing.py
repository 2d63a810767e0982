"""Take into a `grouped_linear` node the work around it that its kernel does for free."""

from typing import Any

from torch.fx import Node

from fx_quant.graph.behaviour import declare_read_only
from fx_quant.graph.edits import erase_dead, erase_unused, move_before
from fx_quant.graph.matchers.experts import GROUPED_ARGUMENTS, index_of
from fx_quant.graph.nodes import (
    arguments,
    binary_operands,
    has_shape,
    is_tensor,
    op_name,
    operand,
    value,
)
from fx_quant.graph.weights import Weights


class Absorber:
    """`ids` holds what the product's `experts` does, for the rows that have an expert."""

    def __init__(self, product: Node, ids: Node, weights: Weights) -> None:
        self._product, self._ids, self._effects, self._weights = product, ids, weights.effects, weights
        self._count = len(value(self._given("weight")))

    def run(self) -> None:
        self._absorb_repeats()
        self._absorb_bias()
        self._drop_mask_after()

    def _given(self, name: str) -> Any:
        return arguments(self._product, *GROUPED_ARGUMENTS)[GROUPED_ARGUMENTS.index(name)]

    def _set(self, name: str, argument: Any) -> None:
        self._product.update_arg(GROUPED_ARGUMENTS.index(name), argument)
        declare_read_only(self._product)

    def _absorb_repeats(self) -> None:
        """So that each token is quantized once."""
        copies = self._given("x")
        masks = [
            user for user in copies.users if op_name(user) == "masked_fill_" and self._masks_strays(user)
        ]
        if op_name(copies) != "repeat_interleave" or any(mask.users for mask in masks):
            return
        x, repeats, axis = arguments(copies, "input", "repeats", "dim")
        is_only_multiplied = all(
            user in masks or user.target is self._product.target for user in copies.users
        )
        is_plain = type(repeats) is int and repeats > 0 and axis == 0
        if value(self._product).requires_grad and self._effects.is_written(x):
            return  # The backward pass reads it.
        if is_plain and is_only_multiplied and self._effects.can_move([x], copies, self._product):
            self._set("x", x)
            self._set("repeats", repeats)
            erase_unused([copies, *masks])

    def _absorb_bias(self) -> None:
        add = min(self._product.users, default=None)
        is_in_place = op_name(add) in ("add_", "iadd")
        terms = binary_operands(add, op_name(add) if is_in_place else "add")
        if add is None or terms is None:
            return
        if terms[0] is not self._product if is_in_place else len(self._product.users) > 1:
            return  # The product is also needed without its bias.
        rows = terms[terms[0] is self._product]
        picked = index_of(rows)
        if (
            picked
            and self._is_ids(picked[1])
            and has_shape(picked[0], value(self._given("weight")).shape[:2])
            and self._weights.is_constant(picked[0])
            and value(add).dtype == value(self._product).dtype
            and not self._effects.is_written(rows)
            and self._effects.can_move([], self._product, add)
        ):
            move_before(picked[0], self._product)
            self._set("bias", picked[0])
            self._product.meta["example_value"] = value(add)
            add.replace_all_uses_with(self._product)
            erase_unused([add])
            erase_dead([rows])

    def _drop_mask_after(self) -> None:
        """The rows that have no expert are zero already."""
        mask = next(iter(self._product.users), None)
        if (
            mask
            and len(self._product.users) == 1
            and op_name(mask) == "masked_fill"
            and self._masks_strays(mask)
        ):
            self._product.meta["example_value"] = value(mask)
            mask.replace_all_uses_with(self._product)
            erase_unused([mask])

    def _masks_strays(self, node: Node) -> bool:
        """Whether it zeroes only rows that have no expert."""
        _, mask, fill = arguments(node, "input", "mask", "value")
        if is_tensor(fill) or fill != 0 or op_name(mask) != "unsqueeze" or self._effects.is_written(mask):
            return False
        compared = binary_operands(operand(mask), "ge")
        is_column = has_shape(mask, (*value(self._ids).shape, 1))
        return bool(is_column and compared and self._is_ids(compared[0]) and compared[1] == self._count)

    def _is_ids(self, node: Node) -> bool:
        if _copies(node)[-1] is not _copies(self._ids)[-1]:
            return False
        if any(map(self._effects.is_written, _copies(self._ids))):
            return False
        writers = [writer for copy in _copies(node) for writer in self._effects.writers_of(copy)]
        # Clamping moves only the rows that have no expert.
        return all(
            op_name(each) == "clamp_"
            and arguments(each, "input", "min", "max")[1:] == [None, self._count - 1]
            for each in writers
        )


def _copies(node: Node) -> list[Node]:
    """`node`, and each tensor that it is a copy of."""
    return [node, *_copies(operand(node))] if op_name(node) == "clone" else [node]
