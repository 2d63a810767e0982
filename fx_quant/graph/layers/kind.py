"""What every kind of layer provides. A kind is a subclass of `LayerCall`, and a row of `KINDS`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch.fx import GraphModule, Node

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api.tensors import FakeTensor
from fx_quant.graph.nodes import module_path, value
from fx_quant.graph.weights import ORIGIN, Weights
from fx_quant.model.naming import Owner, closest
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.numerics.spec import Spec, fit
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
    def input(self) -> Node: ...

    @property
    @abstractmethod
    def weight(self) -> Node: ...

    @property
    @abstractmethod
    def bias(self) -> Node | None: ...

    @property
    @abstractmethod
    def in_features(self) -> int: ...

    @property
    @abstractmethod
    def out_features(self) -> int: ...

    def obstacle(self) -> str | None:
        """The reason that this layer cannot be quantized, or None if it can."""
        x, weight, result = value(self.input), value(self.weight), value(self.node)
        if any(type(t) is not FakeTensor or t.layout != torch.strided for t in (x, weight)):
            return "its input or weight is sparse, nested or a tensor subclass"
        if self.source is None:
            return "its weight is not a parameter or buffer, or is computed from one in an unknown way"
        if any(tensor.dtype not in FLOAT_DTYPES for tensor in (x, weight, result)):
            return f"it computes in {result.dtype}"
        return None

    def fit(self, recipe: Recipe) -> tuple[tuple[Spec | None, Spec], list[str]]:
        """The Specs of its input and weight, with their tiles fitted to it, and notes on any that changed."""
        product = recipe.forward
        left, notes = fit(product.left, None, self.in_features) if product.left else (None, [])
        right, weight_notes = fit(product.right, self.out_features, self.in_features)
        return (left, right), notes + weight_notes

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

    @classmethod
    def uniform(cls, gm: GraphModule, selected: Sequence[tuple[Self, Recipe]]) -> list[tuple[Self, Recipe]]:
        """The same layers, each as one plain call whose first arguments are its input, weight and bias."""
        return list(selected)

    @property
    def operands(self) -> list[Node]:
        """The tensors that its result depends on."""
        return self.node.all_input_nodes

    @property
    def rows_per_token(self) -> int:
        """How many consecutive rows of its result belong to one token, as far as that is known."""
        return 1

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
