"""The kernels that quantize a transpose, against the plain-torch meaning."""

import pytest
import torch

from fx_quant import Spec
from fx_quant.testing import generated_code
from tests.lowering.test_recipe_kernels import MX4, MX8, arguments, assert_same
from tests.support import allowing_bare_ops, binaries_of

ops = torch.ops.fx_quant
CASES = {
    "rowwise": (Spec("e4m3"), 32, False),
    "tensorwise": (Spec("e5m2", (None, None)), 32, False),
    "blockwise": (Spec("e4m3", (1, 128)), 128, True),
    "square blocks": (Spec("e4m3", (128, 128)), 1, False),
    "square MX": (Spec("e2m1", (32, 32), "e8m0"), 32, True),
    "mxfp8": (MX8, 32, True),
    "odd packed": (MX4, 1, False),
    "long tiles": (Spec("e4m3", (3, 96)), 96, True),
    "whole, by sequence": (Spec("nf4"), 32, True),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "extras"),
    [
        ("rowwise", False),
        ("rowwise", True),
        ("tensorwise", False),
        ("blockwise", True),
        ("square blocks", False),
        ("square MX", True),
        ("mxfp8", False),
        ("odd packed", True),
        ("long tiles", False),
        ("whole, by sequence", True),
    ],
)
def test_both_copies(kernels, case, extras):
    """The extras are noise, a rotation and dynamic sizes."""
    spec, multiple, per_sequence = CASES[case]

    def function(x, y, first, second):
        seeds = (first, second) if extras else (None, None)
        layout = multiple, per_sequence, extras and multiple > 1
        return ops.quantize_both(x * y, *layout, *arguments(spec, seeds[0]), *arguments(spec, seeds[1]))

    inputs = torch.randn(3, 135, 201), torch.logspace(-2, 2, 135)[:, None], *torch.randint(2**62, (2, 1))
    actual, expected = kernels(function, *inputs, dynamic=extras)(*inputs), function(*inputs)
    padded = 3 * -(-135 // multiple) * multiple if per_sequence else -(-405 // multiple) * multiple
    assert_same(actual[:2], expected[:2], spec, padded)
    assert_same(actual[2:], expected[2:], spec, 201)


@pytest.mark.version_dependent
def test_an_input_that_is_one_scaled_number_as_the_gradient_of_a_mean_is(kernels):
    spec, *layout = CASES["rowwise"]

    def function(x):
        return ops.quantize_both((x * 0.25).expand(32, 64), *layout, False, *arguments(spec) * 2)

    x = torch.tensor(3.0)
    actual, expected = kernels(function, x)(x), function(x)
    assert_same(actual[:2], expected[:2], spec, 32)
    assert_same(actual[2:], expected[2:], spec, 64)


@pytest.mark.parametrize("case", ["rowwise", "blockwise", "square blocks", "mxfp8"])
def test_a_tensor_is_read_once_where_its_tiles_allow(case):
    spec, *layout = CASES[case]
    x = torch.empty(2, 1024, 1024, dtype=torch.bfloat16)
    with allowing_bare_ops(None):
        code = generated_code(lambda x: ops.quantize_both(x, *layout, False, *arguments(spec) * 2), x)
    reads = [str(launch) for launch in code.launches if launch.kind == "quantize_both"]
    assert reads == ["quantize_both (peaks)"] * (case == "rowwise") + ["quantize_both"]
    assert not any(binary.spilled for binary in binaries_of(code, "quantize_both"))
