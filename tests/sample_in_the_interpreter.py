"""Run with TRITON_INTERPRET=1, which must be set before Triton is imported."""

import runpy
from pathlib import Path

import torch

kernels = runpy.run_path(str(Path(__file__).parents[1] / "fx_quant" / "runtime" / "cache" / "sampling.py"))
weights = [torch.randn(size) for size in (3, 700, 100_000)]
samples = [torch.empty(1024, dtype=torch.uint8) for _ in weights]
for weight, sample in zip(weights, samples, strict=True):
    kernels["take"][1,](weight.data_ptr(), weight.nbytes, sample, 32, 32)
table = torch.tensor([(w.data_ptr(), w.nbytes, s.data_ptr()) for w, s in zip(weights, samples, strict=True)])
for index, weight in enumerate(weights):
    differs = torch.zeros(3, dtype=torch.int8)
    weight[len(weight) // 2 :] *= 1.001
    kernels["compare"][3,](table, differs, 32, 32)
    assert differs.tolist() == [each <= index for each in range(3)]


def hash_of(tensor):
    sums = torch.empty(4, dtype=torch.int64)
    kernels["hash_whole"][1, 4](torch.tensor([tensor.data_ptr(), tensor.nbytes]), sums, 4, 64)
    return sums.sum().item()


weight = torch.randn(1 + 64 * 32).bfloat16()[1:].view(64, 32)  # It starts and ends inside a word.
seen = [hash_of(weight)]
assert hash_of(weight) == seen[0]
for part in (weight[0, :1], weight[-1, -1:], weight[:, 0], weight[:, 1]):
    part.neg_()
    seen.append(hash_of(weight))
weight[[3, 19]] = weight[[19, 3]]
assert len({*seen, hash_of(weight)}) == 6

words = torch.arange(64, dtype=torch.int32)  # All in one part, so that only their places differ.
assert hash_of(words) != hash_of(words.flip(0))
