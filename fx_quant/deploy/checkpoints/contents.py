"""All that a checkpoint holds of a model, whatever its layout."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fx_quant._base.torch_api.modules import is_transient, own_buffers, own_parameters
from fx_quant.model.libraries import check_holds_values
from fx_quant.model.naming import modules_by_name
from fx_quant.model.storage import Storage, storages_of
from fx_quant.numerics.formats import FORMATS, SmallFloat
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.numerics.scales import real_scale


@dataclass
class Contents:
    """By name, as in the uncompressed model. Tied names hold the same object."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    storages: dict[str, Storage] = field(default_factory=dict)
    # The buffers that `state_dict` leaves out, such as a rotary table.
    transient: set[str] = field(default_factory=set)
    # Whether the dtypes are those that the model had. Other writers count on the loader to cast.
    has_own_dtypes: bool = True
    # Whether each compressed matrix is [N, K], even if the model has it as [K, N].
    has_linears: bool = False

    def is_optional(self, name: str) -> bool:
        """Whether the model may lack this tensor. GPTQ's writers give every layer a bias."""
        is_bias = name.endswith(".bias") and name.removesuffix("bias") + "weight" in self.storages
        return name in self.transient or (is_bias and name in self.tensors and not self.tensors[name].any())


@dataclass(frozen=True)
class Member:
    """A module's parameter, buffer or compressed weight."""

    name: str
    module: nn.Module
    attribute: str
    held: Tensor | Storage

    @property
    def is_transient(self) -> bool:
        return is_transient(self.module, self.attribute)


def slots_of(model: nn.Module) -> Iterator[Member]:
    for path, module in modules_by_name(model).items():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(f"{path or 'The model'} has extra state, which a safetensors file cannot hold.")
        for attribute, held in {
            **own_parameters(module),
            **own_buffers(module),
            **storages_of(module),
        }.items():
            if held is not None:
                yield Member(f"{path}.{attribute}".lstrip("."), module, attribute, held)


def contents_of(model: nn.Module) -> Contents:
    contents = Contents()
    check_holds_values(model)
    for slot in slots_of(model):
        tensor = slot.held.data if isinstance(slot.held, Storage) else slot.held
        if tensor.is_meta or tensor.is_sparse or type(tensor) not in (Tensor, nn.Parameter):
            raise ValueError(f"{slot.name} is on the meta device, sparse or sharded, and cannot be saved.")
        if isinstance(slot.held, Storage):
            if slot.held.dtype not in FLOAT_DTYPES:
                raise ValueError(f"{slot.name} is cast to {slot.held.dtype}, which cannot be saved.")
            contents.storages[slot.name] = slot.held
        else:
            contents.tensors[slot.name] = slot.held
        if slot.is_transient:
            contents.transient.add(slot.name)
    return contents


def first_fault(contents: Contents) -> str | None:
    """Describes a stored value that would make a layer's output non-finite, or flip its sign."""
    for name, storage in contents.storages.items():
        scale = real_scale(storage.scale)
        for part, values in {"scale": scale, **storage.calibration}.items():
            if not values.isfinite().all():
                return f"the {part} of {name} holds NaN or infinity"
        # Integers have one more code below zero, so some writers give it to the peak, whatever its sign.
        # bitsandbytes' double quantization can take a small scale below zero.
        if (scale < 0).any() and isinstance(FORMATS[storage.packing.spec.format], SmallFloat):
            return f"the scale of {name} holds a negative number"
        if (
            storage.is_reordered
            and (storage.order.sort().values.cpu() != torch.arange(storage.packing.width)).any()
        ):
            return f"the order of {name} does not name each input once"
        if "balance" in storage.calibration and (storage.calibration["balance"] <= 0).any():
            return f"the balance of {name} is not positive"
    return None


def first_names(named: dict[str, Tensor] | dict[str, Storage]) -> dict[str, str]:
    """For each name, the first that holds the same object."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(held), name) for name, held in named.items()}
