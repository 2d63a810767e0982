"""The inputs that accuracy is measured on, and the part of a model's output that counts."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from fx_quant._base import checks
from fx_quant._base.torch_api.tensors import tree_leaves, tree_map
from fx_quant.model import libraries
from fx_quant.model.naming import HEAD, Names, unwrap


@dataclass(frozen=True)
class Sample:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mask: Any  # Of the output's rows, if the model follows Hugging Face's naming.

    def copy(self) -> "Sample":
        """A copy for one run, because a model may write to an input such as a KV cache."""
        args, kwargs = tree_map(_copied, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        leaves = tree_leaves((self.args, self.kwargs))
        return tuple(tuple(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor))

    def rows(self, tensor: Tensor, per_token: int = 1) -> Tensor:
        """`tensor` as a matrix in fp32, without the rows of padding."""
        return self.without_padding(tensor.reshape(-1, tensor.shape[-1]).float(), per_token)

    def without_padding(self, rows: Tensor, per_token: int = 1) -> Tensor:
        """A token may have one row, or `per_token`."""
        mask = self.mask
        if not (
            isinstance(mask, Tensor)
            and mask.dim() == 2
            and len(rows) in (mask.numel(), mask.numel() * per_token)
        ):
            return rows
        is_real = mask.flatten().to(rows.device) != 0
        return rows[is_real if len(is_real) == len(rows) else is_real.repeat_interleave(per_token)]


def as_samples(samples: Iterable[Any], model: nn.Module) -> list[Sample]:
    description = "a list of tensors, of tuples of arguments or of dicts of keyword arguments"
    if isinstance(samples, Tensor | Mapping | str) or not isinstance(samples, Iterable):
        raise TypeError(f"samples must be {description}; got one {type(samples).__name__}. Put it in a list.")
    checks.instance("model", model, nn.Module, "an nn.Module")
    mask = libraries.library_of(unwrap(model)).mask_argument(unwrap(model))
    found = []
    args: tuple[Any, ...]
    for sample in samples:
        checks.instance("Each sample", sample, Tensor | tuple | list | Mapping, "a tensor, a tuple or a dict")
        if isinstance(sample, Mapping):
            args, kwargs = (), dict(sample)
        else:
            args, kwargs = (sample,) if isinstance(sample, Tensor) else tuple(sample), {}
        padding = kwargs.get(mask)
        if kwargs and _takes_one_dict(unwrap(model), kwargs):
            args, kwargs = (kwargs,), {}
        elif len(args) == 1 and isinstance(args[0], Mapping):
            padding = args[0].get(mask)
        found.append(Sample(args, kwargs, padding))
    if not found:
        raise ValueError("samples is empty.")
    return found


def main_output(output: Any) -> Tensor:
    """The logits or the sentence embedding, or else the first floating-point tensor that is not a scalar."""
    leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    for leaf in (_named(output, "logits"), _named(output, "sentence_embedding"), *leaves):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim():
            return leaf
    raise ValueError(
        f"The model must return a floating-point tensor to compare; got {type(output).__name__}."
    )


def has_logits(output: Any, model: nn.Module) -> bool:
    """Whether the main output is named `logits`, or is as wide as an output head or a vocabulary."""
    width = main_output(output).shape[-1]
    if _named(output, "logits") is not None:
        return width > 1
    if hasattr(output, "last_hidden_state"):
        return False
    heads = [weight for owner, weight in Names(model).matrices if owner.role == HEAD]
    return width > 1 and any(len(weight) == width for weight in heads)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf if callable(leaf) else copy.deepcopy(leaf)


def _named(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _takes_one_dict(model: nn.Module, kwargs: dict[str, Any]) -> bool:
    """As a SentenceTransformer does: it needs one argument, and has none with any of these names."""
    parameters = inspect.signature(model.forward).parameters
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    needed = [each for each in parameters.values() if each.default is each.empty and each.kind in kinds]
    return len(needed) == 1 and parameters.keys().isdisjoint(kwargs)
