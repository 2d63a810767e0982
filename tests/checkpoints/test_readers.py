"""A standard layout is written only where transformers and the servers would read it right."""

import pytest
import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import fx_quant
from fx_quant import Config, FallbackWarning, Rule, compress, from_pretrained
from tests.checkpoints.support import NATIVE, TOKENS, assert_identical
from tests.checkpoints.test_pretrained import SIZES, TEXT, UP, build, settings_in
from tests.support import compressed, reasons, rewritten, tiny_lm

BLOCKWISE = Config(recipe="fp8_blockwise")


def t5():
    sizes = {"d_model": 128, "d_ff": 128, "d_kv": 64, "num_heads": 2, "num_layers": 1, "vocab_size": 96}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()


def qwen3_5():
    config = transformers.Qwen3_5TextConfig(**TEXT, layer_types=["linear_attention"])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def vision_language(family):
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    if family == "qwen3_vl":
        vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
        vision |= {"out_hidden_size": 128, "deepstack_visual_indexes": [0]}
    text = TEXT | {"pad_token_id": 0, "head_dim": 64}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize(
    ("make", "config", "why"),
    [
        (t5, BLOCKWISE, "wo.weight, which transformers would load without its scales"),
        (t5, Config(), r"generate\(\) runs before it is dequantized"),
        (qwen3_5, BLOCKWISE, "overrun vLLM's fused layer"),
        (lambda: build("llama"), Config(rules=[Rule(UP, None)]), "vLLM fuses"),
        (lambda: build("mixtral"), Config(recipe="fp8_weight_only"), "is an expert"),
        (lambda: build("llava").float(), Config(rules=[Rule("*.linear_1", "fp8_rowwise")]), "SGLang"),
        (lambda: tiny_lm("falcon", hidden_size=128), Config(recipe="int4"), "initializer"),
    ],
)
@pytest.mark.version_dependent
def test_what_a_reader_would_get_wrong_is_saved_natively_with_a_warning(tmp_path, make, config, why):
    model = compress(make(), config)
    with pytest.warns(FallbackWarning, match=f"{NATIVE}.*{why}"):
        model.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert_identical(from_pretrained(type(model), tmp_path), model)
    with pytest.raises(ValueError, match=why):
        fx_quant.save(model, tmp_path / "asked", "fp8" if config is BLOCKWISE else "compressed-tensors")
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize("family", ["t5", "llama", "qwen3_moe", "llava"])
@pytest.mark.version_dependent
def test_on_a_gpu_transformers_gives_every_code_its_scales(tmp_path, monkeypatch, family):
    model = t5() if family == "t5" else build(family)
    compress(model, Config(recipe="fp8_blockwise", rules=[Rule("*.wo", None)] * (family == "t5")))
    model.save_pretrained(tmp_path)
    assert settings_in(tmp_path)["quant_method"] == "fp8"
    # With no GPU, this method turns on dequantizing.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    stock, found = getattr(transformers, type(model).__name__).from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert {name for name, each in stock.state_dict().items() if each.itemsize == 1} == set(compressed(model))


def test_one_scale_a_tensor_is_written_for_each_row_so_that_vllm_rounds_nothing_again(tmp_path):
    model = compress(build("llama"), Config(recipe="fp8_tensorwise"))
    model.save_pretrained(tmp_path)
    assert settings_in(tmp_path)["config_groups"]["group_0"]["weights"]["strategy"] == "channel"
    assert_identical(from_pretrained(type(model), tmp_path), model)


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_vl", "idefics3"])
@pytest.mark.version_dependent
def test_towers_and_projectors_are_left_alone_by_default(tmp_path, family):
    model = vision_language(family)
    model.save_pretrained(tmp_path / "original")
    loaded = from_pretrained(type(model), tmp_path / "original")
    compress(model).save_pretrained(tmp_path / "small")
    assert compressed(loaded) == compressed(model) and len(compressed(model)) == 7
    assert all("language_model" in name or "text_model" in name for name in compressed(model))
    assert len(settings_in(tmp_path / "small")["ignore"]) > 5
    assert len(compressed(compress(vision_language(family), Config(select="all")))) > 11


@pytest.mark.usefixtures("references_on_a_cpu")
@torch.no_grad()
def test_compiling_leaves_the_same_layers_alone():
    model, tokens = build("llava"), TOKENS[:1].clone()
    tokens[0, :4] = 95
    fx_quant.compile(model)
    model(tokens, pixel_values=torch.randn(1, 3, 8, 8, dtype=torch.bfloat16))
    report = fx_quant.report(model)
    assert len(rewritten(report)) == 7
    assert "tower or projector" in reasons(report)["model.multi_modal_projector.linear_1"]


def test_a_model_that_only_sees_is_no_tower():
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=SIZES, vision_config=vision))
    assert sum("vision_model" in name for name in compressed(compress(model))) == 6


def test_a_tower_inside_an_encoder_is_left_alone():
    encoder = {"text_config": TEXT, "vision_config": SIZES | {"image_size": 8, "patch_size": 4}}
    config = transformers.T5Gemma2Config(encoder=encoder | {"mm_tokens_per_image": 4}, decoder=TEXT)
    names = compressed(compress(transformers.AutoModelForSeq2SeqLM.from_config(config)))
    assert len(names) == 14 and not any("vision" in name for name in names)
