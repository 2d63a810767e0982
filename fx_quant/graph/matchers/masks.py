"""Attention masks whose values follow from the graph alone."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from fx_quant._base.torch_api.tensors import tree_leaves, unset_fake_temporarily
from fx_quant.graph.behaviour import behaviour_of, memory_ids
from fx_quant.graph.builder import evaluate
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import CASTS, op_name, value

FULL, CAUSAL = "full", "causal"

_MOST_ELEMENTS = 2**30
# A mask whose sizes vary is tried with them in rising and in falling order. That is a proof if it only
# compares positions, shifted by a step or two, for it then looks the same at every size.
# These ops take sizes:
_SIZED = {"arange", "ones", "zeros", "new_ones", "new_zeros", "expand", "view", "reshape"}
# And these take none:
_ORDERING = {"getitem", "unsqueeze", "contiguous", "bool", "tril", "triu", "diff", "cumsum", "add", "sub"}
_ORDERING |= {"le", "lt", "ge", "gt", "eq", "ne", "and_", "or_", "__and__", "__or__", "invert", *CASTS}
_TRIAL_SIZE = 67


def known_pattern(mask: Node, effects: Effects) -> str | None:
    """`FULL` if the mask changes no score, and `CAUSAL` if it is what ``is_causal=True`` stands for."""
    steps = _steps(mask)
    if steps is None or any(map(effects.is_written, steps)):
        return None
    numbers = [
        each for step in steps for each in (*step.all_input_nodes, step) if not memory_ids(value(each))
    ]
    sizes = list(dict.fromkeys(value(each).node.expr for each in numbers if _symbols(value(each))))
    if not (all(map(_only_orders, steps)) if sizes else value(mask).numel() <= _MOST_ELEMENTS):
        return None
    # Whole sizes are replaced, and not their symbols: n // 64 would come out too small to show a pattern.
    trials = dict.fromkeys(tuple(order) for order in (sizes, reversed(sizes)))
    try:
        with unset_fake_temporarily():
            patterns = {_pattern(_evaluated(steps, numbers, order)) for order in trials}
    except (RuntimeError, IndexError):  # Its sizes depend on one another, as n and n + 1 do.
        return None
    # An axis of length 1 is broadcast, so the mask is the same for each query or key.
    shape = value(mask).shape
    is_matrix = len(shape) > 1 and all(statically_known_true(size > 1) for size in shape[-2:])
    return FULL if patterns == {FULL} else CAUSAL if patterns == {CAUSAL} and is_matrix else None


def _pattern(values: Tensor) -> str | None:
    values = torch.atleast_2d(values)
    allowed, barred = (values, ~values) if values.dtype == torch.bool else (values == 0, values == -torch.inf)
    if allowed.all():
        return FULL
    below = torch.ones(values.shape[-2:], dtype=torch.bool, device="cpu").tril()
    return CAUSAL if torch.where(below, allowed, barred).all() else None


def _steps(mask: Node) -> list[Node] | None:
    """The calls that give the mask's tensors, if it is made from nothing but sizes."""
    found = [mask]
    for node in found:
        is_factory = not any(memory_ids(value(source)) for source in node.all_input_nodes)
        is_known = op_name(node) in _SIZED | {"full", "tensor"} if is_factory else behaviour_of(node).is_pure
        if not is_known or op_name(node).endswith(("empty", "empty_like")):
            return None
        for source in node.all_input_nodes:
            if memory_ids(value(source)):
                found += [] if source in found else [source]
            elif not isinstance(value(source), int | torch.SymInt):
                return None
    return sorted(found)


def _symbols(number: Any) -> set[Any]:
    return number.node.expr.free_symbols if isinstance(number, torch.SymInt) else set()


def _only_orders(step: Node) -> bool:
    arguments = tree_leaves([*step.args, *step.kwargs.values()])
    arguments += [
        part for each in arguments if isinstance(each, slice) for part in (each.start, each.stop, each.step)
    ]
    sizes = [value(each) for each in arguments if isinstance(each, Node) and not memory_ids(value(each))]
    if op_name(step) in _SIZED - {"arange"}:
        return op_name(step) not in ("view", "reshape") or _drops_or_adds_axes(step)
    is_small = all(abs(each) <= 1 for each in (*arguments, *sizes) if type(each) in (int, float))
    if op_name(step) == "arange":
        return is_small and len(sizes) <= 1 and all(_symbols(each) == {each.node.expr} for each in sizes)
    tensors = [value(each) for each in step.all_input_nodes]
    reaches_far = {
        "getitem": any(type(each) is int and each < 0 for each in arguments),  # It counts from the end.
        "add": len(tensors) > 1 or step.args[0] in step.args[1:],
        "sub": len(tensors) > 1,
        "cumsum": any(getattr(each, "dtype", None) != torch.bool for each in tensors),
    }
    is_small &= not reaches_far.get(op_name(step))
    stays_wide = not memory_ids(value(step)) or value(step).dtype in (torch.bool, torch.int32, torch.int64)
    return op_name(step) in _ORDERING and is_small and stays_wide and not sizes


def _drops_or_adds_axes(step: Node) -> bool:
    before, after = (
        [str(n) for n in value(node).shape if str(n) != "1"] for node in (step.all_input_nodes[0], step)
    )
    return before == after


def _evaluated(steps: list[Node], numbers: list[Node], sizes: tuple[Any, ...]) -> Tensor:
    def on_the_cpu(argument: Any) -> Any:
        return torch.device("cpu") if isinstance(argument, torch.device) or argument == "cuda" else argument

    def on_trial(number: Any) -> int:
        return _TRIAL_SIZE + 4 * sizes.index(number.node.expr) if _symbols(number) else int(number)

    values: dict[Node, Any] = {node: on_trial(value(node)) for node in numbers}
    with torch.device("cpu"):
        for step in steps:
            arguments = map_arg(map_aggregate((step.args, step.kwargs), on_the_cpu), values.__getitem__)
            values[step] = evaluate(step, *arguments)
    return values[steps[-1]]
