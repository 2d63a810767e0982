"""Putting a checkpoint's contents into a model. All checks and all copies come before the first change."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fx_quant import checks
from fx_quant.checkpoints.contents import Contents, Slot, slots_of
from fx_quant.naming import modules_by_name
from fx_quant.storage import Storage, set_weight

Held = Tensor | Storage


def fill(model: nn.Module, contents: Contents, device: torch.device | None) -> None:
    slots = list(slots_of(model))
    offered: dict[str, Held] = {**contents.tensors, **contents.storages}
    sources = _match(slots, offered, contents.transient)
    sources |= _recomputed(model, [slot for slot in slots if slot.name not in sources])
    for path, module in modules_by_name(model).items():
        for attribute, held in vars(module).items():
            if isinstance(held, Tensor) and held.is_meta:
                raise ValueError(_NO_VALUE.format(f"{path}.{attribute}".lstrip(".")))
    copies: dict[int, Held] = {}
    for slot in slots:
        if id(sources[slot.name]) not in copies:
            copies[id(sources[slot.name])] = _copy_for(slot, sources[slot.name], device)
    for slot in slots:
        new = copies[id(sources[slot.name])]
        if isinstance(new, Storage | nn.Parameter) and slot.attribute not in slot.module._buffers:
            set_weight(slot.module, slot.attribute, new)
        else:
            setattr(slot.module, slot.attribute, new)


_NO_VALUE = "{} is on the meta device and in no checkpoint file. Build that tensor on a real device."


def _match(slots: list[Slot], offered: dict[str, Held], transient: set[str]) -> dict[str, Held]:
    """What goes in each slot, but for transient buffers that the checkpoint has no use for."""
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
        if _shape(found[0]) != _shape(slot.held):
            raise ValueError(
                f"{slot.name} is {_shape(found[0])} there, and {_shape(slot.held)} in the model."
            )
        if not all(_is_same(found[0], other) for other in found[1:]):
            raise ValueError(
                f"{slot.name} is tied to another weight in the model, but differs from it there."
            )
        if isinstance(found[0], Storage) and slot.attribute in slot.module._buffers:
            raise ValueError(f"{slot.name} is a compressed weight there, and a buffer in the model.")
        sources[slot.name] = found[0]
    unknown = sorted(offered.keys() - names - transient)
    complaints = [f"it lacks {_some(missing)}."] if missing else []
    if unknown:
        complaints.append(f"the model has no {_some(unknown)}.{checks.suggestion(unknown[0], missing)}")
    if complaints:
        raise ValueError(" Also, ".join(complaints))
    return sources


def _recomputed(model: nn.Module, slots: list[Slot]) -> dict[str, Held]:
    """Transient buffers: as they are, or if they are on the meta device, as their module initializes them."""

    @functools.cache
    def initialized(module: nn.Module, filler: int) -> nn.Module:
        # On a copy whose parameters have no values, so that nothing else is overwritten.
        memo: dict[int, object] = {
            id(each): nn.Parameter(each.to("meta"), False) for each in module.parameters()
        }
        twin = copy.deepcopy(module, memo)
        for name, buffer in twin.named_buffers(recurse=False, remove_duplicate=False):
            setattr(twin, name, torch.full(buffer.shape, filler, dtype=buffer.dtype))
        # The nearest Hugging Face model around a module knows how.
        around = [
            each for each in model.modules() if hasattr(each, "_init_weights") and module in each.modules()
        ]
        if around:
            around[-1]._init_weights(twin)  # type: ignore[operator]
        elif hasattr(twin, "reset_parameters"):
            twin.reset_parameters()  # type: ignore[operator]
        return twin

    found = {slot.name: slot.held for slot in slots}
    for slot in slots:
        if _device(slot.held).type == "meta":
            first, second = (getattr(initialized(slot.module, filler), slot.attribute) for filler in (0, 1))
            if first.is_meta or not torch.equal(first, second):  # Else the filler still shows.
                raise ValueError(_NO_VALUE.format(slot.name))
            found[slot.name] = first
    return found


def _copy_for(slot: Slot, source: Held, device: torch.device | None) -> Held:
    """Always a copy, so that the model does not depend on the file staying as it is."""
    device = device or _device(slot.held)
    device = torch.device("cpu") if device.type == "meta" else device
    if isinstance(source, Storage):
        parts = {name: tensor.to(device, copy=True) for name, tensor in source.named_buffers()}
        return Storage(source.packing, source.dtype, **parts)
    tensor = source.to(device, copy=True)
    if slot.attribute in slot.module._buffers:
        return tensor
    is_trained = isinstance(slot.held, Storage) or slot.held.requires_grad
    return nn.Parameter(tensor, is_trained and tensor.is_floating_point())


def _shape(held: Held) -> tuple[int, ...]:
    return held.packing.shape if isinstance(held, Storage) else tuple(held.shape)


def _device(held: Held) -> torch.device:
    return held.data.device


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
