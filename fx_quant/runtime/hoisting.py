"""Move all that depends on frozen weights alone out of the graph, so that it runs once."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg

from fx_quant import ops
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.modules import own_buffers
from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.graph import subgraphs
from fx_quant.graph.behaviour import behaviour_of
from fx_quant.graph.edits import erase_unused
from fx_quant.graph.effects import are_aliases, can_repeat
from fx_quant.graph.nodes import named_arguments, value
from fx_quant.graph.weights import AHEAD, JOINED, ORIGIN, STORED, Weights, needs_gradients
from fx_quant.lowering import quantizing
from fx_quant.numerics.spec import Spec
from fx_quant.ops.arguments import Encoding
from fx_quant.ops.table import OPS, is_product


@dataclass(frozen=True)
class Preparation:
    """A program that turns the arguments at `positions` into new inputs of the graph."""

    program: Graph
    positions: tuple[int, ...]
    # Whether it only concatenates compressed weights, which can then share the result's memory.
    joins: bool
    # If it ends by quantizing some tensors and concatenating them: a program that makes those, and the Spec.
    unquantized: tuple[Callable[..., list[Tensor]], Spec] | None

    @functools.cached_property
    def text(self) -> str:
        """Equal for programs that give equal results."""
        # Two functions, or an op and its next definition, may print alike.
        callables = [
            each for node in self.program.nodes for each in (node.target, *node.args) if callable(each)
        ]
        return f"{self.program}{list(map(id, callables))}"

    def run(self, weights: Sequence[Tensor], reusable: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """It may write its results to `reusable`, and return those."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(weights[0].device.type, enabled=False),
        ):
            if self.unquantized is not None:
                program, spec = self.unquantized
                if quantizing.has_kernel(spec, weights):
                    return quantizing.quantize_joined(program(*weights), spec, reusable)
            return Interpreter(nn.Module(), graph=self.program).run(*weights)


@dataclass(frozen=True)
class Hoisted:
    """The graph now takes the results of `preparations`, followed by the arguments at `kept`."""

    preparations: list[Preparation]
    kept: list[int]
    # The weights that the graph reads and a copy was made from too, such as an embedding tied to a head.
    also_read: list[int]
    can_repeat: bool  # Whether a call that turns out to have used stale weights can simply be made again.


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
    kept = [position for position, argument in enumerate(arguments) if not dynamo.is_erased(argument)]
    for part in subgraphs.walk(gm):
        for name in {str(step.target) for step in steps if step.op == "get_attr"} & own_buffers(part).keys():
            delattr(part, name)  # AOTAutograd refuses a buffer that Dynamo does not know.
        part.recompile()
    copied, joined = (
        {i for p in preparations if p.joins == kind for i in p.positions} for kind in (False, True)
    )
    return Hoisted(preparations, kept, sorted(copied & joined.union(kept)), can_repeat(gm))


def _preparation(group: tuple[Node, ...]) -> Preparation:
    steps = _ancestry(group)
    positions = tuple(step.meta[ORIGIN].position for step in steps if ORIGIN in step.meta)
    return Preparation(
        _program(steps, group), positions, group[0].meta.get(JOINED, False), _unquantized(group)
    )


def _unquantized(group: tuple[Node, ...]) -> tuple[Callable[..., list[Tensor]], Spec] | None:
    columns = [node.args[0] if node.target is torch.cat and len(node.args) == 1 else [node] for node in group]
    if len(columns) != 2 or any(node.kwargs for node in group):
        return None
    items: list[Any] = [item for column in columns for item in column]  # type: ignore[union-attr]
    if any(item.target is not operator.getitem or item.args[0].target is not ops.quantize for item in items):
        return None
    calls = [item.args[0] for item in items if item.args[1] == 0]
    encodings = {Encoding.read("encoding", named_arguments(call)) for call in calls}
    parts, spec = tuple(call.args[0] for call in calls), next(iter(encodings)).spec
    is_in_order = [item.args for item in items] == [(call, index) for index in (0, 1) for call in calls]
    tiles_align = not any(len(value(part)) % (spec.tile[0] or 1) for part in parts[:-1])
    if not (is_in_order and tiles_align and encodings == {Encoding(spec)} and value(parts[0]).is_cuda):
        return None
    return GraphModule({}, _program(_ancestry(parts), parts)).forward, spec


def _frozen_groups(gm: GraphModule) -> list[tuple[Node, ...]]:
    """What can be prepared ahead, lifted out of any subgraph."""
    weights, nodes = Weights(gm.graph), list(gm.graph.nodes)
    groups: list[tuple[Node, ...]] = []
    for node in nodes:
        if is_product(node.target) and not weights.is_constant(node):
            given = named_arguments(node)
            operands = [each for name in OPS[node.target].weights for each in tree_leaves(given[name])]
            groups += _by_shared_work([each for each in operands if _is_frozen(each, node, weights)])
        elif subgraphs.is_rewritable(node):
            for body in subgraphs.bodies(gm, node):
                groups += _lift(gm, node, body, weights)
    hoisted = {step for group in groups for step in _ancestry(group)}
    for node in reversed(nodes):
        if node.meta.get(AHEAD) and weights.is_constant(node) and not hoisted.issuperset(node.users):
            groups.append((node,))
            hoisted.update(_ancestry((node,)))
    return list(dict.fromkeys(groups))


def _is_frozen(operand: Any, product: Node, weights: Weights) -> bool:
    return (
        isinstance(operand, Node)
        and operand.op != "placeholder"
        and STORED not in operand.meta
        and weights.is_constant(operand)
        and not (
            needs_gradients(product) and any(value(each).requires_grad for each in weights.sources(operand))
        )
    )


def _by_shared_work(operands: list[Node]) -> list[tuple[Node, ...]]:
    """Operands such as a weight's data and scales are prepared together, so that no step runs twice."""

    def work(group: tuple[Node, ...]) -> set[Node]:
        steps = [step for step in _ancestry(group) if step.all_input_nodes]
        return {s for s in steps if not any(are_aliases(s, source) for source in s.all_input_nodes)}

    groups: list[tuple[Node, ...]] = []
    for operand in dict.fromkeys(operands):
        sharing = [group for group in groups if work(group) & work((operand,))]
        groups = [group for group in groups if group not in sharing]
        groups.append((*itertools.chain(*sharing), operand))
    return groups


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
            op, target, dtype = step.op, step.target, behaviour_of(step).autocast
            if dtype is not None:
                function: Any = getattr(Tensor, target) if isinstance(target, str) else target
                device = tree_leaves(value(step))[0].device.type
                op, target, args = "call_function", _under_autocast, (device, dtype, function, *args)
            copies[step] = program.create_node(op, target, args, kwargs, f"step{index}")
    program.output([copies[result] for result in results])
    return program


def _under_autocast(device: str, dtype: torch.dtype, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, dtype, cache_enabled=False):
        return function(*args, **kwargs)


def _placeholder_for(node: Node, graph: Graph) -> Node:
    placeholder = dynamo.add_input(graph, "prepared", value(node))
    dynamo.mark_static_input(placeholder)
    return placeholder
