"""Triton's interpreter, mended: as it comes, it rounds FP8 and bf16 wrongly and lacks `libdevice`."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from fx_quant import ops
from fx_quant._base.torch_api import triton_interpreter
from fx_quant._base.torch_api.triton_interpreter import numpy_dtype, triton_helpers
from fx_quant.numerics import formats
from fx_quant.numerics.formats import FORMATS
from fx_quant.testing import assembly
from fx_quant.testing.kernels import Kernel

_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "int8": torch.int8,
    "uint8": torch.uint8,
}


def launch(kernel: Kernel, args: Sequence[Any]) -> None:
    """Run `kernel` on CPU tensors. An access outside them raises."""
    function, named = kernel.function, kernel.arguments(args)
    named = {name: arg.detach() if isinstance(arg, Tensor) else arg for name, arg in named.items()}
    for name, kind in kernel.options["triton_meta"]["signature"].items():
        if kind == "*u8":  # A GPU without FP8 sees its bytes.
            named[name] = named[name].view(torch.uint8)
    held = [arg.base if isinstance(arg, TensorDescriptor) else arg for arg in named.values()]
    tensors = [arg for arg in held if isinstance(arg, Tensor)]
    interpreted = _interpreted(function.fn)
    with _mended(function.fn.__globals__, tensors), np.errstate(all="ignore"):
        interpreted.run(**named, grid=kernel.grid(args), warmup=False)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    interpreted = interpreter.InterpretedFunction(function)
    interpreted.rewrite()  # This adds to the function's globals, so it must come before they are patched.
    return interpreted


@contextlib.contextmanager
def _mended(kernel_globals: dict[str, Any], tensors: list[Tensor]) -> Iterator[None]:
    builder, combiners = interpreter.InterpreterBuilder, (interpreter.ReduceOps, interpreter.ScanOps)

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(helper.fn).rewrite()(*args, **kwargs)

    replacements = [
        (triton.JITFunction, "__call__", call_helper),
        (builder, "create_dot", _dot),
        (builder, "create_dot_scaled", _dot_scaled),
        (builder, "get_bf16", lambda _, value: _narrowed(np.array([value], np.float32))),
        (builder, "cast_impl", _casting(builder.cast_impl)),
        *(
            (builder, name, _in_fp32(getattr(builder, name)))
            for name in ("unary_op", "binary_op", "create_fma")
        ),
        *((each, "apply_impl", _combining_in_fp32(each.apply_impl)) for each in combiners),
        (builder, "create_atomic_rmw", _checked(builder.create_atomic_rmw, 1, 3, tensors)),
        (builder, "create_inline_asm", _inline_asm),
        (builder, "create_masked_load", _checked(builder.create_masked_load, 0, 1, tensors)),
        (builder, "create_masked_store", _checked(builder.create_masked_store, 0, 2, tensors)),
        (triton_helpers, "max2", lambda x, axis: tl.max(x, axis)),
        (triton_helpers, "min2", lambda x, axis: tl.min(x, axis)),
    ]
    with contextlib.ExitStack() as patches:
        patches.enter_context(triton_interpreter.converting_floats_with(_convert_float))
        patches.enter_context(triton_interpreter.scalars_as_indices())
        for owner, name, replacement in replacements:
            patches.enter_context(mock.patch.object(owner, name, replacement, create=True))
        # Helpers such as `tl.sum` reach the language through `core`, which a kernel does not name.
        patches.enter_context(mock.patch.dict(kernel_globals, libdevice=_Libdevice(), _core=tl.core))
        yield


def _as_tensor(data: np.ndarray, dtype: Any) -> Tensor:
    raw = torch.from_numpy(np.ascontiguousarray(data).reshape(-1).view(np.uint8).copy())
    return raw.view(_DTYPES[dtype.scalar.name]).reshape(data.shape)


def _convert_float(data: np.ndarray, source: Any, destination: Any, rounding: Any) -> np.ndarray:
    values, dtype = _as_tensor(data, source).float(), _DTYPES[destination.name]
    if dtype.itemsize == 1:  # The GPU's cast to FP8 saturates.
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    raw = values.to(dtype).reshape(-1).view(torch.uint8).numpy()
    return raw.view(f"uint{8 * dtype.itemsize}").reshape(data.shape)


def _dot(builder: Any, left: Any, right: Any, accumulator: Any, *precision: Any) -> Any:
    product = _as_tensor(left.data, left.dtype).double() @ _as_tensor(right.data, right.dtype).double()
    total = product.numpy().astype(accumulator.data.dtype) + accumulator.data
    return interpreter.TensorHandle(total, accumulator.dtype.scalar)


def _dot_scaled(builder: Any, *args: Any) -> Any:
    def decoded(data: np.ndarray, scale: Any, format: Any) -> Tensor:
        name = format.name.lower()
        codes = torch.from_numpy(np.ascontiguousarray(data).view(np.uint8)).view(FORMATS[name].dtype)
        scales = torch.from_numpy(np.ascontiguousarray(scale.data))
        if scale.dtype.scalar == tl.float8e4nv:
            values = formats.load(FORMATS[name], codes, 16 * scales.shape[1]).double()
            return values * _as_tensor(scale.data, scale.dtype).double().repeat_interleave(16, 1)
        return ops.dequantize(codes, scales, 32 * scales.shape[1], torch.float64, name, (1, 32))

    left = decoded(args[0].data, *args[1:3])
    right = decoded(args[3].data.T, *args[4:6])
    accumulator = args[-1]
    return interpreter.TensorHandle((left @ right.T).float().numpy() + accumulator.data, tl.float32)


def _is_bf16(value: Any) -> bool:
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(handle: Any) -> Any:
    return interpreter.TensorHandle(_as_tensor(handle.data, tl.bfloat16).float().numpy(), tl.float32)


def _narrowed(data: np.ndarray) -> Any:
    return interpreter.TensorHandle(_convert_float(data, tl.float32, tl.bfloat16, None), tl.bfloat16)


def _in_fp32(operation: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy has no bf16, so the interpreter would do integer arithmetic on its bits."""

    def mended(builder: Any, *args: Any) -> Any:
        if not any(map(_is_bf16, args)):
            return operation(builder, *args)
        result = operation(builder, *(_widened(arg) if _is_bf16(arg) else arg for arg in args))
        return result if result.data.dtype == bool else _narrowed(result.data)

    return mended


def _combining_in_fp32(combine: Callable[..., Any]) -> Callable[..., Any]:
    def mended(combiner: Any, inputs: Sequence[Any]) -> Any:
        if not any(_is_bf16(each.handle) for each in inputs):
            return combine(combiner, inputs)
        results = combine(
            combiner, [each.to(tl.float32) if _is_bf16(each.handle) else each for each in inputs]
        )
        results = results if isinstance(results, list | tuple) else [results]
        return [result.to(each.dtype) for result, each in zip(results, inputs, strict=True)]

    return mended


def _casting(cast: Callable[..., Any]) -> Callable[..., Any]:
    def mended(builder: Any, source: Any, destination: Any) -> Any:
        if tl.bfloat16 in (source.dtype.scalar, destination.scalar):
            source = cast(builder, source, tl.float32)
        return cast(builder, source, destination)

    return mended


def _inline_asm(
    builder: Any, asm: str, constraints: str, values: list[Any], kinds: list[Any], *_: Any
) -> Any:
    if asm.startswith(("griddepcontrol", "cp.async.bulk.prefetch")):  # These change only when things happen.
        return types.SimpleNamespace(get_result=lambda _: builder.get_int32(0))
    operands = (value.data for value in values)
    outputs = zip(assembly.run(asm, *operands), (kind.scalar for kind in kinds), strict=True)
    results = [interpreter.TensorHandle(data.view(numpy_dtype(kind)), kind) for data, kind in outputs]
    return types.SimpleNamespace(get_result=results.__getitem__)


def _checked(
    access: Callable[..., Any], pointers_index: int, mask_index: int, tensors: list[Tensor]
) -> Callable[..., Any]:
    spans = [(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()) for tensor in tensors]

    def checked(builder: Any, *args: Any, **kwargs: Any) -> Any:
        pointers = args[pointers_index]
        mask = np.broadcast_to(args[mask_index].data, pointers.data.shape).astype(bool)
        addresses = pointers.data[mask]
        if addresses.size and not any(s <= addresses.min() and addresses.max() < s + n for s, n in spans):
            raise IndexError("The kernel reads or writes outside its tensors.")
        # The interpreter leaves a mask as integers if part of it is a scalar.
        args = (*args[:mask_index], interpreter.TensorHandle(mask, tl.int1), *args[mask_index + 1 :])
        return access(builder, *args, **kwargs)

    return checked


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(torch, "round" if name == "nearbyint" else name)

        def call(*args: Any) -> Any:
            tensors = [torch.tensor(arg.handle.data) if isinstance(arg, tl.tensor) else arg for arg in args]
            result = function(*tensors).numpy()
            like = max((arg for arg in args if isinstance(arg, tl.tensor)), key=lambda arg: arg.numel.value)
            dtype = tl.int1 if result.dtype == bool else like.dtype
            kind = tl.block_type(dtype, list(result.shape)) if like.type.is_block() else dtype
            return tl.tensor(interpreter.TensorHandle(result, dtype), kind)

        return call
