"""Values for the buffers that `state_dict` leaves out, such as a rotary table.

They follow from a model's settings, so the model's own initializer takes priority if there is one.
"""

import copy
import itertools

import torch
from torch import Tensor, nn

from fx_quant._base.fallbacks import Announcer
from fx_quant.deploy.checkpoints.contents import Contents, Member, slots_of
from fx_quant.model.libraries import library_of

NO_VALUE = "{} is on the meta device and in no checkpoint file. Build that tensor on a real device."
# A cast of the whole model rounds these buffers too.
_ROUNDING = {"rtol": 2**-7, "atol": 2**-24}


def value_for(slot: Member, saved: Tensor | None, model: nn.Module, announce: Announcer) -> Tensor:
    assert isinstance(slot.held, Tensor)
    held = None if slot.held.is_meta else slot.held
    found = held if saved is None else saved
    if held is not None and saved is not None and _agree(held, saved):
        return saved
    initial = _initial_value(slot, model)
    if initial is None:
        if found is None:
            raise ValueError(NO_VALUE.format(slot.name))
        return found
    if found is None:
        return initial
    if _agree(found, initial):
        return found
    source = "the model held" if saved is None else "was saved"
    announce(f"{slot.name} is recomputed from the model's settings, which give other values than {source}.")
    return initial


def restore(model: nn.Module, contents: Contents) -> None:
    """Give a model that is loaded already the values that were saved, which a cast may have rounded."""
    announce = Announcer(strict=False)
    for slot in list(slots_of(model)):
        saved = contents.tensors.get(slot.name)
        if slot.is_transient and saved is not None and saved.shape == slot.held.data.shape:
            setattr(
                slot.module, slot.attribute, value_for(slot, saved, model, announce).to(slot.held.data.device)
            )


def _initial_value(slot: Member, model: nn.Module) -> Tensor | None:
    """None if the initializer leaves the buffer as it is, or draws it at random."""
    try:
        first, second = (_initialized(slot, model, filler) for filler in (0, 1))
    except Exception:  # It is the model's own code, run on a copy that it may not expect.
        return None
    return first if not first.is_meta and torch.equal(first, second) else None


def _initialized(slot: Member, model: nn.Module, filler: int) -> Tensor:
    twin = _without_values(slot.module)
    for name, buffer in twin.named_buffers(recurse=False, remove_duplicate=False):
        setattr(twin, name, torch.full(buffer.shape, filler, dtype=buffer.dtype))
    # Use the initializer of the nearest enclosing model.
    around = [
        f for m in model.modules() if (f := library_of(m).initializer(m)) and slot.module in m.modules()
    ]
    with torch.random.fork_rng(devices=[]):
        if around:
            around[-1](twin)
        elif hasattr(twin, "reset_parameters"):
            twin.reset_parameters()  # type: ignore[operator]
    return getattr(twin, slot.attribute)


def _without_values(module: nn.Module) -> nn.Module:
    """A copy on the meta device, which costs no memory and cannot overwrite anything."""
    stand_ins: dict[int, object] = {
        id(each): nn.Parameter(each.to("meta"), False) if isinstance(each, nn.Parameter) else each.to("meta")
        for each in itertools.chain(module.parameters(), module.buffers())
    }
    return copy.deepcopy(module, stand_ins)


def _agree(first: Tensor, second: Tensor) -> bool:
    first, second = first.cpu(), second.cpu()
    if first.shape != second.shape or not (first.is_floating_point() and second.is_floating_point()):
        return torch.equal(first, second)
    return torch.allclose(first.float(), second.float(), **_ROUNDING, equal_nan=True)
