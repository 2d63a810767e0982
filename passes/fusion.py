"""What the passes that fuse a producer into its `quantize` have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant.passes.edits import erase_unused, replace
from fx_quant.passes.effects import Effects
from fx_quant.passes.nodes import arguments, before_casts, is_contiguous


@dataclass(frozen=True)
class Site:
    """A `quantize` node, and the node that produces its input but for casts."""

    quantize: Node
    format: str
    producer: Node

    def steps(self, inputs: Sequence[Any]) -> list[Node]:
        """The nodes that lead from `inputs` to the producer, in order."""
        found = [self.producer]
        for node in found:
            found += [source for source in node.all_input_nodes if source not in (*inputs, *found)]
        return sorted(found)

    def can_fuse(self, inputs: Sequence[Any], effects: Effects) -> bool:
        """Whether one op, in the producer's place, would compute what the steps and the `quantize` do."""
        steps = self.steps(inputs)
        quantized = self.quantize.args[0]
        return (
            is_contiguous(self.producer)
            and effects.can_move([*inputs, *steps], steps[0], self.producer)
            and effects.can_move([self.producer, quantized], self.producer, self.quantize)
        )

    def replace_with(self, outputs: Sequence[Node], inputs: Sequence[Any]) -> None:
        """Take the data, the scale and the unquantized result from a fused op's `outputs`."""
        steps = self.steps(inputs)
        for item in list(self.quantize.users):
            replace(item, outputs[item.args[1]])  # type: ignore[index]
        casts = [self.quantize]
        while casts[-1].args[0] is not self.producer:
            casts.append(casts[-1].all_input_nodes[0])
        erase_unused(casts)
        replace(self.producer, outputs[2])
        erase_unused([*steps, outputs[2]])


def sites(gm: GraphModule) -> Iterator[Site]:
    for node in sorted(gm.graph.find_nodes(op="call_function", target=ops.quantize)):
        x, format = arguments(node, "x", "format", format="e4m3")
        yield Site(node, format, before_casts(x))
