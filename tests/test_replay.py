"""CUDA graphs of a compiled step."""

import inspect

import pytest
import torch

import fx_quant
from fx_quant import Config, Rule
from fx_quant.runtime.replay import Replays
from tests.support import Module

pytestmark = pytest.mark.gpu


@torch.no_grad()
def test_a_graph_outlives_the_workspaces_of_cublas():
    """Inductor's own CUDA graphs free them, as when another model runs under "reduce-overhead"."""
    layers = {"fc": torch.nn.Linear(4096, 4096), "lm_head": torch.nn.Linear(4096, 4096, False)}
    model = Module(lambda m, x: m.lm_head(m.fc(x)), **layers).cuda().bfloat16()
    step = torch.compile(
        lambda x: model(x), backend=fx_quant.backend(Config(rules=[Rule("fc", "fp8_rowwise")]))
    )
    x, replays = torch.randn(1, 4096, device="cuda", dtype=torch.bfloat16), Replays()
    for _ in range(3):
        first, repeat = replays.start(lambda: step(x), inspect.unwrap(step).__code__)
        assert torch.equal(first, step(x))
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        x.normal_()
        assert torch.equal(repeat(), step(x))
    assert len(replays._graphs) == 1 and None not in next(iter(replays._graphs.values()))[:1]
