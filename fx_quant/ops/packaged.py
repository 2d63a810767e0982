"""How an AOTInductor package calls an op's reference.

Older versions of torch misread the dtypes in such a call, so each op has a twin that takes them by name.
"""

import re
from typing import Any

import torch

from fx_quant._base.torch_api.operators import OpOverload, schema_of

_NAMESPACE = "fx_quant_packaged"
_DTYPE_PARAMETER = re.compile(r"ScalarType(\??) (\w+)")
_DEFAULT = re.compile(r'=("[^"]*"|\[[^]]*]|[^,)]+)')


def define_twin(op: OpOverload) -> None:
    """It has no defaults, since a dtype's would be a number."""
    signature = _DEFAULT.sub("", str(schema_of(op)).removeprefix(op.name()))
    names, dtypes = [each.name for each in schema_of(op).arguments], _DTYPE_PARAMETER.findall(signature)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        return op(**given | {name: given[name] and getattr(torch, given[name]) for _, name in dtypes})

    schema = _DTYPE_PARAMETER.sub(r"str\1 \2", signature)
    twin = torch.library.custom_op(f"{_NAMESPACE}::{_twin_name(op)}", call, mutates_args=(), schema=schema)
    twin.register_fake(call)


def twin_of(op: OpOverload) -> OpOverload:
    return getattr(getattr(torch.ops, _NAMESPACE), _twin_name(op)).default


def spelled_out(argument: Any) -> Any:
    """An argument as a twin takes it."""
    return str(argument).removeprefix("torch.") if isinstance(argument, torch.dtype) else argument


def _twin_name(op: OpOverload) -> str:
    return op.name().replace("::", "_")
