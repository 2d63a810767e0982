"""The hooks with which transformers collects hidden states and attentions.

They stay on a model after their first use, and read a `ContextVar`, which an older Dynamo cannot trace.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from fx_quant._base.torch_api.modules import forward_hooks_of
from fx_quant.integrations.transformers.private import collected_outputs, is_collecting_hook


def hide_idle_hooks(model: nn.Module) -> None:
    """A graph then leaves out those that have nothing to collect. Its caller keys it by what is collected."""
    for hooks in map(forward_hooks_of, model.modules()):
        hooks.update(
            {number: _unless_idle(hook) for number, hook in hooks.items() if is_collecting_hook(hook)}
        )


def _unless_idle(hook: Any) -> Any:
    output = inspect.getclosurevars(hook).nonlocals["key"]

    def collect(*args: Any) -> None:
        if not torch.compiler.is_compiling() or _is_collected(output):
            hook(*args)

    return functools.update_wrapper(collect, hook, assigned=["__module__"])


@torch.compiler.assume_constant_result
def _is_collected(output: str) -> bool:
    return output in collected_outputs()
