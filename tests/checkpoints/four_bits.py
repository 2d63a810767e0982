"""Writers of the hub's 4-bit kinds. Each takes a layer's name and weight, and gives its tensors and values.

bitsandbytes writes its own. The others are packed from their descriptions, with random codes.
"""

import json

import safetensors.torch
import torch

from fx_quant.numerics.formats import FORMATS

E2M1 = torch.tensor(FORMATS["e2m1"].values)


def words(codes, order=range(8)):
    """Along the last axis, from the lowest nibble on."""
    eights = codes.unflatten(-1, (-1, 8)).long()
    return sum(eights[..., column] << 4 * place for place, column in enumerate(order)).to(torch.int32)


def in_bytes(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def integers(name, weight, size, is_shuffled=False):
    """Layers with the same input get the same groups, as from a real quantizer."""
    outputs, width = weight.shape
    groups, parent = torch.arange(width) // size, name.rsplit(".", 2)[0]
    if is_shuffled:
        seed = sum(parent.encode()) + any(each in name for each in ("o_proj", "down_proj", "w2"))
        groups = groups[torch.randperm(width, generator=torch.Generator().manual_seed(seed))]
    codes, zeros = torch.randint(16, (width, outputs)), torch.randint(16, (groups.max() + 1, outputs))
    scales = (0.004 * torch.randn(zeros.shape)).half()
    return codes, zeros, scales, groups.int(), ((codes - zeros[groups]) * scales[groups].float()).T


def awq(name, weight):
    codes, zeros, scales, _, values = integers(name, weight, 64)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}, values


def gptq(size=32, is_shuffled=False, store=lambda zeros: words(zeros - 1 & 15)):
    def write(name, weight):
        codes, zeros, scales, groups, values = integers(name, weight, size, is_shuffled)
        return {
            "qweight": words(codes.T).T,
            "qzeros": store(zeros),
            "scales": scales,
            "g_idx": groups,
        }, values

    return write


def reordered_by_compressed_tensors(name, weight):
    codes, zeros, scales, groups, values = integers(name, weight, 32, is_shuffled=True)
    parts = {"weight_packed": words(codes.T), "weight_zero_point": words(zeros).T, "weight_scale": scales.T}
    return parts | {"weight_g_idx": groups, "weight_shape": torch.tensor(weight.shape)}, values


def model_optimizer(name, weight):
    codes, outer = torch.randint(16, weight.shape), torch.rand(()) * 1e-4 + 1e-5
    inner = (448 * torch.rand(len(weight), weight.shape[1] // 16)).to(torch.float8_e4m3fn)
    parts = {
        "weight": in_bytes(codes),
        "weight_scale": inner,
        "weight_scale_2": outer,
        "input_scale": torch.ones(()),
    }
    return parts, E2M1[codes] * (inner.float() * outer).repeat_interleave(16, 1)


def bitsandbytes(format, **options):
    def write(name, weight):
        from bitsandbytes import functional

        data, state = functional.quantize_4bit(weight.float(), quant_type=format, **options)
        parts = {f"weight.{key}": each for key, each in state.as_dict(packed=True).items()}
        return parts | {"weight": data}, functional.dequantize_4bit(data, state)

    return write


def fbgemm(name, weight):
    scale = weight.float().abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
_REORDERED = {
    "type": "int",
    "num_bits": 4,
    "strategy": "group",
    "group_size": 32,
    "symmetric": False,
    "actorder": "group",
}
KINDS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}),
    "gptq": (gptq(), _GPTQ),
    "gptq, one group": (gptq(4096), _GPTQ | {"group_size": -1}),
    "gptq, a short last group": (gptq(96), _GPTQ | {"group_size": 96}),
    "gptq_v2": (gptq(store=words), _GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptqmodel": (
        gptq(store=lambda zeros: words(zeros) - 0x11111111),
        _GPTQ | {"meta": {"quantizer": ["gptqmodel:4.0"]}},
    ),
    "gptq, reordered": (gptq(is_shuffled=True), _GPTQ | {"desc_act": True}),
    "auto-round": (gptq(), _GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}),
    "compressed-tensors, reordered": (
        reordered_by_compressed_tensors,
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"a": {"weights": _REORDERED}},
        },
    ),
    "modelopt": (model_optimizer, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "nf4": (bitsandbytes("nf4"), _BNB),
    "fp4, twice": (bitsandbytes("fp4", compress_statistics=True, quant_storage=torch.bfloat16), _BNB),
    "nf4, across rows": (bitsandbytes("nf4", blocksize=256, compress_statistics=True), _BNB),
    "fbgemm_fp8": (fbgemm, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
}


def written(model, folder, write, settings):
    """Gives the model with the dequantized weights."""
    model.save_pretrained(folder / "plain")
    plain = {k: v.clone() for k, v in safetensors.torch.load_file(folder / "plain/model.safetensors").items()}
    stored = dict(plain)
    for name, weight in plain.items():
        if weight.dim() == 2 and any(each in name for each in ("_proj.", "experts.", ".c_")):
            parts, values = write(name, weight.T.contiguous() if ".c_" in name else weight)
            plain[name] = (values.T if ".c_" in name else values).to(weight.dtype)
            del stored[name]
            stored |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
    (folder / "plain/model.safetensors").unlink()
    for place, tensors in ((folder / "plain", plain), (folder, stored)):
        copies = {name: each.contiguous().clone() for name, each in tensors.items()}
        safetensors.torch.save_file(copies, place / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "plain/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return type(model).from_pretrained(folder / "plain")
