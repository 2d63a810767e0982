"""One call of a linear, which can be computed exactly or under any recipe."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from fx_quant._base.torch_api.tensors import FakeTensorMode
from fx_quant.config import Config
from fx_quant.config.calibration import STATISTICS, Calibration, content_of
from fx_quant.graph import value
from fx_quant.model.naming import Names, Owner
from fx_quant.passes import quantize_linears
from fx_quant.recipes import Recipe
from fx_quant.runtime.rewrite import Rewritten, Settings, rewrite


@dataclass(frozen=True)
class Call:
    """One call of a linear. `recipe` is what the config gives it."""

    owner: Owner
    recipe: Recipe
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    previews: "Previews"

    def exact(self) -> Tensor:
        return F.linear(self.x, self.weight, self.bias)

    def quantized(self, recipe: Recipe | None, calibration: Calibration) -> Tensor:
        """What the backend would give."""
        return self.exact() if recipe is None else self.previews.run(self, recipe, calibration)


class Previews:
    """Single linears, as the backend rewrites them."""

    def __init__(self) -> None:
        self._rewritten: dict[object, Rewritten] = {}

    def run(self, call: Call, recipe: Recipe, calibration: Calibration) -> Tensor:
        # With one leading axis, the rewritten graph holds no size of the batch.
        args = [
            call.x.reshape(-1, call.x.shape[-1]),
            call.weight,
            *([] if call.bias is None else [call.bias]),
        ]
        dtype = _result_dtype(call.x)
        contents = {name: content_of(vector) for name, vector in calibration.items()}
        key = recipe, dtype, call.weight.shape, *(arg.dtype for arg in args), *contents.items()
        if key not in self._rewritten:
            self._rewritten[key] = _rewritten_linear(args, dtype, recipe, calibration)
        return self._rewritten[key](*args).view(*call.x.shape[:-1], len(call.weight))


def _result_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _rewritten_linear(
    args: list[Tensor], dtype: torch.dtype, recipe: Recipe, calibration: Calibration
) -> Rewritten:
    graph, holder = Graph(), nn.Module()
    holder.register_buffer("weight", args[1])
    with FakeTensorMode():
        inputs = [graph.placeholder(f"input{index}") for index in range(len(args))]
        for node, arg in zip(inputs, args, strict=True):
            node.meta["example_value"] = torch.empty(arg.shape, dtype=arg.dtype, device=arg.device)
        linear = graph.call_function(F.linear, tuple(inputs))
        linear.meta["example_value"] = value(inputs[0]).new_empty(len(args[0]), len(args[1]), dtype=dtype)
    graph.output(linear)
    fields: Any = {
        each.field: {"weight": calibration[each.name]} for each in STATISTICS if each.name in calibration
    }
    settings = Settings(Config(recipe=recipe, select="all", **fields), [quantize_linears])
    rewritten = rewrite(GraphModule(holder, graph), args, [1], Names(holder), settings)
    if not rewritten.layers[0].rewritten:
        raise ValueError(f"{recipe} cannot be measured here, because {rewritten.layers[0].reason}.")
    return rewritten
