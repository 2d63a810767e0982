"""The command line of the benchmarks. docs/benchmarks.md gives the method."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    as_called,
    contexts,
    deployment,
    generation,
    jobs,
    kernels,
    learning,
    models,
    output,
    overheads,
    processes,
    recipes,
    shipping,
    speculation,
    sweep,
    training,
    waits,
)
from benchmarks.variants import VARIANTS
from benchmarks.warm_calls import warm_calls
from benchmarks.workloads import SMALL_MODELS, WORKLOADS
from fx_quant._base.gpus import gpu_of

_MODES = {
    "models": "race compiled bf16, torchao and fx_quant on whole models (the default)",
    "as-called": "the same, and eager, on stock models with their own masks, experts and diffusion",
    "generate": "race generate() against transformers' static cache, on whole language models",
    "contexts": "decoding with the 8-bit KV cache beside the 16-bit one, on short and long contexts",
    "speculation": "speculative decoding beside plain decoding, at fixed rates of right guesses",
    "acceptance": "how many guesses are right on real weights and prompts (needs no GPU)",
    "jobs": "whole jobs beside stock: the wait, cold and on a restart, the rate and the peak memory",
    "blocks": "race fx_quant.compile, which compiles by block, against one graph of the whole model",
    "kernels": "time single kernels beside their counterparts and the copy bandwidth",
    "profile": "list each workload's time by kernel",
    "recipes": "race the other presets against compiled bf16",
    "batches": "race the 4-bit presets against compiled bf16, at batch sizes from 2 to 4096",
    "accuracy": "accuracy by preset on small pretrained models (needs no GPU)",
    "trade-off": "chart speed against KL, after recipes and accuracy have run (needs no GPU)",
    "training": "race a training step of llama-train, and list its time by kernel",
    "learning": "the held-out loss after fine-tuning, with and without FP8 (needs no GPU)",
    "compression": "memory and speed of compressed models",
    "centring": "what centring costs in speed, after tuning has run",
    "tuning": "what tune gains on unseen text, and how long it takes (needs no GPU)",
    "rounding": "what samples gain in compress, and how long they take (needs no GPU)",
    "loading": "the memory that from_pretrained allocates for a 4 GB checkpoint (needs no GPU)",
    "packages": "AOTInductor's packages beside the compiled model, and their sizes",
    "sweep": "check select='auto' across widths and batch sizes",
    "overheads": "wall time without CUDA graphs, and the time to requantize and to compile",
    "warm-calls": "time in fx_quant's own code, in a warm call of 300 linears (needs no GPU)",
    "passes": "time in the passes, by depth of model (needs no GPU)",
}


def _profile(name: str, variant: str) -> Iterable[output.Row]:
    return (models.profile if name in WORKLOADS else as_called.profile)(name, variant)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        epilog="\n".join(f"{mode:<12} {purpose}" for mode, purpose in _MODES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("mode", nargs="?", choices=_MODES, default="models")
    parser.add_argument("--workloads", nargs="+", help="default: all that the mode has")
    parser.add_argument(
        "--variants", nargs="+", choices=generation.VARIANTS, help="for generate (default: each case's own)"
    )
    parser.add_argument("--variant", choices=VARIANTS, help="for profile (default: fx_quant)")
    parser.add_argument("--jobs", type=int, help="processes that compile at once (default: 1)")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    args = parser.parse_args()
    modes_of = {
        "workloads": "jobs blocks models as-called generate profile overheads",
        "variants": "generate",
        "variant": "profile",
        "jobs": "jobs blocks models as-called kernels profile recipes batches compression centring "
        "packages sweep",
    }
    for option, modes in modes_of.items():
        if getattr(args, option) is not None and args.mode not in modes.split():
            parser.error(f"--{option} does not apply to {args.mode}")
    gpu = gpu_of(torch.device("cuda")) if torch.cuda.is_available() else None
    if "needs no GPU" not in _MODES[args.mode] and not (gpu and gpu.has_fp8):
        sys.exit("This benchmark needs an NVIDIA GPU with FP8 units (sm89 or later).")
    # Bare ops, and models too small to gain, are measured on purpose. Worker processes inherit this.
    os.environ["PYTHONWARNINGS"] = "ignore:fx_quant"
    warnings.filterwarnings("ignore", "fx_quant: nothing was rewritten")

    known = {"as-called": as_called.CALLS, "generate": generation.CASES, "jobs": jobs.JOBS}.get(
        args.mode, WORKLOADS
    )
    names, allowed = (
        args.workloads or list(known),
        [*known, *(as_called.CALLS if args.mode == "profile" else ())],
    )
    if not set(names) <= set(allowed):
        parser.error(f"the workloads of {args.mode} are {', '.join(allowed)}")

    def table(name: str, measure: processes.Measure, cases: Iterable[tuple[Any, ...]]) -> list[output.Row]:
        return output.write(name, processes.in_turn(measure, cases, args.jobs or 1), args.out)

    if args.mode == "models":
        rows = table("models", models.race, [(name,) for name in names])
        output.chart(rows, torch.cuda.get_device_name(), args.out / "models.png")
        if not all(row["ok"] for row in rows):
            sys.exit(f"An output's error is over {models.LARGEST_ERROR_RATIO} times its peer's.")
    elif args.mode == "as-called":
        table("as_called", as_called.race, [(name,) for name in names])
    elif args.mode == "generate":
        found = list(generation.race(names, args.variants))
        output.write("generate_profile", [row for _, rows in found for row in rows], args.out)
        output.write("generate", [row for rows, _ in found for row in rows], args.out)
    elif args.mode == "contexts":
        output.write("contexts", contexts.race(), args.out)
    elif args.mode == "speculation":
        output.write("speculation", speculation.speed(), args.out)
        output.write("speculation_rounding", [*speculation.rounding(1), *speculation.rounding(8)], args.out)
    elif args.mode == "acceptance":
        output.write("acceptance", speculation.acceptance(), args.out)
    elif args.mode == "jobs":
        output.write("jobs", waits.race(names, args.jobs or 1), args.out)
    elif args.mode == "blocks":
        table("blocks", models.by_block, [(name,) for name in names])
    elif args.mode == "kernels":
        table("gemms", kernels.gemm, kernels.GEMMS)
        table("row_kernels", kernels.row_kernel, kernels.ROW_KERNELS)
    elif args.mode == "profile":
        table("profile", _profile, [(name, args.variant or "fx_quant") for name in names])
    elif args.mode == "batches":
        table("batches", recipes.by_batch, [(each,) for each in recipes.FOUR_BITS])
    elif args.mode == "recipes":
        table("recipes", recipes.speed, recipes.SPEED_CASES)
    elif args.mode == "accuracy":
        output.write("accuracy", recipes.accuracy(), args.out)
        output.write("encoder_accuracy", recipes.encoder_accuracy(), args.out)
    elif args.mode == "trade-off":
        if not all((args.out / f"{name}.json").exists() for name in ("recipes", "accuracy")):
            sys.exit(f"trade-off charts what recipes and accuracy save in {args.out}. Run those modes first.")
        recipes.chart(args.out)
    elif args.mode == "training":
        table("training", training.race, [()])
        table("training_profile", training.profile, [()])
    elif args.mode == "learning":
        output.write("learning", learning.losses(), args.out)
    elif args.mode == "compression":
        table("compression", deployment.compression, deployment.COMPRESSION_CASES)
    elif args.mode == "centring":
        if not all(deployment.tuned_config(args.out, name).exists() for name in SMALL_MODELS):
            sys.exit(f"centring times the configs that tuning saves in {args.out}. Run that mode first.")
        table("centring", deployment.centring, [(name, args.out) for name in deployment.CENTRED])
    elif args.mode == "tuning":
        output.write("tuning", deployment.tuning(args.out), args.out)
    elif args.mode == "rounding":
        output.write("rounding", deployment.rounding(), args.out)
    elif args.mode == "loading":
        output.write("loading", shipping.loading(), args.out)
    elif args.mode == "packages":
        table("packages", shipping.packages, shipping.PACKAGES)
    elif args.mode == "sweep":
        table("sweep", sweep.race, sweep.CASES)
    elif args.mode == "overheads":
        output.write("wall_time", overheads.wall_time(), args.out)
        output.write("requantizing", overheads.requantizing(), args.out)
        output.write("cold_compiles", overheads.cold_compiles(names), args.out)
    elif args.mode == "warm-calls":
        output.write("warm_calls", warm_calls(), args.out)
    else:
        output.write("pass_times", overheads.pass_times(), args.out)


if __name__ == "__main__":
    main()
