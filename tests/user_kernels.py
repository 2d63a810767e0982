"""In-place ops as users write them. Each negates a contiguous tensor."""

import torch
import triton
import triton.language as tl

_library = torch.library.Library("fx_quant_tests", "DEF")
_library.define("negate(Tensor(a!) x) -> ()")
_library.impl("negate", lambda x: (x.neg_(), None)[1], "CompositeExplicitAutograd")
torch.library.register_fake("fx_quant_tests::negate", lambda x: None, lib=_library)
negate_by_library_op = torch.ops.fx_quant_tests.negate


@torch.library.custom_op("fx_quant_tests::negate_too", mutates_args=["x"])
def negate_by_custom_op(x: torch.Tensor) -> None:
    x.neg_()


@torch.compiler.allow_in_graph
def negate_in_graph(x):
    return x.neg_().sum()


@triton.jit
def _negate(x, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + places, -tl.load(x + places, places < count), places < count)


def negate_by_triton(x):
    _negate[(triton.cdiv(x.numel(), 128),)](x, x.numel(), BLOCK=128)
