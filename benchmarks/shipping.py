"""What `from_pretrained` allocates, and how AOTInductor's packages compare with the compiled model."""

import functools
import multiprocessing
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import fx_quant
from benchmarks.output import Row
from benchmarks.processes import while_compiling
from benchmarks.workloads import WORKLOADS
from fx_quant.cli.timing import race

PACKAGES = [("bert-large", "auto"), ("bert-large", "all"), ("llama-prefill", "auto")]


def loading() -> Iterator[Row]:
    """For nine layers of Llama-3-8B's shape, in shards. It needs no GPU."""
    with torch.device("meta"):
        config = replace(WORKLOADS["llama-prefill"], layers=9).config()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size="1GB")
        size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak, seconds = pool.apply(_peak_while_loading, (folder,))
    yield {
        "checkpoint GB": size / 1e9,
        "peak GB": peak / 1e9,
        "ratio": peak / size,
        "seconds": round(seconds),
    }


def packages(name: str, select: str) -> Iterator[Row]:
    """One package serves both batch sizes, and so does one compile. Neither uses a CUDA graph."""
    workload, config = WORKLOADS[name], fx_quant.Config(select=select)
    model, x, shapes = workload.model(), workload.input(), ({0: torch.export.Dim.DYNAMIC},)
    compiled = torch.compile(model, backend=fx_quant.backend(config), dynamic=True)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        programs = {
            "bf16": torch.export.export(model, (x,), dynamic_shapes=shapes),
            "fx_quant": fx_quant.export(model, (x,), config=config, dynamic_shapes=shapes),
        }
        with while_compiling():
            paths = {
                key: torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/{key}.pt2")
                for key, program in programs.items()
            }
        # The input is already embedded, so neither package holds the table of tokens.
        held = set(model.modules()) - {model.base.get_input_embeddings()}
        tables = sum(each.weight.nbytes for each in held if isinstance(each, torch.nn.Embedding))
        sizes = {key: Path(path).stat().st_size for key, path in paths.items()}
        package = torch._inductor.aoti_load_package(paths["fx_quant"])
        for batch in (x, x[: len(x) // 2]):
            calls = {
                "compiled": functools.partial(compiled, batch),
                "package": functools.partial(package, batch),
            }
            expected, actual = (call().float() for call in calls.values())
            exact, times = model(batch).float(), race(calls)
            yield {
                "workload": name,
                "select": select,
                "batch": len(batch),
                "over compiled": times["compiled"] / times["package"],
                "error": ((actual - exact).norm() / exact.norm()).item(),
                "compiled error": ((expected - exact).norm() / exact.norm()).item(),
                "MB": sizes["fx_quant"] / 1e6,
                "bf16 MB": sizes["bf16"] / 1e6,
                "ratio without embeddings": f"{(sizes['fx_quant'] - tables) / (sizes['bf16'] - tables):.3f}",
            }


def _peak_while_loading(folder: str) -> tuple[int, float]:
    """Mapped files do not count, since the system can drop their pages."""

    def allocated() -> int:
        return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(allocated())

    kind, done = transformers.LlamaForCausalLM, threading.Event()
    samples, start = [allocated()], time.perf_counter()
    threading.Thread(target=watch, daemon=True).start()
    fx_quant.from_pretrained(kind, folder)
    done.set()
    return max(samples) - samples[0], time.perf_counter() - start
