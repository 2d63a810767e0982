"""Checks select="auto": at no width or batch size may it be slower than compiled bf16."""

import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fx_quant
from benchmarks import processes, timing, variants
from benchmarks.models import Row

WIDTHS = [256, 512, 1024, 2048, 4096, 8192]
TOKENS = [1, 16, 128, 1024, 4096, 16384]
_HEAD = 64
_LONGEST_SEQUENCE = 512


class Block(nn.Module):
    """A pre-norm transformer block. It has merged, fused and lone linears, so it tries each cost."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.before_attention(x)
        q, k, v = (each(h).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x))))


def sweep(jobs: int) -> Iterator[Row]:
    cases = list(itertools.product(WIDTHS, TOKENS))
    processes.fill_caches(_compile, cases, jobs)
    for width, tokens in cases:
        model, calls = _variants(width, tokens)
        times = timing.race(
            {name: [call] * (1 if tokens * width > 2**20 else 8) for name, call in calls.items()}
        )
        yield {
            "width": width,
            "tokens": tokens,
            "bf16 µs": times["bf16"],
            "all over bf16": times["bf16"] / times["all"],
            "auto over bf16": times["bf16"] / times["auto"],
            "auto rewrote": " ".join(
                layer.name for layer in fx_quant.report(model).layers if layer.rewritten
            ),
        }


def _variants(width: int, tokens: int) -> tuple[nn.Module, dict[str, timing.Call]]:
    torch.compiler.reset()
    with torch.device("cuda"):
        model = Block(width).eval().bfloat16()
        length = min(tokens, _LONGEST_SEQUENCE)
        x = torch.randn(tokens // length, length, width, dtype=torch.bfloat16)
    compiled = {
        "bf16": variants.bf16(model),
        "all": variants.ours(model, select="all"),
        "auto": variants.ours(model, tokens=tokens),
    }
    return model, {name: functools.partial(each, x) for name, each in compiled.items()}


def _compile(width: int, tokens: int) -> None:
    with torch.no_grad():
        for call in _variants(width, tokens)[1].values():
            call()
    torch.cuda.empty_cache()
