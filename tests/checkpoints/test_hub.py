import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

from fx_quant import Config, FallbackWarning, Rule, compress, load, save
from fx_quant.accuracy.metrics import kl_divergence
from tests.checkpoints.support import TOKENS, identities, listing, logits, on_meta, written_by_the_library
from tests.support import compressed, error, mlp, reasons, rewrite, tiny_lm

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("layout", "preset", "shard_bytes"),
    [
        ("compressed-tensors", "fp8_rowwise", 10**9),
        ("compressed-tensors", "fp8_weight_only", 60_000),
        ("fp8", "fp8_blockwise", 60_000),
    ],
)
def test_a_round_trip_into_a_meta_model(tmp_path, layout, preset, shard_bytes):
    model = compress(tiny_lm(hidden_size=256), Config(recipe=preset, rules=[Rule("*.0.mlp.down_proj", None)]))
    save(model, tmp_path, layout, shard_bytes=shard_bytes)
    loaded = load(on_meta(hidden_size=256), tmp_path)
    assert torch.equal(loaded.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert compressed(loaded) == compressed(model) and torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("layout", "preset", "scale", "dtype", "shape", "left_alone"),
    [
        ("compressed-tensors", "fp8_rowwise", "weight_scale", torch.bfloat16, (128, 1), "ignore"),
        ("fp8", "fp8_blockwise", "weight_scale_inv", torch.float32, (1, 2), "modules_to_not_convert"),
    ],
)
def test_the_files_are_as_the_hub_has_them(tmp_path, layout, preset, scale, dtype, shape, left_alone):
    model = compress(tiny_lm(hidden_size=256).bfloat16(), Config(recipe=preset))
    save(model, tmp_path, layout)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    outside_the_blocks = ("" if layout == "fp8" else "re:") + r"(?!.*\.\d+\.).+$"
    assert (settings["quant_method"], settings[left_alone]) == (layout, ["lm_head", outside_the_blocks])
    assert layout != "fp8" or settings["ignored_layers"] == ["lm_head"]
    assert (tensors[f"{UP}.{scale}"].dtype, tensors[f"{UP}.{scale}"].shape) == (dtype, shape)
    assert (tensors[f"{UP}.weight"].dtype, tensors[f"{UP}.weight"].shape) == (torch.float8_e4m3fn, (128, 256))
    assert load(on_meta(hidden_size=256), tmp_path).get_submodule(UP).weight.dtype == torch.bfloat16


def test_experts_that_are_saved_as_a_stack_are_written_dequantized_and_listed_as_left_alone(tmp_path):
    sizes = {
        "num_hidden_layers": 1,
        "intermediate_size": 32,
        "num_local_experts": 4,
        "num_key_value_heads": 2,
    }
    model = tiny_lm("gpt_oss", **sizes)
    with pytest.warns(FallbackWarning, match="written dequantized"):
        save(compress(model, Config(recipe="fp8_blockwise")), tmp_path, "fp8")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert "model.layers.0.mlp.experts" in settings["modules_to_not_convert"]
    blank = tiny_lm("gpt_oss", **sizes)
    assert torch.equal(
        *(each.model.layers[0].mlp.experts.down_proj for each in (load(blank, tmp_path), model))
    )


def test_a_last_tile_that_transformers_would_misread_is_refused(tmp_path):
    with pytest.raises(ValueError, match="misread its last tile"):
        save(compress(tiny_lm(hidden_size=192), Config(recipe="fp8_blockwise")), tmp_path, "fp8")


def test_a_rotary_table_that_was_never_initialized_is_recomputed(tmp_path):
    model, empty = compress(tiny_lm()), on_meta().to_empty(device="cpu")
    save(model, tmp_path, "compressed-tensors")
    empty.tie_weights()
    empty.model.rotary_emb.inv_freq.fill_(7)
    with pytest.warns(FallbackWarning, match="other values than the model held"):
        assert torch.equal(logits(load(empty, tmp_path)), logits(model))


@pytest.mark.version_dependent
def test_transformers_reads_the_fine_grained_layout(tmp_path):
    model = compress(tiny_lm(hidden_size=256), Config(recipe="fp8_blockwise"))
    save(model, tmp_path, "fp8", shard_bytes=300_000)
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings)
    assert error(theirs.get_submodule(UP).weight, model.get_submodule(UP).weight) < 4e-3
    assert error(logits(theirs), logits(model)) < 0.01


@pytest.fixture
def smol():
    """The model, and the KL of any other from it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    sentence = "A compiler turns source code into something that a machine can run, and then it stops."
    inputs = transformers.AutoTokenizer.from_pretrained(SMOL)(sentence, return_tensors="pt")
    with torch.no_grad():
        exact = model(**inputs).logits
        yield model, lambda other: kl_divergence(exact, other(**inputs).logits).mean()


@pytest.mark.pretrained
def test_compressed_tensors_loads_our_smollm2(tmp_path, smol):
    model, kl_of = smol
    save(compress(model), tmp_path, "compressed-tensors", shard_bytes=60 * 10**6)
    theirs, found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert theirs.get_submodule(UP).weight.dtype == torch.float8_e4m3fn and len(compressed(model)) == 210
    assert 0 < kl_of(theirs) < 0.04
    for name in (name.removesuffix(".weight") for name in compressed(model)):
        assert error(theirs.get_submodule(name).weight, model.get_submodule(name).weight) < 6e-3


@pytest.mark.pretrained
def test_we_load_a_smollm2_that_compressed_tensors_wrote(tmp_path, smol):
    original, kl_of = smol
    weight, table = original.get_submodule(UP).weight.clone(), original.model.rotary_emb.inv_freq
    written_by_the_library(original, tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    load(model, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert torch.equal(model.model.rotary_emb.inv_freq, table)
    assert list(compressed(model).values()) == ["fp8_rowwise"] * 210
    assert 0 < error(model.get_submodule(UP).weight, weight) < 0.03 and 0 < kl_of(model) < 0.04


def test_a_loaded_checkpoint_runs_from_its_storage(tmp_path):
    model = tiny_lm(num_hidden_layers=1)
    exact = logits(model)
    written_by_the_library(model, tmp_path)
    actual, backend = rewrite(load(on_meta(num_hidden_layers=1), tmp_path), TOKENS, config=None)
    assert "dequantize" not in backend.ops and list(reasons(backend.report())) == ["lm_head"]
    assert 0 < error(actual.logits, exact) < 0.05


def test_scales_too_small_for_fp16_are_kept_in_fp32(tmp_path):
    model = mlp().half()
    model.up.weight.data[0] *= 1e-3
    save(compress(model), tmp_path, "compressed-tensors")
    loaded = load(mlp(), tmp_path)
    assert (
        torch.equal(loaded.up.weight, model.up.weight) and error(loaded.down.weight, model.down.weight) < 2e-3
    )


@pytest.mark.parametrize(
    ("family", "layout", "config", "message"),
    [
        ("llama", "fp8", Config(), "is compressed as fp8_rowwise, not as fp8_blockwise"),
        (
            "llama",
            "compressed-tensors",
            Config(rules=[Rule(UP, "nf4")]),
            f"{UP}.weight, which is compressed as nf4",
        ),
        ("llama", "compressed-tensors", Config(means={f"{UP}.weight": torch.ones(64)}), "is centred"),
        ("gpt2", "compressed-tensors", Config(), "is not the weight of an nn.Linear"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(tmp_path, family, layout, config, message):
    with pytest.raises(ValueError, match=f"{layout} layout cannot hold .*{message}"):
        save(compress(tiny_lm(family), config), tmp_path, layout)
    assert not listing(tmp_path)


@pytest.mark.parametrize(
    ("layout", "old", "new", "message"),
    [
        ("compressed-tensors", '"dynamic": true', '"dynamic": false', "False for dynamic"),
        ("compressed-tensors", '"num_bits": 8', '"num_bits": 6', "6 for num_bits"),
        ("compressed-tensors", '"compressed-tensors"', '"hqq"', "'hqq' for quant_method"),
        (
            "compressed-tensors",
            '"ignore"',
            '"sparsity_config": {"format": "sparse-bitmask"}, "ignore"',
            "for sparsity_config",
        ),
        ("compressed-tensors", "quantization_config", "other", "has no quantization_config"),
        ("fp8", '"dynamic"', '"static"', "'static' for activation_scheme"),
        ("fp8", "128", "64", r"\[64, 64\] for weight_block_size"),
        ("fp8", "}\n}", "", "config.json is truncated"),
    ],
)
def test_settings_that_we_would_misread_are_refused(tmp_path, layout, old, new, message):
    save(
        compress(mlp(), Config(recipe="fp8_blockwise" if layout == "fp8" else "fp8_rowwise")),
        tmp_path,
        layout,
    )
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace(old, new))
    model = mlp()
    before = identities(model)
    with pytest.raises(ValueError, match=message):
        load(model, tmp_path)
    assert identities(model) == before


def test_a_transient_buffer_is_kept_recomputed_or_refused(tmp_path):
    def with_table(device, kind=nn.Module):
        model = mlp()
        model.extra = kind()
        model.extra.register_buffer("table", torch.arange(3.0, device=device), persistent=False)
        return model

    class Resettable(nn.Module):
        def reset_parameters(self):
            self.table.copy_(torch.arange(3.0))

    save(compress(with_table("cpu")), tmp_path, "compressed-tensors")
    for model in (with_table("cpu"), with_table("meta", Resettable)):
        assert load(model, tmp_path).extra.table.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"extra\.table is on the meta device and in no checkpoint file"):
        load(with_table("meta"), tmp_path)
