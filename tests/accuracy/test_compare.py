import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fx_quant
from fx_quant import Config, FallbackError, FallbackWarning, Rule, compare
from fx_quant.accuracy.metrics import kl_divergence
from tests.support import (
    EagerBackend,
    Module,
    error,
    everywhere,
    fp8_linear,
    mlp,
    one_linear,
    reasons,
    rewrite,
    tiny_lm,
)

TOKENS = torch.arange(48).view(4, 12)


@pytest.mark.version_dependent
def test_the_kl_and_top_1_are_those_of_the_rewritten_model():
    config = Config(rules=[Rule("*.c_fc", "mxfp8"), Rule("*.mlp.c_proj", "nf4")])
    model = tiny_lm("gpt2", num_hidden_layers=1, initializer_range=0.3)
    found = compare(model, TOKENS.split(2), config)
    exact, actual = (
        each.logits.flatten(0, 1).log_softmax(-1)
        for each in (model(TOKENS), rewrite(model, TOKENS, config=config)[0])
    )
    assert found.kl == pytest.approx(
        F.kl_div(actual, exact, reduction="batchmean", log_target=True).item(), rel=0.02
    )
    assert found.top1 == (exact.argmax(-1) == actual.argmax(-1)).double().mean() < 1
    assert len(found.layers) == 4 and list(reasons(found.report)) == ["lm_head"] and "KL" in str(found)


def test_other_outputs_get_a_cosine_and_an_sqnr(device):
    model, x = mlp().to(device), torch.randn(16, 32, device=device)
    config = everywhere("fp8_blockwise", means={"up.weight": torch.randn(32)})
    found, exact, actual = compare(model, [x], config), model(x), rewrite(model, x, config=config)[0]
    assert found.kl is None and found.top1 is None
    assert 10 ** (-found.sqnr / 20) == pytest.approx(error(actual, exact), rel=1e-2)
    assert found.cosine == pytest.approx(F.cosine_similarity(actual, exact).mean().item(), abs=1e-5)


def test_layers_come_worst_first_in_a_table_and_a_plot(tmp_path):
    model, x = mlp(), torch.randn(16, 32)
    found = compare(model, [x], Config(rules=[Rule("down", "fp4")]))
    assert [(layer.name, str(layer.recipe)) for layer in found.layers] == [
        ("down", "fp4"),
        ("up", "fp8_rowwise"),
    ]
    normed = model.norm(x)
    assert found.layers[1].error == pytest.approx(
        error(fp8_linear(normed, *model.up.parameters()), model.up(normed)), rel=1e-3
    )
    assert [line.split()[0] for line in str(found).splitlines()] == ["layer", "down", "up", "cosine"]
    (axes,) = found.plot(tmp_path / "errors.png").axes
    assert [bar.get_width() for bar in axes.patches] == [100 * layer.error for layer in found.layers[::-1]]
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_samples_may_be_tensors_tuples_or_dicts_of_any_shape():
    model, xs = nn.Sequential(nn.Linear(32, 16)), [torch.randn(rows, 32) for rows in range(2, 14)]
    forms = xs, ((x,) for x in xs), [{"input": x} for x in xs], [torch.cat(xs)]
    first, *others = (compare(model, samples).sqnr for samples in forms)
    assert 26 < first < 32 and others == pytest.approx([first] * 3, abs=0.01)


def test_padding_and_barred_classes_do_not_count():
    class Padded(nn.Linear):
        def forward(self, x, attention_mask=None):
            return {"logits": super().forward(x).masked_fill(torch.arange(8) == 0, -torch.inf)}

    model, x = Padded(32, 8), torch.randn(1, 6, 32)
    x[:, 4:] *= 100
    padded = compare(model, [{"x": x, "attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0]])}])
    short = compare(model, [x[:, :4]])
    assert 0 < padded.kl == pytest.approx(short.kl, rel=0.01) and padded.sqnr == pytest.approx(short.sqnr)
    assert padded.layers[0].sqnr == pytest.approx(short.layers[0].sqnr)


def test_an_encoders_padding_does_not_hide_the_decoders_rows():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 96}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(use_cache=False, **sizes)).eval()
    sample = {"input_ids": TOKENS, "decoder_input_ids": TOKENS, "attention_mask": TOKENS % 12 < 3}
    with torch.no_grad():
        logits = torch.compile(model, backend=EagerBackend(Config()))(**sample).logits
        expected = kl_divergence(model(**sample).logits, logits).mean().item()
    assert compare(model, [sample]).kl == pytest.approx(expected, rel=0.01)


def test_a_sample_is_not_written_to():
    class Cache:
        steps = 0

    def forward(m, x, cache):
        cache.steps += 1
        return m.inner(x.mul_(2)) * cache.steps

    model, x, cache = one_linear(32, 16), torch.randn(8, 32), Cache()
    expected, original = compare(model, [2 * x]).sqnr, x.clone()
    assert compare(Module(forward, inner=model), [(x, cache)]).sqnr == expected
    assert torch.equal(x, original) and cache.steps == 0


def test_layers_that_escape_the_graph_are_announced():
    def forward(m, x):
        for block in m.blocks:
            x = block(x)
            if x.isnan().any():
                break
        return x

    model, x = Module(forward, blocks=nn.ModuleList(nn.Linear(32, 32) for _ in "12")), torch.randn(4, 32)
    message = r"2 linears, such as blocks\.0\.weight, are not measured"
    with pytest.warns(FallbackWarning, match=message):
        compare(model, [x])
    with pytest.raises(FallbackError, match=message):
        fx_quant.tune(model, [x], Config(strict=True))


def test_it_leaves_no_mark_on_the_models_report():
    model, x = mlp(), torch.randn(4, 32)
    rewrite(model, x)
    compare(model, [x], everywhere("nf4"))
    assert [str(layer.recipe) for layer in fx_quant.report(model).layers] == ["fp8_rowwise"] * 2


def test_a_bare_tensor_is_logits_if_it_comes_from_a_head():
    model = Module(lambda m, x: (x.sum(), m.head(m.body(x))), body=nn.Linear(32, 32), head=nn.Linear(32, 10))
    assert compare(model, [torch.randn(8, 32)]).kl > 0


def test_the_model_is_run_in_eval_mode_and_left_as_it_was():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(0.5), nn.Dropout().eval())
    assert compare(model, [torch.randn(8, 32)]).sqnr > 25
    assert [each.training for each in model] == [True, True, True, False] and not model[1].running_mean.any()


def test_a_compiled_model_is_compared_with_its_uncompiled_self():
    model, x = mlp(), torch.randn(8, 32)
    expected = compare(model, [x]).sqnr
    fx_quant.compile(model, Config(recipe="nf4"))
    assert compare(model, [x]).sqnr == expected < 40


def test_a_config_that_changes_nothing_is_announced():
    with pytest.warns(FallbackWarning, match="nothing was rewritten"):
        assert compare(mlp(), [torch.randn(2, 32)], Config(recipe=None)).sqnr == float("inf")


@pytest.mark.parametrize(
    ("model", "samples", "message"),
    [
        (mlp, torch.ones(2, 32), "got one Tensor. Put it in a list"),
        (mlp, {"x": torch.ones(2, 32)}, "got one dict"),
        (mlp, ["some text"], "Each sample must be a tensor"),
        (mlp, [], "samples is empty"),
        (mlp, [torch.ones(0, 32)], "no output to compare"),
        (lambda: fx_quant.compress(mlp()), [torch.ones(2, 32)], "up.weight is compressed"),
        (
            lambda: Module(lambda m, x: m.fc(x).argmax(-1), fc=nn.Linear(32, 4)),
            [torch.ones(2, 32)],
            "floating-point",
        ),
    ],
)
def test_bad_input(model, samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(model(), samples)


@pytest.mark.parametrize("noise", [1e-4, 0.1, 50])
def test_the_kl_is_right_however_small(noise):
    exact = torch.randn(8, 100)
    actual = exact + noise * torch.randn(8, 100)
    exact[:, 0] = -torch.inf
    actual[:, 0] = -torch.inf if noise < 0.1 else 0
    expected = torch.nn.functional.kl_div(
        actual.double().log_softmax(-1)[:, 1:], exact.double().softmax(-1)[:, 1:], reduction="none"
    )
    torch.testing.assert_close(kl_divergence(exact, actual).double(), expected.sum(-1), rtol=0.01, atol=0)
