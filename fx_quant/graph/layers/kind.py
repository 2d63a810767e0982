"""What every kind of layer provides. A kind is a subclass of `LayerCall`, and a row of `KINDS`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from torch.fx import GraphModule, Node

from fx_quant._base.gpus import Gpu
from fx_quant.graph.nodes import module_path, value
from fx_quant.graph.weights import ORIGIN, Weights
from fx_quant.model.naming import Owner, closest
from fx_quant.recipes import Recipe

if TYPE_CHECKING:
    from fx_quant.graph.context import PassContext

# Keys of a node's metadata.
LEFT_ALONE = "fx_quant_left_alone"
CENTRED_BIAS = "fx_quant_centred_bias"  # The node that makes up for the mean that its input lost.
NOTES = "fx_quant_notes"  # What the report should say. It is set once the layer's operands are quantized.


@dataclass(frozen=True)
class LayerCall(ABC):
    """One use of a layer in a graph."""

    node: Node
    owner: Owner
    source: Node | None  # The parameter or buffer that its weight comes from.

    @classmethod
    @abstractmethod
    def at(cls, node: Node, weights: Weights) -> Self | None:
        """The layer whose result is `node`, if it is of this kind."""

    @property
    @abstractmethod
    def weight(self) -> Node: ...

    @property
    @abstractmethod
    def operands(self) -> list[Node]:
        """The tensors that its result depends on."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """The reason that this layer cannot be quantized, or None if it can."""

    @property
    @abstractmethod
    def family(self) -> Hashable:
        """A key that is equal for layers that share work, and so must be costed together."""

    @classmethod
    @abstractmethod
    def objection(cls, family: Sequence[Self], recipe: Recipe, gpu: Gpu, tokens: int | None) -> str | None:
        """The reason that these layers would not get faster, or None if they would."""

    @classmethod
    @abstractmethod
    def rewrite(cls, gm: GraphModule, selected: Sequence[tuple[Self, Recipe]], ctx: "PassContext") -> None:
        """Replace each layer by ops that follow its recipe, and record that."""

    @property
    def name(self) -> str:
        """The layer's name in `named_modules()`."""
        return self.owner.name

    @property
    def needs_gradient(self) -> bool:
        return value(self.node).requires_grad

    @property
    def is_trained(self) -> bool:
        return any(node is not None and value(node).requires_grad for node in (self.weight, self.source))


def keep_unreported(node: Node) -> None:
    """Hide a layer from all later passes, and so from the report."""
    node.meta[LEFT_ALONE] = True


def owner_of(weight: Node | None, use: Node) -> Owner:
    """The module that `use` takes `weight` from."""
    path = module_path(use)
    if weight is None:
        return Owner(path, use.name if not path else "weight")
    # With no model to look in, the traced path is the best name there is.
    owners = weight.meta[ORIGIN].owners or [Owner(path, "weight" if path else str(weight.target))]
    return closest(owners, path)
