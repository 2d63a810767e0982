"""What the passes that fuse a producer into its `quantize` have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.graph.builder import Builder
from fx_quant.graph.edits import erase_unused, move_before, replace
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import (
    before_casts,
    calls_to,
    is_contiguous,
    named_arguments,
    operand,
    steps_to,
    value,
)


@dataclass(frozen=True)
class Site:
    """A `quantize` node, and the node that produces its input, ignoring casts."""

    quantize: Node
    encoding: dict[str, Any]  # Its other arguments, which the fused ops take too.
    producer: Node

    def can_fuse(self, inputs: Sequence[Any], effects: Effects) -> bool:
        """Whether one op, in the producer's place, would compute what the steps and the `quantize` do."""
        steps = steps_to(self.producer, inputs)
        return (
            is_contiguous(self.producer)
            and effects.can_move([*inputs, *steps], steps[0], self.producer)
            and effects.can_move([self.producer, *self._casts()], self.producer, self.quantize)
        )

    def call(self, anchor: Node, op: Any, /, **operands: Any) -> list[Node]:
        """The outputs of a fused `op`, in front of `anchor`. It quantizes as the site does."""
        for argument in self.encoding.values():
            if isinstance(argument, Node):
                move_before(argument, anchor)
        return Builder(anchor).unpack(op, **operands, out_dtype=value(self.producer).dtype, **self.encoding)

    def replace_with(self, outputs: Sequence[Node], inputs: Sequence[Any]) -> None:
        """Take the data, the scale and the unquantized result from a fused op's `outputs`."""
        steps = steps_to(self.producer, inputs)
        for item in list(self.quantize.users):
            replace(item, outputs[item.args[1]])  # type: ignore[index]
        erase_unused([self.quantize, *self._casts()])
        replace(self.producer, outputs[2])
        erase_unused([*steps, outputs[2]])

    def _casts(self) -> list[Node]:
        """Those between the producer and the `quantize`."""
        casts, node = [], named_arguments(self.quantize)["x"]
        while node is not self.producer:
            casts.append(node)
            node = operand(node)
        return casts


def sites(gm: GraphModule) -> Iterator[Site]:
    for node in calls_to(gm, ops.quantize):
        encoding = named_arguments(node)
        yield Site(node, encoding, before_casts(encoding.pop("x")))
