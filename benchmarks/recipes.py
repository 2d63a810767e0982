"""Each preset's speed and accuracy."""

import copy
import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from matplotlib.image import imread

import fx_quant
from benchmarks import timing, variants
from benchmarks.output import Row
from benchmarks.workloads import WORKLOADS
from fx_quant.cli import pretrained, text
from fx_quant.model.storage import Packing, Storage, set_weight
from fx_quant.recipes import PRESETS

_FAST = "fp8_rowwise(fast_accum=True)"
_RECIPES = {_FAST: fx_quant.recipes.fp8_rowwise(fast_accum=True)}
_REORDERED = "int4, reordered"
FOUR_BITS = "int4", _REORDERED, "nvfp4", "mxfp4", "nf4"
_BATCHES = 2, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096
SPEED_CASES = [
    *((name, (_FAST,)) for name in ("llama-prefill", "bert-large")),
    ("llama-prefill", ("fp8_tensorwise", "fp8_blockwise")),
    ("llama-prefill", ("int8", "mxfp8")),
    ("llama-1-token", ("fp8_tensorwise", "fp8_blockwise", "int8")),
    ("llama-1-token", ("fp8_weight_only", "fp4")),
    ("llama-16-tokens", ("int8",)),
    *((name, FOUR_BITS) for name in ("llama-prefill", "llama-16-tokens", "llama-1-token")),
    ("bert-large", ("int8",)),
]
LANGUAGE_MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
_CONFIGS = {preset: fx_quant.Config(recipe=preset) for preset in PRESETS}
_CONFIGS |= {
    f"{each}, exact prefill": fx_quant.Config(recipe=each, prefill="exact")
    for each in ("int4", "nvfp4", "nf4", "mxfp4")
}
_CONFIGS["nvfp4 on Blackwell"] = fx_quant.Config(recipe="nvfp4", target="sm100")
_CONFIGS["8-bit KV cache alone"] = fx_quant.Config(recipe=None, kv_cache="8bit")
_CONFIGS["8-bit attention alone"] = fx_quant.Config(recipe=None, attention="8bit")


def speed(name: str, presets: tuple[str, ...]) -> Iterator[Row]:
    model, x = WORKLOADS[name].model(), WORKLOADS[name].input()
    models = {each: _compiled(model, each) for each in ("bf16", *presets)}
    exact = model(x).float()
    errors = {key: ((each(x) - exact).norm() / exact.norm()).item() for key, each in models.items()}
    times = timing.race({key: [functools.partial(each, x)] for key, each in models.items()})
    for preset in presets:
        row = {"workload": name, "recipe": preset, "µs": times[preset]}
        yield row | {"over bf16": times["bf16"] / times[preset], "error": errors[preset]}


def by_batch(preset: str) -> Iterator[Row]:
    """Two layers of llama-1-token, compiled once for every batch size."""
    workload = dataclasses.replace(WORKLOADS["llama-1-token"], layers=2)
    model, row = workload.model(), {"recipe": preset}
    models = {each: _compiled(model, each) for each in ("bf16", preset)}
    for batch in _BATCHES:
        x = dataclasses.replace(workload, batch=batch).input()
        torch._dynamo.mark_dynamic(x, 0)
        times = timing.race({key: [functools.partial(each, x)] for key, each in models.items()})
        row[str(batch)] = times["bf16"] / times[preset]
    yield row


def _compiled(model: torch.nn.Module, preset: str) -> variants.Model:
    if preset == _REORDERED:
        return variants.ours(_in_reordered_groups(model), recipe="int4")
    return (
        variants.bf16(model)
        if preset == "bf16"
        else variants.ours(model, recipe=_RECIPES.get(preset, preset))
    )


def _in_reordered_groups(model: torch.nn.Module) -> torch.nn.Module:
    """As GPTQ's `desc_act` stores a model: linears with the same input have the same order."""
    model, orders = copy.deepcopy(model), {}
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            source = name.rpartition(".")[0], name.endswith(("o_proj", "down_proj"))
            order = orders.setdefault(source, torch.randperm(layer.in_features, device=layer.weight.device))
            packing = Packing(fx_quant.recipes.int4(), tuple(layer.weight.shape))
            parts = packing.pack(layer.weight.detach()[:, order], {})
            set_weight(layer, "weight", Storage(packing, layer.weight.dtype, **parts, order=order.clone()))
    return model


def accuracy() -> Iterator[Row]:
    """The KL from the fp32 model, in nats per token. It needs no GPU."""
    columns = {name.rpartition("/")[2]: _divergences(name) for name in LANGUAGE_MODELS}
    for preset in _CONFIGS:
        yield {"recipe": preset} | {name: f"{next(column):.4f}" for name, column in columns.items()}


def encoder_accuracy() -> Iterator[Row]:
    """The output's SQNR in dB, for a sentence embedder on 16 texts and a ViT on matplotlib's sample photo."""
    embedder, rows = language_model("sentence-transformers/all-MiniLM-L6-v2")
    vit = pretrained.Checkpoint("google/vit-base-patch16-224").original(torch.device("cpu"), torch.float32)
    photo = torch.tensor(imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1) / 127.5 - 1
    pixels = torch.nn.functional.interpolate(photo[None], (224, 224), mode="bilinear", antialias=True)
    for name, model, sample in (("all-MiniLM-L6-v2", embedder, rows[:16, :128]), ("ViT-base", vit, pixels)):
        configs = {recipe: fx_quant.Config(recipe=recipe) for recipe in ("fp8_rowwise", "int8")}
        yield {"model": name} | {
            key: fx_quant.compare(model, [sample], each).sqnr for key, each in configs.items()
        }


def chart(folder: Path) -> None:
    """Speed against KL, for a large batch and for one token."""
    speeds, errors = (json.loads((folder / f"{name}.json").read_text()) for name in ("recipes", "accuracy"))
    model = LANGUAGE_MODELS[-1].rpartition("/")[2]
    divergences = {row["recipe"]: float(row[model]) for row in errors["rows"]}
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, workload in zip(
        figure.subplots(1, 2, sharex=True, sharey=True), ("llama-prefill", "llama-1-token"), strict=True
    ):
        for row in (
            row for row in speeds["rows"] if row["workload"] == workload and row["recipe"] in divergences
        ):
            place = divergences[row["recipe"]], row["over bf16"]
            axes.scatter(*place, color="#1f6feb", s=20)
            axes.annotate(row["recipe"], place, (3, 3), textcoords="offset points", fontsize=8, rotation=5)
        axes.axhline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set(xscale="log", xlabel=f"KL on {model}", title=f"{workload}, {speeds['card']}")
        axes.margins(0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("speed over compiled bf16", fontsize="medium")
    figure.savefig(folder / "trade_off.png", dpi=130)


def language_model(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """In fp32, with rows of text for it."""
    return pretrained.Checkpoint(name).original(torch.device("cpu"), torch.float32), text.sequences(
        pretrained.tokenizer(name)
    )


def _divergences(name: str) -> Iterator[float | None]:
    model, rows = language_model(name)
    samples = [pretrained.arguments(model, text.for_testing(rows))]
    for config in _CONFIGS.values():
        torch.compiler.reset()
        yield fx_quant.compare(model, samples, config).kl
