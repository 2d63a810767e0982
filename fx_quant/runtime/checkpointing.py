"""Selective activation checkpointing: a policy that saves `mm` and `addmm` saves our products too."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from fx_quant._base.torch_api.operators import CHECKPOINT_CONTEXT
from fx_quant.ops.arguments import by_name
from fx_quant.ops.table import OPS


def translate_policy(body: GraphModule) -> None:
    """If `body` is a checkpointed region, have its policy asked about the op that each of ours replaced."""
    theirs = body.meta.get(CHECKPOINT_CONTEXT)
    if theirs is None:
        return

    def context_fn() -> Any:
        contexts = theirs()
        for context in contexts:
            if hasattr(context, "policy_fn"):
                context.policy_fn = _translated(context.policy_fn)
        return contexts

    vars(context_fn).update(getattr(theirs, "__dict__", {}))  # Its `cache_hash`, if the user gave one.
    body.meta[CHECKPOINT_CONTEXT] = context_fn


def _translated(policy: Callable[..., Any]) -> Callable[..., Any]:
    def translated(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op in OPS and (stands_for := OPS[op].stands_for) is not None:
            with torch.no_grad():
                replaced, *operands = stands_for(**by_name(op, args, kwargs))
            return policy(ctx, replaced, *operands)
        return policy(ctx, op, *args, **kwargs)

    return translated
