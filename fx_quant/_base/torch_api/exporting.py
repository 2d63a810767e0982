"""What it takes to export a graph that Dynamo traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.utils._pytree import tree_flatten, tree_unflatten


def guards_of(examples: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """Whether inputs have sizes for which the trace on the fake `examples` holds.

    Asked of symbolic inputs, it makes their tracer assume the same.
    """
    mode = detect_fake_mode(examples)
    shapes: Any = mode and mode.shape_env
    symbolic = [each if isinstance(each, Tensor | torch.SymInt) else None for each in examples]
    text = shapes and shapes.produce_guards_expression(symbolic)
    return lambda inputs: not text or shapes.evaluate_guards_expression(text, inputs)
