"""Checks select="auto": at no width or batch size may it be slower than compiled bf16."""

import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fx_quant
from benchmarks import timing, variants
from benchmarks.output import Row

WIDTHS = [256, 512, 1024, 2048, 4096, 8192]
TOKENS = [1, 16, 128, 1024, 4096, 16384]
CASES = list(itertools.product(WIDTHS, TOKENS))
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


def race(width: int, tokens: int) -> Iterator[Row]:
    with torch.device("cuda"):
        model = Block(width).eval().bfloat16()
        length = min(tokens, _LONGEST_SEQUENCE)
        x = torch.randn(tokens // length, length, width, dtype=torch.bfloat16)
    compiled = {
        "bf16": variants.bf16(model),
        "all": variants.ours(model, select="all"),
        "auto": variants.ours(model, tokens=tokens),
    }
    calls = 1 if tokens * width > 2**20 else 8
    times = timing.race({name: [functools.partial(each, x)] * calls for name, each in compiled.items()})
    yield {
        "width": width,
        "tokens": tokens,
        "bf16 µs": times["bf16"],
        "all over bf16": times["bf16"] / times["all"],
        "auto over bf16": times["bf16"] / times["auto"],
        "auto rewrote": " ".join(layer.name for layer in fx_quant.report(model).layers if layer.rewritten),
    }
