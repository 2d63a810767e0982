"""Run with TRITON_INTERPRET=1, which must be set before Triton is imported."""

import torch

from tests.test_screening import assert_finds_the_largest

assert_finds_the_largest("cpu", torch.float16, 300, 192)
