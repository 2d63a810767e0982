"""`fx_quant.compile`: compile a model where it stands, so that its own methods use the result."""

import functools
import types
from typing import Any

import torch
from torch import nn

from fx_quant._base import checks
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.modules import compiled_inner
from fx_quant.config import Config
from fx_quant.model.libraries import library_of
from fx_quant.runtime.backend import Backend, backend


def compile(model: nn.Module, cfg: Config | None = None, **torch_compile_kwargs: Any) -> Backend:
    """Compile `model` in place, so that `model(...)` and `model.generate(...)` run in FP8."""
    checks.instance("model", model, nn.Module, "an nn.Module")
    if "backend" in torch_compile_kwargs:
        raise TypeError("fx_quant.compile makes its own backend; use torch.compile to pass one.")
    if compiled_inner(model) is not None:
        raise TypeError("This model is already wrapped by torch.compile; pass the model itself.")
    compiler = backend(cfg, model=model)
    for module in _entry_points(model):
        _compile_forward(module, backend=compiler, **torch_compile_kwargs)
    return compiler


def _entry_points(model: nn.Module) -> list[nn.Module]:
    """The model, and the modules that a `generate()` calls directly."""
    found = [model]
    for module in model.modules():
        found += [module] if hasattr(type(module), "generate") else []
        found += library_of(module).entry_points(module)
    return list(dict.fromkeys(found))


def _compile_forward(module: Any, **options: Any) -> None:
    # Dynamo skips frames of torch's own modules, so it needs a function of ours to start from.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._fx_quant_forward(*args, **kwargs)

    dynamo.isolate(forward)
    compiled = torch.compile(forward, **options)

    @functools.wraps(type(module).forward)  # generate() reads the signature.
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        return compiled(self, *args, **kwargs)

    # Bound methods, unlike closures, follow the module through `copy.deepcopy`.
    vars(module).setdefault("_fx_quant_forward", module.forward)
    module.forward = types.MethodType(run, module)
    library_of(module).after_compile(module)
