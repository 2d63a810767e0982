"""Inline regions that several layers share, so that each use gets its own weights, name and rule."""

import itertools

from torch.fx import GraphModule

from fx_quant.graph import subgraphs
from fx_quant.graph.context import PassContext
from fx_quant.graph.edits import erase_unused, inline


def inline_regions(gm: GraphModule, ctx: PassContext) -> None:
    """Inline each use of a `torch.compiler.nested_compile_region`."""
    fresh_names = (name for i in itertools.count() if not hasattr(gm, name := f"inlined_{i}"))
    while calls := [n for n in gm.graph.nodes if getattr(n.target, "__name__", "") == "invoke_subgraph"]:
        for call in calls:
            handle, _identifier, *operands = call.args
            body = subgraphs.copy_graph(subgraphs.bodies(gm, call)[0])
            for attribute in body.graph.find_nodes(op="get_attr"):
                name = next(fresh_names)
                setattr(gm, name, getattr(body, attribute.target))
                attribute.target = name
            inline(body.graph, call, operands)
            erase_unused([handle])
            if not gm.graph.find_nodes(op="get_attr", target=handle.target):
                delattr(gm, handle.target)
