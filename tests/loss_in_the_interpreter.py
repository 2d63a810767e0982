"""Run with TRITON_INTERPRET=1, which must be set before Triton is imported."""

import torch

from fx_quant.ops import loss_kernel, losses
from tests.test_head_loss import OPTIONS, assert_matches_torch

losses._differentiator = lambda device: loss_kernel.differentiate_rows
for options in OPTIONS:
    assert_matches_torch("cpu", torch.float16, 9001, 0.003, **options)
