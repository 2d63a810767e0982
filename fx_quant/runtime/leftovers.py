"""After the passes: put in the report every product with a weight that none of them rewrote."""

from torch.fx import GraphModule, Node

from fx_quant._base.torch_api.operators import HigherOrderOperator
from fx_quant.graph import subgraphs
from fx_quant.graph.context import PassContext
from fx_quant.graph.matchers.experts import Experts
from fx_quant.graph.matchers.linears import Convolution, Linear
from fx_quant.graph.nodes import is_tensor, named_arguments, op_name, value
from fx_quant.graph.weights import Weights, is_parameter, owner_of
from fx_quant.ops.table import OPS, is_product
from fx_quant.passes.attention_8bit import attentions

_PRODUCT_WORDS = {"mm", "bmm", "addmm", "baddbmm", "matmul", "mv", "addmv", "einsum", "tensordot", "inner"}
_OPAQUE_WORDS = {"attention", "transformer", "bilinear", "lstm", "gru", "rnn"}
# A product's input may come from parameters alone too, as learned queries do.
_NOT_WEIGHTS = "bias", "x_data", "x_scale", "x"
_STACKED = "it is a stack of matrices, and this is not a product of each row with one of them"


def record_leftovers(gm: GraphModule, ctx: PassContext, why: str) -> None:
    """`why` is the reason for a layer that could have been rewritten."""
    layers = [layer for kind in (Convolution, Linear, Experts) for layer in ctx.linears(gm, kind)]
    for layer in (*layers, *attentions(gm, ctx)):
        ctx.leave_alone(layer, why)
    weights = Weights(gm.graph)
    recorded = set(ctx.positions)
    for node in gm.graph.nodes:
        reason = _reason(gm, node)
        # A product of weights alone, such as a LoRA's two factors, is part of some layer's weight.
        is_preparation = (
            not is_product(node.target) and weights.sources(node) and _feeds_a_product(node, weights)
        )
        for operand in node.all_input_nodes if reason and not is_preparation else ():
            weight = weights.main_source(operand)
            if (
                weight is not None
                and is_parameter(weight)
                and is_tensor(operand)
                and value(operand).dim() > 1
                and not (node.target in OPS and owner_of(weight, node).parameter in recorded)
                and not (node.target in OPS and operand in map(named_arguments(node).get, _NOT_WEIGHTS))
            ):
                stacked = _STACKED if value(weight).dim() > 2 else None
                ctx.record(owner_of(weight, node), weight, None, stacked or reason)


def _feeds_a_product(node: Node, weights: Weights) -> bool:
    return any(
        is_product(user.target)
        or op_name(user) == "linear"
        or (weights.sources(user) and _feeds_a_product(user, weights))
        for user in node.users
    )


def _reason(gm: GraphModule, node: Node) -> str | None:
    if is_product(node.target):
        return f"a pass gave it to {node.target} without calling ctx.rewrite"
    if node.op not in ("call_function", "call_method") or node.target in OPS:
        return None
    if isinstance(node.target, HigherOrderOperator):
        inner = [(body, n) for body in subgraphs.bodies(gm, node) for n in body.graph.nodes]
        hides_product = any(op_name(n) == "linear" or _reason(body, n) for body, n in inner)
        is_closed = hides_product and not subgraphs.is_rewritable(node)
        return f"it is inside {node.target.name()}, which is not rewritten" if is_closed else None
    name = getattr(node.target, "__name__", str(node.target)).removesuffix(".default")
    words = set(name.split("_"))
    if words & _PRODUCT_WORDS:
        return f"this {name} is not a linear of an input with a 2-D weight"
    if words & _OPAQUE_WORDS and "scaled_dot_product" not in name:
        return f"it is inside {name}, which is not rewritten"
    return None
