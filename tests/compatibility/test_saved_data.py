"""What each release saved still loads and runs. A pickle names its classes by module, so a move breaks it."""

import json
import pickle

import pytest
import safetensors.torch
import torch

import fx_quant
from tests.compatibility import saved_data
from tests.compatibility.saved_data import FIXTURES, MODELS, RECIPES, RELEASES
from tests.support import rewritten

pytestmark = [pytest.mark.version_dependent, pytest.mark.usefixtures("references_on_a_cpu")]


class Release:
    def __init__(self, commit):
        self.folder, self.names = FIXTURES / f"saved_by_{commit}", RELEASES[commit]
        self.tensors = safetensors.torch.load_file(self.folder / "expected.safetensors")
        self.facts = json.loads((self.folder / "expected.json").read_text())

    def unpickled(self, name):
        return torch.load(self.folder / f"{name}.pt", weights_only=False)

    def models(self, name):
        """From each form in which it was saved."""
        if name not in MODELS:
            return [loaded(name, self.folder / name)]
        torch.manual_seed(1)  # Not the writer's seed, so that the right values can only come from the file.
        model = saved_data.compressed_model(name)
        model.load_state_dict(torch.load(self.folder / f"{name}_state_dict.pt", weights_only=True))
        return [self.unpickled(f"{name}_model"), model]

    def assert_gives(self, output, key):
        # Room for another order of summation, and far less than quantizing otherwise would change.
        torch.testing.assert_close(output, self.tensors[key], rtol=0, atol=1e-4)


@pytest.fixture(params=RELEASES)
def release(request):
    return Release(request.param)


def loaded(name, folder):
    with torch.device("meta"):
        model = saved_data.plain_model(name)
    return fx_quant.load(model, folder)


@pytest.mark.parametrize(
    ("commit", "name"), [(key, name) for key, names in RELEASES.items() for name in names]
)
def test_a_model_gives_its_outputs_and_can_be_saved_again(commit, name, tmp_path):
    release, recipe = Release(commit), getattr(fx_quant.recipes, RECIPES[name])()
    x = release.tensors[f"{name}.input"]
    for model in release.models(name):
        release.assert_gives(model(x), f"{name}.eager")
        fx_quant.save(model, tmp_path)
        release.assert_gives(loaded(name, tmp_path)(x), f"{name}.eager")
        first, second = ({buffer.data_ptr() for buffer in model[index].buffers()} for index in (1, 3))
        assert first and (first == second) == (name in ("tied", "sharded"))
        output, report = saved_data.run_compiled(model, x)
        assert {layer.name: layer.recipe for layer in report.layers} == {"1": recipe, "3": recipe}
        release.assert_gives(output, f"{name}.compiled")


def test_a_pickled_config(release, tmp_path):
    config, expected = release.unpickled("config"), saved_data.full_config()
    assert config == expected and hash(config) == hash(expected)
    assert torch.equal(config.means["1.weight"], expected.means["1.weight"])
    config.save(tmp_path / "config.toml")
    assert fx_quant.Config.load(tmp_path / "config.toml") == expected


def test_a_config_file_keeps_the_accumulation_that_it_spells_out():
    config = fx_quant.Config.load(Release("cccf04d").folder / "config.toml")
    assert config == saved_data.full_config(fast_accum=True)


def test_a_new_pickle_keeps_fast_accumulation():
    recipe = fx_quant.recipes.fp8_rowwise(fast_accum=True)
    assert pickle.loads(pickle.dumps(recipe)).forward.fast_accum is True


def test_a_pickled_report(release):
    report = release.unpickled("report")
    assert type(report) is type(fx_quant.backend().report())
    assert saved_data.report_facts(report) == release.facts["report"]
    layers = {layer.name: layer for layer in report.layers}
    assert layers["1"].recipe == saved_data.full_config().rules[0].recipe
    assert layers["3"].reason in str(report)


def test_a_pickled_comparison(release):
    comparison = release.unpickled("comparison")
    assert saved_data.comparison_facts(comparison) == release.facts["comparison"]
    (layer,) = comparison.layers
    assert layer.recipe == saved_data.full_config().rules[0].recipe
    assert layer.error == pytest.approx(10 ** (-layer.sqnr / 20))
    assert str(layer.recipe) in str(comparison)


def test_a_pickled_quantized_tensor(release):
    quantized = release.unpickled("quantized")
    for name, found in zip(("data", "scale", "values"), (*quantized, quantized.dequantize()), strict=True):
        assert torch.equal(found, release.tensors[f"quantized.{name}"])


def test_the_first_releases_pickled_guard_still_refuses_save_pretrained(tmp_path):
    with pytest.raises(RuntimeError, match=r"fx_quant\.save"):
        Release("91c57c7").unpickled("guarded_model").save_pretrained(tmp_path)


@torch.no_grad()
def test_a_compiled_model_a_backend_and_an_exported_program():
    release = Release("cccf04d")
    x, model = release.tensors["compiled.input"], release.unpickled("compiled_model")
    release.assert_gives(model(x), "compiled.output")
    assert rewritten(fx_quant.report(model)) == ["1", "3"]
    added = (
        fx_quant.passes.fuse_losses,
        fx_quant.passes.speed_up_adapters,
    )  # A list of one's own stays as it was.
    chosen = [each for each in fx_quant.default_passes()[1:] if each not in added]
    assert list(release.unpickled("backend").settings.passes) == chosen
    release.assert_gives(torch.export.load(release.folder / "program.pt2").module()(x), "compiled.output")
