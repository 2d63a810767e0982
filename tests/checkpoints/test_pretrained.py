"""`from_pretrained` and `save_pretrained`, with transformers."""

import copy
import json
from typing import ClassVar

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM
from transformers.quantizers.quantizers_utils import should_convert_module

import fx_quant
from fx_quant import Config, FallbackWarning, Rule, compress, from_pretrained, load, recipes
from fx_quant.deploy.checkpoints.contents import contents_of
from tests.checkpoints.support import MAY_BE_NATIVE, NATIVE, TOKENS, assert_identical, listing, logits
from tests.support import compressed, error, rewrite

pytestmark = MAY_BE_NATIVE
UP = "model.layers.0.mlp.up_proj"
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 2, "vocab_size": 96, "use_cache": False}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**TEXT, tie_word_embeddings=True),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **TEXT, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=128
    ),
    "mixtral": lambda: transformers.MixtralConfig(**TEXT, num_local_experts=3),
    "llava": lambda: transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4),
        text_config=CONFIGS["llama"](),
        image_token_index=95,
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(**TEXT, num_local_experts=3, num_experts_per_tok=2),
    "gpt2": lambda: transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=96),
}
HUB_FAMILIES = ["llama", "qwen3_moe", "mixtral", "llava"]


def build(family, **changes):
    kind = transformers.AutoModelForImageTextToText if family == "llava" else AutoModelForCausalLM
    config = CONFIGS[family]()
    config.update(changes)
    return kind.from_config(config, dtype=torch.bfloat16).eval()


def tensors_in(folder):
    return {
        k: v for path in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(path).items()
    }


def settings_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.version_dependent
def test_quantizing_while_loading_equals_compressing(tmp_path, family):
    original = build(family)
    original.save_pretrained(tmp_path, max_shard_size="100KB")
    model = from_pretrained(type(original), tmp_path)
    assert_identical(model, compress(original))
    assert torch.equal(logits(model), logits(original)) and not model.training
    assert not hasattr(model.config, "quantization_config") and not hasattr(model, "hf_quantizer")


@pytest.mark.parametrize("family", HUB_FAMILIES)
@pytest.mark.parametrize(
    ("recipe", "method"), [("fp8_rowwise", "compressed-tensors"), ("fp8_blockwise", "fp8")]
)
@pytest.mark.version_dependent
def test_a_round_trip_under_the_hubs_names(tmp_path, family, recipe, method):
    model, folder = build(family), tmp_path / "small"
    if family == "llava" and transformers.__version__.startswith("5.17."):
        model.float()  # That release cannot run renamed layers' fp32 scales in bf16.
    model.save_pretrained(tmp_path / "original")
    blank = copy.deepcopy(model)
    compress(model, Config(recipe=recipe)).save_pretrained(folder, max_shard_size="100KB")
    names = {name for name in tensors_in(folder) if "weight_scale" not in name}
    assert names == set(tensors_in(tmp_path / "original")) and settings_in(folder)["quant_method"] == method
    for loaded in (from_pretrained(type(blank), folder), load(blank, folder)):
        assert_identical(loaded, model)
        assert torch.equal(logits(loaded), logits(model))
    options = (
        {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)} if method == "fp8" else {}
    )
    stock, found = type(build(family)).from_pretrained(folder, output_loading_info=True, **options)
    assert not found["missing_keys"] and error(logits(stock), logits(model)) < 0.06


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("llama", "fp8_weight_only"),
        ("llama", "fp8_tensorwise"),
        ("llama", "mxfp8"),
        ("llama", "int4"),
        ("llama", recipes.int8(rotation=None)),
        ("mixtral", "fp8_tensorwise"),
        ("mixtral", recipes.fp8_rowwise(fast_accum=False)),
        ("mixtral", "mxfp8"),
        ("mixtral", "int4"),
        ("mixtral", recipes.int8(rotation=None)),
    ],
    ids=str,
)
def test_other_recipes_that_a_standard_layout_holds(tmp_path, recipe, family):
    model = compress(build(family), Config(recipe=recipe))
    model.save_pretrained(tmp_path)
    assert_identical(from_pretrained(AutoModelForCausalLM, tmp_path), model)
    if family == "mixtral" and recipe not in ("fp8_tensorwise", recipes.fp8_rowwise(fast_accum=False)):
        assert (tmp_path / "fx_quant.safetensors").exists()  # Readers fail on other kinds of experts.
    else:
        assert settings_in(tmp_path)["quant_method"] == "compressed-tensors"
        assert error(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 0.08


@pytest.mark.parametrize(
    ("family", "changes", "config"),
    [
        ("mixtral", {}, Config(recipe="nf4")),
        ("llava", {}, Config(recipe="int8")),
        ("gpt2", {}, Config()),
        ("gpt_oss", {}, Config()),
        (
            "llama",
            {},
            Config(rules=[Rule(UP, "int4")], means={"model.layers.0.mlp.down_proj.weight": torch.ones(128)}),
        ),
        ("llama", {"intermediate_size": 192}, Config(recipe="fp8_blockwise")),
    ],
)
def test_what_no_standard_layout_holds_comes_back_and_fails_in_transformers(
    tmp_path, family, changes, config
):
    model = compress(build(family, **changes).bfloat16(), config)
    model.generation_config.eos_token_id = [7, 9]
    with pytest.warns(FallbackWarning, match=NATIVE):
        model.save_pretrained(tmp_path)
    loaded = from_pretrained(type(build(family)), tmp_path)
    assert_identical(loaded, model)
    assert torch.equal(logits(loaded), logits(model)) and loaded.generation_config.eos_token_id == [7, 9]
    with pytest.raises(OSError):
        type(build(family)).from_pretrained(tmp_path)


def test_the_skip_list_has_routers_and_the_hubs_names(tmp_path):
    compress(build("mixtral"), Config(rules=[Rule("*.experts", None)])).save_pretrained(tmp_path)
    block = "model.layers.0.block_sparse_moe"
    assert {"lm_head", f"{block}.gate", f"{block}.experts.2.w3"} <= set(settings_in(tmp_path)["ignore"])


@pytest.mark.parametrize("recipe", [None, "fp8_rowwise", "nf4"])
@pytest.mark.version_dependent
def test_options_reach_the_loader(tmp_path, recipe):
    original = build("llama")
    (compress(original, Config(recipe=recipe)) if recipe else original).save_pretrained(tmp_path / "inner")
    options = {
        "dtype": torch.float32,
        "attn_implementation": "eager",
        "rms_norm_eps": 0.5,
        "device_map": "cpu",
    }
    model, found = from_pretrained(
        AutoModel, tmp_path, subfolder="inner", output_loading_info=True, **options
    )
    assert (model.config._attn_implementation, model.norm.variance_epsilon) == ("eager", 0.5)
    assert (
        model.layers[0].mlp.up_proj.weight.dtype == model.dtype == torch.float32 and not found["missing_keys"]
    )
    assert rewrite(model.layers[0].mlp, torch.randn(4, 128), config=None)[1].ops["scaled_mm"] == 2
    with pytest.raises(TypeError, match="colour"):
        from_pretrained(AutoModel, tmp_path / "inner", colour=1)
    with pytest.raises(ValueError, match="offload it afterwards"):
        from_pretrained(AutoModel, tmp_path / "inner", device_map={"": "disk"})


def test_a_tied_head_is_compressed_no_more_than_by_compress(tmp_path):
    original, config = build("llama"), Config(select="all", rules=[Rule(UP, "nf4")])
    original.save_pretrained(tmp_path)
    model = from_pretrained(AutoModelForCausalLM, tmp_path, config)
    assert_identical(model, compress(original, config))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_config_cannot_round_a_quantized_checkpoint_again(tmp_path):
    compress(build("llama")).save_pretrained(tmp_path)
    assert compressed(from_pretrained(AutoModelForCausalLM, tmp_path, Config()))
    with pytest.raises(ValueError, match="already compressed"):
        from_pretrained(AutoModelForCausalLM, tmp_path, Config(recipe="nf4"))


@pytest.mark.parametrize("recipe", [None, "fp8_rowwise", "nf4"])
def test_a_truncated_or_mismatched_file_is_refused_by_name(tmp_path, recipe):
    model = compress(build("llama"), Config(recipe=recipe)) if recipe else build("llama")
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    with pytest.raises(ValueError, match=rf"{tmp_path}: .*mlp.\w+.weight is \(128, 128\) there"):
        from_pretrained(AutoModelForCausalLM, tmp_path, intermediate_size=256)
    with pytest.raises(ValueError, match=rf"{tmp_path}: it lacks model.layers.1"):
        from_pretrained(AutoModelForCausalLM, tmp_path, num_hidden_layers=2)
    shard = max(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        from_pretrained(AutoModelForCausalLM, tmp_path)


def test_remote_code_runs_only_if_the_caller_asks(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.C", "AutoModel": "mine.M"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="trust_remote_code"):
        from_pretrained(AutoModel, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options", [{"variant": "fp8"}, {"push_to_hub": True}, {"state_dict": {}}, {"max_shard_size": "big"}]
)
def test_an_option_that_cannot_be_honoured_is_refused(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        compress(build("llama")).save_pretrained(tmp_path, **options)
    assert not listing(tmp_path)


@pytest.mark.pretrained
def test_a_name_on_the_hub():
    model = from_pretrained(AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(compressed(model)) == 210 and "compressed as fp8_rowwise" in str(fx_quant.report(model))


@pytest.mark.parametrize(
    ("saved", "opened"),
    [
        (AutoModel, AutoModelForCausalLM),
        (AutoModelForCausalLM, AutoModel),
        (AutoModelForCausalLM, transformers.AutoModelForSequenceClassification),
    ],
)
@pytest.mark.parametrize("recipe", ["fp8_rowwise", "fp8_blockwise"])
@torch.no_grad()
@pytest.mark.version_dependent
def test_transformers_opens_a_folder_with_another_class(tmp_path, saved, opened, recipe):
    settings = transformers.LlamaConfig(
        **TEXT | {"num_hidden_layers": 2}, tie_word_embeddings=True, pad_token_id=95
    )
    model = saved.from_config(settings, dtype=torch.bfloat16).eval()
    compress(model, Config(recipe=recipe, rules=[Rule("*.0.mlp.down_proj", None)])).save_pretrained(tmp_path)
    stock = opened.from_pretrained(tmp_path)
    if transformers.__version__.startswith("5.17."):  # It cannot run renamed layers' fp32 scales in bf16.
        nn.Module.float(stock)
    actual, expected = (each(TOKENS, output_hidden_states=True).hidden_states[-1] for each in (stock, model))
    assert error(actual, expected) < 0.06
    if opened is AutoModelForCausalLM:
        assert error(logits(stock), logits(from_pretrained(opened, tmp_path))) < 0.06
    if recipe == "fp8_blockwise":  # The list counts only on a GPU, where the weights stay in FP8.
        listed = settings_in(tmp_path)["modules_to_not_convert"]
        linears = {name for name, each in stock.named_modules() if isinstance(each, nn.Linear)}
        converted = {name.removeprefix("model.") for name in linears if should_convert_module(name, listed)}
        assert {f"{name}.weight" for name in converted} == set(compressed(model.base_model))


@pytest.mark.parametrize("recipe", [None, "fp8_rowwise", "nf4"])
@pytest.mark.version_dependent
def test_an_adapter_beside_the_weights_is_loaded(tmp_path, recipe):
    original, config = build("llama"), Config(recipe=recipe or "fp8_rowwise")
    model = compress(copy.deepcopy(original), config)
    (model if recipe else original).save_pretrained(tmp_path / "both")
    before = logits(model)
    model.add_adapter(peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    for folder in ("both", "alone"):
        model.save_pretrained(tmp_path / folder)
    loaded = from_pretrained(AutoModelForCausalLM, tmp_path / "both")
    assert error(logits(loaded), logits(model)) < 0.01 < error(before, logits(model)) / 5
    with pytest.raises(FileNotFoundError, match="names no base model"):
        from_pretrained(AutoModelForCausalLM, tmp_path / "alone")
    (compress(copy.deepcopy(original), config) if recipe else original).save_pretrained(tmp_path / "base")
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.peft_config["default"].save_pretrained(tmp_path / "alone")
    loaded = from_pretrained(AutoModelForCausalLM, tmp_path / "alone")
    assert error(logits(loaded), logits(model)) < 0.01 and len(compressed(loaded)) == len(compressed(model))


def test_a_later_save_by_another_tool_is_never_passed_over(tmp_path):
    compress(build("llama"), Config(recipe="nf4")).save_pretrained(tmp_path)
    build("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"two models: fx_quant\.safetensors, and model\.safetensors"):
        from_pretrained(AutoModelForCausalLM, tmp_path)


@pytest.mark.parametrize("recipe", ["fp8_rowwise", "fp8_blockwise", "nf4"])
def test_a_norm_and_a_head_in_fp32_come_back_bit_for_bit(tmp_path, recipe):
    model = build("llama", tie_word_embeddings=False)
    for layer in (model.model.norm, model.lm_head):
        nn.init.normal_(layer.float().weight)
    compress(model, Config(recipe=recipe)).save_pretrained(tmp_path)
    for loaded in (
        from_pretrained(AutoModelForCausalLM, tmp_path),
        load(build("llama", tie_word_embeddings=False), tmp_path),
    ):
        assert_identical(loaded, model)
        assert torch.equal(logits(loaded), logits(model))
    assert (
        from_pretrained(AutoModelForCausalLM, tmp_path, dtype=torch.float16).lm_head.weight.dtype
        == torch.float16
    )
    model.get_submodule(UP).float()
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(AutoModelForCausalLM, tmp_path)
    assert_identical(loaded, model)
    assert [
        each.weight.dtype for each in loaded.model.layers[0].mlp.children() if hasattr(each, "weight")
    ] == [torch.bfloat16, torch.float32, torch.bfloat16]


@pytest.mark.version_dependent
def test_generation_settings_are_saved_as_transformers_saves_them(tmp_path):
    model = build("llama")
    model.generation_config.watermarking_config = transformers.WatermarkingConfig(bias=3.0)
    model.generation_config.compile_config = transformers.CompileConfig(fullgraph=True)
    model.save_pretrained(tmp_path / "stock")
    compress(model).save_pretrained(tmp_path / "ours")
    ours, stock = (
        json.loads((tmp_path / each / "generation_config.json").read_text()) for each in ("ours", "stock")
    )
    assert ours == stock
    assert (
        from_pretrained(AutoModelForCausalLM, tmp_path / "ours").generation_config.watermarking_config.bias
        == 3
    )


@torch.no_grad()
def test_8_bit_attention_is_never_dropped_in_silence(tmp_path):
    build("llama").save_pretrained(tmp_path)
    config = Config(attention="8bit")
    for model in (from_pretrained(AutoModelForCausalLM, tmp_path, config), compress(build("llama"), config)):
        with pytest.warns(FallbackWarning, match="Give the same config when you compile"):
            rewrite(model, TOKENS, config=None)
    assert rewrite(model, TOKENS, config=config)[1].ops["attention_8bit"] == 1
    model.set_attn_implementation("eager")
    with pytest.warns(FallbackWarning, match="does not call scaled_dot_product_attention"):
        rewrite(model, TOKENS, config=config)


class TiedLinears(transformers.LlamaModel):
    _tied_weights_keys: ClassVar = {"layers.0.mlp.up_proj.weight": "layers.0.mlp.gate_proj.weight"}


@pytest.mark.parametrize("recipe", ["fp8_rowwise", "nf4"])
@pytest.mark.version_dependent
def test_compressed_weights_that_are_tied_come_back_tied(tmp_path, recipe):
    model = compress(TiedLinears(CONFIGS["llama"]()), Config(recipe=recipe))
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(TiedLinears, tmp_path)
    assert_identical(loaded, model)
    assert len(set(contents_of(loaded).storages.values())) == 6
