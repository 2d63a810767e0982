"""The private parts of Triton's interpreter. This imports Triton, so only `fx_quant.testing` may use it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._inductor.runtime import triton_helpers
from triton.runtime import interpreter

numpy_dtype: Callable[[Any], Any] = interpreter._get_np_dtype


def converting_floats_with(convert: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(interpreter, "_convert_float", convert)


@contextlib.contextmanager
def scalars_as_indices() -> Iterator[None]:
    """Lets a scalar tensor bound a `range`. The interpreter's own way fails on recent versions of NumPy."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor_index):
        yield
