import pytest
import torch

from fx_quant.deploy.checkpoints.contents import contents_of, slots_of
from tests.support import tiny_lm

TOKENS = torch.arange(24).view(2, 12)
NATIVE = "is in the native layout, which only fx_quant reads"
MAY_BE_NATIVE = pytest.mark.filterwarnings(f"ignore:.*{NATIVE}")


def on_meta(family="llama", **sizes):
    with torch.device("meta"):
        return tiny_lm(family, **sizes)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def identities(model):
    """Equal only if no tensor and no class of the model was replaced."""
    return [(slot.name, type(slot.module), id(slot.held)) for slot in slots_of(model)]


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_identical(actual, expected):
    ours, theirs = contents_of(actual), contents_of(expected)
    assert ours.storages and {k: v.packing for k, v in ours.storages.items()} == {
        k: v.packing for k, v in theirs.storages.items()
    }
    first, second = actual.state_dict(), expected.state_dict()
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.dtype == second[name].dtype and torch.equal(tensor.double(), second[name].double()), (
            name
        )


def written_by_the_library(model, folder, preset="FP8_DYNAMIC"):
    """With compressed-tensors. Returns that library's own dequantized weights."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    settings = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, settings)
    expected = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            across, along = (*module.weight_scale.shape, 1)[:2]
            tiles = module.weight.detach().unflatten(1, (along, -1)).unflatten(0, (across, -1))
            is_nvfp4 = hasattr(module, "weight_global_scale")
            outer = quantization.utils.generate_gparam(tiles.min(), tiles.max()) if is_nvfp4 else None
            scale, zero = quantization.utils.calculate_qparams(
                tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights, global_scale=outer
            )
            for part, values in {
                "weight_scale": scale,
                "weight_zero_point": zero,
                "input_scale": scale.max(),
                "weight_global_scale": outer,
                "input_global_scale": outer,
            }.items():
                if hasattr(module, part):
                    getattr(module, part).data.copy_(values.view_as(getattr(module, part)))
            zero = getattr(module, "weight_zero_point", None)
            expected[name] = fake_quantize(
                module.weight.detach(), module.weight_scale, zero, scheme.weights, global_scale=outer
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="60MB")
    compressor.update_config(folder)
    return expected
