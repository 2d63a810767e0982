"""The `kernels` package, with which transformers swaps layers for kernels from the hub.

Such a kernel is one opaque op, which nothing can be fused with. And even where none is loaded, a module that
could use one sets a variable around its forward, which Dynamo refuses under gradient checkpointing.
"""

import functools
import logging
from typing import Any

import torch
from torch import nn

from fx_quant._base.torch_api import dynamo
from fx_quant.model import extensions

log = logging.getLogger("fx_quant")

# What the package leaves on a module: the functions that it may swap, and the source of a loaded kernel.
_SWAPPABLE, _LOADED = "_kernel_funcs", "_kernel_repo"
_ALLOWED = "_fx_quant_allows_side_effects"


def hide_work(model: nn.Module) -> bool:
    layers = [
        each for module in model.modules() for each in (module, *vars(module).get(_SWAPPABLE, {}).values())
    ]
    if _has_default_kernels(model) and any(_LOADED in vars(each) for each in layers):
        return True
    # Other tools checkpoint too, and leave no sign of it on the model.
    return torch.is_grad_enabled() and model.training and bool(_with_side_effects(model))


def expose_work(model: Any) -> None:
    if _has_default_kernels(model):
        log.info("%s no longer uses the hub's kernels, which would prevent fusions", type(model).__name__)
        model.reset_kernels()
    for module in _with_side_effects(model):
        extensions.extend(module, traceable_members)


def traceable_members(plain: type[nn.Module]) -> dict[str, Any]:
    """The variable is put back before the forward returns, so the backward pass need not set it again."""

    @functools.wraps(plain.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return dynamo.call_with_side_effects(plain.forward, self, *args, **kwargs)

    return {"forward": forward, _ALLOWED: True}


def _has_default_kernels(model: Any) -> bool:
    """Versions that lack `reset_kernels` load kernels only on request, and a `kernel_config` is a request."""
    return hasattr(type(model), "reset_kernels") and model.use_kernels and model.kernel_config is None


def _with_side_effects(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if _SWAPPABLE in vars(each) and not hasattr(each, _ALLOWED)]
