"""`fx_quant.compile`: compile a model where it stands, so that its own methods use the result."""

import functools
import types
from typing import Any

import torch
from torch import nn

from fx_quant import checks, torch_compat
from fx_quant.compiler import Backend, backend
from fx_quant.config import Config


def compile(model: nn.Module, cfg: Config | None = None, **torch_compile_kwargs: Any) -> Backend:
    """Compile `model` in place, so that `model(...)` and `model.generate(...)` run in FP8."""
    checks.instance("model", model, nn.Module, "an nn.Module")
    if "backend" in torch_compile_kwargs:
        raise TypeError("fx_quant.compile makes its own backend; use torch.compile to pass one.")
    if isinstance(model, torch._dynamo.OptimizedModule):
        raise TypeError("This model is already wrapped by torch.compile; pass the model itself.")
    compiler = backend(cfg, model=model)
    for module in _entry_points(model):
        _compile_forward(module, backend=compiler, **torch_compile_kwargs)
    return compiler


def _entry_points(model: nn.Module) -> list[nn.Module]:
    """The model, and the modules that Hugging Face's `generate()` calls directly."""
    found = [model]
    for module in model.modules():
        if hasattr(type(module), "generate"):
            found.append(module)
            if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
                found.append(module.get_encoder())  # type: ignore[operator]
    return list(dict.fromkeys(found))


def _compile_forward(module: Any, **options: Any) -> None:
    # Dynamo skips frames of torch's own modules, so it needs a function of ours to start from.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._fx_quant_forward(*args, **kwargs)

    torch_compat.isolate(forward)
    compiled = torch.compile(forward, **options)

    @functools.wraps(type(module).forward)  # generate() reads the signature.
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        return compiled(self, *args, **kwargs)

    # Bound methods, unlike closures, follow the module through `copy.deepcopy`.
    vars(module).setdefault("_fx_quant_forward", module.forward)
    module.forward = types.MethodType(run, module)
    if hasattr(type(module), "get_compiled_call"):
        module.get_compiled_call = types.MethodType(get_compiled_call, module)


def get_compiled_call(self: nn.Module, compile_config: object = None) -> Any:
    """With a static cache, `generate()` would compile the model again, with stock Inductor in 16 bits."""
    return self.__call__
