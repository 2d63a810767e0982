"""Awkward inputs, through the plain-torch meaning and through the generated kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx_quant
from tests.support import ALL, Module, assert_is_fp8, error, fp8_linear, mlp, one_linear


def test_zero_rows_give_exactly_the_bias(engine):
    model, x = one_linear(32, 16), torch.randn(4, 32)
    x[1], model.fc.weight.data[2] = 0, 0
    result = engine(model, x)(x)
    assert torch.equal(result[1], model.fc.bias) and (result[:, 2] == model.fc.bias[2]).all()


def test_constant_row_into_a_layernorm(engine):
    model, x = mlp(), torch.randn(4, 32)
    x[1] = 3
    assert_is_fp8(engine(model, x)(x), model, x)


@pytest.mark.parametrize(
    "producer", [nn.Identity(), nn.LayerNorm(48), nn.RMSNorm(48), nn.GELU(), nn.ReLU()], ids=str
)
def test_a_bad_row_shows_and_touches_no_other(engine, producer):
    model, clean = nn.Sequential(producer, nn.Linear(48, 16)), torch.randn(5, 48)
    model = Module(lambda m, x: m.layers(x), layers=model)
    run = engine(model, clean)
    expected = run(clean)
    for bad in (torch.nan, torch.inf, -torch.inf, 1e30):
        x = clean.clone()
        x[2, 7] = bad
        result = run(x)
        assert torch.equal(result[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])
        if bad != 1e30:
            assert torch.equal(result[2].isfinite(), model(x)[2].isfinite())
        elif model(x)[2].isfinite().all():
            assert result[2].isfinite().all()


@pytest.mark.parametrize(("dtype", "peaks"), [(torch.float16, [1e-3, 6e4]), (torch.bfloat16, [1e-37, 1e37])])
def test_rows_at_the_ends_of_their_range(engine, dtype, peaks):
    model, rows = one_linear(256, 64, bias=False).to(dtype), torch.randn(4, 256)
    run = engine(model, rows.to(dtype))
    for peak in peaks:
        x = (rows / rows.abs().amax(-1, keepdim=True) * peak).to(dtype)
        result = run(x)
        assert result.isfinite().all()
        if peak > 1e-37:
            assert error(result, x.double() @ model.fc.weight.double().T, dim=-1) < 0.06


@pytest.mark.parametrize("shape", [(0, 32), (2, 0, 32), (32,), (2, 1, 3, 32)])
def test_any_rank_and_empty_batches(engine, shape):
    model, x = mlp(), torch.randn(shape)
    result = engine(model, x)(x)
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    if x.numel():
        assert_is_fp8(result, model, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(32, 6).T,
        lambda: torch.randn(12, 70)[::2, 3:67:2],
        lambda: torch.randn(1, 32).expand(6, 32),
        lambda: torch.randn(6 * 32 + 1)[1:].view(6, 32),
    ],
    ids=["transposed", "sliced", "expanded", "offset"],
)
def test_strides_do_not_matter(engine, make):
    model = Module(lambda m, x: m.fc(x) + m.mlp(x), fc=nn.Linear(32, 32), mlp=mlp())
    x = make()
    assert_is_fp8(engine(model, x)(x), model, x.clone(memory_format=torch.contiguous_format))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_bias_is_added_before_the_one_rounding(engine, dtype):
    # The product, 1 + 2^-12, rounds to 1 in 16 bits, so adding the bias afterwards would give 0.
    model, x = one_linear(32, 16).to(dtype), torch.zeros(2, 32, dtype=dtype)
    model.fc.weight.data.fill_(1), model.fc.bias.data.fill_(-1)
    x[:, 0], x[:, 1] = 1, 2**-8
    model.fc.weight.data[:, 1] = 2**-4
    config = fx_quant.Config(select="all", recipe=fx_quant.recipes.fp8_rowwise(fast_accum=False))
    result = engine(model, x, config=config)(x)
    assert result.dtype == dtype
    torch.testing.assert_close(result, torch.full_like(result, 2**-12), rtol=0.15, atol=0)


@pytest.mark.version_dependent
def test_autocast_with_a_nested_region_that_turns_it_off(engine):
    def forward(m, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            low = m.low(m.norm(x))
            with torch.autocast(x.device.type, enabled=False):
                return low, m.high(x)

    model = Module(forward, norm=nn.LayerNorm(32), low=nn.Linear(32, 16), high=nn.Linear(32, 16))
    x = torch.randn(8, 32)
    low, high = engine(model, x)(x)
    assert (low.dtype, high.dtype) == (torch.bfloat16, torch.float32)
    assert error(low, fp8_linear(model.norm(x), model.low.weight, model.low.bias)) < 0.004
    assert error(high, fp8_linear(x, model.high.weight, model.high.bias)) < 0.001


def test_autocast_around_the_call(device):
    model, x = mlp().to(device), torch.randn(8, 32, device=device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        result, eager = torch.compile(model, backend=fx_quant.backend(ALL))(x), model(x)
    assert result.dtype == eager.dtype == torch.bfloat16
    assert 0.01 < error(result, eager) < 0.08


@pytest.mark.version_dependent
def test_rows_from_a_boolean_mask(engine):
    model = Module(
        lambda m, x: m.down(F.gelu(m.up(x[x[:, 0] > 0]))), up=nn.Linear(32, 64), down=nn.Linear(64, 16)
    )
    first = torch.randn(50, 32)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = engine(model, first)
        assert_is_fp8(run(first), model, first)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_is_fp8(run(first.abs()), model, first.abs())
            assert run(-first.abs()).shape == (0, 16)


def test_one_dynamic_compile_serves_every_batch_size(engine):
    model = mlp()
    run = engine(model, torch.randn(15, 32), dynamic=True)
    run(torch.randn(15, 32))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (16, 17, 33, 300):
            x = torch.randn(rows, 32)
            assert_is_fp8(run(x), model, x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("k", "n", "gemm", "dynamic"),
    [
        (4096, 64, "auto", False),
        (4096, 64, "triton", True),
        (64, 4096, "auto", False),
        (64, 4096, "triton", True),
    ],
)
def test_more_than_2_to_the_31_elements(k, n, gemm, dynamic):
    model = Module(lambda m, x: m.fc(m.norm(x)), norm=nn.LayerNorm(k), fc=nn.Linear(k, n)).cuda().bfloat16()
    x = torch.randn(2**19 + 40, k, device="cuda", dtype=torch.bfloat16)
    backend = fx_quant.backend(fx_quant.Config(select="all", gemm=gemm))
    compiled = torch.compile(model, backend=backend, dynamic=dynamic)
    with torch.no_grad():
        alone = compiled(x[-2:].clone())
        assert error(compiled(x)[-2:], alone, dim=-1) < 0.004
    del x
    torch.cuda.empty_cache()
