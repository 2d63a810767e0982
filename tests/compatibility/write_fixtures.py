"""Writes the fixtures of these tests. It is run on the release being recorded, under its oldest torch.

    python -m tests.compatibility.write_fixtures

Version 1 is commit 91c57c7, under torch 2.11. Later code must read those files as they are, so this refuses
to replace them: give a later release files of its own.
"""

import json

import safetensors.torch
import torch
import transformers
from torch import nn

import fx_quant
from tests.compatibility import interface, saved_data
from tests.compatibility.saved_data import FOLDER


def main():
    FOLDER.mkdir()
    torch.manual_seed(0)
    write_json(FOLDER.parent / "interface_v1.json", interface.describe())
    safetensors.torch.save_file(write_models() | write_objects(), FOLDER / "expected.safetensors")
    write_guard()


def write_models():
    expected = {}
    for name in saved_data.RECIPES:
        model = saved_data.compressed_model(name)
        x = torch.randn(4, *model[0].normalized_shape)
        if name in saved_data.MODELS:
            torch.save(model, FOLDER / f"{name}_model.pt")
            torch.save(model.state_dict(), FOLDER / f"{name}_state_dict.pt")
        elif name == "sharded":
            fx_quant.save(model, FOLDER / name, shard_bytes=4200)
        else:
            fx_quant.save(model, FOLDER / name, name)
        expected[f"{name}.input"], expected[f"{name}.eager"] = x, model(x).detach()
        expected[f"{name}.compiled"] = saved_data.run_compiled(model, x)[0]
    return expected


def write_objects():
    config, model, x = saved_data.full_config(), saved_data.plain_model("plain"), torch.randn(4, 64)
    report = saved_data.run_compiled(model, x, config)[1]
    comparison = fx_quant.compare(model, [x], config)
    # An odd width, which 4-bit data alone does not tell.
    quantized = fx_quant.quantize(torch.randn(4, 63), fx_quant.Spec("e2m1", (1, 32), "e8m0", "partial"))
    objects = {"config": config, "report": report, "comparison": comparison, "quantized": quantized}
    for name, each in objects.items():
        torch.save(each, FOLDER / f"{name}.pt")
    facts = {"report": saved_data.report_facts(report), "comparison": saved_data.comparison_facts(comparison)}
    write_json(FOLDER / "expected.json", facts)
    return {
        "quantized.data": quantized.data,
        "quantized.scale": quantized.scale,
        "quantized.values": quantized.dequantize(),
    }


def write_guard():
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    llama = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    # Pickles of transformers' own classes are not stable, so a plain module carries the guard.
    holder = nn.Identity()
    holder.save_pretrained = vars(fx_quant.compress(llama))["save_pretrained"]
    torch.save(holder, FOLDER / "guarded_model.pt")


def write_json(path, data):
    path.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main()
