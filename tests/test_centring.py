"""A config's means: subtracted before quantizing, and given back through the bias."""

import copy
import dataclasses

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fx_quant
from fx_quant import Config, FallbackWarning, ops
from fx_quant.testing import generated_code
from tests.support import EagerBackend, Module, error, everywhere, fp8_linear, mlp, one_linear, rewrite


def centred(recipe="fp8_rowwise", **means):
    return everywhere(recipe, means={f"{name}.weight": mean for name, mean in means.items()})


def centred_linear(x, layer, mean):
    return fp8_linear(x - mean, layer.weight, layer.weight @ mean + (0 if layer.bias is None else layer.bias))


def off_centre(rows=8, width=32):
    mean = 10 * torch.randn(width)
    return mean + torch.randn(rows, width), mean


@pytest.mark.parametrize("bias", [True, False])
def test_it_cuts_the_error_of_an_input_that_is_off_centre(engine, bias):
    model, (x, mean) = one_linear(48, 24, bias), off_centre(width=48)
    actual = engine(model, x, config=centred(fc=mean))(x)
    assert error(actual, centred_linear(x, model.fc, mean)) < 1e-3
    assert error(actual, model(x)) < 0.2 * error(rewrite(model, x)[0], model(x))


@pytest.mark.parametrize(
    ("width", "tile"), [(100, None), (4200, None), (33000, None), (200, [1, 64]), (100, [0, 0])], ids=str
)
def test_the_kernels_subtract_from_what_is_quantized_and_from_nothing_else(kernels, width, tile):
    def fused(x, mean):
        how = "e4m3", tile, "fp32", None, mean
        normed = ops.layernorm_fp8(x, None, None, 1e-5, x, None, *how)
        activated = ops.activation_fp8(x, "relu", x, None, *how)
        pairs = normed[:2], activated[:2], ops.quantize(x, *how)
        return (
            [ops.dequantize(*pair, width, x.dtype, "e4m3", tile) for pair in pairs],
            normed[2],
            activated[2],
        )

    x, mean = torch.randn(3, width), torch.randn(width).bfloat16()
    quantized, *results = kernels(fused, x, mean)(x, mean)
    exact = F.layer_norm(2 * x, [width]), x.relu() * x, x
    assert all(error(*pair) < 1e-5 for pair in zip(results, exact, strict=False))
    for actual, meaning, uncentred in zip(quantized, fused(x, mean)[0], exact, strict=True):
        assert error(actual, meaning) < 5e-3 and error(actual, uncentred - mean) < 0.04


def test_it_adds_no_launch_and_the_code_holds_no_mean():
    model, x = mlp(), torch.randn(4, 32)
    first, second = (
        generated_code(model, x, config=centred(up=torch.randn(32), down=torch.randn(64))) for _ in "12"
    )
    assert first.snapshot(bodies=False) == generated_code(model, x).snapshot(bodies=False)
    assert first.snapshot() == second.snapshot() and "x0 -= x0_mean" in first.snapshot()


@pytest.mark.parametrize(("same", "products"), [(True, 1), (False, 2)])
def test_siblings_merge_if_their_means_are_equal(same, products):
    model = Module(lambda m, x: m.a(x) + m.b(x), a=nn.Linear(32, 16), b=nn.Linear(32, 16, bias=False))
    x, mean = off_centre()
    other = mean.clone() if same else mean + 1
    actual, backend = rewrite(model, x, config=centred(a=mean, b=other))
    assert backend.ops == {"quantize": products, "scaled_mm": products}
    assert error(actual, centred_linear(x, model.a, mean) + centred_linear(x, model.b, other)) < 1e-3


def test_the_folded_bias_follows_updates(device):
    model, (x, mean) = one_linear(32, 16).to(device), (each.to(device) for each in off_centre())
    config = centred(fc=mean)
    fast = torch.compile(
        model, backend=fx_quant.backend(config) if device == "cuda" else EagerBackend(config)
    )
    updates = [lambda: None, lambda: model.fc.weight.data.mul_(-2), lambda: model.fc.bias.add_(50)]
    with torch.no_grad():
        for update in [
            *updates,
            lambda: model.load_state_dict(one_linear(32, 16).to(device).state_dict(), assign=True),
        ]:
            update()
            assert error(fast(x), centred_linear(x, model.fc, mean)) < 1e-3


def test_blocks_with_different_means_share_one_graph():
    model, means = nn.Sequential(one_linear(32, 32), one_linear(32, 32)), torch.randn(2, 32)
    backend, x = (
        EagerBackend(centred(**{"0.fc": means[0], "1.fc": means[1]}), model=model),
        torch.randn(4, 32),
    )
    for block, mean in zip(model, means, strict=True):
        with torch.no_grad():
            assert error(torch.compile(block, backend=backend)(x), centred_linear(x, block.fc, mean)) < 1e-3
    assert len(backend.graphs) == 1


@pytest.mark.parametrize("trained", [("weight", "bias"), ("bias",), ()], ids=str)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_are_those_of_the_uncentred_layer(trained, checkpointed):
    run = (lambda m, x: checkpoint(m.fc, x, use_reentrant=False)) if checkpointed else (lambda m, x: m.fc(x))
    model, (x, mean), upstream = (
        Module(run, fc=nn.Linear(32, 16)).requires_grad_(False),
        off_centre(),
        torch.randn(8, 16),
    )
    inputs = [x.requires_grad_(), *(getattr(model.fc, name).requires_grad_() for name in trained)]
    actual, backend = rewrite(model, x, config=centred(fc=mean), grad=True)
    plain = rewrite(model, x, grad=True)[0]
    assert error(actual, centred_linear(x, model.fc, mean)) < 1e-3
    assert all(map(torch.equal, *(torch.autograd.grad(each, inputs, upstream) for each in (actual, plain))))
    assert any("response_to" in getattr(part, "code", "") for part in backend.graphs[0].modules()) == (
        "weight" in trained
    )


def test_a_training_step_compiles_with_means():
    model, (x, mean) = one_linear(32, 16), off_centre()
    actual = generated_code(model, x, config=centred(fc=mean), grad=True).run()
    assert error(actual, centred_linear(x, model.fc, mean)) < 1e-3
    assert error(torch.autograd.grad(actual.sum(), model.fc.weight)[0], x.sum(0).expand(16, 32)) < 0.03


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compressed_layer_keeps_the_exact_weights_offset(dtype):
    model, (x, mean) = one_linear(32, 16).to(dtype), (each.to(dtype) for each in off_centre())
    config = centred(fc=mean)
    small, expected = fx_quant.compress(copy.deepcopy(model), config), rewrite(model, x, config=config)[0]
    assert all(torch.equal(rewrite(small, x, config=given)[0], expected) for given in (None, config))
    late = rewrite(fx_quant.compress(model), x, config=config)[0]
    assert error(late, model(x)) < 0.01 and not torch.equal(late, expected)


@pytest.mark.parametrize(
    ("means", "message"),
    [
        ({"fx": torch.ones(32)}, "lacks, such as 'fx.weight'. Did you mean 'fc.weight'"),
        ({"fc": torch.ones(3)}, "has 3 values and its input has 32"),
    ],
)
def test_means_that_do_not_fit_are_announced(means, message):
    model, x = one_linear(32, 16), torch.randn(4, 32)
    with pytest.warns(FallbackWarning, match=message):
        assert torch.equal(rewrite(model, x, config=centred(**means))[0], rewrite(model, x)[0])


@pytest.mark.parametrize(
    "means", [[1.0], {"a": [1.0]}, {"a": torch.ones(2, 2)}, {"a": torch.tensor([torch.nan])}]
)
def test_bad_means_are_refused(means):
    with pytest.raises((TypeError, ValueError), match=r"Config\.means"):
        Config(means=means)


def test_a_config_with_means_is_frozen_and_hashes_by_content():
    mean = torch.ones(4)
    config = Config(means={"a": mean})
    mean.zero_(), config.means["a"].zero_()
    assert {config} == {
        Config(means={"a": torch.ones(4)}),
        dataclasses.replace(config),
        copy.deepcopy(config),
    }
    assert config != Config(means={"a": mean}) and Config(means={}) == Config()


@pytest.mark.parametrize("suffix", [".toml", ".json"])
def test_means_are_saved_beside_the_config(tmp_path, suffix):
    path, (first, second) = tmp_path / f"tuned{suffix}", (centred(fc=torch.randn(8).bfloat16()) for _ in "12")
    first.save(path)
    (statistics,) = tmp_path.glob("*.safetensors")
    backup = path.rename(tmp_path / f"backup{suffix}")
    second.save(path)
    assert (Config.load(backup), Config.load(path)) == (first, second)
    for damage, message in [
        (lambda: statistics.write_bytes(statistics.read_bytes()[:-1]), "is truncated"),
        (
            lambda: safetensors.torch.save_file({"fc.weight": torch.ones(8)}, statistics),
            "does not hold the means",
        ),
        (statistics.unlink, "is missing"),
        (lambda: backup.write_text(backup.read_text().replace("tuned.", "../tuned.")), "in the same folder"),
    ]:
        damage()
        with pytest.raises(ValueError, match=f"backup.*{statistics.name}.* {message}"):
            Config.load(backup)


def test_the_tuned_fixture_of_version_1_opens(request):
    expected = Config(rules=[fx_quant.Rule("down", None)], means={"up.weight": torch.arange(4.0).bfloat16()})
    assert Config.load(request.config.rootpath / "tests" / "fixtures" / "tuned_v1.toml") == expected
