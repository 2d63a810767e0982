"""Each kind of quantized checkpoint on the hub opens as it is stored."""

import contextlib
import json

import pytest
import safetensors.torch
import torch
import transformers

import fx_quant
from fx_quant import FallbackWarning, compress, from_pretrained, load
from fx_quant.cli import main
from tests.checkpoints.support import TOKENS, logits, written_by_the_library
from tests.checkpoints.test_pretrained import UP, build, settings_in
from tests.support import Module, compressed, error, rewrite

STATIC = "in place of the checkpoint's static one"


@pytest.mark.parametrize(
    ("preset", "recipe"),
    [
        ("FP8_DYNAMIC", "fp8_rowwise"),
        ("FP8", "fp8_rowwise"),
        ("FP8_BLOCK", "fp8_blockwise"),
        ("MXFP8", "mxfp8"),
        ("W8A8", "int8 1xall by int8 1xall"),
        ("W4A16", "int4"),
        ("W4A16_ASYM", "int4"),
    ],
)
@pytest.mark.version_dependent
def test_what_compressed_tensors_wrote(tmp_path, preset, recipe):
    expected = written_by_the_library(build("llama", intermediate_size=256), tmp_path, preset)
    model = from_pretrained(transformers.AutoModelForCausalLM, tmp_path)
    assert list(compressed(model).values()) == [recipe] * 7
    assert all(torch.equal(model.get_submodule(name).weight, weight) for name, weight in expected.items())
    assert (STATIC in str(fx_quant.report(model))) == (preset == "FP8")


def quantized_by_hand(model, folder, settings, tile, suffix, extra=None, rounded=lambda scale: scale):
    """In FP8 with a scale for each tile, under the hub's names. Returns the dequantized model."""
    model.save_pretrained(folder / "plain")
    plain, stored = safetensors.torch.load_file(folder / "plain" / "model.safetensors"), dict(extra or {})
    for name, weight in plain.items():
        stored[name] = weight
        if weight.dim() == 2 and any(each in name for each in ("_proj.", "experts.")):
            rows, columns = tile or weight.shape
            padded = torch.nn.functional.pad(weight.float(), (0, 0, 0, -len(weight) % rows))
            tiles = padded.unflatten(1, (-1, min(columns, weight.shape[1]))).unflatten(0, (-1, rows))
            scale = rounded(tiles.abs().amax((1, 3), keepdim=True) / 448)
            codes = (tiles / scale).to(torch.float8_e4m3fn)
            stored[name] = codes.view(padded.shape)[: len(weight)].clone()
            stored[name + suffix] = scale[:, 0, :, 0].contiguous() if tile else scale.reshape(())
            stored |= {} if tile else {name.replace(".weight", ".input_scale"): torch.tensor(0.1)}
            weight.copy_((codes.float() * scale).view(padded.shape)[: len(weight)])
    for place, tensors in ((folder / "plain", plain), (folder, stored)):
        safetensors.torch.save_file(
            {k: v.clone() for k, v in tensors.items()}, place / "new", {"format": "pt"}
        )
        (place / "new").replace(place / "model.safetensors")
    config = json.loads((folder / "plain" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return type(model).from_pretrained(folder / "plain")


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}, (128, 128), "_scale_inv"
ONE_SCALE = {"quant_method": "fp8", "activation_scheme": "static"}, None, "_scale"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}, None, "_scale"


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", MODELOPT),
        ("qwen3_moe", BLOCKS),
        ("qwen3_moe", ONE_SCALE),
        ("llava", BLOCKS),
        ("llava", ONE_SCALE),
    ],
)
def test_fp8_under_the_hubs_names(tmp_path, family, kind):
    # The gate and the up projection of such narrow experts do not share their scales.
    original = build(family, moe_intermediate_size=96)
    expected = quantized_by_hand(original, tmp_path, *kind)
    model = from_pretrained(type(original), tmp_path)
    assert torch.equal(logits(model), logits(expected)) and len(compressed(model)) >= 6
    if family == "qwen3_moe":
        result, backend = rewrite(model, TOKENS, config=None)
        assert backend.ops["grouped_mm"] == 2 and "dequantize" not in backend.ops
        assert error(result.logits, logits(expected)) < 0.1
        assert (STATIC in str(backend.report())) == (kind is not BLOCKS)


def test_scales_that_are_powers_of_two(tmp_path):
    settings = BLOCKS[0] | {"fmt": "float8_e4m3fn", "scale_fmt": "ue8m0"}
    expected = quantized_by_hand(
        build("llama"), tmp_path, settings, *BLOCKS[1:], rounded=lambda x: x.log2().ceil().exp2()
    )
    model = from_pretrained(transformers.LlamaForCausalLM, tmp_path)
    assert torch.equal(logits(model), logits(expected))
    model.save_pretrained(tmp_path / "again")
    assert settings_in(tmp_path / "again")["scale_fmt"] == "ue8m0"
    for loaded in (opened(tmp_path / "again"), type(expected).from_pretrained(tmp_path / "again")):
        assert torch.equal(logits(loaded), logits(expected))


def test_extra_tensors_are_refused_unless_the_class_ignores_them(tmp_path):
    class WithoutPrediction(transformers.LlamaForCausalLM):
        _keys_to_ignore_on_load_unexpected = (r"model\.layers\.1\.",)

    name = UP.replace("0", "1")
    extra = {
        f"{name}.weight": torch.ones(8, 8).to(torch.float8_e4m3fn),
        f"{name}.weight_scale_inv": torch.ones(1, 1),
    }
    expected = quantized_by_hand(build("llama"), tmp_path, *BLOCKS, extra)
    assert torch.equal(logits(from_pretrained(WithoutPrediction, tmp_path)), logits(expected))
    with pytest.raises(ValueError, match=f"the model has no {name}"):
        from_pretrained(transformers.LlamaForCausalLM, tmp_path)


def opened(folder):
    return from_pretrained(transformers.AutoModelForCausalLM, folder)


@contextlib.contextmanager
def editing(folder):
    """The folder's config and tensors, which are written back."""
    config = json.loads((folder / "config.json").read_text())
    tensors = {k: v.clone() for k, v in safetensors.torch.load_file(folder / "model.safetensors").items()}
    yield config, tensors
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_has_weights(model, expected):
    assert len(compressed(model)) == len(expected)
    assert all(torch.equal(model.get_submodule(name).weight, weight) for name, weight in expected.items())


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W8A8", "W4A16"])
def test_settings_under_their_older_name_are_read_and_codes_with_none_are_refused(tmp_path, capsys, preset):
    expected = written_by_the_library(build("llama"), tmp_path, preset)
    with editing(tmp_path) as (config, _):
        config["compression_config"] = config.pop("quantization_config")
    assert_has_weights(opened(tmp_path), expected)
    assert_has_weights(load(build("llama"), tmp_path), expected)
    opened(tmp_path).save_pretrained(tmp_path / "again")
    assert "compression_config" not in (tmp_path / "again" / "config.json").read_text()
    with editing(tmp_path) as (config, _):
        del config["compression_config"]
    for attempt in (opened, lambda folder: load(build("llama"), folder)):
        with pytest.raises(ValueError, match="belongs to a quantized weight"):
            attempt(tmp_path)
    assert main(["report", str(tmp_path), "--device", "cpu"]) == 1
    assert "belongs to a quantized weight" in capsys.readouterr().err


def test_a_model_that_is_only_pruned_opens_as_plain_weights(tmp_path):
    original = build("llama")
    original.save_pretrained(tmp_path)
    with editing(tmp_path) as (config, _):
        config["compression_config"] = {"sparsity_config": {"format": "dense"}}
    assert torch.equal(logits(opened(tmp_path)), logits(compress(original)))


@pytest.mark.parametrize("kind", ["W4A16_ASYM", "experts", "classifier"])
def test_no_missing_tensor_is_guessed(tmp_path, kind):
    model = build("mixtral" if kind == "experts" else "llama")
    if kind == "classifier":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, vocab_size=96))
    if kind == "W4A16_ASYM":
        written_by_the_library(model, tmp_path, kind)
    else:
        compress(model).save_pretrained(tmp_path)
    with editing(tmp_path) as (_, tensors):
        whole = dict(tensors)
    parts = UP, "experts.2.w1", "experts.0.w2", "pooler", "classifier"
    layers = {part: found for part in parts if (found := [name for name in whole if part in name])}
    names = [name for layer in layers.values() for name in layer]
    assert len(names) >= 4
    for missing in [*([name] for name in names), *layers.values()]:
        with editing(tmp_path) as (_, tensors):
            tensors |= whole
            for name in missing:
                del tensors[name]
        with pytest.raises(ValueError, match="Cannot load"):
            from_pretrained(type(model), tmp_path)


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK", "W4A16"])
def test_scales_in_e4m3_are_read_as_they_are(tmp_path, preset):
    written_by_the_library(build("llama"), tmp_path, preset)
    results = []
    for factor, dtype in ((4096, torch.float8_e4m3fn), (1, torch.bfloat16)):
        with editing(tmp_path) as (_, tensors):
            tensors[f"{UP}.weight_scale"] = (tensors[f"{UP}.weight_scale"].float() * factor).to(dtype)
        results.append(opened(tmp_path).get_submodule(UP).weight.clone())
    assert torch.equal(*results)


def test_negative_int4_scales_open_run_and_save(tmp_path, engine):
    expected = written_by_the_library(build("llama"), tmp_path, "W4A16")
    with editing(tmp_path) as (_, tensors):
        tensors[f"{UP}.weight_scale"][::2] *= -1
    expected[UP][::2] *= -1
    opened(tmp_path).save_pretrained(tmp_path / "again")
    model = opened(tmp_path / "again")
    assert_has_weights(model, expected)
    layer = Module(lambda m, x: m.up(x), up=model.get_submodule(UP))
    for rows in (1, 20):
        x = torch.randn(rows, 128, dtype=torch.bfloat16)
        actual = engine(layer, x, config=fx_quant.Config(recipe="int4", select="all"))(x)
        assert error(actual, x.float() @ expected[UP].float().T) < 0.01


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}, None),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"}}, "k_scale"),
        ({}, "k_proj.output_scale"),
    ],
)
def test_settings_that_leave_the_weights_as_they_are(tmp_path, settings, scale):
    expected = written_by_the_library(build("llama"), tmp_path)
    with editing(tmp_path) as (config, tensors):
        config["quantization_config"] |= settings
        tensors |= {f"model.layers.0.self_attn.{scale}": torch.ones(1)} if scale else {}
    with pytest.warns(FallbackWarning, match="KV cache") if scale else contextlib.nullcontext():
        assert_has_weights(opened(tmp_path), expected)
