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
