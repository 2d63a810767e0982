"""QK-norm and rotary embeddings, against the model's own eager code."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fx_quant._base.gpus import GPUS
from fx_quant.testing import generated_code
from tests.support import EagerBackend, Module, error


def turned(x):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-odd, even], -1).flatten(3)


def by_channel(x, cos, sin):
    return (x.float() * cos + turned(x).float() * sin).to(x.dtype)


def by_pair(x, cos, sin):
    pairs, cos, sin = x.float().unflatten(-1, (-1, 2)), cos[..., 1::2], sin[..., 0::2]
    even, odd = pairs[..., 0], pairs[..., 1]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).type_as(x)


def assigned(x, cos, sin, between=lambda out: None):
    out = torch.empty_like(x)
    (even, odd), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos[..., 0::2], sin[..., 1::2]
    out[..., 0::2] = even * cos - odd * sin
    between(out)
    out[..., 1::2] = even * sin + odd * cos
    return out


def as_complex(x, cos, sin):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.complex(cos[..., 0::2], sin[..., 0::2])).flatten(3).type_as(x)


def of_each_head(m, *streams):
    return torch.cat([norm(x) for norm, x in zip(m.norms, streams, strict=False)], 1)


def of_the_row(m, x):
    return m.whole(x.flatten(2)).unflatten(2, x.shape[2:])


def embedding(turn, prepare, heads=3, width=24):
    norms, whole = nn.ModuleList(nn.RMSNorm(width, 1e-6) for _ in range(3)), nn.RMSNorm(heads * width)
    for weight in (*norms.parameters(), whole.weight):
        nn.init.normal_(weight)

    def forward(m, cos, sin, *streams):
        return turn(prepare(m, *streams), cos, sin), m.fc(streams[0])

    return Module(forward, norms=norms, whole=whole, fc=nn.Linear(width, 8))


def operands(*lengths, heads=3, width=24, dtype=torch.float32):
    """The tables are unrelated, and each stream is a slice of wider rows."""
    streams = [torch.randn(2, length, 2 * heads, width, dtype=dtype)[:, :, heads:] for length in lengths]
    return *(torch.randn(sum(lengths), 1, width) for _ in range(2)), *streams


@torch.no_grad()
def fused(model, *inputs, **options):
    backend = EagerBackend(simulated=GPUS["sm90"])
    result = torch.compile(model, backend=backend, **options)(*map(torch.clone, inputs))[0]
    expected = model(*map(torch.clone, inputs))[0]
    assert error(result, expected) < 1e-6 and result.stride() == expected.stride()
    return backend


@pytest.mark.parametrize("turn", [by_channel, by_pair, assigned, as_complex])
@pytest.mark.parametrize(("prepare", "lengths"), [(of_each_head, (2, 3)), (of_the_row, (5,))])
def test_each_spelling_fuses_with_its_norm(turn, prepare, lengths):
    backend = fused(embedding(turn, prepare), *operands(*lengths))
    assert backend.ops["rotary"] == 1 and "rms_norm(" not in backend.graphs[0].code


@pytest.mark.parametrize(
    ("turn", "prepare", "lengths", "heads", "width"),
    [
        (by_channel, of_each_head, (2, 1, 3), 3, 24),
        (by_channel, of_each_head, (0, 3), 2, 32),
        (assigned, of_the_row, (4,), 3, 32),
        pytest.param(
            as_complex, lambda m, x: x, (4,), 3, 24, marks=pytest.mark.filterwarnings("ignore:.*complex")
        ),
    ],
)
def test_the_kernel(kernels, turn, prepare, lengths, heads, width):
    model = embedding(turn, prepare, heads, width).bfloat16()
    inputs = operands(*lengths, heads=heads, width=width, dtype=torch.bfloat16)
    assert error(kernels(model, *inputs)(*inputs)[0], model(*inputs)[0], dim=-1) < 0.01


@pytest.mark.version_dependent
def test_constant_parts_weights_and_tables(kernels):
    def padded(m, x):
        return torch.cat(
            [F.rms_norm(each, [24], x.new_ones(24)) for each in (x[:, :3], x.new_ones(2, 2, 3, 24))], 1
        )

    model, inputs = (
        embedding(lambda x, cos, sin: by_channel(x, torch.ones_like(cos), sin), padded),
        operands(5),
    )
    assert fused(model, *inputs).ops["rotary"] == 1
    assert error(kernels(model, *inputs)(*inputs)[0], model(*inputs)[0]) < 1e-6


def test_one_launch_serves_streams_of_any_length():
    model, first = embedding(by_channel, of_each_head), operands(4, 5)
    for each in first:
        torch._dynamo.mark_dynamic(each, each.dim() - 3)
    code = generated_code(model, *first)
    for inputs in (first, operands(7, 2)):
        assert error(code.run(*inputs)[0], model(*inputs)[0]) < 1e-6
    assert sorted(launch.kind for launch in code.launches) == ["quantize", "rotary", "scaled_mm"]


def halves(x):
    first, second = x.reshape(*x.shape[:-1], 2, -1).unbind(-2)
    return torch.stack([-second, first], -1).flatten(3)


@pytest.mark.parametrize(
    "turn",
    [
        lambda x, cos, sin: x * cos - turned(x) * sin,
        lambda x, cos, sin: x * cos + halves(x) * sin,
        lambda x, cos, sin: x * cos + turned(x + 1) * sin,
        lambda x, cos, sin: x * cos + torch.stack([-x[..., 0::2], x[..., 1::2]], -1).flatten(3) * sin,
        lambda x, cos, sin: x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -2).flatten(3) * sin,
        lambda x, cos, sin: x * cos + turned(x).mul_(2) * sin,
        lambda x, cos, sin: x * cos + turned(x) * cos.add_(sin),
        lambda x, cos, sin: by_channel(x, x.cos(), sin),
        lambda x, cos, sin: assigned(x, cos, sin, lambda out: out.mul_(2)),
        lambda x, cos, sin: assigned(x, cos, sin, lambda out: x.mul_(2)),
    ],
)
def test_lookalikes_keep_their_meaning(turn):
    assert not fused(embedding(turn, of_the_row), *operands(5)).ops["rotary"]


@pytest.mark.parametrize(
    "prepare",
    [
        lambda m, x, y: torch.cat([m.norms[0](x), F.rms_norm(y, [24], m.norms[1].weight, 0.5)], 1),
        lambda m, x, y: torch.cat([m.norms[0](x), F.rms_norm(y, [24], None, 1e-6)], 1),
        lambda m, x, y: torch.cat([m.norms[0](x), F.layer_norm(y, [24], m.norms[1].weight, None, 1e-6)], 1),
        lambda m, x, y: torch.cat([m.norms[0](x), (m.norms[1](y), y.add_(1))[0]], 1),
        lambda m, x, y: torch.cat([m.norms[0](x), (normed := m.norms[1](y), normed[0].zero_())[0]], 1),
        lambda m, x, y: F.rms_norm(torch.cat([x, y], 1), [3, 24]),
        lambda m, x, y: torch.cat([x, y], 1).transpose(1, 2).contiguous().transpose(1, 2),
    ],
)
def test_what_cannot_be_absorbed_runs_first(prepare):
    assert fused(embedding(assigned, prepare), *operands(2, 3)).ops["rotary"] == 1


def test_with_gradients_the_models_code_stays():
    model, backend = embedding(by_channel, of_the_row), EagerBackend(simulated=GPUS["sm90"])
    torch.compile(model, backend=backend)(*operands(5))[0].sum().backward()
    assert not backend.ops["rotary"] and model.whole.weight.grad.any()
