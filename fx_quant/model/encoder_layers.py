"""The fast path of `nn.TransformerEncoderLayer`, which older versions of torch trace only at fixed sizes."""

from typing import Any

import torch
from torch import nn

from fx_quant._base.torch_api.operators import TRACES_FUSED_ENCODER_LAYER
from fx_quant.model import extensions

_TAKES_FAST_PATH = "activation_relu_or_gelu"


def is_untraceable(module: nn.Module) -> bool:
    is_affected = isinstance(module, nn.TransformerEncoderLayer) and not TRACES_FUSED_ENCODER_LAYER
    return is_affected and not hasattr(type(module), _TAKES_FAST_PATH)


def make_traceable(module: nn.Module) -> None:
    if is_untraceable(module):
        extensions.extend(module, traceable_members)


def traceable_members(plain: type[nn.Module]) -> dict[str, Any]:
    """Only eager calls take the fast path."""

    def read(layer: nn.Module) -> int:
        return 0 if torch.compiler.is_compiling() else vars(layer)[_TAKES_FAST_PATH]

    def write(layer: nn.Module, value: int) -> None:
        vars(layer)[_TAKES_FAST_PATH] = value

    return {_TAKES_FAST_PATH: property(read, write)}
