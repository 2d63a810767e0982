"""Each kind of quantized checkpoint on the hub opens as it is stored."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import fx_quant
from fx_quant import from_pretrained
from tests.checkpoints.support import TOKENS, logits, written_by_the_library
from tests.checkpoints.test_pretrained import UP, build
from tests.support import compressed, error, rewrite

pytestmark = pytest.mark.stock_model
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
ONE_SCALE = None, "_scale"


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "llava"])
@pytest.mark.parametrize(
    "kind",
    [
        BLOCKS,
        ({"quant_method": "fp8", "activation_scheme": "static"}, *ONE_SCALE),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, *ONE_SCALE),
    ],
    ids=["blocks", "one scale", "modelopt"],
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
    assert torch.equal(logits(from_pretrained(transformers.LlamaForCausalLM, tmp_path)), logits(expected))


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
