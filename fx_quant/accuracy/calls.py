"""One call of a layer, which can be computed exactly or under any recipe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from fx_quant import ops
from fx_quant._base.torch_api.tensors import FakeTensorMode
from fx_quant.config import Config, Rule
from fx_quant.config.calibration import FIELDS, Calibration, content_of
from fx_quant.graph import value
from fx_quant.graph.behaviour import declare_read_only
from fx_quant.model.naming import Names, Owner
from fx_quant.numerics.prefill import PREFILLS
from fx_quant.numerics.stacks import grouped_linear
from fx_quant.passes import quantize_experts, quantize_linears
from fx_quant.recipes import Recipe
from fx_quant.runtime.rewrite import Rewritten, Settings, rewrite


@dataclass(frozen=True)
class Call:
    """One call of a layer. `recipe` is what the config gives it."""

    owner: Owner
    recipe: Recipe
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    previews: "Previews"
    routing: tuple[Any, ...] = ()  # For experts, the last arguments of `grouped_linear`.
    rows_per_token: int = 1

    @property
    def function(self) -> Callable[..., Tensor]:
        return grouped_linear if self.routing else F.linear

    def exact(self) -> Tensor:
        return self.function(self.x, self.weight, self.bias, *self.routing)

    def quantized(self, recipe: Recipe | None, calibration: Calibration) -> Tensor:
        """What the backend would give."""
        return self.exact() if recipe is None else self.previews.run(self, recipe, calibration)


@dataclass(frozen=True)
class AttentionCall:
    """One call of an attention. Its results have a row for each query, with the heads side by side."""

    owner: Owner
    recipe: Recipe
    x: Tensor  # The query.
    others: dict[str, Any]
    scale: float
    rows_per_token = 1

    def exact(self) -> Tensor:
        return F.scaled_dot_product_attention(self.x, **self.others).transpose(1, 2).flatten(2)

    def quantized(self, recipe: Recipe | None, calibration: Calibration) -> Tensor:
        if recipe is None:
            return self.exact()
        query, key, values = (each.detach() for each in (self.x, self.others["key"], self.others["value"]))
        mask, is_causal = self.others.get("attn_mask"), bool(self.others.get("is_causal"))
        mask = None if mask is None else mask.detach()[(None,) * (4 - mask.dim())]
        used = None if mask is None else ops.used_keys(mask, key.shape[1])
        masking = () if mask is None else (mask, *ops.mask_extents(mask))
        stored = ops.quantize_for_attention(key, values, used, (query if is_causal else key).shape[2])
        options = key.shape[2], values.shape[3], self.scale, _result_dtype(query)
        return ops.attention_8bit(query, *stored, *options, is_causal, *masking).flatten(2)


AnyCall = Call | AttentionCall


class Previews:
    """Single layers, as the backend rewrites them."""

    def __init__(self, config: Config) -> None:
        self._config = Config(prefill=config.prefill, target=config.target)
        self._rewritten: dict[object, Rewritten] = {}

    def run(self, call: Call, recipe: Recipe, calibration: Calibration) -> Tensor:
        # With one leading axis, the rewritten graph holds no size of the batch but whether it is large.
        args = [call.x.reshape(-1, call.x.shape[-1]), call.weight, call.bias, *call.routing]
        dtype = call.x.dtype if call.routing else _result_dtype(call.x)
        contents = {name: content_of(vector) for name, vector in calibration.items()}
        key = (
            recipe,
            dtype,
            call.weight.shape,
            *(getattr(arg, "dtype", arg) for arg in args),
            *contents.items(),
            *(call.x[..., 0].numel() >= each.least_rows for each in PREFILLS.values()),
        )
        if key not in self._rewritten:
            fields: Any = {
                FIELDS[name]: {"weight": calibration[name]} for name in FIELDS.keys() & calibration
            }
            config = replace(self._config, rules=[Rule("*", recipe)], **fields)
            self._rewritten[key] = _rewritten_layer(call.function, args, dtype, config)
        result = self._rewritten[key](*_tensors(args))
        return result if call.routing else result.view(*call.x.shape[:-1], len(call.weight))


def _tensors(args: list[Any]) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor)]


def _result_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _rewritten_layer(
    function: Callable[..., Tensor], args: list[Any], dtype: torch.dtype, config: Config
) -> Rewritten:
    graph, holder = Graph(), nn.Module()
    holder.register_buffer("weight", args[1])
    inputs = [
        graph.placeholder(f"input{i}") if isinstance(arg, Tensor) else arg for i, arg in enumerate(args)
    ]
    layer = graph.call_function(function, tuple(inputs))
    with FakeTensorMode():
        for node, arg in zip(graph.find_nodes(op="placeholder"), _tensors(args), strict=True):
            node.meta["example_value"] = torch.empty(arg.shape, dtype=arg.dtype, device=arg.device)
        inputs[1].meta["example_value"] = nn.Parameter(value(inputs[1]), requires_grad=False)
        rows = len(args[0] if function is F.linear else args[3])
        layer.meta["example_value"] = value(inputs[0]).new_empty(rows, args[1].shape[-2], dtype=dtype)
    declare_read_only(layer)
    graph.output(layer)
    settings = Settings(config, [quantize_linears, quantize_experts])
    rewritten = rewrite(GraphModule(holder, graph), _tensors(args), [1], Names(holder), settings)
    if not rewritten.layers[0].rewritten:
        raise ValueError(
            f"{config.rules[0].recipe} cannot be measured here, because {rewritten.layers[0].reason}."
        )
    return rewritten
