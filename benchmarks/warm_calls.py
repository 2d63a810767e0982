"""What a warm call spends in fx_quant's own code. Needs no GPU."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

import fx_quant
from benchmarks.output import Row

_BLOCKS, _WIDTH, _CALLS = 50, 32, 300


class _Block(nn.Module):
    """Six linears with biases, three of which share an input."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(6))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v, o, up, down = self.layers
        return down(up(o(q(x) * k(x) + v(x))).relu())


def warm_calls() -> Iterator[Row]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for weights in ("cached", "compressed"):
        model = nn.Sequential(*(_Block() for _ in range(_BLOCKS))).to(device)
        config = fx_quant.Config(select="all")
        model = fx_quant.compress(model, config) if weights == "compressed" else model
        yield {
            "device": device,
            "weights": weights,
            "linears": 6 * _BLOCKS,
            "µs": _time(model, config, device),
        }


@torch.no_grad()
def _time(model: nn.Module, config: fx_quant.Config, device: str) -> float:
    """Inductor's part is replaced by a function that returns at once, and Dynamo's is not timed."""
    x, times = torch.randn(1, _WIDTH, device=device), []
    ours = fx_quant.backend(config, model=model)
    vars(ours)["compile_graph"] = lambda gm, inputs, patches: lambda *args: (x,)

    def timed(gm: GraphModule, inputs: list[Any]) -> Any:
        run = ours(gm, inputs)

        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = run(*args)
            times.append(1e6 * (time.perf_counter() - start))
            return result

        return call

    torch.compiler.reset()
    compiled = torch.compile(lambda x: model(x), backend=timed, fullgraph=True)
    for _ in range(_CALLS):
        compiled(x)
    return statistics.median(times)
