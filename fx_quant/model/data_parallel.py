"""DistributedDataParallel treats compressed weights as it does frozen ones: it sends them once, as it starts.

As buffers, they would be sent before every step, and gloo would refuse those in FP8.
"""

import functools

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@functools.cache
def send_once(kind: type[nn.Module]) -> None:
    """Do so for the buffers of each module of this kind. DDP asks only the outermost module what to skip."""

    def on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and child is not None:
            for prefix, module in child.named_modules():
                for path, buffer in module.named_buffers(prefix) if isinstance(module, kind) else ():
                    parent.parameters_to_ignore.add(path)
                    torch.distributed.broadcast(
                        buffer.view(torch.uint8), group=parent.process_group, group_src=0
                    )

    nn.modules.module.register_module_module_registration_hook(on_wrapping)
