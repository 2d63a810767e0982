"""What the release saved still loads and runs. A pickle names its classes by module, so a move breaks it."""

import json

import pytest
import safetensors.torch
import torch

import fx_quant
from tests.compatibility import saved_data
from tests.compatibility.saved_data import CHECKPOINTS, FOLDER, MODELS, RECIPES

TENSORS = safetensors.torch.load_file(FOLDER / "expected.safetensors")
FACTS = json.loads((FOLDER / "expected.json").read_text())


def unpickled(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def from_pickle(name):
    return unpickled(f"{name}_model")


def from_state_dict(name):
    torch.manual_seed(1)  # Not the writer's seed, so that the right values can only come from the file.
    model = saved_data.compressed_model(name)
    model.load_state_dict(torch.load(FOLDER / f"{name}_state_dict.pt", weights_only=True))
    return model


def from_checkpoint(name, folder=None):
    with torch.device("meta"):
        model = saved_data.plain_model(name)
    return fx_quant.load(model, folder or FOLDER / name)


def assert_gives(output, key):
    # Room for another order of summation, and far less than quantizing otherwise would change.
    torch.testing.assert_close(output, TENSORS[key], rtol=0, atol=1e-4)


every_saved_model = pytest.mark.parametrize(
    ("load", "name"),
    [
        *((load, name) for load in (from_pickle, from_state_dict) for name in MODELS),
        *((from_checkpoint, name) for name in CHECKPOINTS),
    ],
)


@every_saved_model
def test_a_model_gives_its_outputs_eagerly(load, name):
    assert_gives(load(name)(TENSORS[f"{name}.input"]), f"{name}.eager")


@every_saved_model
def test_a_model_runs_quantized_when_compiled(load, name):
    output, report = saved_data.run_compiled(load(name), TENSORS[f"{name}.input"])
    recipe = getattr(fx_quant.recipes, RECIPES[name])()
    assert {layer.name: layer.recipe for layer in report.layers} == {"1": recipe, "3": recipe}
    assert_gives(output, f"{name}.compiled")


@pytest.mark.parametrize(("load", "name"), [(from_pickle, "tied"), (from_checkpoint, "sharded")])
def test_a_tied_weight_is_still_held_once(load, name):
    model = load(name)
    first, second = ({buffer.data_ptr() for buffer in model[index].buffers()} for index in (1, 3))
    assert first and first == second


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_can_become_a_checkpoint(name, tmp_path):
    fx_quant.save(from_pickle(name), tmp_path)
    assert_gives(from_checkpoint(name, tmp_path)(TENSORS[f"{name}.input"]), f"{name}.eager")


def test_the_pickled_guard_still_refuses_save_pretrained(tmp_path):
    with pytest.raises(RuntimeError, match=r"fx_quant\.save"):
        unpickled("guarded_model").save_pretrained(tmp_path)


def test_a_pickled_config(tmp_path):
    config, expected = unpickled("config"), saved_data.full_config()
    assert config == expected and hash(config) == hash(expected)
    assert torch.equal(config.means["1.weight"], expected.means["1.weight"])
    config.save(tmp_path / "config.toml")
    assert fx_quant.Config.load(tmp_path / "config.toml") == expected


def test_a_pickled_report():
    report = unpickled("report")
    assert type(report) is type(fx_quant.backend().report())
    assert saved_data.report_facts(report) == FACTS["report"]
    layers = {layer.name: layer for layer in report.layers}
    assert layers["1"].recipe == saved_data.full_config().rules[0].recipe
    assert layers["3"].reason in str(report)


def test_a_pickled_comparison():
    comparison = unpickled("comparison")
    assert saved_data.comparison_facts(comparison) == FACTS["comparison"]
    (layer,) = comparison.layers
    assert layer.recipe == saved_data.full_config().rules[0].recipe
    assert layer.error == pytest.approx(10 ** (-layer.sqnr / 20))
    assert str(layer.recipe) in str(comparison)


def test_a_pickled_quantized_tensor():
    quantized = unpickled("quantized")
    data, scale = quantized
    assert torch.equal(data, TENSORS["quantized.data"]) and torch.equal(scale, TENSORS["quantized.scale"])
    assert torch.equal(quantized.dequantize(), TENSORS["quantized.values"])
