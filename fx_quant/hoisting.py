"""Move all that depends on frozen weights alone out of the graph, so that it runs once."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from fx_quant import ops, torch_compat
from fx_quant.passes import subgraphs
from fx_quant.passes.edits import erase_unused
from fx_quant.passes.merge import Gemm
from fx_quant.passes.nodes import value
from fx_quant.passes.weights import AHEAD, JOINED, ORIGIN, STORED, Weights


@dataclass(frozen=True)
class Preparation:
    """A program that turns the arguments at `positions` into new inputs of the graph."""

    program: Graph
    positions: tuple[int, ...]
    # Whether it only concatenates compressed weights, which can then share the result's memory.
    joins: bool


@dataclass(frozen=True)
class Hoisted:
    """The graph now takes the results of `preparations`, followed by the arguments at `kept`."""

    preparations: list[Preparation]
    kept: list[int]
    # The weights that the graph reads and a copy was made from too, such as an embedding tied to a head.
    also_read: list[int]


def hoist(gm: GraphModule) -> Hoisted:
    arguments = list(gm.graph.find_nodes(op="placeholder"))
    groups = _frozen_groups(gm)
    preparations = list(map(_preparation, groups))
    steps = [step for group in groups for step in _ancestry(group)]
    for node in (node for group in groups for node in group):
        with gm.graph.inserting_before(arguments[0]):
            node.replace_all_uses_with(_placeholder_for(node, gm.graph))
    # Left in, a weight would be read by CUDA graphs' address check, which looks like a write.
    erase_unused(steps)
    kept = [position for position, argument in enumerate(arguments) if not argument._erased]
    for part in subgraphs.walk(gm):
        for name in {str(step.target) for step in steps if step.op == "get_attr"} & part._buffers.keys():
            delattr(part, name)  # AOTAutograd refuses a buffer that Dynamo does not know.
        part.recompile()
    copied, joined = (
        {i for p in preparations if p.joins == kind for i in p.positions} for kind in (False, True)
    )
    return Hoisted(preparations, kept, sorted(copied & joined.union(kept)))


def _preparation(group: tuple[Node, ...]) -> Preparation:
    steps = _ancestry(group)
    positions = tuple(step.meta[ORIGIN].position for step in steps if ORIGIN in step.meta)
    return Preparation(_program(steps, group), positions, joins=group[0].meta.get(JOINED, False))


def _frozen_groups(gm: GraphModule) -> list[tuple[Node, ...]]:
    """What can be prepared ahead, lifted out of any subgraph."""
    weights, nodes = Weights(gm.graph), list(gm.graph.nodes)
    groups: list[tuple[Node, ...]] = []
    for node in nodes:
        if node.target is ops.scaled_mm:
            gemm = Gemm.of(node)
            groups += [group for group in _operands(gemm) if _is_frozen(group, gemm, weights)]
        elif subgraphs.is_rewritable(node):
            for body in subgraphs.bodies(gm, node):
                groups += _lift(gm, node, body, weights)
    hoisted = {step for group in groups for step in _ancestry(group)}
    for node in reversed(nodes):
        if node.meta.get(AHEAD) and weights.is_constant(node) and not hoisted.issuperset(node.users):
            groups.append((node,))
            hoisted.update(_ancestry((node,)))
    return list(dict.fromkeys(groups))


def _operands(gemm: Gemm) -> list[Any]:
    """In the groups that are computed together."""
    is_stored = STORED in gemm.weight_data.meta or gemm.weight_data.meta.get(JOINED)
    weight = [(gemm.weight_data,), (gemm.weight_scale,)] if is_stored else [gemm[2:4]]
    groups = *weight, (gemm.bias,), (gemm.transposed_data, gemm.transposed_scale)
    return [group for group in groups if None not in group]


def _is_frozen(group: tuple[Node, ...], gemm: Gemm, weights: Weights) -> bool:
    needs_gradients = gemm.x is not None
    return all(
        node.op != "placeholder"
        and STORED not in node.meta
        and weights.is_constant(node)
        and not (needs_gradients and any(value(source).requires_grad for source in weights.sources(node)))
        for node in group
    )


def _lift(gm: GraphModule, call: Node, body: GraphModule, weights: Weights) -> list[tuple[Node, ...]]:
    """Compute the frozen groups of `body` in front of `call`, and pass them in."""
    outer = dict(zip(body.graph.find_nodes(op="placeholder"), subgraphs.operands(call), strict=True))
    lifted, dead = [], []
    for group in _frozen_groups(body):
        steps = _ancestry(group)
        if not all(weights.is_constant(outer[step]) for step in steps if step.op == "placeholder"):
            continue
        for step in steps:
            if step not in outer:
                with gm.graph.inserting_before(call):
                    outer[step] = gm.graph.node_copy(step, outer.__getitem__)
                dead.append(step)
        lifted.append(group)
    for node in (node for group in lifted for node in group):
        subgraphs.add_operand(call, outer[node])
        for sibling in subgraphs.bodies(gm, call):  # Both branches of a `cond` take the same operands.
            with sibling.graph.inserting_after(sibling.graph.find_nodes(op="placeholder")[-1]):
                placeholder = _placeholder_for(node, sibling.graph)
            if sibling is body:
                node.replace_all_uses_with(placeholder)
    erase_unused(dead)
    return [tuple(outer[node] for node in group) for group in lifted]


def _ancestry(group: tuple[Node, ...]) -> list[Node]:
    """The group and all it is computed from, in an order that depends on its structure alone."""
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in order:
            for source in node.all_input_nodes:
                visit(source)
            order[node] = None

    for node in group:
        visit(node)
    return list(order)


def _program(steps: list[Node], results: tuple[Node, ...]) -> Graph:
    """The steps as a graph with neutral names, so that equal programs print alike."""
    program = Graph()
    copies = {s: program.placeholder(f"weight{i}") for i, s in enumerate(steps) if ORIGIN in s.meta}
    for index, step in enumerate(steps):
        if step not in copies:
            args, kwargs = map_arg((step.args, step.kwargs), copies.__getitem__)
            copies[step] = program.create_node(step.op, step.target, args, kwargs, f"step{index}")
    program.output([copies[result] for result in results])
    return program


def _placeholder_for(node: Node, graph: Graph) -> Node:
    placeholder = graph.placeholder("prepared")
    placeholder.target = placeholder.name
    placeholder.meta["example_value"] = value(node)
    torch_compat.mark_static_input(placeholder)
    return placeholder
