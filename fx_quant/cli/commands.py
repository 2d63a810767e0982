"""What each command does. Its docstring is its help."""

import copy
import functools
import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fx_quant
from fx_quant._base.fallbacks import Announcer
from fx_quant.cli import generation, options, pretrained, text, timing
from fx_quant.config import Config, in_8_bits, or_default
from fx_quant.config import files as config_files
from fx_quant.deploy.checkpoints import companions, safety, writing
from fx_quant.deploy.checkpoints.files import ADAPTER_CONFIG
from fx_quant.deploy.checkpoints.hub.layout import DoesNotFit, OtherRecipe, check_recipes
from fx_quant.deploy.compression import Plan
from fx_quant.model import printing
from fx_quant.model.libraries import NOT_STORED, library_of
from fx_quant.model.naming import Names
from fx_quant.model.reporting import Report, summary_of

_NOT_STORED = "the checkpoint does not quantize it"
_UNROTATED = (
    'To keep INT8, give --config a file with recipe = { preset = "int8", rotation = 0 } in place of --recipe.'
)
_NEW_TOKENS = 24
_WARM_UP_CALLS = 3  # A CUDA graph is recorded on the second.


@dataclass(frozen=True)
class Result:
    text: str
    data: dict[str, Any]


def report(args: Namespace) -> Result:
    """List what each linear would run as, and what that costs in accuracy."""
    config: Config | None = options.config(args)
    _check_folder_of(args.plot)
    if args.prompt == "":
        raise ValueError("--prompt is empty.")
    if args.compressed and (args.recipe or args.config):
        raise ValueError("A compressed model runs as it was compressed, so leave out --recipe and --config.")
    checkpoint, device = pretrained.Checkpoint(args.model), options.device(args.device)
    if checkpoint.is_quantized or checkpoint.is_diffusion:
        why = "it is already quantized" if checkpoint.is_quantized else "it takes latents"
        _check_needs_no_samples(args, why)
        return _table_alone(args, _compressed(args, checkpoint)[1], why)
    model = checkpoint.original(device, _exact_dtype(device))
    if (other := pretrained.other_input(model)) or pretrained.tokenizer(args.model) is None:
        why = f"it takes {other}" if other else "it has no tokenizer"
        _check_needs_no_samples(args, why)
        return _table_alone(args, Plan(model, or_default(config)).report, why)
    tokenizer, samples = _samples(args, model, text.for_testing)
    if args.prompt is not None and not model.can_generate():
        raise ValueError(f"--prompt needs a model that generates text, and this is a {type(model).__name__}.")
    small = args.compressed and fx_quant.load(copy.deepcopy(model), args.compressed).to(model.dtype)
    found = fx_quant.compare(model, samples, None if args.compressed else config, compressed=small)
    if args.plot:
        found.plot(args.plot)
    tokens = sum(sample["input_ids"].numel() for sample in samples)
    errors = {layer.parameter: layer.error for layer in found.layers}
    data = {name: _finite(getattr(found, name)) for name in ("kl", "top1", "cosine", "sqnr")}
    data |= {"tokens": tokens, **_described(found.report, errors)}
    sections = [
        found.report.table(fold=not args.all),
        f"{found.table(fold=not args.all)}, over {tokens} tokens",
    ]
    if args.prompt is not None:
        data["generated"] = {"original": _continued(model, tokenizer, args.prompt)}
        model, config = (small, None) if args.compressed else (model, config)
        fx_quant.compile(model, config)
        data["generated"]["quantized"] = _continued(model, tokenizer, args.prompt)
        sections += [f"{name.capitalize()}: {continued!r}" for name, continued in data["generated"].items()]
    return Result("\n\n".join(sections), data)


def tune(args: Namespace) -> Result:
    """Write a config that centres and balances activations and, given a budget, keeps within it."""
    config = options.config(args)
    _check_config_can_go_to(args.out)
    device = options.device(args.device)
    model = pretrained.Checkpoint(args.model).original(device, _exact_dtype(device))
    samples = _samples(args, model, text.for_tuning)[1]
    tuned = fx_quant.tune(model, samples, config, args.max_kl, args.min_sqnr, progress=not args.quiet)
    tuned.save(args.out)
    moved = {rule.pattern: str(rule.recipe or "none") for rule in tuned.rules if rule not in config.rules}
    centred, balanced = len(tuned.means or ()), len(tuned.balances or ())
    recipes = list(moved.values())
    lines = [
        f"{each.label} -> {recipes[each.first]}" for each in printing.groups(moved.items(), fold=not args.all)
    ]
    lines.append(f"Wrote {args.out}: {centred} layers centred, {balanced} balanced, {len(moved)} moved.")
    data = {"out": str(args.out), "centred": centred, "balanced": balanced, "moved": moved}
    return Result("\n".join(lines), data)


def compress(args: Namespace) -> Result:
    """Save the model with its weights quantized, for fx_quant.from_pretrained or another loader."""
    default_recipe = "fp8_blockwise" if args.layout == "fp8" else None
    config = options.config(args, default_recipe)
    if not args.calibrate and (args.text or args.sequences or args.length):
        raise ValueError(
            "--text, --sequences and --length describe the samples of --calibrate. Add that flag."
        )
    if args.out.is_dir():  # Before minutes of work, as well as in the save.
        safety.earlier_saves(args.out, writes_config=True)
    checkpoint = pretrained.Checkpoint(args.model)
    if checkpoint.source.fetch(ADAPTER_CONFIG):
        raise ValueError(f"{args.model} has an adapter. Merge it into the model first, or move it elsewhere.")
    companions.check_none_is_stale(checkpoint.source, args.out)
    for field in in_8_bits(config):
        Announcer(config.strict)(NOT_STORED.format(field))
    if args.calibrate:
        model = checkpoint.original(options.device(args.device), "auto")
        plan = Plan(model, config)
        if args.layout != "native":
            check_recipes({name: job.packing.recipe for name, job in plan.jobs.items()}, args.layout)
        plan.run(_samples(args, model, text.for_tuning)[1], progress=not args.quiet)
        found = plan.report
    else:
        model, found = _compressed(args, checkpoint, default_recipe)
    fx_quant.save(model, args.out, args.layout)
    companions.copy(checkpoint.source, args.out)
    before = _bytes(model, dequantized=not checkpoint.is_quantized)
    data = {"out": str(args.out), "layout": args.layout, "bytes_before": before, "bytes": _bytes(model)}
    summary = f"Wrote {args.out}: {data['bytes'] / 1e6:.1f} MB, from {before / 1e6:.1f} MB."
    data["readers"] = _readers(model, args.layout)
    return Result(
        f"{found.table(fold=not args.all)}\n\n{summary}\n{data['readers']}", data | _described(found)
    )


@torch.no_grad()
def bench(args: Namespace) -> Result:
    """Time the model on a GPU, against the same model compiled in bf16."""
    config, device = options.config(args), options.device(args.device)
    if device.type != "cuda":
        raise ValueError("bench needs an NVIDIA GPU. On a CPU, report previews the accuracy.")
    model = pretrained.Checkpoint(args.model).original(device, torch.bfloat16)
    if args.requests:
        return _bench_requests(args, model, config)
    backend = fx_quant.backend(replace(config, kv_cache="exact"))  # A plain call has no cache.
    shape = args.sequences or args.usual_sequences, pretrained.length_for(model, args.length)
    tokens = torch.randint(model.get_input_embeddings().num_embeddings, shape)
    guessing = _guessing(args, model, shape[1])
    inputs, calls = pretrained.arguments(model, tokens, logits_to_keep=1), {}
    with torch.cuda.device(model.device):
        for name, compiler in (("bf16", "inductor"), ("fx_quant", backend)):
            compiled = torch.compile(model, backend=compiler, mode="reduce-overhead", dynamic=False)
            calls[name] = functools.partial(compiled, **inputs)
            for _ in range(_WARM_UP_CALLS):
                calls[name]()
        times, gpu = timing.race(calls), torch.cuda.get_device_name()
        generated = (
            generation.race(model, tokens, config, guessing)
            if model.can_generate() and shape[1] > 1
            else None
        )
    speed_up = times["bf16"] / times["fx_quant"]
    data = {"card": gpu, "tokens": tokens.numel(), "microseconds": times, "speed_up": speed_up}
    summary = (
        f"{speed_up:.2f}x as fast as compiled bf16 ({times['fx_quant']:.0f} against {times['bf16']:.0f} µs) "
        f"on {shape[0]} x {shape[1]} tokens, on {gpu}"
    )
    if generated is not None:
        data["generation"] = generated
        summary += f"\n{generation.summary(generated)}"
    return Result(f"{summary_of(backend.report())}\n{summary}", data | _described(backend.report()))


def _bench_requests(args: Namespace, model: Any, config: Config) -> Result:
    length = pretrained.length_for(model, args.length)
    if args.sequences or args.text or not model.can_generate() or length < 2:
        raise ValueError(
            "--requests needs a language model, a --length of 2 or more, and no --sequences or --text."
        )
    with torch.cuda.device(model.device):
        found, gpu = (
            generation.race_requests(model, args.requests, length, config),
            torch.cuda.get_device_name(),
        )
    report = fx_quant.report(model)
    summary = f"{summary_of(report)}\n{generation.summary_of_requests(found)}, on {gpu}"
    return Result(summary, {"card": gpu, "requests": found} | _described(report))


def _guessing(args: Namespace, model: Any, length: int) -> generation.Guessing | None:
    if not (args.prompt_lookup_num_tokens or args.assistant_model):
        if args.text is not None:
            raise ValueError("bench reads --text only with --prompt-lookup-num-tokens or --assistant-model.")
        return None
    tokenizer = pretrained.tokenizer(args.model)
    if tokenizer is None or not model.can_generate() or length < 2:
        raise ValueError("Guesses need a language model with a tokenizer, and a --length of 2 or more.")
    options = {"prompt_lookup_num_tokens": args.prompt_lookup_num_tokens}
    if args.assistant_model:
        draft = pretrained.Checkpoint(args.assistant_model).original(model.device, torch.bfloat16)
        options = {"assistant_model": draft}
    return generation.Guessing(
        text.sequences(tokenizer, length - generation.new_tokens_in(length), args.text)[:1], options
    )


def _readers(model: nn.Module, layout: str) -> str:
    """Who can open the folder, and what to type for one that others can."""
    ours = "Only fx_quant reads this folder, with fx_quant.from_pretrained."
    if not library_of(model).has_standard_layouts:
        return ours
    if layout != "native":
        return "fx_quant and transformers read this folder, which is in a layout that vLLM and SGLang take."
    try:
        standard = writing.pack_exactly(writing.checked_contents(model), model).layout
        return f"{ours} For transformers, vLLM or SGLang, use --layout {standard}."
    except OtherRecipe as misfit:
        advice = "For transformers, vLLM or SGLang, use --recipe fp8_rowwise --layout compressed-tensors."
        is_rotated = any(each.packing.spec.rotation for each in Names(model).storages.values())
        return " ".join([ours, misfit.reason, advice, *[_UNROTATED] * is_rotated])
    except DoesNotFit as misfit:
        return f"{ours} {misfit.reason}"


def _check_folder_of(path: Path | None) -> None:
    """Before minutes of work, not after them."""
    if path is not None and not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in.")


def _check_config_can_go_to(path: Path) -> None:
    _check_folder_of(path)
    with config_files.naming(path):
        config_files.is_toml(path)
    try:
        if path.exists() and path.stat().st_size:
            Config.load(path)
    except (ValueError, TypeError):
        raise FileExistsError(f"{path} exists and is no fx_quant config. Choose another --out.") from None


def _compressed(
    args: Namespace, checkpoint: pretrained.Checkpoint, default_recipe: str | None = None
) -> tuple[Any, Report]:
    """A quantized checkpoint stays as it is, unless the command line gives a config."""
    is_kept = checkpoint.is_quantized and not (args.recipe or args.config)
    config = None if is_kept else options.config(args, default_recipe)
    model = checkpoint.compressed(options.device(args.device), config)
    found = Plan(model, config or Config(recipe=None)).report
    if is_kept:
        layers = [each if each.rewritten else replace(each, reason=_NOT_STORED) for each in found.layers]
        found = Report(layers, found.model_weights)
    return model, found


def _check_needs_no_samples(args: Namespace, why: str) -> None:
    names = "plot", "prompt", "compressed", "text", "length", "sequences"
    if given := [name for name in names if getattr(args, name) is not None]:
        raise ValueError(f"--{given[0]} does not apply to {args.model}, because {why}.")


def _table_alone(args: Namespace, found: Report, why: str) -> Result:
    note = f"The error is not measured, because {why}. fx_quant.compare takes samples of your own."
    data = dict.fromkeys(("kl", "top1", "cosine", "sqnr")) | {"tokens": 0, **_described(found)}
    return Result(f"{found.table(fold=not args.all)}\n\n{note}", data)


def _exact_dtype(device: torch.device) -> torch.dtype | str:
    """fp32, so that the error is quantization's alone, unless a GPU's memory is at stake."""
    return torch.float32 if device.type == "cpu" else "auto"


def _samples(args: Namespace, model: Any, pick: Callable[[Tensor, int], Tensor]) -> tuple[Any, list[Any]]:
    length, tokenizer = pretrained.length_for(model, args.length), pretrained.tokenizer(args.model)
    if tokenizer is None:
        raise ValueError(f"{args.model} has no tokenizer that loads without remote code.")
    rows = pick(text.sequences(tokenizer, length, args.text), args.sequences or args.usual_sequences)
    return tokenizer, [
        pretrained.arguments(model, batch) for batch in rows.split(pretrained.batch_for(model))
    ]


def _continued(model: Any, tokenizer: Any, prompt: str) -> str:
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)[0])


def _described(found: Report, errors: dict[str, float] | None = None) -> dict[str, Any]:
    layers = [
        {"name": layer.name, "parameter": layer.parameter, "shape": layer.shape, "reason": layer.reason}
        | {"recipe": layer.recipe and str(layer.recipe)}
        | ({} if errors is None else {"error": _finite(errors.get(layer.parameter))})
        for layer in found.layers
    ]
    return {"coverage": found.coverage, "layers": layers}


def _finite(number: float | None) -> Any:
    """JSON has no infinity."""
    return number if number is not None and math.isfinite(number) else None


def _bytes(model: nn.Module, *, dequantized: bool = False) -> int:
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    for storage in set(Names(model).storages.values()) if dequantized else ():
        size += storage.packing.blank(storage.dtype).nbytes - _bytes(storage)
    return size
