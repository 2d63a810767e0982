"""Compile a deep inference graph in pieces, so that a model's repeated blocks are compiled only once.

A piece runs from a block's first product to its last. What lies between two blocks, such as a norm, is a
piece too, so no fusion is cut.
"""

import itertools
import logging
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.tensors import FakeTensor
from fx_quant.graph.behaviour import memory_ids, written_by
from fx_quant.graph.nodes import module_path, op_name, value
from fx_quant.ops.table import is_product
from fx_quant.runtime.inductor import Compile, Compiled

log = logging.getLogger("fx_quant")

_FEWEST_BLOCKS = 3
_BLOCK = re.compile(r".*?\.\d+(?=\.)")


def compile_in_pieces(gm: GraphModule, inputs: Sequence[Any], compile: Compile) -> Compiled:
    pieces = _pieces(gm.graph)
    mode: Any = dynamo.detect_fake_mode(inputs)
    if not pieces or not _can_be_cut(gm.graph, pieces, mode):
        log.info("A graph is compiled whole: it has no repeated blocks that can be compiled apart.")
        return compile(gm, inputs)
    driver, compiled = Graph(), {}
    copies = {node: driver.placeholder(node.name) for node in gm.graph.find_nodes(op="placeholder")}
    # A piece is given each symbol that its sizes are made of, once.
    symbols = {value(n).node.expr: n for n in reversed(copies) if isinstance(value(n), torch.SymInt)}
    for nodes in pieces:
        reads, results = _reads(nodes), _results(nodes)
        needed = {symbol for node in (*reads, *nodes) for symbol in _symbols(value(node))}
        reads = [*(symbols[each] for each in sorted(needed & symbols.keys(), key=str)), *reads]
        piece = _as_module(nodes, reads, results)
        key = piece.code, *(_described(value(read)) for read in reads)
        if key not in compiled:
            compiled[key] = _Piece(compile(piece, [_example(value(read), mode) for read in reads]))
        call = driver.call_function(
            _run, (driver.get_attr(f"piece{list(compiled).index(key)}"), *map(copies.get, reads))
        )
        copies |= {node: driver.call_function(operator.getitem, (call, i)) for i, node in enumerate(results)}
    driver.node_copy(gm.graph.output_node(), copies.__getitem__)
    return GraphModule(
        {f"piece{index}": piece for index, piece in enumerate(compiled.values())}, driver
    ).forward


class _Piece(torch.nn.Module):
    def __init__(self, compiled: Compiled) -> None:
        super().__init__()
        self.compiled = compiled


def _run(piece: _Piece, *args: Any) -> Any:
    return piece.compiled(*args)


def _pieces(graph: Graph) -> list[list[Node]]:
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    products = [
        (index, node)
        for index, node in enumerate(nodes)
        if is_product(node.target) or op_name(node) == "linear"
    ]
    blocks = itertools.groupby(
        products, lambda each: (found := _BLOCK.match(f"{module_path(each[1])}.")) and found[0]
    )
    spans = [[index for index, _ in group] for name, group in blocks if name]
    if len(spans) < _FEWEST_BLOCKS:
        return []
    cuts = sorted({0, len(nodes), *(span[0] for span in spans), *(span[-1] + 1 for span in spans)})
    return [nodes[start:stop] for start, stop in itertools.pairwise(cuts)]


def _can_be_cut(graph: Graph, pieces: list[list[Node]], mode: Any) -> bool:
    if torch.is_grad_enabled() or graph.find_nodes(op="get_attr"):
        return False
    given = {
        value(n).node.expr for n in graph.find_nodes(op="placeholder") if isinstance(value(n), torch.SymInt)
    }
    for nodes in pieces:
        reads = _reads(nodes)
        for example in map(value, reads):
            is_plain = type(example) is FakeTensor and example.layout == torch.strided
            is_ours = (
                not isinstance(example, Tensor)
                or getattr(example, "fake_mode", mode).shape_env is mode.shape_env
            )
            if not (
                (is_plain or isinstance(example, torch.SymInt)) and is_ours and _symbols(example) <= given
            ):
                return False
        # A piece takes its inputs to be apart, which matters once it writes to one.
        written = memory_ids([value(each) for node in nodes for each in written_by(node)])
        memories = [memory for read in reads for memory in memory_ids(value(read)) & written]
        if len(memories) > len(set(memories)):
            return False
    return True


def _reads(nodes: list[Node]) -> list[Node]:
    inside = set(nodes)
    return list(
        dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    )


def _results(nodes: list[Node]) -> list[Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def _as_module(nodes: list[Node], reads: list[Node], results: list[Node]) -> GraphModule:
    """With neutral names, so that equal pieces have equal code."""
    graph, copies = Graph(), {}
    for index, read in enumerate(reads):
        copies[read] = graph.placeholder(f"input{index}")
        copies[read].meta["example_value"] = value(read)
    for index, node in enumerate(nodes):
        arguments = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, *arguments, name=f"step{index}")
        copies[node].meta.update(node.meta)
    graph.output(tuple(copies[result] for result in results))
    return GraphModule({}, graph)


def _sizes(example: Any) -> tuple[Any, ...]:
    if isinstance(example, Tensor):
        return *example.shape, *example.stride(), example.storage_offset()
    return (example,) if isinstance(example, torch.SymInt) else ()


def _symbols(example: Any) -> set[Any]:
    return {
        s for size in _sizes(example) if isinstance(size, torch.SymInt) for s in size.node.expr.free_symbols
    }


def _described(example: Any) -> str:
    return str((getattr(example, "dtype", None), getattr(example, "device", None), _sizes(example)))


def _example(traced: Any, mode: Any) -> Any:
    if not isinstance(traced, Tensor):
        return traced
    with mode:
        return torch.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype, device=traced.device)
