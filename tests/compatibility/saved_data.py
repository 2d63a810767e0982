"""What the saved fixtures were made from. Pickled models are of torch's own classes."""

from pathlib import Path

import torch
from torch import nn

import fx_quant
from fx_quant import Config, Product, Recipe, Rule, Spec

FIXTURES = Path(__file__).parents[1] / "fixtures"

# Each model is saved as a whole pickle and as a state dict.
MODELS = {"centred": "fp8_rowwise", "nf4": "nf4", "tied": "fp8_rowwise", "balanced": "int8", "int4": "int4"}
CHECKPOINTS = {"compressed-tensors": "fp8_rowwise", "fp8": "fp8_blockwise", "sharded": "fp8_rowwise"}
CHECKPOINTS |= {"experts": "fp8_rowwise", "native-balanced": "int8"}
RECIPES = MODELS | CHECKPOINTS
# The models that each release saved. The first had no integers and no experts.
RELEASES = {
    "91c57c7": [name for name in RECIPES if name != "experts" and "int" not in RECIPES[name]],
    "cccf04d": list(RECIPES),
}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_transposed, self.weight = True, nn.Parameter(torch.randn(2, 64, 64) / 8)

    def forward(self, x):
        return torch.bmm(x.view(2, -1, 64), self.weight).view(-1, 64)


def plain_model(name):
    # The fp8 layout has tiles of 128, and this gives it whole and partial ones.
    width, hidden = (256, 144) if name == "fp8" else (64, 64)
    last = Experts() if name == "experts" else nn.Linear(hidden, 64)
    model = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), last)
    if name in ("tied", "sharded"):
        model[3].weight = model[1].weight
    return model.eval()


def compressed_model(name):
    means = {"1.weight": torch.randn(64), "3.weight": torch.rand(64)} if name == "centred" else None
    balances = {"balances": {"3.weight": torch.rand(64) + 0.5}} if "balanced" in name else {}
    config = Config(recipe=RECIPES[name], select="all", means=means, **balances)
    return fx_quant.compress(plain_model(name), config)


def full_config(**accumulation):
    x, weight = Spec("e4m3", (1, 32), "pow2", "partial"), Spec("e4m3", (32, 32), "pow2", "partial")
    gradient = Spec("e5m2", rounding="stochastic")
    custom = Recipe(
        forward=Product(x, weight),
        dgrad=Product(gradient, Spec("e4m3"), fast_accum=False),
        wgrad=Product(gradient, Spec("e4m3"), hadamard=True, **accumulation),
    )
    return Config(
        recipe="fp8_tensorwise",
        rules=[Rule("1", custom), Rule("re:[3-9]", None)],
        tokens=16,
        target="sm90",
        gemm="triton",
        strict=True,
        means={"1.weight": torch.arange(64) / 64},
    )


def report_facts(report):
    layers = [
        {
            "name": layer.name,
            "parameter": layer.parameter,
            "shape": list(layer.shape),
            "weights": layer.weights,
            "rewritten": layer.rewritten,
            "reason": layer.reason,
            "notes": list(layer.notes),
        }
        for layer in report.layers
    ]
    return {"coverage": report.coverage, "layers": layers}


def comparison_facts(comparison):
    return {
        **{name: getattr(comparison, name) for name in ("kl", "top1", "cosine", "sqnr")},
        "layers": [[layer.name, layer.parameter, layer.sqnr] for layer in comparison.layers],
        "report": report_facts(comparison.report),
    }


def run_compiled(model, x, config=None):
    torch.compiler.reset()
    backend = fx_quant.backend(config)
    with torch.no_grad():
        return torch.compile(model, backend=backend)(x), backend.report()
