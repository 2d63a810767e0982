"""Attention in 8 bits, against torch's own in fp64."""

import re

import pytest
import torch
import torch.nn.functional as F
import triton
from torch import nn

import fx_quant
from fx_quant import Config, Rule
from fx_quant._base.gpus import GPUS
from fx_quant.testing import generated_code
from tests.lowering.test_attention import MASKS, operands
from tests.support import Module, binaries_of, error, reasons, rewrite, rewritten, tiny_lm

ALONE = Config(recipe=None, select="all", attention="8bit")
# e4m3 values and weights each cost about 0.026.
ROUNDING = 0.05


def attention(**options):
    def attend(query, key, value, mask=None):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)

    return attend


def exact(function, *inputs):
    return function(*(each.double() if each.is_floating_point() else each for each in inputs))


def check(engine, function, *inputs, **options):
    result, expected = engine(function, *inputs, config=ALONE, **options)(*inputs), exact(function, *inputs)
    assert result.dtype == inputs[0].dtype and 0.01 < error(result, expected) < ROUNDING
    assert not result[expected.abs().sum(-1) == 0].any()


@pytest.mark.parametrize(
    ("queries", "keys", "width", "value_width", "is_causal"),
    [
        (70, 300, 64, 64, False),
        (200, 200, 128, 128, True),
        (66, 140, 72, 40, True),
        (1, 130, 256, 256, False),
    ],
)
def test_any_lengths_and_widths(engine, queries, keys, width, value_width, is_causal):
    check(engine, attention(is_causal=is_causal), *operands(queries, keys, 2, 1, width, value_width))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["left padding", "holes for each head", "two axes", "a bias"])
def test_masks(engine, name):
    check(engine, attention(), *operands(70, 170, dtype=torch.float32), _in_fp32(MASKS[name](70, 170)))


def _in_fp32(mask):
    return mask.float() if mask.is_floating_point() else mask


@pytest.mark.slow
def test_lengths_that_vary(kernels):
    first, second = operands(9, 150, 2, 2), operands(70, 20, 2, 2)
    for each in first:
        torch._dynamo.mark_static(each, [1, 3])
        torch._dynamo.mark_dynamic(each, 2)
    run = kernels(attention(), *first, config=ALONE)
    assert all(0.01 < error(run(*each), exact(attention(), *each)) < ROUNDING for each in (first, second))


@pytest.mark.version_dependent
def test_a_large_offset_on_the_keys(engine):
    query, key, value = operands(20, 200, dtype=torch.float32)
    check(engine, attention(), query, key + 100 * torch.randn(32), value)


@pytest.mark.parametrize("is_additive", [False, True])
def test_masked_keys_do_not_move_the_statistics(is_additive):
    query, key, value = operands(20, 200)
    mask = (torch.arange(200) < 150)[None]
    mask = torch.where(mask, 0, torch.finfo(key.dtype).min).to(key.dtype) if is_additive else mask
    before, backend = rewrite(attention(), query, key, value, mask, config=ALONE)
    key[:, :, 150:], value[:, :, 150:] = 1e4, -1e4
    assert torch.equal(rewrite(attention(), query, key, value, mask, config=ALONE)[0], before)
    assert backend.ops["attention_8bit"] == 1


def test_a_query_that_a_finite_mask_bars_from_all_keys(engine):
    allowed = (torch.arange(200) < 100) & (torch.arange(20)[:, None] > 4)
    masks = [torch.where(allowed, 0, barred) for barred in (-1e4, torch.finfo(torch.float32).min)]
    inputs = operands(20, 200, 2, 1, dtype=torch.float32)
    run = engine(attention(), *inputs, masks[0], config=ALONE)
    for mask in masks:
        assert 0.01 < error(run(*inputs, mask)[:, :, :5], attention()(*inputs, mask)[:, :, :5]) < ROUNDING


@pytest.mark.parametrize("reach", [150, 300])
def test_keys_and_values_get_the_references_codes(kernels, reach):
    def function(key, value, used):
        return fx_quant.ops.quantize_for_attention(key, value, used, reach)

    inputs = *operands(1, 300, 2, 2, 72, 40)[1:], torch.rand(2, 1, 300) < 0.8
    inputs[0].masked_fill_(~inputs[2][..., None], torch.nan)
    pairs = zip(kernels(function, *inputs)(*inputs), function(*inputs), strict=True)
    assert all(error(actual.float(), expected.float()) < 5e-3 for actual, expected in pairs)


def test_nan_is_not_hidden(engine):
    run = engine(attention(), *operands(20, 140, 2, 2), config=ALONE)
    for operand in range(3):
        inputs = operands(20, 140, 2, 2)
        inputs[operand][0, 1, 7, 3] = torch.nan
        result = run(*inputs)
        assert result[0, 1, 7, 3].isnan() and result[0, 0].isfinite().all() and result[1].isfinite().all()


@pytest.mark.gpu
def test_128k_keys():
    query, key, value = (each.cuda() for each in operands(64, 2**17, 2, 2, 128))
    result = torch.compile(attention(), backend=fx_quant.backend(ALONE))(query, key, value + 1)
    assert error(result, exact(attention(), query, key, value + 1)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "width", "is_masked"),
    [("sm90", 128, False), ("sm90", 128, True), ("sm90", 256, False), ("sm89", 128, False)],
)
def test_the_kernel_fits_and_both_products_take_8_bits(target, width, is_masked):
    inputs = [*operands(1024, 1024, width=width), *[MASKS["left padding"](1024, 1024)] * is_masked]
    code = generated_code(attention(), *inputs, config=ALONE, target=target)
    for binary in binaries_of(code, "attention"):
        assert binary.spilled == 0 and binary.shared_memory <= GPUS[target].shared_memory, binary
    assert [each.variant for each in code.launches if each.kind == "attention"] == [
        "statistics",
        "quantize",
        "queries",
        "8bit",
    ]
    instruction = r"wgmma\.mma_async" if target == "sm90" else r"mma\.sync"
    assert all(re.search(rf"{instruction}\S*\.{kind}\.{kind}", binary.ptx) for kind in ("s8", "e4m3"))


@pytest.mark.parametrize("target", ["sm89", "sm90", "sm100", "sm120"])
def test_each_tile_of_values_is_summed_from_zero(target, monkeypatch):
    compiled, compile = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda *a, **k: compiled.append(compile(*a, **k)) or compiled[-1])
    binaries_of(generated_code(attention(), *operands(64, 256), config=ALONE, target=target), "8bit")
    ir = compiled[-1].asm["ttir"]
    starts = re.findall(r"tt\.dot \S+, \S+, (%\w+).*f8E4M3FN", ir)
    assert starts and all(f"{each} = arith.constant dense<0.000000e+00>" in ir for each in starts)


def block(width=128):
    def forward(m, x):
        return m.out(F.scaled_dot_product_attention(x, x, x))

    return Module(lambda m, x: m.attn(x), attn=Module(forward, out=nn.Linear(width, 512)))


@pytest.mark.parametrize(
    ("length", "width", "fields", "reason"),
    [
        (8192, 128, {}, None),
        (4608, 128, {}, "no faster"),
        (8192, 64, {}, "heads 64 wide"),
        (8192, 128, {"rules": [Rule("attn.out", None)]}, "the linear after it"),
        (8192, 128, {"rules": [Rule("attn.attention", None)]}, "leaves it alone"),
    ],
)
@pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten")
def test_each_attention_is_reported_with_its_reason(length, width, fields, reason):
    model, config = block(width).bfloat16(), Config(attention="8bit", **fields)
    report = generated_code(model, torch.empty(1, 8, length, width).bfloat16(), config=config).report()
    assert "attn" in rewritten(report) if reason is None else reason in reasons(report)["attn"]
    assert f"{int(reason is None)} of 1 attentions in 8 bits" in str(report)


def test_it_is_off_by_default_and_with_gradients():
    model, x = block(), torch.randn(1, 2, 8, 128)
    assert [layer.name for layer in rewrite(model, x)[1].report().layers] == ["attn.out"]
    _, backend = rewrite(model, x.requires_grad_(), config=Config(select="all", attention="8bit"), grad=True)
    assert reasons(backend.report()) == reasons(fx_quant.report(model)) == {"attn": "it needs a gradient"}


def test_compare_and_tune_include_it(tmp_path):
    model, samples = tiny_lm(initializer_range=0.2), [torch.randint(96, (2, 20))]
    found = fx_quant.compare(model, samples, ALONE)
    assert {layer.parameter for layer in found.layers} == {
        f"model.layers.{i}.self_attn.attention" for i in (0, 1)
    }
    result, backend = rewrite(model, *samples, config=ALONE)
    assert backend.ops["attention_8bit"] == 2
    assert error(result.logits, model(*samples).logits) == pytest.approx(10 ** (-found.sqnr / 20), rel=0.01)
    fx_quant.tune(model, samples, ALONE, max_kl=0.8 * found.kl, progress=False).save(tmp_path / "tuned.toml")
    tuned = Config.load(tmp_path / "tuned.toml")
    assert len(tuned.rules) == 1 and 0 < fx_quant.compare(model, samples, tuned).kl <= 0.8 * found.kl
