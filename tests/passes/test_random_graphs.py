"""Fused and unfused pass lists agree on random graphs, shapes, strides, types and value ranges."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fx_quant
from fx_quant import passes
from fx_quant.testing import generated_code
from tests.support import Module, error, rewrite

UNFUSED = [passes.canonicalize_linears, passes.quantize_linears]

# Each step makes a value from two earlier ones.
STEPS = {
    "add": lambda m, a, b: a + b,
    "layernorm": lambda m, a, b: m.norm(a),
    "add and rmsnorm": lambda m, a, b: m.rms(a + b),
    "gelu": lambda m, a, b: F.gelu(a),
    "relu": lambda m, a, b: a.relu(),
    "gated": lambda m, a, b: F.silu(a) * b.tanh(),
    "reshape": lambda m, a, b: a.reshape(-1, a.shape[-1]).view(a.shape),
    "dropout": lambda m, a, b: F.dropout(a, training=False),
    "write": lambda m, a, b: a.neg_(),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1 : x.shape[-1] + 1],
}
earlier = st.integers(0, 3)


@st.composite
def cases(draw):
    width = draw(st.sampled_from([24, 32, 77, 264]))
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]))
    # Linears read from the graph but do not feed it, so that one rounding cannot grow through the next.
    program = draw(
        st.lists(st.tuples(st.sampled_from([*STEPS, *["linear"] * 4]), earlier, earlier), max_size=9)
    )
    program.append(("linear", 0, 0))

    def forward(m, x):
        values, results = [x.clone(), x.flip(-1)], []
        for index, (step, first, second) in enumerate(program):
            a, b = values[first % len(values)], values[second % len(values)]
            if step == "linear":
                results.append(m.linears[index](a))
            else:
                values.insert(0, STEPS[step](m, a, b))
        return results, values

    torch.manual_seed(draw(st.integers(0, 99)))
    linears = nn.ModuleList(nn.Linear(width, 40, bias=index % 3 > 0) for index in range(len(program)))
    model = Module(forward, norm=nn.LayerNorm(width), rms=nn.RMSNorm(width, 1e-6), linears=linears).to(dtype)
    x = torch.randn(*draw(st.lists(st.integers(1, 4), max_size=2)), width) * draw(
        st.sampled_from([1e-2, 1, 30])
    )
    return model, LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](x.to(dtype))


def assert_agree(fused, model, x):
    unfused, backend = rewrite(model, x, passes=UNFUSED)
    assert backend.ops["scaled_mm"] == len(unfused[0])
    # Fused ops skip the rounding to 16 bits before FP8, so there a few codes in a hundred land one step away.
    limits = {torch.float32: (0.008, 1e-5), torch.float16: (0.02, 0.003), torch.bfloat16: (0.04, 0.02)}
    for actuals, expecteds, limit in zip(fused, unfused, limits[x.dtype], strict=True):
        for actual, expected in zip(actuals, expecteds, strict=True):
            assert actual.dtype == expected.dtype
            assert torch.equal(actual, expected) or error(actual, expected) < limit


@settings(max_examples=60)
@given(cases())
@pytest.mark.slow
def test_by_reference(case):
    torch.compiler.reset()
    assert_agree(rewrite(*case, passes=fx_quant.default_passes())[0], *case)


@settings(max_examples=20)
@given(cases())
def test_through_the_generated_kernels(case):
    torch.compiler.reset()
    assert_agree(generated_code(*case).run(), *case)
