"""A training step, forward and backward, with no CUDA graph."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks import variants
from benchmarks.models import kernel_times
from benchmarks.output import Row
from benchmarks.workloads import TRAINING
from fx_quant.cli import timing

_CONTESTANTS: dict[str, Callable[[nn.Module], variants.Model]] = {
    "bf16": variants.bf16,
    "torchao": variants.torchao_for_training,
    "fx_quant": variants.ours,
}


def race() -> Iterator[Row]:
    x = TRAINING.input()
    upstream = torch.randn_like(x)
    steps, gradients, peaks = {}, {}, {}
    for name, compile in _CONTESTANTS.items():
        model = TRAINING.model().train()
        steps[name] = functools.partial(_step, compile(model), model, x, upstream)
        gradients[name] = torch.cat([gradient.flatten()[::64].float() for gradient in steps[name]()])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        steps[name]()
        peaks[name] = torch.cuda.max_memory_allocated() - before
    times = timing.race(steps)
    for name, time in times.items():
        yield {
            "variant": name,
            "µs": time,
            "over bf16": times["bf16"] / time,
            "over torchao": times["torchao"] / time,
            "peak MB beyond the weights": peaks[name] / 1e6,
            "gradient error": (
                (gradients[name] - gradients["bf16"]).norm() / gradients["bf16"].norm()
            ).item(),
        }


def profile() -> Iterator[Row]:
    model, x = TRAINING.model().train(), TRAINING.input()
    step = functools.partial(_step, variants.ours(model), model, x, torch.randn_like(x))
    step()
    yield from kernel_times(step)


def _step(compiled: variants.Model, model: nn.Module, x: Tensor, upstream: Tensor) -> list[Tensor]:
    with torch.enable_grad():
        found = torch.autograd.grad(compiled(x), list(model.parameters()), upstream, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]
