"""The contestants. Each takes a fresh bf16 model and compiles it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import fx_quant
from fx_quant import passes

Model = Callable[..., Any]


def bf16(model: Model) -> Model:
    return torch.compile(model, dynamic=False)


def torchao(model: nn.Module) -> Model:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    # Left to itself, torchao changes Inductor's settings for the whole process, and so for the others too.
    quantize_(
        model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    )
    return torch.compile(model, dynamic=False)


def convert_for_training(model: nn.Module) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name("rowwise"))


def torchao_for_training(model: nn.Module) -> Model:
    convert_for_training(model)
    return torch.compile(model, dynamic=False)


def ours(model: Model, **config: Any) -> Model:
    return torch.compile(model, backend=fx_quant.backend(fx_quant.Config(**config)), dynamic=False)


def unfused(model: Model) -> Model:
    fusions = (
        passes.merge_siblings,
        passes.fuse_norms,
        passes.fuse_activations,
        passes.fuse_concatenations,
        passes.fuse_gates,
    )
    plain = [each for each in fx_quant.default_passes() if each not in fusions]
    return torch.compile(model, backend=fx_quant.backend(passes=plain), dynamic=False)


VARIANTS: dict[str, Callable[..., Model]] = {
    "bf16": bf16,
    "torchao": torchao,
    "fx_quant": ours,
    "unfused": unfused,
}
