"""A compressed weight, and how it takes a parameter's place in a module.

The weight becomes a property that dequantizes. So any code that reads it still works, and a traced graph
shows the stored tensors, which the passes hand straight to the GEMM.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from fx_quant import ops
from fx_quant._base.fallbacks import FallbackWarning
from fx_quant._base.torch_api.modules import own_children, own_parameters
from fx_quant.config.calibration import FIELDS, Calibration, content_of, effects_of
from fx_quant.model import data_parallel, extensions, libraries
from fx_quant.model.read_only import REFUSAL, ReadOnly
from fx_quant.numerics import quantization, stacks
from fx_quant.numerics.references import FLOAT_DTYPES, response_to
from fx_quant.numerics.spec import Spec, fit
from fx_quant.ops.arguments import stored_as
from fx_quant.recipes import Recipe

SUFFIX = "_storage"
PARTS = ("data", "scale", "order", "mean", "offset", "balance")
_ROUNDED_AWAY = (
    "fx_quant: rounding a merged weight again gave an error of more than half the adapter's change. To keep "
    "that change, leave the adapter unmerged, or merge it into the original model and compress that."
)

Quantize = Callable[[Tensor, Spec], quantization.Quantized]

# The modules that have held each Storage. Kept out of the Storage, which has to stay fit for a pickle.
_holders: "weakref.WeakKeyDictionary[Storage, weakref.WeakSet[nn.Module]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Packing:
    """How one weight is compressed. `shape` is the parameter's, which `is_transposed` if it ends in [K, N].

    A stack of experts has one more axis in front.
    """

    recipe: Recipe
    shape: tuple[int, ...]
    is_transposed: bool = False
    notes: tuple[str, ...] = field(default=(), compare=False)  # For the report.

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def outputs(self) -> int:
        return self.shape[-1 if self.is_transposed else -2]

    @property
    def width(self) -> int:
        return self.shape[-2 if self.is_transposed else -1]

    @property
    def spec(self) -> Spec:
        return self.spec_under(self.recipe)

    def spec_under(self, recipe: Recipe) -> Spec:
        return (stacks.fit_stack if self.is_stack else fit)(recipe.forward.right, self.outputs, self.width)[0]

    def pack(
        self, weight: Tensor, calibration: Calibration, quantize: Quantize = quantization.quantize
    ) -> dict[str, Tensor]:
        """The tensors that store `weight`, by name."""
        weight = weight.mT if self.is_transposed else weight
        kept = {name: vector.to(weight.device, copy=True) for name, vector in calibration.items()}
        if "mean" in kept:  # It takes the exact weight, which will be gone.
            kept["offset"] = response_to(kept["mean"], weight)
        if "balance" in kept:
            weight = quantization.calibrated(weight, balance=quantization.for_the_weight(kept["balance"]))
        data, scale = quantize(self.padded(weight), self.spec)
        return {"data": data, "scale": scale, **kept}

    def padded(self, weight: Tensor) -> Tensor:
        return stacks.padded(weight, self.spec) if self.is_stack else weight

    def blank(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A meta tensor like the weight, with the summed axis last."""
        return torch.empty(*self.shape[:-2], self.outputs, self.width, dtype=dtype, device="meta")

    def check(self, name: str, parts: dict[str, Tensor]) -> None:
        """Check that tensors from a file have the shapes and dtypes that this packing stores."""
        weight = self.blank()
        expected = dict(zip(PARTS, quantization.allocate(self.padded(weight), self.spec), strict=False))
        expected |= {n: weight.new_empty(self.width, dtype=parts[n].dtype) for n in FIELDS.keys() & parts}
        expected |= {"offset": weight.new_empty(weight.shape[:-1])} if "mean" in parts else {}
        if "order" in parts:
            expected["order"] = weight.new_empty((*self.shape[:-2], self.width), dtype=torch.int64)
        for part in PARTS:
            found, needed = (_kind(each.get(part)) for each in (parts, expected))
            if found != needed:
                raise ValueError(f"the {part} of {name} is {found}, and must be {needed}.")


class Storage(nn.Module):
    """`data` and `scale` are of the [N, K] or [E, N, K] weight. Modules that tie a weight share one.

    The layer's calibration tensors are buffers too. If its groups are not neighbouring columns, the columns
    are stored sorted, and `order` gives each one's input.
    """

    data: Tensor
    scale: Tensor
    balance: Tensor | None
    order: Tensor  # Only if it `is_reordered`.
    loads = 0  # Of state dicts, each of which may bring another calibration or order.
    # These defaults also serve pickles from earlier releases.
    _unpadded: int | None = None  # The rows of each expert, if more are stored.
    _rotation, _is_balanced, is_reordered = 0, False, False
    order_digest: str | None = None  # Layers with the same one can share their reordered input.

    def __init__(self, packing: Packing, dtype: torch.dtype, **tensors: Tensor) -> None:
        super().__init__()
        self.packing, self.dtype = packing, dtype
        # Dynamo guards on whatever a traced call reads, so that is kept plain.
        self._decoding = packing.width, *stored_as(packing.spec).values(), packing.is_transposed
        self._rotation, self._is_balanced = packing.spec.rotation or 0, "balance" in tensors
        if packing.is_stack and stacks.padding_for(packing.spec, packing.outputs):
            self._unpadded = packing.outputs
        for name in PARTS:
            self.register_buffer(name, tensors.get(name))
        if "order" in tensors:
            self.is_reordered, self.order_digest = True, content_of(tensors["order"])

    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            balance, order = (
                self.balance if self._is_balanced else None,
                self.order if self.is_reordered else None,
            )
            return self._dequantize(self.data, self.scale, self.dtype, balance, order)
        (read, device), dtype = self._reader(), self.dtype

        compute = functools.partial(self._read_weight, read, dtype)
        geometry = self._as_the_parameter(self.packing.padded(self.packing.blank(dtype)))
        weight = ReadOnly(compute, geometry, device)
        weight.source, weight.compute_part = self, compute if self.packing.is_stack else None
        weight.store = None if self.data.is_meta else self._store
        return weight

    @torch.no_grad()
    def _store(self, weight: Tensor) -> None:
        before, given = self.dequantized().float(), weight.float()
        calibration = {name: each for name, each in self.calibration.items() if name in FIELDS}
        axis = -2 if self.packing.is_transposed else -1
        in_order = (
            given if not self.is_reordered else given.take_along_dim(self.order.unsqueeze(-3 - axis), axis)
        )
        parts = self.packing.pack(in_order, calibration)
        if "offset" in parts:  # It holds the exact weight's response, so it takes only the change's.
            change = given - before
            parts["offset"] = self.calibration["offset"] + response_to(
                calibration["mean"], change.mT if self.packing.is_transposed else change
            )
        for name, part in parts.items():
            setattr(self, name, part.to(getattr(self, name).dtype))
        self.loads += bool(calibration)
        if (self.dequantized() - given).norm() > (given - before).norm() / 2:
            warnings.warn(_ROUNDED_AWAY, FallbackWarning, stacklevel=1)

    def _reader(self) -> tuple[Callable[[str], Tensor], torch.device]:
        for offloader in libraries.offloaders_of(self) if self.data.is_meta else ():
            if fetcher := offloader.fetcher(self):
                return fetcher
        # These aliases keep their memory for a backward pass, even if the buffers are offloaded before it.
        return {name: part.detach() for name, part in self.named_buffers()}.__getitem__, self.data.device

    def _read_weight(
        self, read: Callable[[str], Tensor], dtype: torch.dtype, expert: int | None = None
    ) -> Tensor:
        data, scale = read("data"), read("scale")
        order = read("order") if self.is_reordered else None
        if expert is not None:
            data, scale = data[expert], stacks.scales_by_expert(scale, len(data))[expert]
            order = None if order is None else order[expert]
        return self._dequantize(data, scale, dtype, read("balance") if self._is_balanced else None, order)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in libraries.HOOKING_ATTRIBUTES:
            for holder in list(_holders.get(self, ())):
                _offer_to_offloaders(holder)

    def extra_repr(self) -> str:
        return ", ".join([str(self.packing.recipe), *effects_of(self.calibration)])

    @property
    def calibration(self) -> Calibration:
        # A pickle from an earlier release lacks the names that came later.
        return {name: held for name in PARTS[3:] if (held := getattr(self, name, None)) is not None}

    def dequantized(self) -> Tensor:
        return self._read_weight(self._reader()[0], self.dtype)

    def _dequantize(
        self, data: Tensor, scale: Tensor, dtype: torch.dtype, balance: Tensor | None, order: Tensor | None
    ) -> Tensor:
        width, format, tile, _ = self._decoding
        return self._as_the_parameter(
            ops.dequantize(data, scale, width, dtype, format, tile, self._rotation, balance, order)
        )

    def _as_the_parameter(self, stored: Tensor) -> Tensor:
        weight = stored if self._unpadded is None else stored.narrow(-2, 0, self._unpadded)
        return weight.transpose(-2, -1) if self._decoding[-1] else weight

    @property
    def encoding(self) -> Tensor:
        """Saved in the state dict, because the bytes alone do not tell two formats apart."""
        text = f"{self._decoding} {self.data.dtype} {self.scale.dtype}"
        text += f" rotated in {self._rotation}s" if self._rotation else ""
        text += " balanced" if self._is_balanced else ""
        text += " reordered" if self.is_reordered else ""
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    @property
    def _tied_weights_keys(self) -> None:
        """transformers asks each module for this before it saves, even if it was given the state dict."""
        _check_no_library_is_saving()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _check_no_library_is_saving()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}encoding"] = self.encoding

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if not torch.equal(state_dict.pop(f"{prefix}encoding", self.encoding).cpu(), self.encoding):
            raise ValueError(
                f"{prefix.removesuffix(f'{SUFFIX}.')} is compressed as {self.packing.recipe} here, and in "
                "another way in the state dict, or in another order. "
                "fx_quant.save and fx_quant.load carry the recipe along."
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self.loads += bool(self.calibration) or self.is_reordered
        if self.is_reordered and not self.order.is_meta:
            self.order_digest = content_of(self.order)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast changes what the weight is dequantized to. The stored tensors only ever move."""
        sample = fn(self.data.new_empty(0, dtype=self.dtype))
        self.dtype = sample.dtype
        for name, tensor in self.named_buffers():
            as_bytes = tensor.view(torch.uint8)
            moved = fn(as_bytes)
            if moved is not as_bytes:
                is_intact = moved.dtype == torch.uint8  # `Module.type` casts even integers.
                setattr(self, name, moved.view(tensor.dtype) if is_intact else tensor.to(sample.device))
        return self


def storages_of(module: nn.Module) -> dict[str, Storage]:
    """The module's own compressed weights, by attribute."""
    children = own_children(module).items()
    return {name.removesuffix(SUFFIX): child for name, child in children if isinstance(child, Storage)}


def set_weight(module: nn.Module, attribute: str, weight: Storage | nn.Parameter) -> None:
    """Put `weight` in the place of the parameter or the compressed weight at `attribute`."""
    if isinstance(weight, Storage):
        own_parameters(module).pop(attribute, None)
        own_children(module)[attribute + SUFFIX] = weight.train(module.training)
    else:
        own_children(module).pop(attribute + SUFFIX, None)
        own_parameters(module)[attribute] = weight
    if attributes := frozenset(storages_of(module)):
        extensions.extend(module, compressed_members, attributes)
        _remember_holder(module)
    else:
        extensions.retract(module, compressed_members)


def compressed_members(plain: type[nn.Module], attributes: frozenset[str]) -> dict[str, Any]:
    def getter(child: str) -> property:
        return property(lambda module: getattr(module, child).weight())

    def guarded_setattr(module: nn.Module, name: str, value: Any) -> None:
        if name not in attributes:
            plain.__setattr__(module, name, value)
            if name in libraries.HOOKING_ATTRIBUTES:
                _offer_to_offloaders(module)
        # PEFT assigns a layer's weight back to it when it unloads an adapter.
        elif getattr(value, "source", None) is not storages_of(module)[name]:
            raise RuntimeError(REFUSAL)

    def set_state(module: nn.Module, state: Any) -> None:
        plain.__setstate__(module, state)
        _remember_holder(module)
        if any(libraries.library_of(each).trains_copies(each) for each in libraries.callers("update")):
            for attribute, storage in storages_of(module).items():
                set_weight(module, attribute, nn.Parameter(storage.dequantized().contiguous()))

    def load(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # Even if the load is not strict, which would leave the old weight among new ones.
        for key in (prefix + attribute for attribute in attributes):
            if key in state_dict and state_dict[key].dtype in FLOAT_DTYPES:
                rest[-1].append(f"{key} is compressed in the model, and not in the state dict. {REFUSAL}")
        plain._load_from_state_dict(module, state_dict, prefix, *rest)  # noqa: SLF001

    getters = {attribute: getter(attribute + SUFFIX) for attribute in attributes}
    return {
        "__setattr__": guarded_setattr,
        "__setstate__": set_state,
        "_load_from_state_dict": load,
    } | getters


def _check_no_library_is_saving() -> None:
    """A model that was given a compressed part later still has its library's own `save_pretrained`."""
    savers = libraries.callers("save_pretrained")
    if any(libraries.library_of(each).saves_without_scales(each) for each in savers):
        raise RuntimeError(
            "save_pretrained would lose the weights that were compressed before they became part of this "
            "model. Use fx_quant.save(model, dir)."
        )


def _remember_holder(module: nn.Module) -> None:
    data_parallel.send_once(Storage)
    for storage in storages_of(module).values():
        _holders.setdefault(storage, weakref.WeakSet()).add(module)


def _offer_to_offloaders(layer: nn.Module) -> None:
    for offloader in libraries.offloaders_of(layer, *storages_of(layer).values()):
        offloader.adopt(layer)


def _kind(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"{tensor.dtype} of shape {tuple(tensor.shape)}"
