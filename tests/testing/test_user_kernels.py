"""A model's own Triton kernels are listed, snapshotted, compiled and run like ours."""

import pytest
import torch
import triton
import triton.language as tl
from expecttest import assert_expected_inline
from torch import Tensor, nn
from torch.library import triton_op, wrap_triton
from torch.utils._triton import has_triton
from triton.tools.tensor_descriptor import TensorDescriptor

from fx_quant.testing import generated_code
from fx_quant.testing.launches import find_launches
from tests.support import Module, allowing_bare_ops, assert_is_fp8, binaries_of, one_linear

GAIN = tl.constexpr(3.0)


@triton.jit
def amplified(x):
    return x * GAIN


@triton.jit
def affine(x, bias, y, BLOCK: tl.constexpr, count, step, shift, SIGN: tl.constexpr = 1):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = amplified(tl.load(x + index * step, index < count)) + SIGN * shift
    if bias is not None:
        values += tl.load(bias)
    tl.store(y + index, values, index < count)


CONFIGS = [triton.Config({"BLOCK": 32}, num_warps=1), triton.Config({"BLOCK": 128})]
tuned_affine = triton.autotune(CONFIGS, key=["count"])(affine)


def launch(kernel, x, **settings):
    y, count = torch.empty_like(x), x.numel()
    kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](
        x, None, y, count=count, step=1, shift=0.5, **settings
    )
    return y


def bare(x):
    return launch(affine, x, BLOCK=64, num_warps=2)


def bare_and_tuned(x):
    return launch(tuned_affine, x)


@triton_op("user_kernels::in_an_op", mutates_args=())
def in_an_op(x: Tensor) -> Tensor:
    return launch(wrap_triton(affine), x, BLOCK=64)


@triton_op("user_kernels::tuned_in_an_op", mutates_args=())
def tuned_in_an_op(x: Tensor) -> Tensor:
    return launch(wrap_triton(tuned_affine), x)


def in_torch(x):
    return 3 * x + 0.5


def followed_by(function, linear):
    return Module(lambda m, x: function(m.fc(x)), fc=linear)


def bare_code(function, *inputs, **options):
    with allowing_bare_ops(function):
        return generated_code(function, *inputs, **options)


def run_bare(function, *inputs):
    with allowing_bare_ops(function):
        return generated_code(function, *inputs).run()


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("function", "dynamic", "warps"),
    [(bare, False, 2), (bare_and_tuned, True, 1), (in_an_op, True, 4), (tuned_in_an_op, False, 1)],
    ids=["bare", "bare_and_tuned", "in_an_op", "tuned_in_an_op"],
)
def test_a_kernel_is_listed_compiled_and_run(function, dynamic, warps):
    linear, x = nn.Linear(32, 48), torch.randn(5, 32)
    code = generated_code(followed_by(function, linear), x, dynamic=dynamic)
    assert [launch.kind for launch in code.launches][-2:] == ["scaled_mm", "user"]
    assert_expected_inline(
        code.snapshot().partition("--- user (affine) ---\n")[2],
        """\
def affine(x, bias, y, BLOCK: tl.constexpr, count, step, shift, SIGN: tl.constexpr = 1):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = amplified(tl.load(x + index * step, index < count)) + SIGN * shift
    if bias is not None:
        values += tl.load(bias)
    tl.store(y + index, values, index < count)
@triton.jit
def amplified(x):
    return x * GAIN
GAIN = tl.constexpr(3.0)
""",
    )
    (binary,) = binaries_of(code, "user")
    assert f".reqntid {32 * warps}" in binary.ptx
    for each in (x, torch.randn(7, 32))[: 1 + dynamic]:
        assert_is_fp8(code.run(each), followed_by(in_torch, linear), each)


def test_kernels_on_both_sides_of_a_graph_break():
    def forward(function):
        return lambda x: function(y) if (y := function(x)).sum() > 0 else x

    x = torch.rand(100)
    code = bare_code(forward(bare), x)
    assert [launch.kind for launch in code.launches].count("user") == 2
    torch.testing.assert_close(code.run(), forward(in_torch)(x))


def test_a_kernel_that_computes_a_weight():
    def model(function):
        return Module(lambda m, x: m.fc(x) + function(m.fc.weight).sum(1), fc=linear)

    linear, x = nn.Linear(32, 48), torch.randn(5, 32)
    code = generated_code(model(in_an_op), x)
    assert "user (affine)" in map(str, code.launches)
    assert_is_fp8(code.run(), model(in_torch), x)


@triton.jit
def centre_in_place(x, total, WIDTH: tl.constexpr):
    index = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + index)
    centred = tl.where(row > -2.0, row - tl.sum(row) * 0.25, -row) + index.to(tl.bfloat16)
    tl.store(x + tl.program_id(0) * WIDTH + index, centred)
    tl.atomic_add(total + tl.program_id(0), 1.0)


def centred(x, counters):
    x, total = x + 1, x.new_zeros(counters, dtype=torch.float32)
    centre_in_place[(len(x),)](x, total, WIDTH=4)
    return x, total


def test_arithmetic_in_bf16():
    x = torch.arange(-4, 4).view(2, 4).bfloat16()
    y, (actual, total) = x + 1, run_bare(centred, x, 2)
    assert torch.equal(actual, torch.where(y > -2, y - y.mean(1, keepdim=True), -y) + torch.arange(4))
    assert total.tolist() == [1, 1]


def test_an_atomic_out_of_bounds_is_caught():
    with pytest.raises(Exception, match="outside its tensors"):
        run_bare(centred, torch.ones(64, 4).bfloat16(), 2)


@triton.jit
def double_tiles(source, destination):
    corner = [tl.program_id(0) * 16, 0]
    destination.store(corner, 2 * source.load(corner))


@pytest.mark.version_dependent
def test_a_kernel_with_tensor_descriptors():
    def forward(x):
        y = torch.empty_like(x)
        double_tiles[(2,)](
            TensorDescriptor.from_tensor(x, [16, 32]), TensorDescriptor.from_tensor(y, [16, 32])
        )
        return y

    x = torch.randn(32, 32)
    code = bare_code(forward, x)
    assert code.snapshot(bodies=False) == "user (double_tiles)\n"
    assert "cp.async.bulk.tensor" in code.compile()[0].ptx
    with allowing_bare_ops(forward):
        assert torch.equal(code.run(), 2 * x)


@pytest.mark.parametrize("function", [bare, bare_and_tuned])
def test_a_kernel_outside_the_graphs_is_refused_and_nothing_stays_patched(function):
    before = triton.JITFunction.run, has_triton()
    with pytest.raises(NotImplementedError, match="affine is launched outside the compiled graphs"):
        generated_code(followed_by(torch.compiler.disable(function), nn.Linear(32, 8)), torch.randn(4, 32))
    assert (triton.JITFunction.run, torch.utils._triton.has_triton()) == before


@pytest.mark.parametrize("call", ["cpp_fused_add_0(buf0)", "multi_kernel_0.run(buf0, stream=stream0)"])
def test_a_call_of_an_unknown_kind_is_not_left_out(call):
    source = generated_code(one_linear(32, 8), torch.randn(4, 32)).source
    with pytest.raises(NotImplementedError, match=f"cannot tell what this call launches: {call[:14]}"):
        list(find_launches(source.replace("args.clear()", f"args.clear(); {call}")))


def test_keyword_inputs():
    linear, x, mask = one_linear(32, 8), torch.randn(4, 32), torch.rand(4, 8)

    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = linear

        def forward(self, x, *, config):
            return self.linear(x) * config

    code = generated_code(Masked(), x, kwargs={"config": mask})
    assert_is_fp8(code.run() / mask, linear, x)
    assert torch.equal(code.run(x=x, config=2 * mask), 2 * code.run(x, config=mask))
    with pytest.raises(ValueError, match="inputs on the CPU; got meta"):
        generated_code(Masked(), x, kwargs={"config": [mask.to("meta")]})
    with pytest.raises(TypeError, match="kwargs must be a dict"):
        generated_code(Masked(), x, kwargs=[mask])
