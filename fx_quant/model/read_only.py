"""What eager code sees in place of a compressed weight."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fx_quant._base.torch_api.operators import schema_of
from fx_quant._base.torch_api.tensors import no_torch_function, tree_leaves, tree_map_only, wrapper_like
from fx_quant.model import libraries

REFUSAL = (
    "A compressed weight cannot be changed, since rounding would lose the change. Change the original "
    "model, for instance by merging a LoRA into it, and then compress that."
)
NO_VALUES = (
    "A compressed weight was used while it is on the meta device, where it has no values. If accelerate has "
    "offloaded it, name the class of the module that uses it in preload_module_classes."
)


class ReadOnly(Tensor):
    """A tensor that is computed whenever an op reads it, so not even autograd keeps a 16-bit copy.

    A write to a plain temporary, such as a LoRA merge, would be lost without an error.
    """

    compute: Callable[[], Tensor]
    geometry: Tensor
    source: object = None  # What it is the whole weight of. A view has none.
    store: Callable[[Tensor], None] | None = None  # Rounds another whole weight into its place.
    compute_part: Callable[[int], Tensor] | None = None  # So that a loop over experts decodes each once.
    __torch_function__ = no_torch_function

    def __new__(cls, compute: Callable[[], Tensor], geometry: Tensor, device: torch.device) -> "ReadOnly":
        """`geometry` is a meta tensor like the one that `compute` gives."""
        tensor = wrapper_like(cls, geometry, device)
        tensor.compute, tensor.geometry = compute, geometry
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, composite ops arrive undecomposed, and some return either a view or a copy.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op is torch.ops.aten.select.int and args[0].compute_part and args[1] == 0:
            stack, _, index = args
            geometry = stack.geometry[index]
            return cls(
                lambda: stack.compute_part(index),
                geometry.as_strided(geometry.shape, geometry.stride(), 0),
                stack.device,
            )
        if op.is_view and isinstance(args[0], cls):
            return args[0].viewed(lambda tensor: op(tensor, *args[1:], **kwargs))
        for index, parameter in enumerate(schema_of(op).arguments):
            if parameter.is_write:
                tree_map_only(cls, _refuse, args[index] if index < len(args) else kwargs.get(parameter.name))
        # Some CPU products take a meta operand, and return uninitialized memory.
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if any(isinstance(each, cls) and each.is_meta for each in tensors) and any(
            each.dim() and not each.is_meta for each in tensors
        ):
            raise RuntimeError(NO_VALUES)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.compute(), (args, kwargs))
        return op(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        alias: Any = self.detach()
        alias.store = self.store
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        # Only a merge that is final, since nothing could undo its rounding.
        if self.store is None or next(libraries.callers("merge_and_unload"), None) is None:
            _refuse(self)
        if getattr(value, "store", None) != self.store:
            self.store(value)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        self.data = other
        return self

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        self.data = self.compute().float() + other
        return self

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value:
            _refuse(self)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.compute())

    def viewed(self, view: Callable[[Tensor], Any]) -> Any:
        def part(index: int) -> ReadOnly:
            return ReadOnly(lambda: view(self.compute())[index], geometry[index], self.device)

        geometry = view(self.geometry)
        if isinstance(geometry, Tensor):
            return ReadOnly(lambda: view(self.compute()), geometry, self.device)
        return [part(index) for index in range(len(geometry))]


def _refuse(weight: Tensor) -> NoReturn:
    raise RuntimeError(REFUSAL)
