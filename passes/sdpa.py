"""What the passes that replace `scaled_dot_product_attention` have in common."""

import math
import operator
from typing import Any

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base.torch_api.tensors import FakeTensor
from fx_quant.graph.builder import Builder
from fx_quant.graph.context import LEFT_ALONE
from fx_quant.graph.edits import erase_dead, replace
from fx_quant.graph.effects import Effects, are_aliases
from fx_quant.graph.layouts import accept_strides_of
from fx_quant.graph.matchers.masks import known_pattern
from fx_quant.graph.nodes import arguments, has_shape, is_tensor, op_name, operand, same, value

_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
_WIDEST_HEAD = 256


def is_call(node: Node) -> bool:
    return op_name(node) == "scaled_dot_product_attention"


def calls_in(gm: GraphModule) -> list[Node]:
    return list(filter(is_call, gm.graph.nodes))


def arguments_of(call: Node) -> dict[str, Any]:
    return dict(zip(_ARGUMENTS, arguments(call, *_ARGUMENTS), strict=True))


def scale_of(call: Node) -> float:
    given = arguments_of(call)
    return float(1 / math.sqrt(value(given["query"]).shape[3]) if given["scale"] is None else given["scale"])


def obstacle(call: Node) -> str | None:
    """The reason that none of our kernels can take this call, gradients aside, or None if there is none."""
    query, key, values, mask, dropout, is_causal, scale, _ = arguments_of(call).values()
    return "it has dropout" if dropout else unusual(query, key, values, mask, is_causal, scale)


def unusual(
    query: Any, key: Any, values: Any, mask: Any, is_causal: Any = False, scale: Any = None
) -> str | None:
    """The same, for these operands."""
    tensors = [query, key, values, *([] if mask is None else [mask])]
    if not all(
        is_tensor(each) and type(value(each)) is FakeTensor and not value(each).is_nested for each in tensors
    ):
        return "an operand is nested or a tensor subclass"
    query, key, values = examples = [value(each) for each in tensors[:3]]
    is_usual = (
        query.dim() == key.dim() == values.dim() == 4
        and (scale is None or (isinstance(scale, int | float) and scale > 0))
        and (mask is None or (not is_causal and 2 <= value(mask).dim() <= 4))
        and (mask is None or _broadcast_alike(value(mask).shape[-1], key.shape[2]))
        and _broadcast_alike(query.shape[0], key.shape[0], values.shape[0])
        and not any(same([size], [0]) for size in (*query.shape, *key.shape, *values.shape))
        and all(isinstance(size, int) for each in examples for size in each.shape[1::2])
        and key.shape[1] == values.shape[1]
        and query.shape[1] % key.shape[1] == 0
    )
    if not is_usual:
        return "its scale, mask or shapes are unusual, or its heads vary from call to call"
    if not all(width <= _WIDEST_HEAD and width % 8 == 0 for width in (query.shape[3], values.shape[3])):
        return f"its heads are wider than {_WIDEST_HEAD}, or no multiple of 8 wide"
    return None


class Replacer:
    """Serves one graph. A mask that nothing writes is summed up once, where it is made, for all layers."""

    def __init__(self, gm: GraphModule) -> None:
        self.effects = Effects(gm.graph)
        self._patterns: dict[Node, str | None] = {}
        self._summaries: dict[object, Node] = {}
        self._extents: dict[Node, list[Node]] = {}

    def operands(self, call: Node) -> list[Node]:
        """The query, and the keys and values with each head once."""
        query, key, values = (arguments_of(call)[name] for name in _ARGUMENTS[:3])
        return self.without_repeats(query, key, values, call)

    def without_repeats(self, query: Node, key: Node, values: Node, use: Node) -> list[Node]:
        once = [_before_repeat(each, use, self.effects) for each in (key, values)]
        return [query, *(once if value(once[0]).shape[1] == value(once[1]).shape[1] else (key, values))]

    def pattern(self, mask: Node) -> str | None:
        if mask not in self._patterns:
            self._patterns[mask] = known_pattern(mask, self.effects)
        return self._patterns[mask]

    def with_extents(self, mask: Node, call: Node) -> list[Node]:
        """The mask with four axes, and its `mask_extents`."""
        extents = self.summary(ops.mask_extents, mask, call)
        if extents not in self._extents:
            # Unpacked at once, because a graph cannot be cut into blocks across a tuple.
            build = Builder(extents.next)
            self._extents[extents] = [build.call(operator.getitem, extents, i) for i in range(3)]
        return [operand(extents), *self._extents[extents]]

    def summary(self, op: Any, mask: Node, call: Node, *options: int) -> Node:
        """`op` of the mask with four axes."""
        is_written = self.effects.is_written(mask)
        if (op, mask, options) not in self._summaries or is_written:
            build, whole = Builder(call if is_written else _after(mask)), mask
            while value(whole).dim() < 4:
                whole = build.call("unsqueeze", whole, 0)
            self._summaries[op, mask, options] = build.call(op, whole, *options)
        return self._summaries[op, mask, options]

    def substitute(self, call: Node, result: Node) -> None:
        """The result's layout may differ from the library's."""
        result.meta[LEFT_ALONE] = True  # If it is the library's call again, it has had its turn.
        is_alike, replaced = same(value(result).stride(), value(call).stride()), call.all_input_nodes
        if not is_alike and (self.effects.is_written(call) or not accept_strides_of(call, value(result))):
            result = Builder(call).laid_out_like(result, value(call))
        replace(call, result)
        erase_dead(replaced)


def _broadcast_alike(*sizes: Any) -> bool:
    """The call has accepted these sizes, so they are equal unless only some are 1."""
    return len({same([size], [1]) for size in sizes}) == 1


def _before_repeat(heads: Node, use: Node, effects: Effects) -> Node:
    """Keys or values before each of their heads was repeated for a group of queries."""
    steps = [heads]
    if op_name(heads) == "repeat_interleave":
        source, repeats, axis = arguments(heads, "input", "repeats", "dim")
        fits = type(repeats) is int and axis in (1, -3)
    elif op_name(heads) in ("reshape", "flatten") and op_name(wide := operand(heads)) == "expand":
        steps += [wide, operand(wide)]
        if op_name(steps[-1]) not in ("getitem", "unsqueeze") or not is_tensor(source := operand(steps[-1])):
            return heads
        batch, count, *rest = value(source).shape
        fits = (
            has_shape(steps[-1], (batch, count, 1, *rest))
            and are_aliases(steps[-1], source)  # Indexing by a tensor could reorder it.
            and has_shape(wide, (batch, count, value(wide).shape[2], *rest))
            and has_shape(heads, (batch, count * value(wide).shape[2], *rest))
        )
    else:
        return heads
    is_unchanged = fits and effects.can_move([source, *steps], steps[-1], use)
    return source if is_unchanged and isinstance(value(source).shape[1], int) else heads


def _after(mask: Node) -> Node:
    node = mask.next
    while node.op == "placeholder":
        node = node.next
    return node
