"""The options that every command takes. A wrong one gets a message that says what to type."""

import re
from argparse import Namespace
from pathlib import Path

import torch

from fx_quant._base import checks
from fx_quant.config import Config
from fx_quant.recipes import PRESETS

_GPU_SPELLING = re.compile(r"(?:gpu|cuda|nvidia)?[ :_-]*([0-9]*)", re.IGNORECASE)


def config(args: Namespace, default_recipe: str | None = None) -> Config:
    if args.config is not None:
        if str(args.config) in PRESETS:
            raise ValueError(f"--config takes a file. For a preset, use --recipe {args.config}")
        return Config.load(args.config)
    recipe = default_recipe if args.recipe is None else args.recipe
    if recipe is None:
        return Config()
    if Path(recipe).suffix.lower() in (".toml", ".json"):
        raise ValueError(f"--recipe takes a preset's name. For a file, use --config {recipe}")
    return Config(recipe=checks.choice("--recipe", recipe, [*PRESETS, "none"]))


def device(name: str | None) -> torch.device:
    if not name:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    count = torch.cuda.device_count()
    gpus = ["cuda", *(f"cuda:{index}" for index in range(count))] if count else []
    if name in ("cpu", "cpu:0", *gpus):
        return torch.device(name)
    allowed = {0: "cpu", 1: "cpu or cuda"}.get(count, f"cpu, cuda or cuda:0 to cuda:{count - 1}")
    raise ValueError(f"--device must be {allowed}; got {name!r}.{_device_advice(name, gpus)}")


def _device_advice(name: str, gpus: list[str]) -> str:
    if name.lower() == "auto":
        return " Leave --device out to use a GPU if there is one."
    spelling = _GPU_SPELLING.fullmatch(name)
    if spelling is None:
        return checks.suggestion(name, ["cpu", *gpus[:1]])
    if not gpus:
        return " An NVIDIA GPU is called cuda, but torch finds none here."
    meant = f"cuda:{spelling[1]}" if spelling[1] else "cuda"
    return f" Did you mean {meant!r}?" if meant in gpus else ""
