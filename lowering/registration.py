"""Teaching Inductor the ops of the table."""

import functools
import pkgutil
from typing import Any

from fx_quant._base import gpus
from fx_quant._base.torch_api.inductor import TensorBox, lowering
from fx_quant._base.torch_api.tensors import tree_leaves
from fx_quant.lowering.outside import Kernel
from fx_quant.ops.arguments import by_name
from fx_quant.ops.table import OPS


def register_lowerings() -> None:
    for op in list(OPS):
        _register(op)


@functools.cache
def _register(op: Any) -> None:
    call_reference = lowering.fallback_handler(op, add_to_fallback_set=False)

    @lowering.register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any, **kwargs: Any) -> Any:
        row, arguments = OPS[op], by_name(op, args, kwargs)
        first = next(each for each in tree_leaves(arguments) if isinstance(each, TensorBox))
        device = first.get_device_or_error()
        if (gpu := gpus.gpu_of(device)) is None or gpus.obstacle(device, gpu):
            return call_reference(*args, **kwargs)
        if isinstance(row.lowering, str):
            return pkgutil.resolve_name(row.lowering)(**arguments)
        assert row.template is not None
        return row.lowering(Kernel(op.name(), row.template, device), **arguments)
