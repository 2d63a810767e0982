"""Train a small byte-level language model on Python's help topics, once per recipe, and plot the losses.

On a CPU this previews each recipe's effect on training, slowly. The plot needs matplotlib.
"""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from matplotlib.figure import Figure

import fx_quant
from fx_quant import Config, Recipe, recipes

RECIPES = {
    "unquantized": None,
    "fp8_rowwise": recipes.fp8_rowwise(),
    "mxfp8": recipes.mxfp8(),
    "mxfp4": recipes.mxfp4(),
    "mxfp4 with SR and RHT": recipes.mxfp4(use_gradient_sr=True, use_gradient_rht=True),
}
BATCH, LENGTH = 8, 64
WINDOW = 50  # Steps that a loss is averaged over.


def train(recipe: Recipe | None, steps: int) -> list[float]:
    """Every run starts from the same weights and sees the same batches."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.tensor(list("\n".join(topics[name] for name in sorted(topics)).encode()))
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    batches = text[torch.randint(len(text) - LENGTH, (steps, BATCH, 1)) + torch.arange(LENGTH)].to(device)
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    if recipe is not None:
        fx_quant.compile(model, Config(recipe=recipe, select="all", rules=[fx_quant.Rule("lm_head", None)]))
    losses = []
    for tokens in batches:
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    args = parser.parse_args()
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, recipe in RECIPES.items():
        losses = train(recipe, args.steps)
        smooth = [statistics.mean(losses[max(end - WINDOW, 0) : end]) for end in range(1, len(losses) + 1)]
        print(f"{name:<22} final loss {smooth[-1]:.4f}", flush=True)
        axes.plot(smooth, label=f"{name}: {smooth[-1]:.3f}", linewidth=1)
    axes.set(xlabel="step", ylabel=f"nats per byte, mean of {WINDOW} steps", yscale="log")
    axes.legend(frameon=False)
    figure.savefig(args.plot, dpi=120)


if __name__ == "__main__":
    main()
