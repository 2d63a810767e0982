"""One short eager call, which shows what a model's layers cache, and whether pages can serve them."""

import functools
import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fx_quant import ops
from fx_quant.integrations.transformers import private
from fx_quant.integrations.transformers.batching import attention
from fx_quant.model.extensions import plain_class
from fx_quant.model.libraries import offloaders_of
from fx_quant.numerics import kv_cache
from fx_quant.runtime import calls

_TOKENS, _FARTHEST = 32, 512
_TWINS = [_TOKENS // 2, _TOKENS - 1]  # Two requests of the same one token, with different neighbours.
_TOLERANCE = 0.03  # Above the rounding of eager attention in bf16.
_WIDEST_HEAD = 256


class Unsuited(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class CachedLayer:
    heads: int
    widths: tuple[int, int]  # Of a key and of a value.
    dtype: torch.dtype
    window: int  # 0 for none.
    longest: int  # Of a request.
    centre: Tensor


def cached_layers(model: Any) -> list[CachedLayer]:
    config = model.config.get_text_config()
    _check_settings(model, config)
    generator, device = torch.Generator().manual_seed(0), model.device
    tokens = torch.randint(config.vocab_size, (1, _TOKENS), generator=generator)
    # Near and far, so that the keys' centre suits short requests and has little of what rotates quickly.
    positions = (
        torch.logspace(0, 1, _TOKENS, base=min(_longest_request(config), _FARTHEST)).round().long()[None] - 1
    )
    tokens[0, _TWINS], positions[0, _TWINS] = tokens[0, 0].item(), 0
    watcher = _Watcher(config, torch.ones(1, 1, 1, 1, dtype=model.dtype, device=device))
    inputs = {"input_ids": tokens.to(device), "position_ids": positions.to(device), "use_cache": False}
    try:
        with attention.switched_on(model), calls.running(calls.Call(is_plain=True)), torch.no_grad():
            logits = model(**inputs, attention_mask=watcher.mask, **{attention.ARGUMENT: watcher}).logits
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise Unsuited(f"a call with packed requests fails with {error!r}") from error
    if sorted(watcher.found) != list(range(len(watcher.found) or 1)) or _differ(*logits[0, _TWINS]):
        raise Unsuited("its tokens also meet outside transformers' attention function")
    return [watcher.found[index] for index in sorted(watcher.found)]


def _longest_request(config: Any) -> int:
    """A table of positions ends, and some rotary embeddings change with the longest request in a step."""
    rotary, table = getattr(config, "rope_parameters", None), getattr(config, "max_position_embeddings", None)
    if rotary and ("'longrope'" in str(rotary) or "long_mscale" in rotary):
        return min(private.rotary_switches(config), default=table or sys.maxsize)
    return table if table and (not rotary or "'dynamic'" in str(rotary)) else sys.maxsize


def _check_settings(model: Any, config: Any) -> None:
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    reasons = {
        f"it has layers of the kind {min(kinds, default='')}": kinds,
        "its attention is not causal": model.config.is_encoder_decoder or private.looks_ahead(vars(config)),
        "it is offloaded or spans devices": offloaders_of(*model.modules()) or private.is_sharded(model),
        f"its dtype is {model.dtype}": model.device.type == "cuda" and model.dtype.itemsize != 2,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise Unsuited(reason)


class _Watcher:
    """Stands in for a `PagedStep`."""

    def __init__(self, config: Any, mask: Tensor) -> None:
        self._config, self.mask, self.found = config, mask, dict[int, CachedLayer]()

    @functools.cached_property
    def _allowed(self) -> Tensor:
        allowed = torch.ones(1, 1, _TOKENS, _TOKENS, dtype=torch.bool, device=self.mask.device).tril()
        allowed[:, :, _TWINS] = False
        allowed[:, :, _TWINS, _TWINS] = True
        return allowed

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any
    ) -> Tensor:
        index, widths = module.layer_idx, (key.shape[3], value.shape[3])
        if mask is not self.mask or index in self.found or (key.shape[0], key.shape[2]) != (1, _TOKENS):
            raise Unsuited("a layer makes its own mask or keys, or attends twice")
        if any(width > _WIDEST_HEAD or width % 2 for width in widths):
            raise Unsuited(f"its heads are wider than {_WIDEST_HEAD}, or of odd width")
        scale, sinks, cap = attention.formula(module, query, options)
        masking = self._allowed, *ops.mask_extents(self._allowed)
        result = ops.attention(query, key, value, *masking, scale, False, sinks, cap).to(value.dtype)
        if "flash" not in private.attention_in(
            module.config
        ):  # Those take no mask, and have no other formula.
            added = torch.zeros_like(self._allowed, dtype=torch.float32).masked_fill(
                ~self._allowed, -torch.inf
            )
            own = attention.own_function(module)(
                module, query.float(), key.float(), value.float(), added, **options
            )
            if _differ(result, own[0]):
                raise Unsuited("its attention has a formula of its own")
        kinds, window = getattr(self._config, "layer_types", None), getattr(self._config, "sliding_window", 0)
        window = (window or 0) if not kinds or kinds[index] == "sliding_attention" else 0
        # transformers' cache heeds even a window that the masks ignore. Beyond it, no one result is right.
        names = vars(inspect.getmodule(plain_class(module)))
        is_masked = options.get("sliding_window") or "create_sliding_window_causal_mask" in names
        longest = min(_longest_request(self._config), window if window and not is_masked else sys.maxsize)
        centre = kv_cache.centre_of(key)
        self.found[int(index)] = CachedLayer(key.shape[1], widths, value.dtype, window, longest, centre)
        return result


def _differ(first: Tensor, second: Tensor) -> bool:
    first, second = (each.float().nan_to_num(0.0, 0.0, 0.0) for each in (first, second))
    return first.shape != second.shape or bool((first - second).norm() > _TOLERANCE * second.norm())
