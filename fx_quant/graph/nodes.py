"""Reading FX nodes, whichever way the model spelled the operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fx_quant._base.torch_api.operators import OpOverload, OpOverloadPacket
from fx_quant.ops.arguments import by_name

CASTS = {"to", "type", "type_as", "double", "float", "half", "bfloat16", "_to_copy"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
TRANSPOSES = {"t", "T", "mT", "numpy_T", "transpose", "swapaxes", "swapdims", "permute", "movedim"}
SLICES = {"getitem", "narrow", "select", "slice", "chunk", "split", "split_with_sizes", "unbind"}
VIEWS = RESHAPES | SLICES | TRANSPOSES | {"contiguous", "expand", "detach"}

# A key of a node's metadata. If true, its example value does not tell whether it needs a gradient.
TRACED_BY_A_PASS = "fx_quant_traced_by_a_pass"

_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "concat": "cat",
    "linalg_matmul": "matmul",
}


def op_name(node: object) -> str:
    """One name for `x + y`, `x.add(y)`, `torch.add` and `aten.add`. Empty for code that is not torch's."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    target: Any = node.target
    if isinstance(target, str):
        name = target
    elif target is getattr:
        name = str(node.args[1])
    elif isinstance(target, OpOverload | OpOverloadPacket):
        name = str(target).split(".")[1] if str(target).startswith("aten.") else ""
    elif (getattr(getattr(target, "__objclass__", target), "__module__", None) or "").partition(".")[0] in (
        "torch",
        "_operator",
    ):
        name = target.__name__
    else:
        name = ""
    return _SYNONYMS.get(name, name)


def function_name(function: Any) -> str:
    """As `op_name`, for a function that eager code calls. A property's getter has the property's name."""
    name = getattr(function, "__name__", "")
    name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
    name = name[2:-2] if name.startswith("__") else name
    return _SYNONYMS.get(name, name)


def arguments(node: Node, *names: str, **defaults: Any) -> list[Any]:
    """The values of the parameters `names`, in the order of the signature. Those not given are None."""
    given = defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return [given.get(name) for name in names]


def named_arguments(node: Node) -> dict[str, Any]:
    """Every argument of a call to a custom op, by its name in the schema."""
    return by_name(node.target, node.args, node.kwargs)


def calls_to(gm: GraphModule, target: Any) -> list[Node]:
    return sorted(gm.graph.find_nodes(op="call_function", target=target))


def operand(node: Node) -> Any:
    """The first argument."""
    return arguments(node, "input")[0]


def binary_operands(node: object, name: str) -> tuple[Any, Any] | None:
    """The two operands, if `node` is the plain binary op `name`, with no `alpha` or rounding mode."""
    if isinstance(node, Node) and op_name(node) == name and len(node.args) == 2 and not node.kwargs:
        return node.args[0], node.args[1]
    return None


def either_order(node: object, name: str) -> list[tuple[Any, Any]]:
    """The operands of the binary op `name` in both orders, or nothing if `node` is something else."""
    operands = binary_operands(node, name)
    return [operands, operands[::-1]] if operands else []


def value(node: Node) -> Any:
    """The fake tensor, or other value, that the node gave while it was traced."""
    return node.meta.get("example_value")


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def has_shape(node: object, shape: Sequence[int]) -> bool:
    return isinstance(node, Node) and is_tensor(node) and same(value(node).shape, shape)


def same(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two lists of sizes are equal for every input. It adds no guard."""
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def is_contiguous(node: Node) -> bool:
    expected = 1
    for size, stride in reversed(list(zip(value(node).shape, value(node).stride(), strict=True))):
        if not (same([size], [1]) or same([stride], [expected])):
            return False
        expected *= size
    return True


def is_float_cast(node: object) -> bool:
    if not (isinstance(node, Node) and op_name(node) in CASTS and is_tensor(node)):
        return False
    before, after = value(operand(node)), value(node)
    floats = (torch.float32, torch.float16, torch.bfloat16)
    return before.dtype in floats and after.dtype in floats and before.device == after.device


def before_casts(node: Any) -> Any:
    while is_float_cast(node):
        node = operand(node)
    return node


def rows_of(x: Node) -> Node:
    """`x` before any reshapes that keep its rows as they are."""
    while op_name(x) in RESHAPES:
        source = operand(x)
        keeps_rows = same(value(source).shape[-1:], value(x).shape[-1:])
        if not (keeps_rows and is_contiguous(source) and value(source).dtype == value(x).dtype):
            break
        x = source
    return x


def steps_to(result: Node, inputs: Sequence[Any]) -> list[Node]:
    """The nodes that lead from `inputs` to `result`, in order."""
    found = [result]
    for node in found:
        found += [source for source in node.all_input_nodes if source not in (*inputs, *found)]
    return sorted(found)


def module_path(node: Node) -> str:
    """Where the node was traced, such as ``layers.0.mlp``, relative to the compiled frame."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return _dotted(stack[-1][0]) if stack else ""


def _dotted(source: str) -> str:
    parts = source.replace("'", "").replace("]", "").replace("[", ".").split(".")
    return ".".join(part for part in parts[2:] if part != "_modules")
