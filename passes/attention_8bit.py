"""Turn each selected attention into `quantize_for_attention`, then `attention_8bit`."""

from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from fx_quant import ops
from fx_quant._base import gpus
from fx_quant.graph import Builder, PassContext
from fx_quant.graph.context import LEFT_ALONE
from fx_quant.graph.matchers.masks import CAUSAL
from fx_quant.graph.nodes import is_tensor, module_path, value
from fx_quant.graph.weights import Weights, is_parameter, owner_of
from fx_quant.model import costs
from fx_quant.model.choice import choose
from fx_quant.model.naming import ATTENTION, Owner
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.passes import sdpa
from fx_quant.recipes import ATTENTION_IN_8_BITS


def quantize_attention(gm: GraphModule, ctx: PassContext) -> None:
    """Under ``Config(attention="8bit")``, rewrite the attentions that the config selects."""
    if selected := select_attentions(gm, ctx):
        replacer = sdpa.Replacer(gm)
        for each in selected:
            each.rewrite(replacer)


@dataclass(frozen=True)
class Attention:
    """One call of `scaled_dot_product_attention`. It has no weight, so the linears after it name it."""

    node: Node
    owner: Owner
    followers: dict[Owner, Node]  # The first layers that its result reaches, with their weights.
    weight: Node | None  # The first of those.
    source = None

    def reason_to_stay(self, ctx: PassContext, *, has_gradient: bool) -> str | None:
        for owner in (self.owner, *self.followers):
            if (choice := choose(ctx.config, owner)).rule and choice.recipe is None:
                which = "it" if owner is self.owner else "the linear after it"
                return f"the rule {choice.rule.pattern!r} leaves {which} alone"
        result = value(self.node)
        if obstacle := gpus.obstacle(result.device, ctx.gpu(result.device), needs_fp8_units=True):
            ctx.fallbacks.append(f"{obstacle}, so its attention stays exact.")
            return obstacle
        if has_gradient:
            return "it needs a gradient"
        if result.dtype not in FLOAT_DTYPES:
            return f"it computes in {result.dtype}"
        return sdpa.obstacle(self.node) or self._why_no_gain(ctx)

    def _why_no_gain(self, ctx: PassContext) -> str | None:
        gpu, given = ctx.planned_gpu(value(self.node).device), sdpa.arguments_of(self.node)
        if gpu is None or ctx.config.select == "all":
            return None
        query, key = value(given["query"]), value(given["key"])
        # So that the answer does not depend on the first call, a length that varies counts as the usual one.
        usual = ctx.config.tokens or costs.DEFAULT_TOKENS
        queries, keys = (size if isinstance(size, int) else usual for size in (query.shape[2], key.shape[2]))
        sizes = query.shape[1], key.shape[1], queries, keys, query.shape[3]
        return costs.why_attention_gains_nothing(gpu, *sizes, is_causal=bool(given["is_causal"]))

    def rewrite(self, replacer: sdpa.Replacer) -> None:
        given, operands = sdpa.arguments_of(self.node), replacer.operands(self.node)
        build = Builder(self.node)
        mask, is_causal = given["attn_mask"], bool(given["is_causal"])
        if mask is not None and (pattern := replacer.pattern(mask)):
            mask, is_causal = None, pattern == CAUSAL
        query, key, values = operands
        used = mask and replacer.summary(ops.used_keys, mask, self.node, value(key).shape[1])
        reach = build.size(query if is_causal else key, 2)
        stored = build.unpack(ops.quantize_for_attention, key, values, used, reach)
        options = build.size(key, 2), value(values).shape[3], sdpa.scale_of(self.node), value(self.node).dtype
        masking = replacer.with_extents(mask, self.node) if mask else []
        result = build.call(ops.attention_8bit, query, *stored, *options, is_causal, *masking)
        replacer.substitute(self.node, build.call("transpose", result, 1, 2))


def attentions(gm: GraphModule, ctx: PassContext) -> list[Attention]:
    """Those that are neither rewritten nor left alone yet, if the config asks for 8 bits."""
    calls = [call for call in sdpa.calls_in(gm) if LEFT_ALONE not in call.meta and is_tensor(call)]
    if ctx.config.attention == "exact" or not calls:
        return []
    weights = Weights(gm.graph)
    return [_named(call, weights) for call in calls]


def select_attentions(
    gm: GraphModule, ctx: PassContext, *, ignores_gradients: bool = False
) -> list[Attention]:
    """The attentions to run in 8 bits. The others are left alone, each with its reason."""
    selected = []
    for each in attentions(gm, ctx):
        has_gradient = value(each.node).requires_grad and not ignores_gradients
        if reason := each.reason_to_stay(ctx, has_gradient=has_gradient):
            ctx.leave_alone(each, reason)
        else:
            ctx.record(each.owner, each.weight, ATTENTION_IN_8_BITS, None)
            selected.append(each)
    return selected


def _named(call: Node, weights: Weights) -> Attention:
    followers: dict[Owner, Node] = {}
    name, pending, seen = module_path(call), list(call.users), set()
    for node in pending:
        found: Any = next((w for w in map(weights.main_source, node.all_input_nodes) if _is_matrix(w)), None)
        if found is not None:
            owner, traced = owner_of(found, node), module_path(node)
            if not followers and owner.name.endswith(traced):
                # A traced path starts at the compiled frame, and a weight's name at the model.
                name = f"{owner.name.removesuffix(traced).rstrip('.')}.{name}".strip(".")
            followers[owner] = found
        elif node not in seen and not sdpa.is_call(node):
            seen.add(node)
            pending += node.users
    return Attention(
        call, Owner(name, ATTENTION, is_linear=False), followers, next(iter(followers.values()), None)
    )


def _is_matrix(weight: Node | None) -> bool:
    return weight is not None and is_parameter(weight) and value(weight).dim() > 1
