"""The tables in which an `nn.Module` keeps its own state. Changing one runs no hook and no property."""

from typing import Any

from torch import nn


def own_parameters(module: nn.Module) -> Any:
    return module._parameters


def own_buffers(module: nn.Module) -> Any:
    return module._buffers


def own_children(module: nn.Module) -> Any:
    return module._modules


def children_so_far(module: nn.Module) -> list[nn.Module]:
    """Safe for a module that another thread is still building."""
    return list(vars(module).get("_modules", {}).values())


def is_transient(module: nn.Module, buffer: str) -> bool:
    """Whether `state_dict` leaves the buffer out."""
    return buffer in module._non_persistent_buffers_set


def is_fsdp_managed(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def compiled_inner(module: nn.Module) -> nn.Module | None:
    """The model inside what `torch.compile(model)` returns, or None for any other module."""
    return module._modules.get("_orig_mod")


def is_compiled_by_torch(module: nn.Module) -> bool:
    return compiled_inner(module) is not None or module._compiled_call_impl is not None


def forward_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


CHILDREN = "_modules"  # The attribute that holds them.
call_with_hooks = nn.Module._call_impl


def redirect_calls(module: nn.Module, function: Any) -> None:
    """As `Module.compile` does it, with no change of class. A copy of the module is not redirected."""
    module._compiled_call_impl = function


def own_tensor(module: nn.Module, name: str) -> Any:
    """The parameter or buffer `name`, or None."""
    parameters = module._parameters
    return parameters[name] if name in parameters else module._buffers.get(name)


def has_any_hooks(module: nn.Module) -> bool:
    """Its own or global ones, for the forward or the backward pass."""
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    return any(getattr(module, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}") for kind in kinds)


def has_forward_hooks(modules: list[nn.Module]) -> bool:
    """Those of transformers and PEFT do not count. They only collect outputs and pass arguments on."""
    tables = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    tables += [table for each in modules for table in (each._forward_hooks, each._forward_pre_hooks) if table]
    hooks = (hook for table in tables for hook in table.values())
    return any(
        not getattr(getattr(hook, "func", hook), "__module__", "").startswith(("transformers.", "peft."))
        for hook in hooks
    )
