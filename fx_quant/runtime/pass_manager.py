"""Runs a list of passes, and logs what each did."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from torch.fx import GraphModule

from fx_quant.graph import subgraphs
from fx_quant.graph.builder import fill_in_values
from fx_quant.graph.context import Pass, PassContext
from fx_quant.graph.layouts import settle_layouts
from fx_quant.graph.nodes import op_name
from fx_quant.runtime.checkpointing import translate_policy
from fx_quant.runtime.leftovers import record_leftovers

log = logging.getLogger("fx_quant.passes")


def run_passes(gm: GraphModule, passes: Sequence[Pass], ctx: PassContext) -> None:
    """Run each pass on `gm` and on its subgraphs."""
    if unsettled := [name for part in subgraphs.walk(gm) if (name := settle_layouts(part.graph))]:
        reason = f"its graph changes a tensor's shape in place, with {unsettled[0]}"
        ctx.fallbacks.append(f"a linear keeps the model's own precision, because {reason}.")
        passes = []
    else:
        reason = "no pass rewrote it"
    for graph_pass in passes:
        name = getattr(graph_pass, "__name__", type(graph_pass).__name__)
        before, start = _census(gm), time.perf_counter()
        for part in subgraphs.walk(gm):
            result = graph_pass(part, ctx)  # type: ignore[func-returns-value]
            if isinstance(result, GraphModule) and result is not part:
                raise TypeError(f"The pass {name} returned a new graph; a pass edits the one it is given.")
            fill_in_values(part.graph)
        milliseconds = 1000 * (time.perf_counter() - start)
        log.info("%s (%.0f ms): %s", name, milliseconds, _changes(before, _census(gm)))
        if log.isEnabledFor(logging.DEBUG):
            log.debug("graph after %s:\n%s", name, "\n".join(str(part.graph) for part in subgraphs.walk(gm)))
    for part in subgraphs.walk(gm):
        record_leftovers(part, ctx, reason)
        translate_policy(part)
        part.graph.lint()


def _census(gm: GraphModule) -> Counter[str]:
    if not log.isEnabledFor(logging.INFO):
        return Counter()
    calls = [node for part in subgraphs.walk(gm) for node in part.graph.nodes if node.op.startswith("call")]
    return Counter(op_name(node) or str(node.target).removesuffix(".default") for node in calls)


def _changes(before: Counter[str], after: Counter[str]) -> str:
    changed = [name for name in sorted(before | after) if before[name] != after[name] and name != "getitem"]
    return ", ".join(f"{name} {after[name] - before[name]:+d}" for name in changed) or "no change"
