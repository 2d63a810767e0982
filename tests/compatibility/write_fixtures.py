"""Writes the fixtures of these tests. Run it on the release being recorded, under its oldest torch.

    python -m tests.compatibility.write_fixtures COMMIT

Later code must read those files as they are, so this refuses to replace them.
"""

import json
import sys

import safetensors.torch
import torch

import fx_quant
from tests.compatibility import saved_data

FOLDER = saved_data.FIXTURES / f"saved_by_{sys.argv[1]}"


def main():
    FOLDER.mkdir()
    torch.manual_seed(0)
    safetensors.torch.save_file(
        write_models() | write_objects() | write_compiled(), FOLDER / "expected.safetensors"
    )


def write_models():
    expected = {}
    for name in saved_data.RECIPES:
        model = saved_data.compressed_model(name)
        x = torch.randn(4, *model[0].normalized_shape)
        if name in saved_data.MODELS:
            torch.save(model, FOLDER / f"{name}_model.pt")
            torch.save(model.state_dict(), FOLDER / f"{name}_state_dict.pt")
        elif name in ("compressed-tensors", "fp8"):
            fx_quant.save(model, FOLDER / name, name)
        else:
            fx_quant.save(model, FOLDER / name, shard_bytes=4200 if name == "sharded" else 10**9)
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
    config.save(FOLDER / "config.toml")
    facts = {"report": saved_data.report_facts(report), "comparison": saved_data.comparison_facts(comparison)}
    write_json(FOLDER / "expected.json", facts)
    return {
        "quantized.data": quantized.data,
        "quantized.scale": quantized.scale,
        "quantized.values": quantized.dequantize(),
    }


def write_compiled():
    model, x = saved_data.plain_model("plain"), torch.randn(4, 64)
    program = fx_quant.export(model, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine.
    torch.export.save(program, FOLDER / "program.pt2")
    torch.save(fx_quant.backend(passes=fx_quant.default_passes()[1:]), FOLDER / "backend.pt")
    fx_quant.compile(model)
    torch.save(model, FOLDER / "compiled_model.pt")
    with torch.no_grad():
        return {"compiled.input": x, "compiled.output": model(x)}


def write_json(path, data):
    path.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main()
