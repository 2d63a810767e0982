"""A step is replayed from a CUDA graph only if it is seen to repeat."""

import pytest
import torch

import fx_quant
from fx_quant import Config, Rule
from fx_quant.integrations.transformers.decoder import Decoder
from fx_quant.runtime import in_place
from fx_quant.runtime.replay import Deviation, Replays, Trace
from tests.support import ALL, Module
from tests.test_blocks import generating, side_by_side, stack, t5
from tests.test_generate import build

pytestmark = pytest.mark.usefixtures("references_on_a_cpu")


def stepping(model, x):
    def step(trace):
        call = in_place.compiler_of(model).new_call(model, trace=trace)
        with torch.no_grad():
            return in_place.run_call(call, model, lambda model: model(x), (), {})

    return step


@pytest.mark.version_dependent
@pytest.mark.parametrize("family", ["llama", pytest.param("t5", marks=pytest.mark.slow)])
def test_every_request_has_the_same_step_and_it_waits_for_nothing(family, monkeypatch):
    model, traces = t5(4) if family == "t5" else build(num_hidden_layers=3), []
    monkeypatch.setattr(Decoder, "_repeated", lambda self, trace: traces.append(trace))
    fx_quant.compile(model, ALL)
    for _ in range(2):
        generating(model, 9)
    assert len(traces) == 4 and all(each.events == traces[0].events for each in traces)
    assert not any(each.reads_gpu or each.has_graph_break for each in traces)


@pytest.mark.parametrize("change", ["a number", "a tensor", "a block"])
def test_a_change_in_python_is_noticed_before_it_takes_effect(change):
    model = stack(forward=lambda m, x: side_by_side(m, x) * m.factor + m.offset)
    model.factor, model.offset = 1.0, torch.zeros(32)
    fx_quant.compile(model, ALL)
    step, first = stepping(model, torch.randn(4, 32)), Trace()
    assert torch.equal(step(first), step(Trace(first)))
    changes = {
        "a number": (model, "factor", 2.0),
        "a tensor": (model, "offset", torch.ones(32)),
        "a block": (model.blocks[2], "use", lambda block, x: -x),
    }
    setattr(*changes[change])
    with pytest.raises((Deviation, torch._dynamo.exc.BackendCompilerFailed), match="each time"):
        step(Trace(first))


def test_a_wait_for_the_gpu_is_noticed():
    model, trace = stack(forward=lambda m, x: side_by_side(m, x if x.sum() > 0 else -x)), Trace()
    fx_quant.compile(model, ALL)
    stepping(model, torch.randn(4, 32))(trace)
    assert trace.reads_gpu


@pytest.mark.gpu
def test_a_graph_outlives_the_workspaces_of_cublas():
    """Inductor's own CUDA graphs free them, as when another model runs under "reduce-overhead"."""
    layers = {"fc": torch.nn.Linear(4096, 4096), "lm_head": torch.nn.Linear(4096, 4096, False)}
    model = Module(lambda m, x: m.lm_head(m.fc(x)), **layers).cuda().bfloat16()
    fx_quant.compile(model, Config(rules=[Rule("fc", "fp8_rowwise")]))
    x = torch.randn(1, 4096, device="cuda", dtype=torch.bfloat16)
    step, replays = stepping(model, x), Replays(x.device)
    for _ in range(3):
        step(trace := Trace())
        repeat = replays.of(step, trace)
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        x.normal_()
        assert torch.equal(repeat(), step(None))
    assert len(replays._graphs) == 1
