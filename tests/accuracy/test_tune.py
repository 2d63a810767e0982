import gc
import weakref

import pytest
import torch
from torch import nn

from fx_quant import Config, FallbackError, FallbackWarning, Rule, compare, recipes, tune
from fx_quant.accuracy.probe import Probe
from fx_quant.accuracy.samples import as_samples
from fx_quant.accuracy.sensitivity import Sensitivities
from tests.support import ALL, Module, error, everywhere, mlp, rewrite, rewritten, tiny_lm

GAINS = 0.3, 3.0, 0.1, 1.0, 6.0


def branches():
    """Each branch's share of the KL goes with the square of its gain."""

    def forward(m, x):
        return {"logits": sum(gain * layer(x) for gain, layer in zip(GAINS, m.layers, strict=True)) / 4}

    return Module(forward, layers=nn.ModuleList(nn.Linear(32, 20) for _ in GAINS))


def moved(config):
    return {rule.pattern: rule.recipe and str(rule.recipe) for rule in config.rules}


def test_centring_lowers_the_error_on_unseen_samples_and_survives_a_file(tmp_path, capsys):
    model = mlp()
    model.norm.bias.data.normal_(0, 3)
    seen, unseen = torch.randn(2, 256, 32)
    config = tune(model, seen.split(128), Config(rules=[Rule("down", "fp8_blockwise")], gemm="triton"))
    assert "Finding means" in capsys.readouterr().err
    assert (config.gemm, moved(config), list(config.means)) == (
        "triton",
        {"down": "fp8_blockwise"},
        ["down.weight", "up.weight"],
    )
    assert torch.equal(config.means["up.weight"], model.norm(seen).mean(0).bfloat16())
    config.save(tmp_path / "tuned.toml")
    actual, backend = rewrite(model, unseen, config=Config.load(tmp_path / "tuned.toml"))
    assert rewritten(backend.report()) == ["up", "down"]
    assert error(actual, model(unseen)) < 0.5 * error(rewrite(model, unseen)[0], model(unseen))


@pytest.mark.parametrize(("width", "expected"), [(32, ["large"]), (4096, ["large", "small"])])
def test_only_a_mean_that_pays_for_its_time_is_subtracted(width, expected):
    offsets = {"none": 0, "small": 0.3, "large": 1}  # 0%, 8% and 50% of the energy.
    layers = {name: nn.Linear(width, 16) for name in offsets}
    model = Module(lambda m, x: sum(getattr(m, name)(x + by) for name, by in offsets.items()), **layers)
    assert list(tune(model, [torch.randn(256, width)]).means) == [f"{name}.weight" for name in expected]


@pytest.mark.parametrize("budget", [{}, {"min_sqnr": 10}])
def test_a_row_that_is_far_smaller_than_the_mean_is_not_drowned(budget):
    layers = {name: nn.Linear(32, 16, bias=False) for name in ("some", "all")}
    model, x = Module(lambda m, x: (m.some(x), m.all(x + 5)), **layers), torch.randn(64, 32) + 5
    x[0] *= 1e-3
    config = tune(model, [x], ALL, **budget)
    (actual, _), backend = rewrite(model, x, config=config)
    assert error(actual, model(x)[0], dim=1) < 0.15
    assert list(config.means) == ["all.weight"] and rewritten(backend.report()) == ["some", "all"]


def test_the_predicted_costs_follow_the_measured_kl():
    model, x = branches(), torch.randn(2048, 32)
    (sample,) = as_samples([x], model)
    found = Sensitivities(Probe(model, Config(), [sample]), lambda *_: {}, lambda recipe: [], of_logits=True)
    found.add(sample)
    for index in (0, 4):
        alone = compare(model, [x], Config(recipe=None, rules=[Rule(f"layers.{index}", "fp8_rowwise")]))
        predicted = found.costs[f"layers.{index}.weight", recipes.fp8_rowwise()] / 2 / len(x)
        assert predicted == pytest.approx(alone.kl, rel=0.2)


@pytest.mark.parametrize(
    ("share", "expected"),
    [
        (2, {}),
        (0.5, {4: "int8"}),
        (0.1, {4: "int8", 1: "int8"}),
        (0.01, {4: None, 1: None, 3: "int8", 0: "int8", 2: "int8"}),
    ],
)
def test_a_budget_moves_the_fewest_and_most_sensitive_layers(share, expected):
    model, (seen, unseen) = branches(), torch.randn(2, 512, 32)
    budget = share * compare(model, [seen]).kl
    config = tune(model, [seen], max_kl=budget)
    assert moved(config) == {f"layers.{index}": recipe for index, recipe in expected.items()}
    assert len(config.means) == len(GAINS) - list(expected.values()).count(None)
    assert 0 < compare(model, [unseen], config).kl < budget
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("coarse", ["nf4", "mxfp4"])
def test_a_finer_recipe_is_preferred_where_it_does_nearly_as_well(coarse, device):
    model, x = branches().to(device).requires_grad_(False), torch.randn(512, 32, device=device)
    config = Config(recipe=None, rules=[Rule("layers.*", coarse)])
    budget = 0.5 * compare(model, [x], config).kl
    with torch.inference_mode():
        tuned = tune(model, [x.clone()], config, budget)
    assert moved(tuned) == {"layers.4": "int8", "layers.*": coarse} and compare(model, [x], tuned).kl < budget


@pytest.mark.version_dependent
def test_a_language_model_meets_its_budget_through_the_backend():
    model, tokens = tiny_lm(num_hidden_layers=1, initializer_range=0.2), torch.randint(96, (8, 32))
    budget = 0.4 * compare(model, [tokens]).kl
    config = tune(model, [tokens], max_kl=budget)
    actual, backend = rewrite(model, tokens, config=config)
    expected, found = (each.logits.log_softmax(-1) for each in (model(tokens), actual))
    assert 0 < (expected.exp() * (expected - found)).sum(-1).mean() < 1.05 * budget
    assert len(rewritten(backend.report())) == len(config.means) == 7 > len(config.rules) > 0


def test_a_budget_that_cannot_be_met_is_announced():
    model, x = branches(), torch.randn(64, 32)
    with pytest.warns(FallbackWarning, match="max_kl=1e-12 cannot be met"):
        assert list(moved(tune(model, [x], max_kl=1e-12)).values()) == [None] * 5
    with pytest.raises(FallbackError, match="cannot be met"):
        tune(model, [x], Config(strict=True), 0)


def test_a_model_without_gradients_cannot_be_ranked():
    with torch.inference_mode():
        frozen = branches()
    wrapped = Module(torch.no_grad()(lambda m, x: m.inner(x)), inner=branches())
    for model in (frozen, wrapped):
        with pytest.raises(ValueError, match="ranks layers by gradients"):
            tune(model, [torch.randn(8, 32)], max_kl=1e-9)


def test_the_model_is_not_kept_alive():
    model = branches()
    weight = weakref.ref(model.layers[0].weight)
    with torch.no_grad():
        assert "layers.4" in moved(tune(model, [torch.randn(64, 32)], max_kl=1e-4))
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("recipe", "cause"), [("nf4", "is quantized"), ("fp8_rowwise", "has a large mean in all rows")]
)
def test_having_nothing_to_centre_is_announced(recipe, cause):
    with pytest.warns(FallbackWarning, match=f"no input {cause}, so there is nothing to centre"):
        assert tune(branches(), [torch.randn(256, 32)], everywhere(recipe)) == everywhere(recipe)


@pytest.mark.parametrize(
    ("x", "max_kl", "message"),
    [
        *((1.0, each, "max_kl must be") for each in (-1, "0.01", True, float("nan"))),
        (1.0, 0.01, "max_kl needs logits"),
        (float("inf"), None, "give up.weight an input that is not finite"),
    ],
)
def test_bad_input(x, max_kl, message):
    with pytest.raises(ValueError, match=message):
        tune(mlp(), [torch.full((2, 32), x)], max_kl=max_kl)
