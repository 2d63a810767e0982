import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from fx_quant import Config, FallbackWarning, Rule, compress, load, recipes, save
from fx_quant.recipes import PRESETS
from tests.checkpoints.support import identities, listing, logits, on_meta
from tests.support import Module, compressed, everywhere, mlp, rewrite, tiny_lm

FIXTURES = Path(__file__).parents[1] / "fixtures"

IN_A_NEW_PROCESS = """
import sys, torch, safetensors.torch, fx_quant
from pathlib import Path
from tests.support import mlp, rewrite

torch.set_num_threads(int(sys.argv[2]))
x = safetensors.torch.load_file(f"{sys.argv[1]}/x")["x"]
for folder in filter(Path.is_dir, Path(sys.argv[1]).iterdir()):
    with torch.device("meta"):
        model = mlp(64, 192)
    fx_quant.load(model, folder)
    outputs = {"eager": model(x)}
    if folder.name in sys.argv[3:]:
        torch.compiler.reset()
        outputs["compiled"] = rewrite(model, x, config=None)[0]
    safetensors.torch.save_file(outputs, folder / "y")
"""

SETTINGS = "config.json", "generation_config.json"


def test_every_preset_gives_the_same_bits_in_a_new_process(tmp_path, request):
    x, expected = torch.randn(5, 64).bfloat16(), {}
    safetensors.torch.save_file({"x": x}, tmp_path / "x")
    configs = {preset: everywhere(preset) for preset in PRESETS}
    configs["centred"] = Config(
        means={"up.weight": torch.randn(64)}, rules=[Rule("down", recipes.fp8_blockwise(tile_size=64))]
    )
    also_compiled = "fp8_rowwise", "nf4", "int8", "centred"
    for name, config in configs.items():
        model = compress(mlp(64, 192).bfloat16(), config)
        expected[name] = {"eager": model(x)}
        if name in also_compiled:
            torch.compiler.reset()
            expected[name]["compiled"], backend = rewrite(model, x, config=config)
            assert backend.ops["scaled_mm"] == 2
        save(model, tmp_path / name)
    command = sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path, str(torch.get_num_threads()), *also_compiled
    subprocess.run(command, cwd=request.config.rootpath, check=True)
    for name, outputs in expected.items():
        torch.testing.assert_close(
            safetensors.torch.load_file(tmp_path / name / "y"), outputs, rtol=0, atol=0
        )


@pytest.mark.parametrize(("family", "shard_bytes"), [("llama", 20_000), ("gpt2", 10**9)])
def test_a_meta_model_is_filled_with_its_ties_and_its_rotary_table(tmp_path, family, shard_bytes, device):
    model = compress(tiny_lm(family).to(device, torch.bfloat16))
    save(model, tmp_path, shard_bytes=shard_bytes)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_bytes < 10**9)
    loaded = load(on_meta(family), tmp_path, device)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert compressed(loaded) == compressed(model) and torch.equal(logits(loaded), logits(model))


def test_joined_siblings_are_saved_and_tied_ones_only_once(tmp_path):
    def build():
        return Module(
            lambda m, x: m.a(x) + m.b(x) + m.c(x) + m.d(x), **{name: nn.Linear(32, 16) for name in "abcd"}
        )

    model, x = build(), torch.randn(4, 32)
    model.d.weight = model.c.weight
    expected, backend = rewrite(compress(model), x)
    save(model, tmp_path)
    loaded = load(build(), tmp_path)
    assert backend.ops["scaled_mm"] == 3 and loaded.c.weight_storage is loaded.d.weight_storage
    assert torch.equal(rewrite(loaded, x)[0], expected)


def test_a_compiled_model_follows_a_load_and_outlives_the_files(tmp_path):
    source, x = compress(mlp(), Config(rules=[Rule("up", None)])), torch.randn(4, 32)
    save(source, tmp_path)
    model = compress(mlp(), Config(recipe="nf4"))
    rewrite(model, x, config=None)
    with torch.inference_mode():
        load(model, tmp_path)
    with (tmp_path / "fx_quant.safetensors").open("r+b") as file:
        file.write(bytes(len(listing(tmp_path)["fx_quant.safetensors"])))
    assert type(model.up) is nn.Linear and model.up.weight.requires_grad
    assert torch.equal(rewrite(model, x, config=None)[0], rewrite(source, x, config=None)[0])


@pytest.mark.version_dependent
def test_the_fixture_of_version_1_opens():
    expected = safetensors.torch.load_file(FIXTURES / "checkpoint_v1_outputs.safetensors")
    with torch.device("meta"):
        model = Module(
            lambda m, x: m.layers(x) * m.table,
            layers=nn.Sequential(*(nn.Linear(64, 64) for _ in range(5))),
        )
        model.register_buffer("table", torch.empty(64), persistent=False)
    load(model, FIXTURES / "checkpoint_v1")
    assert list(compressed(model).values()) == [
        "fp8_rowwise",
        "nf4",
        "mxfp4",
        "mxfp4",
        "e4m3 1x32 by e4m3 32x32",
    ]
    assert model.layers[2].weight_storage is model.layers[3].weight_storage
    weights = torch.stack([layer.weight for layer in model.layers])
    assert torch.equal(weights.sum(-1, dtype=torch.float64).float(), expected["row_sums"])
    torch.testing.assert_close(model(expected["x"]), expected["eager"])
    torch.testing.assert_close(rewrite(model.layers[0], expected["x"], config=None)[0], expected["centred"])


def edit(folder, change):
    path = folder / "fx_quant.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    manifest = json.loads(metadata["fx_quant"])
    change(tensors, manifest)
    safetensors.torch.save_file(tensors, path, metadata | {"fx_quant": json.dumps(manifest)})


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: truncate(folder / "fx_quant.safetensors", -1), "fx_quant.safetensors is truncated"),
        (lambda folder: truncate(folder / "fx_quant.safetensors", 0), "fx_quant.safetensors is truncated"),
        (
            lambda folder: edit(folder, lambda _, m: m.update(version=4)),
            "fx_quant.safetensors has format version 4",
        ),
        (
            lambda folder: edit(folder, lambda _, m: m.pop("ties")),
            "manifest in fx_quant.safetensors is damaged",
        ),
        (lambda folder: edit(folder, lambda t, _: t.pop(f"{UP}.scale")), f"the scale of {UP} is absent"),
        (lambda folder: edit(folder, lambda t, _: t.pop("model.norm.weight")), "it lacks model.norm.weight"),
        (
            lambda folder: edit(folder, lambda _, m: m["layers"][UP].update(recipe="nf4")),
            f"the data of {UP} is",
        ),
    ],
)
def test_a_damaged_file_is_refused_by_name_and_the_model_stays_as_it_was(tmp_path, damage, message):
    save(compress(tiny_lm()), tmp_path)
    damage(tmp_path)
    model = tiny_lm()
    before = identities(model), logits(model)
    with pytest.raises(ValueError, match=f"Cannot load {tmp_path}.*{message}"):
        load(model, tmp_path)
    assert identities(model) == before[0] and torch.equal(logits(model), before[1])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"num_hidden_layers": 3}, "it lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "the model has no model.layers.1"),
        ({"vocab_size": 100}, r"embed_tokens.weight is \(96, 64\) there, and \(100, 64\) in the model"),
        ({"num_key_value_heads": 1}, r"k_proj.weight is \(64, 64\) there, and \(32, 64\)"),
        ({}, "is tied to another weight in the model, but differs"),
    ],
)
def test_another_model_is_refused(tmp_path, sizes, message):
    save(compress(tiny_lm(tie_word_embeddings=False)), tmp_path)
    model = on_meta(tie_word_embeddings=not sizes, **sizes)
    before = identities(model)
    with pytest.raises(ValueError, match=message):
        load(model, tmp_path)
    assert identities(model) == before


def test_shards_that_are_missing_foreign_or_elsewhere_are_refused(tmp_path):
    for name in "ab":
        save(compress(mlp()), tmp_path / name, shard_bytes=2000)
    shard, foreign = (sorted((tmp_path / name).glob("*.safetensors"))[-1] for name in "ab")
    index = tmp_path / "a" / "fx_quant.safetensors.index.json"
    for damage, message in [
        (lambda: foreign.replace(shard), f"{shard.name} does not belong"),
        (shard.unlink, f"{shard.name} is missing"),
        (lambda: index.write_text(index.read_text().replace(shard.name, "../x")), "in the same folder"),
        (lambda: truncate(index, 20), f"{index.name} is truncated"),
    ]:
        damage()
        with pytest.raises(ValueError, match=message):
            load(mlp(), tmp_path / "a")


def test_a_damaged_save_can_be_saved_over_but_a_config_of_another_kind_cannot(tmp_path):
    model = compress(mlp())
    save(model, tmp_path, shard_bytes=1000)
    truncate(tmp_path / "fx_quant.safetensors.index.json", 10)
    (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    save(model, tmp_path)
    before = listing(tmp_path)
    with pytest.raises(FileExistsError, match=r"config\.json is not a Hugging Face model config"):
        save(model, tmp_path, "compressed-tensors")
    assert listing(tmp_path) == before and torch.equal(load(mlp(), tmp_path).up.weight, model.up.weight)


def test_generation_settings_come_back(tmp_path):
    model = compress(tiny_lm())
    model.generation_config.eos_token_id = [2, 5]
    save(model, tmp_path / "ours")
    loaded = load(on_meta(), tmp_path / "ours")
    assert loaded.generation_config.eos_token_id == [2, 5]
    copy.deepcopy(loaded).save_pretrained(tmp_path / "theirs")
    assert load(on_meta(), tmp_path / "theirs").generation_config.eos_token_id == [2, 5]


@pytest.mark.parametrize("build", [tiny_lm, on_meta])
def test_a_rotary_table_follows_the_settings_of_the_model_that_is_filled(tmp_path, build):
    model = compress(tiny_lm())
    save(model, tmp_path)
    stretched = build(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4})
    with pytest.warns(FallbackWarning, match="inv_freq is recomputed from the model's settings"):
        load(stretched, tmp_path)
    assert torch.equal(stretched.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq / 4)


def test_a_meta_tensor_that_no_file_can_fill_is_refused(tmp_path):
    save(compress(mlp()), tmp_path)
    model = mlp()
    model.table = torch.empty(3, device="meta")
    with pytest.raises(ValueError, match="table is on the meta device and in no checkpoint file"):
        load(model, tmp_path)


@pytest.mark.parametrize(
    ("layout", "before", "after"),
    [
        ("native", 10**9, 10**9),
        ("native", 10**9, 40_000),
        ("native", 40_000, 10**9),
        ("native", 40_000, 40_000),
        ("compressed-tensors", 10**9, 40_000),
        ("compressed-tensors", 40_000, 10**9),
    ],
)
def test_a_save_is_atomic(tmp_path, monkeypatch, layout, before, after):
    """After every step that touches the folder it loads as one model, and a failure there changes nothing."""
    old, new = (compress(tiny_lm(num_hidden_layers=1, rms_norm_eps=eps)) for eps in (1e-6, 1e-7))
    save(old, tmp_path, layout, shard_bytes=before)
    (tmp_path / "notes.txt").write_text("mine")
    original, steps, failing, was_old = listing(tmp_path), [], [0], []

    def is_old():
        head = load(on_meta(num_hidden_layers=1), tmp_path).lm_head.weight
        assert torch.equal(head, old.lm_head.weight) or torch.equal(head, new.lm_head.weight)
        return torch.equal(head, old.lm_head.weight)

    def interruptible(step):
        def run(*args):
            steps.append(step)
            if len(steps) > failing[0]:  # Earlier rounds have checked the earlier steps.
                was_old.append(is_old())
                raise KeyboardInterrupt
            return step(*args)

        return run

    monkeypatch.setattr(safetensors.torch, "save_file", interruptible(safetensors.torch.save_file))
    monkeypatch.setattr(Path, "replace", interruptible(Path.replace))
    while is_old():
        assert listing(tmp_path) == original
        steps.clear()
        try:
            save(new, tmp_path, layout, shard_bytes=after)
        except KeyboardInterrupt:
            failing[0] += 1
    assert failing[0] >= 3 and all(was_old)
    assert listing(tmp_path).keys() & original.keys() <= {"notes.txt", *SETTINGS} or before == after
    assert (tmp_path / "notes.txt").read_text() == "mine" and not list(tmp_path.glob(".*"))


def test_a_save_in_another_layout_replaces_ours_but_never_the_original_weights(tmp_path):
    model = tiny_lm()
    model.save_pretrained(tmp_path / "original")
    before = listing(tmp_path / "original")
    with pytest.raises(FileExistsError, match=r"model\.safetensors was not written by fx_quant"):
        save(compress(model), tmp_path / "original")
    assert listing(tmp_path / "original") == before
    for layout, weights in [("native", "fx_quant"), ("compressed-tensors", "model"), ("native", "fx_quant")]:
        save(model, tmp_path / "ours", layout)
        assert set(listing(tmp_path / "ours")) == {*SETTINGS, f"{weights}.safetensors"}
        assert len({path.stat().st_mode for path in (tmp_path / "ours").iterdir()}) == 1


@pytest.mark.parametrize(
    ("call", "complaint", "message"),
    [
        (lambda folder: save(mlp(), folder), ValueError, "no compressed weight"),
        (lambda folder: save(compress(mlp()).to("meta"), folder), ValueError, "on the meta device"),
        (lambda folder: save(compress(mlp()).double(), folder), ValueError, "cast to torch.float64"),
        (lambda folder: save(compress(mlp()), folder, "gguf"), ValueError, "layout must be one of"),
        (lambda folder: save(compress(mlp()), folder, shard_bytes=0), ValueError, "shard_bytes must be"),
        (lambda folder: load(mlp(), folder), FileNotFoundError, "holds no checkpoint"),
        (lambda folder: load(mlp(), folder / "absent"), FileNotFoundError, "There is no folder"),
        (lambda folder: load(mlp(), folder, "meta"), ValueError, "cannot be the meta device"),
    ],
)
def test_bad_arguments(tmp_path, call, complaint, message):
    with pytest.raises(complaint, match=message):
        call(tmp_path)
    assert not listing(tmp_path)
