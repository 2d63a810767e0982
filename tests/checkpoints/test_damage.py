"""Values that no save writes are refused by name, before the model is touched."""

import json
import math

import pytest
import safetensors.torch
import torch

from fx_quant import Config, compress, load, save
from tests.checkpoints.support import identities, listing
from tests.support import mlp


def rewrite_file(path, change):
    tensors = safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    change(tensors, metadata)
    safetensors.torch.save_file(tensors, path, metadata)


def assert_refused(folder, message):
    model = mlp()
    before = identities(model)
    with pytest.raises(ValueError, match=message) as refusal:
        load(model, folder)
    assert identities(model) == before and len(str(refusal.value)) < 1000


@pytest.mark.parametrize(
    ("layout", "config", "name", "value"),
    [
        *(("native", Config(), "up.weight.scale", value) for value in (math.nan, math.inf, -1.0)),
        ("native", Config(recipe="mxfp4"), "up.weight.scale", 255),
        ("native", Config(means={"up.weight": torch.ones(32)}), "up.weight.mean", math.nan),
        ("native", Config(means={"up.weight": torch.ones(32)}), "up.weight.offset", math.inf),
        ("compressed-tensors", Config(), "up.weight_scale", math.nan),
        ("compressed-tensors", Config(), "up.weight_scale", -1.0),
    ],
)
def test_an_impossible_scale_is_refused(tmp_path, layout, config, name, value):
    save(compress(mlp(), config), tmp_path, layout)
    (path,) = tmp_path.glob("*.safetensors")
    rewrite_file(path, lambda tensors, _: tensors[name].view(-1)[3:4].fill_(value))
    assert_refused(tmp_path, f"{path.name} is damaged: the .* of up.weight holds (NaN|a negative)")


def test_what_would_not_load_does_not_replace_an_earlier_save(tmp_path):
    save(compress(mlp()), tmp_path)
    model, before = mlp(), listing(tmp_path)
    model.up.weight.data[0, 0] = math.nan
    with pytest.raises(ValueError, match=r"cannot be saved: the scale of up\.weight holds NaN"):
        save(compress(model), tmp_path)
    assert listing(tmp_path) == before


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *(("shape", shape) for shape in ("[-64, 32]", "[64, -32]", "[64.0, 32]", f"[{10**30}, 32]", "[64]")),
        ("transposed", "0.5"),
        ("transposed", "-2"),
        pytest.param("shape", f"[{'9' * 5000}, 32]", id="digits"),
        pytest.param("recipe", "[" * 100_000 + "]" * 100_000, id="deep"),
        pytest.param("recipe", f'"{"a" * 100_000}"', id="long"),
    ],
)
def test_an_impossible_manifest_is_refused(tmp_path, key, text):
    def change(_, metadata):
        manifest = json.loads(metadata["fx_quant"])
        manifest["layers"]["up.weight"][key] = "here"
        metadata["fx_quant"] = json.dumps(manifest).replace('"here"', text)

    save(compress(mlp()), tmp_path)
    rewrite_file(tmp_path / "fx_quant.safetensors", change)
    assert_refused(tmp_path, "the manifest in fx_quant.safetensors is damaged")
