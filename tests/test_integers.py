"""The recipes int8 and int4, balancing, and rounding with samples."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx_quant
from fx_quant import Config, FallbackWarning, Product, Recipe, Spec, recipes
from fx_quant.deploy import sampling
from fx_quant.numerics.rotation import rotate
from fx_quant.numerics.scales import split_zero_point
from fx_quant.testing import generated_code
from tests.experts.support import Experts
from tests.experts.test_own_code import gradients
from tests.support import Module, bytes_held, compressed, error, everywhere, mlp, one_linear, rewrite, tiny_lm


def test_the_rotation_is_a_fixed_matrix():
    four = 1 - 2 * torch.eye(4)
    two = torch.tensor([[1.0, 1], [1, -1]])
    assert torch.equal(rotate(torch.eye(16), 16), torch.kron(four, four) / 4)
    torch.testing.assert_close(rotate(torch.eye(8), 8), torch.kron(two, four) / 8**0.5)
    assert torch.equal(rotate(torch.eye(6), 4), torch.block_diag(four / 2, torch.eye(2)))


def test_int8_by_hand():
    quantized = fx_quant.quantize(torch.tensor([[254.0, -5.0, 7.0, 0.9]]), Spec("int8"))
    assert quantized.data.tolist() == [[127, -2, 4, 0]] and quantized.scale.tolist() == [[2.0]]


def test_int4_by_hand():
    quantized = fx_quant.quantize(torch.tensor([[-2.0, 5.5, 0.0, 1.1, 0.0, 15.0]]), Spec("int4", (1, 4)))
    assert quantized.data.tolist() == [[0xF0, 0x64, 0xF0]]
    assert [each.tolist() for each in split_zero_point(quantized.scale)] == [[[0.5, 1.0]], [[4, 0]]]
    assert quantized.dequantize().tolist() == [[-2, 5.5, 0, 1, 0, 15]]


def test_the_rotation_tames_outliers(engine):
    model, x = one_linear(200, 64), torch.randn(16, 200)
    x[:, 7] *= 40
    plain, rotated, fp8 = (
        error(engine(model, x, config=everywhere(recipe))(x), model(x))
        for recipe in (recipes.int8(rotation=None), "int8", "fp8_rowwise")
    )
    assert rotated < 0.5 * plain and rotated < 0.4 * fp8


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: recipes.int8(rotation=12), "power of two"),
        (lambda: Spec("e4m3", rotation=16), "for int8"),
        (lambda: Spec("int8", scale="e8m0"), "no other Spec.scale"),
        (lambda: Product(Spec("int8"), Spec("int8", rotation=16)), "same rotation"),
        (lambda: Product(None, Spec("int8", rotation=16)), "same rotation"),
        (lambda: Product(Spec("int4"), Spec("int4")), "for weights"),
        (lambda: Recipe(forward=recipes.int8().forward, dgrad=recipes.int8().forward), "integer format"),
        (lambda: Config(balances={"w": torch.zeros(3)}), "positive"),
    ],
)
def test_what_cannot_work_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_gpu_without_fp8_is_pointed_to_int8():
    model, x = one_linear(64, 64), torch.randn(4, 64)
    with pytest.warns(FallbackWarning, match="int8"):
        generated_code(model, x, target="sm80")
    assert error(generated_code(model, x, target="sm80", config=everywhere("int8")).run(), model(x)) < 0.02


def test_int4_takes_a_quarter_of_the_bytes():
    model = one_linear(1024, 64, bias=False).bfloat16()
    before = bytes_held(model)
    assert bytes_held(fx_quant.compress(model, Config(recipe="int4"))) <= 0.27 * before


def calibrated_config(recipe, names, width):
    vectors = {"means": torch.randn(width) / 4, "balances": torch.rand(width) + 0.5}
    return everywhere(recipe, **{field: dict.fromkeys(names, vector) for field, vector in vectors.items()})


def test_siblings_are_merged_and_compress_changes_nothing(tmp_path):
    def build():
        return Module(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(40, 16), b=nn.Linear(40, 16))

    model, x = build(), torch.randn(5, 40)
    calibrated_config("int8", ["a.weight", "b.weight"], 40).save(tmp_path / "config.toml")
    config, exact = Config.load(tmp_path / "config.toml"), model(x)
    cached, backend = rewrite(model, x, config=config)
    assert backend.ops["scaled_mm"] == 1 and error(cached, exact) < 0.03
    fx_quant.save(fx_quant.compress(model, config), tmp_path)
    loaded = fx_quant.load(build(), tmp_path)
    assert error(loaded(x), exact) < 0.02
    result, backend = rewrite(loaded, x, config=None)
    assert torch.equal(result, cached) and backend.ops == {"quantize": 1, "scaled_mm": 1}


@pytest.mark.parametrize("is_stored_balanced", [False, True])
def test_a_compressed_weight_keeps_its_own_balance(is_stored_balanced):
    model, x = one_linear(32, 16), torch.randn(5, 32)
    exact, (first, second) = model(x), (calibrated_config("int8", ["fc.weight"], 32) for _ in range(2))
    fx_quant.compress(model, first if is_stored_balanced else everywhere("int8"))
    with pytest.warns(FallbackWarning, match="without the config's balance"):
        assert error(rewrite(model, x, config=second)[0], exact) < 0.03


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_gradients(recipe, is_compressed):
    experts = Experts()
    experts.is_transposed = False
    model = Module(
        lambda m, x, ids: m.experts(m.fc(x), ids), fc=nn.Linear(32, 32), experts=experts
    ).bfloat16()
    inputs = torch.randn(9, 32).bfloat16(), torch.randint(4, (9, 2))
    exact, _ = gradients(model, *inputs, config=False)
    config = calibrated_config(recipe, ["fc.weight", "experts.up"], 32)
    found, backend = gradients(
        fx_quant.compress(model, config) if is_compressed else model, *inputs, config=config
    )
    assert (backend.ops["scaled_mm"], backend.ops["grouped_mm"]) == (1, 2) and "input 0" in found
    assert all(error(found[name], exact[name]) < (0.04 if recipe == "int8" else 0.25) for name in found)


def correlated(rows, width=96):
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(5)) * torch.logspace(
        0, -2, width
    )
    return torch.randn(rows, width) @ mixing.T


@pytest.mark.parametrize(
    "recipe", ["int4", "nf4", "fp4", "mxfp4", "fp8_weight_only", "fp8_blockwise", "int8"]
)
@pytest.mark.filterwarnings("ignore:fx_quant.*tile")
def test_samples_reduce_the_error_of_every_format(recipe):
    model, config, x = one_linear(96, 40), Config(recipe=recipe), correlated(200)
    seen = correlated(500)
    seen[:, 3] = 0
    plain, fitted = (
        fx_quant.compress(copy.deepcopy(model), config, samples, progress=False) for samples in (None, [seen])
    )
    x[:, 3] = 0
    assert error(fitted(x), model(x)) < 0.7 * error(plain(x), model(x))
    assert error(fitted.fc.weight[:, 3], model.fc.weight[:, 3]) < 0.3  # The channel that was always zero.


def test_an_expert_that_no_sample_reached():
    model, config = Experts(4, 96, 32).bfloat16(), Config(recipe="int4")
    model.is_transposed = False
    seen, unseen = ((correlated(400).bfloat16(), torch.randint(3, (400, 2))) for _ in range(2))
    plain, fitted = (
        fx_quant.compress(copy.deepcopy(model), config, each, progress=False) for each in (None, [seen])
    )
    assert error(fitted(*unseen), model(*unseen)) < 0.8 * error(plain(*unseen), model(*unseen))
    assert error(fitted.up[3], model.up[3]) <= 1.01 * error(plain.up[3], model.up[3])


def test_the_memory_bound_does_not_change_the_result(monkeypatch, capsys):
    model, samples = tiny_lm("gpt2", num_hidden_layers=1), [torch.randint(96, (2, 40))]
    whole = fx_quant.compress(copy.deepcopy(model), Config(recipe="int4"), samples, progress=False)
    assert "Rounding" not in capsys.readouterr().err
    monkeypatch.setattr(sampling, "MOST_BYTES", 1)
    fx_quant.compress(model, Config(recipe="int4"), samples)
    assert "4/4" in capsys.readouterr().err
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_bad_samples_leave_the_model_as_it_was():
    model, x = mlp(), torch.randn(8, 32)
    x[2, 2] = torch.nan
    with pytest.raises(ValueError, match=r"up\.weight an input that is not finite"):
        fx_quant.compress(model, Config(recipe="int4"), [x], progress=False)
    assert not compressed(model)


def test_a_layer_that_the_samples_skip_is_announced():
    model = Module(lambda m, x: m.used(x), used=nn.Linear(32, 8), idle=nn.Linear(32, 8))
    with pytest.warns(FallbackWarning, match=r"idle\.weight, are rounded to the nearest"):
        fx_quant.compress(model, Config(recipe="int4"), [torch.randn(8, 32)], progress=False)
    assert len(compressed(model)) == 2


@pytest.mark.parametrize("recipe", ["int4", "int8"])
def test_compare_measures_a_compressed_model(recipe):
    model, samples, config = mlp(), [torch.randn(50, 32)], Config(recipe=recipe)
    expected = fx_quant.compare(model, samples, config)
    found = fx_quant.compare(model, samples, compressed=fx_quant.compress(copy.deepcopy(model), config))
    assert found.sqnr == pytest.approx(expected.sqnr, abs=0.1) and found.report.coverage == 1
    assert [each.sqnr for each in found.layers] == pytest.approx(
        [each.sqnr for each in expected.layers], abs=0.1
    )


class Embedder(nn.Module):
    """Called as a SentenceTransformer is. Its inputs' channels differ in size."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.out = (nn.Linear(64, 64) for _ in range(3))
        self.sizes = torch.logspace(-1, 1, 64)[torch.randperm(64)]
        for layer in (self.query, self.key):
            layer.weight.data /= self.sizes

    def forward(self, features, **options):
        x = features["x"] * self.sizes
        tokens = self.out(self.query(x) + F.relu(self.key(x)))
        return features | {"token_embeddings": tokens, "sentence_embedding": tokens[:, 0]}


def test_tune_balances_siblings_alike():
    model, (seen, unseen), config = (
        Embedder(),
        ([{"x": torch.randn(40, 3, 64)}] for _ in range(2)),
        Config(recipe="int8"),
    )
    tuned = fx_quant.tune(model, seen, config, progress=False)
    assert torch.equal(tuned.balances["query.weight"], tuned.balances["key.weight"])
    assert fx_quant.compare(model, unseen, tuned).sqnr > fx_quant.compare(model, unseen, config).sqnr + 6


def test_a_budget_in_decibels_is_met_with_int8_first(capsys):
    model, samples = Embedder(), [{"x": torch.randn(40, 3, 64)}]
    budget = fx_quant.compare(model, samples).sqnr + 5
    tuned = fx_quant.tune(model, samples, min_sqnr=budget, progress=False)
    assert {str(rule.recipe) for rule in tuned.rules} == {"int8"} and "sample" not in capsys.readouterr().err
    assert fx_quant.compare(model, samples, tuned).sqnr >= budget
    with pytest.raises(ValueError, match="one budget"):
        fx_quant.tune(model, samples, max_kl=0.1, min_sqnr=20)
