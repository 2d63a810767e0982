"""Random graphs of views, casts, in-place writes and shared inputs, against an eager fake-quantized run.

FX_QUANT_RANDOM_GRAPHS sets how many there are. Each is made from its seed alone.
"""

import os
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fx_quant.testing import generated_code
from tests.support import EagerBackend, Module, TracingBackend, error, fp8_linear
from tests.user_kernels import negate_by_custom_op, negate_by_library_op, negate_in_graph

GRAPHS = int(os.environ.get("FX_QUANT_RANDOM_GRAPHS", 30))
PER_TEST = 30

# Each makes a new value from two earlier ones of the same shape. Terms are shuffled, so that none cancel.
PRODUCERS = {
    "layernorm": lambda m, a, b: m.norm(a),
    "add and rmsnorm": lambda m, a, b: m.rms(a + b.roll(1, -1)),
    "written-out rmsnorm": lambda m, a, b: (
        a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 1e-6) * m.rms.weight
    ),
    "gelu": lambda m, a, b: F.gelu(a),
    "relu": lambda m, a, b: a.relu(),
    "gated": lambda m, a, b: F.silu(a) * b,
}
OTHERS = {
    "add": lambda m, a, b: a + b.roll(1, -1),
    "reshape": lambda m, a, b: a.reshape(-1, a.shape[-1]).view(a.shape),
    "slice": lambda m, a, b: a[:1],
    "transpose": lambda m, a, b: a.transpose(0, 1),
    "contiguous": lambda m, a, b: a.contiguous(),
    "dropout": lambda m, a, b: F.dropout(a, training=False).clone(),
    "detach": lambda m, a, b: a.detach(),
    "cast": lambda m, a, b: a.to(a.dtype),
    "wide cast": lambda m, a, b: a.double().to(a.dtype),
    "write between casts": lambda m, a, b: zeroed(a.to(m.other_dtype)).to(a.dtype),
    "transpose_": lambda m, a, b: transposed_after_a_linear(m, a.sin()),
}
WRITES = {
    "neg_": lambda m, a, b: a.neg_(),
    "+=": lambda m, a, b: a.__iadd__(b.roll(1, -1)),
    "setitem": lambda m, a, b: zeroed(a),
    "relu in place": lambda m, a, b: F.relu(a[..., ::2], inplace=True),
    "custom op": lambda m, a, b: negate_by_custom_op(a),
    "library op": lambda m, a, b: negate_by_library_op(a),
    "function": lambda m, a, b: negate_in_graph(a),
    "foreach": lambda m, a, b: torch._foreach_mul_([a], -0.5),
    "weight": lambda m, a, b: m.linears[0].weight.neg_(),
    "norm's weight": lambda m, a, b: negate_by_library_op(m.rms.weight),
}
# What happens to a linear's result.
USES = {
    "nothing": lambda y: y,
    "view": lambda y: y.view(size=(-1,)),
    "write": lambda y: y.mul_(2),
    "transpose": lambda y: y.mT.contiguous().view(-1),
}
LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: torch.cat([x, x], -1)[..., 1 : x.shape[-1] + 1],
]


def zeroed(a):
    a[..., :2] = 0
    return a


def transposed_after_a_linear(m, a):
    m.results.append(m.linear(a, m.extra.weight, m.extra.bias))
    return a.transpose_(0, 1)


def case(seed, other_dtype=torch.bfloat16):
    """A function that builds the model, and its input."""
    draw = random.Random(seed)
    width, steps = draw.choice([24, 32, 77, 264]), PRODUCERS | OTHERS | WRITES
    # Linears read from the graph but do not feed it, so that one rounding cannot grow through the next.
    tables = draw.choices([PRODUCERS, OTHERS, WRITES, USES], [3, 2, 2, 4], k=draw.randint(2, 10))
    program = [
        (draw.choice(list(table)), table, draw.choice([0, 0, 0, 1, 2]), draw.randrange(4))
        for table in (*tables, PRODUCERS, *draw.choice([[], [], [WRITES], [OTHERS]]), USES)
    ]

    program[-1] = (*program[-1][:2], 0, 0)  # The last linear reads the newest value.

    def forward(m, x):
        values, m.results = [x.clone(), x.flip(-1)], []
        for index, (step, table, first, second) in enumerate(program):
            a, b = values[first % len(values)], values[second % len(values)]
            b = b if b.shape == a.shape else a.cos()
            if table is USES:
                layer = m.linears[index % 6]
                m.results.append(USES[step](m.linear(a, layer.weight, layer.bias)))
            elif table is WRITES:
                steps[step](m, a, b)
            else:
                values.insert(0, steps[step](m, a, b))
        return m.results, values

    def build(linear):
        torch.manual_seed(seed)
        linears = nn.ModuleList(nn.Linear(width, 40, bias=index % 3 > 0) for index in range(6))
        norms = {"norm": nn.LayerNorm(width), "rms": nn.RMSNorm(width, 1e-6)}
        return Module(
            forward,
            **norms,
            linears=linears,
            extra=nn.Linear(width, 40),
            linear=linear,
            other_dtype=other_dtype,
        )

    torch.manual_seed(seed)
    x = torch.randn(draw.randint(1, 4), draw.randint(2, 4), width) * draw.choice([1e-2, 1, 30])
    return build, draw.choice(LAYOUTS)(x), [step for step, *_ in program]


def assert_agrees(run, oracle, x, steps, calls=2):
    for _ in range(calls):  # The second call finds the weights as the first left them.
        with torch.no_grad():
            actual, expected = run(x), oracle(x)
        for found, wanted, limit in zip(actual, expected, (LINEARS, 1e-5), strict=True):
            for ours, theirs in zip(found, wanted, strict=True):
                assert ours.dtype == theirs.dtype, steps
                assert torch.equal(ours, theirs) or error(ours, theirs) < limit, steps


# In fp32 only a code that lies within rounding of a tie can differ, where a skipped layer would give 0.04.
LINEARS = 0.008


@pytest.mark.parametrize("first", range(0, GRAPHS, PER_TEST))
def test_by_reference(first):
    fired = Counter()
    for seed in range(first, first + PER_TEST):
        torch.compiler.reset()
        (build, x, steps), backend = case(seed), TracingBackend() if seed % 3 == 0 else EagerBackend()
        compiled = torch.compile(build(F.linear), backend=backend, fullgraph=True, dynamic=seed % 10 == 1)
        assert_agrees(compiled, build(fp8_linear), x, (seed, steps))
        assert backend.report().coverage == 1 and backend.ops["scaled_mm"]
        fired["fused"] += any(op.endswith("_fp8") for op in backend.ops)
    assert fired["fused"] >= PER_TEST // 5


@pytest.mark.slow
def test_through_the_generated_kernels():
    fused = 0
    for seed in range(10):
        torch.compiler.reset()
        build, x, steps = case(seed, torch.float64)  # Inductor skips a rounding between two casts.
        code = generated_code(build(F.linear), x)
        assert_agrees(code.run, build(fp8_linear), x, (seed, steps))
        fused += any(launch.kind.endswith("_fp8") for launch in code.launches)
    assert fused >= 5


@pytest.mark.parametrize(
    ("step", "dtype"), list(zip(PRODUCERS, [torch.bfloat16, torch.float16] * 3, strict=True))
)
def test_in_16_bits_a_fused_producer_rounds_once(step, dtype):
    """So the oracle computes it in fp32, and can be held far closer than FP8's own error."""
    parts = {"norm": nn.LayerNorm(264), "rms": nn.RMSNorm(264, 1e-6), "fc": nn.Linear(264, 40)}
    model = Module(lambda m, a, b: m.fc(PRODUCERS[step](m, a, b)), **parts).to(dtype)
    a, b = torch.randint(-64, 64, (2, 3, 5, 264)).to(dtype) / 16  # Their sum is exact.
    code = generated_code(model, a, b)
    actual, wide = code.run(), model.float()
    with torch.no_grad():
        expected = fp8_linear(PRODUCERS[step](wide, a.float(), b.float()), wide.fc.weight, wide.fc.bias)
    *_, producer, gemm = code.launches  # A roll has a launch of its own before these.
    assert producer.kind.endswith("_fp8") and gemm.kind == "scaled_mm"
    assert error(actual, expected) < LINEARS
