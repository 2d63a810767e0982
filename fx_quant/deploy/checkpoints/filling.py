"""Putting a checkpoint's contents into a model. All checks and all copies come before the first change."""

from collections import defaultdict
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from fx_quant._base import checks
from fx_quant._base.fallbacks import Announcer
from fx_quant._base.torch_api.modules import own_buffers
from fx_quant.deploy.checkpoints import transients
from fx_quant.deploy.checkpoints.contents import Contents, Member, slots_of
from fx_quant.model.naming import modules_by_name
from fx_quant.model.storage import Storage, set_weight

Held = Tensor | Storage


class Mismatch(ValueError):
    """The checkpoint's tensors have other names than the model's."""


def fill(model: nn.Module, contents: Contents, device: torch.device | None) -> None:
    slots = list(slots_of(model))
    offered: dict[str, Held] = {**contents.tensors, **contents.storages}
    sources = _match(slots, offered, set(filter(contents.is_optional, offered)))
    announce = Announcer(strict=False)
    for slot in slots:
        if slot.is_transient:
            saved = cast(Tensor | None, sources.get(slot.name))
            sources[slot.name] = transients.value_for(slot, saved, model, announce)
    for path, module in modules_by_name(model).items():
        for attribute, held in vars(module).items():
            if isinstance(held, Tensor) and held.is_meta:
                raise ValueError(transients.NO_VALUE.format(f"{path}.{attribute}".lstrip(".")))
    copies: dict[int, Held] = {}
    for slot in slots:
        if id(sources[slot.name]) not in copies:
            copies[id(sources[slot.name])] = _copy_for(slot, sources[slot.name], device)
    for slot in slots:
        new = copies[id(sources[slot.name])]
        if isinstance(new, Storage | nn.Parameter) and slot.attribute not in own_buffers(slot.module):
            set_weight(slot.module, slot.attribute, new)
        else:
            setattr(slot.module, slot.attribute, new)


def _match(slots: list[Member], offered: dict[str, Held], optional: set[str]) -> dict[str, Held]:
    """The value for each slot, except non-persistent buffers that the checkpoint does not fill."""
    names = [slot.name for slot in slots]
    ties = defaultdict(list)
    for slot in slots:
        ties[id(slot.held)].append(slot)
    sources, missing = {}, []
    for slot in slots:
        found = [offered[tied.name] for tied in ties[id(slot.held)] if tied.name in offered]
        if slot.is_transient and (not found or _shape(found[0]) != _shape(slot.held)):
            continue
        if not found:
            missing.append(slot.name)
            continue
        check_shape(slot.name, _shape(found[0]), _shape(slot.held))
        if not all(_is_same(found[0], other) for other in found[1:]):
            raise ValueError(
                f"{slot.name} is tied to another weight in the model, but differs from it there."
            )
        if isinstance(found[0], Storage) and slot.attribute in own_buffers(slot.module):
            raise ValueError(f"{slot.name} is a compressed weight there, and a buffer in the model.")
        sources[slot.name] = found[0]
    check_names(missing, sorted(offered.keys() - names - optional))
    return sources


def check_shape(name: str, found: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if found != needed:
        raise ValueError(f"{name} is {found} there, and {needed} in the model.")


def check_names(missing: list[str], unknown: list[str]) -> None:
    complaints = [f"it lacks {_some(missing)}."] if missing else []
    if unknown:
        complaints.append(f"the model has no {_some(unknown)}.{checks.suggestion(unknown[0], missing)}")
    if complaints:
        raise Mismatch(" Also, ".join(complaints))


def _copy_for(slot: Member, source: Held, device: torch.device | None) -> Held:
    """Always a copy, so that the model does not depend on the file staying as it is."""
    device = device or slot.held.data.device
    device = torch.device("cpu") if device.type == "meta" else device
    if isinstance(source, Storage):
        parts = {name: tensor.to(device, copy=True) for name, tensor in source.named_buffers()}
        return Storage(source.packing, source.dtype, **parts)
    tensor = source.to(device, copy=True)
    if slot.attribute in own_buffers(slot.module):
        return tensor
    is_trained = isinstance(slot.held, Storage) or slot.held.requires_grad
    return nn.Parameter(tensor, is_trained and tensor.is_floating_point())


def _shape(held: Held) -> tuple[int, ...]:
    return held.packing.shape if isinstance(held, Storage) else tuple(held.shape)


def _is_same(first: Held, second: Held) -> bool:
    if isinstance(first, Storage) and isinstance(second, Storage):
        return first is second or torch.equal(first.weight(), second.weight())
    return (
        isinstance(first, Tensor)
        and isinstance(second, Tensor)
        and (first is second or torch.equal(first, second))
    )


def _some(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others)} more" if others else first
