"""A step is replayed from a CUDA graph only if it is seen to repeat."""

import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import os
import threading
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fx_quant
from fx_quant import Config, Rule
from fx_quant._base.torch_api.tensors import is_marked
from fx_quant.runtime import in_place, replay
from fx_quant.runtime.cache import watch
from fx_quant.runtime.python_state import PythonState
from fx_quant.runtime.replay import Deviation, Replays, Trace
from tests.support import ALL, Module
from tests.test_blocks import side_by_side, stack
from tests.test_generate import WITH_OUTPUTS, assert_same, build, fast, own_loop, prompt, slowly

pytestmark = pytest.mark.usefixtures("graphs_on_a_cpu")

CPU = torch.device("cpu")
STEERING = types.SimpleNamespace(gain=1.0)


def stepping(model, x):
    def step(trace):
        call = in_place.compiler_of(model).new_call(model, trace=trace)
        with torch.no_grad():
            return in_place.run_call(call, model, lambda model: model(x), (), {})

    return step


class OnNewTokens(nn.Module):
    """It leaves a prompt alone, so the guards of a request's first call know nothing of `change`."""

    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change, self.gain, self.calls, self.offset = inner, change, 1.0, 0, torch.zeros(32)

    def forward(self, x):
        return self.inner(x) if x.shape[1] > 1 else self.change(self, self.inner(x))


def steered(change, *, is_in_a_block=False):
    model = build(num_hidden_layers=1)
    holder, name = (model.model.layers[0], "mlp") if is_in_a_block else (model.model, "norm")
    setattr(holder, name, part := OnNewTokens(getattr(holder, name), change))
    fx_quant.compile(model, ALL)
    return model, part, prompt(model, 1) | WITH_OUTPUTS | {"max_new_tokens": 9, "min_new_tokens": 9}


@pytest.mark.version_dependent
def test_a_later_request_calls_the_blocks_only_for_its_prompt(caplog, monkeypatch):
    # Freeing any model's weights makes the next request look again, and a spare `Recording` holds some.
    monkeypatch.setattr(replay, "_spare", collections.defaultdict(list))
    gc.collect()
    model = build(num_hidden_layers=3)
    fx_quant.compile(model, ALL)
    for length, calls in ((9, 3), (20, 1), (5, 1)):
        with mock.patch.object(in_place, "run_call", wraps=in_place.run_call) as run_call:
            fast(model, caplog, **prompt(model, 1, length), max_new_tokens=6, min_new_tokens=6)
        assert run_call.call_count == calls


@pytest.mark.parametrize("is_in_a_block", [False, True])
def test_a_change_between_requests_or_by_a_callback_is_followed(caplog, monkeypatch, is_in_a_block):
    closed = [1.0]
    model, part, inputs = steered(
        lambda m, x: x * m.gain * STEERING.gain * closed[0] + m.offset, is_in_a_block=is_in_a_block
    )
    fast(model, caplog, **inputs)
    for change in (
        lambda: setattr(part, "gain", -1.0),
        lambda: monkeypatch.setattr(STEERING, "gain", -2.0),
        lambda: closed.__setitem__(0, 0.5),
        lambda: setattr(part, "offset", torch.ones(32)),
        lambda: part.offset.neg_(),
    ):
        change()
        assert_same(fast(model, caplog, **inputs), lambda: own_loop(model, **inputs))

    def turn(ids, scores):
        part.gain = 1.0 if ids.shape[1] < 14 else -1.0
        return scores

    inputs["logits_processor"] = [turn]
    assert_same(fast(model, caplog, **inputs), lambda: own_loop(model, **inputs))


def test_a_weight_that_becomes_another_view_of_its_memory_is_followed(caplog, device):
    model = build(device=device, num_hidden_layers=1)
    fx_quant.compile(model, ALL)
    inputs = prompt(model, 1) | WITH_OUTPUTS | {"max_new_tokens": 9, "min_new_tokens": 9}
    for table in torch.randn(3, *model.lm_head.weight.shape, device=device):
        model.model.embed_tokens.weight.data = table
        result = fast(model, caplog, **inputs)
    assert_same(result, functools.partial(own_loop, model, **inputs))


def test_the_python_state_tells_views_of_one_memory_apart():
    """The stand-in for a CUDA graph reads a weight's new view by itself, so a CPU shows this only here."""
    layer, bank = nn.Linear(4, 4), torch.randn(2, 4, 4)
    for view in (bank[1], bank[0].T, bank[0, :2]):
        layer.weight.data = bank[0]
        state = PythonState(layer)
        assert state.holds()
        layer.weight.data = view
        assert not state.holds()


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def test_state_that_is_held_in_any_way_is_followed(caplog, monkeypatch):
    variable, local, array, slotted = contextvars.ContextVar("gain"), threading.local(), np.ones(1), Slotted()
    local.gain = 1.0
    model, _, inputs = steered(lambda m, x: x)
    inner = model.model.forward

    def forward(*args, **kwargs):  # It runs eagerly, between the blocks.
        outputs = inner(*args, **kwargs)
        gain = variable.get(1.0) * local.gain * float(array[0]) * slotted.gain
        outputs.last_hidden_state = outputs.last_hidden_state * gain * float(os.environ.get("GAIN", 1))
        return outputs

    model.model.forward = forward
    fast(model, caplog, **inputs)
    monkeypatch.setenv("GAIN", "-1")
    assert_same(fast(model, caplog, **inputs), lambda: own_loop(model, **inputs))
    weight = model.model.layers[0].mlp.down_proj.weight
    original = weight.detach().clone()
    for change in (
        variable.set,
        functools.partial(setattr, local, "gain"),
        array.fill,
        functools.partial(setattr, slotted, "gain"),
        lambda gain: weight.data.copy_(9 * gain * original),
    ):
        results = []
        for run in (functools.partial(fast, model, caplog), functools.partial(own_loop, model)):
            change(1.0)
            results.append(run(**inputs, streamer=Turning(change)))
        assert_same(results[0], lambda results=results: results[1])
        change(1.0)  # With no cache to return, the loop is free to run ahead.
        tokens = model.generate(**inputs | {"return_dict_in_generate": False}, streamer=Turning(change))
        assert torch.equal(tokens, results[1].sequences)


class Turning:
    def __init__(self, change):
        self.change, self.count = change, 0

    def put(self, tokens):
        self.count += 1
        if self.count == 6:
            self.change(-1.0)

    def end(self):
        pass


def test_a_capture_finds_no_mark_on_a_tied_embedding(caplog, monkeypatch):
    monkeypatch.setattr(watch, "can_read_marked", lambda weight: False)
    model = build(num_hidden_layers=1, tie_word_embeddings=True)
    fx_quant.compile(model, ALL)
    fast(model, caplog, **prompt(model, 1), max_new_tokens=6, min_new_tokens=6)
    assert not is_marked(model.lm_head.weight) and is_marked(model.model.layers[0].mlp.up_proj.weight)


def counting(module, x):
    module.calls += 1
    return x if module.calls < 7 else -x


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (counting, "keeps changing"),
        (lambda m, x: x if torch.compiler.disable(next)(m.ticks) < 7 else -x, "graph break"),
        (lambda m, x: x if x.sum() > 0 else -x, "values on the host"),
    ],
)
def test_a_step_that_does_not_repeat_is_never_replayed(caplog, change, reason):
    (model, part, inputs), results = steered(change), []
    for run in (lambda: slowly(model, reason, **inputs), lambda: own_loop(model, **inputs)):
        part.calls, part.ticks = 0, itertools.count()
        results.append(run())
    assert_same(results[0], lambda: results[1])


@pytest.mark.parametrize("change", ["a number", "a tensor", "a block"])
def test_a_capture_stops_before_it_departs_from_the_trace(change):
    model = stack(forward=lambda m, x: side_by_side(m, x) * m.factor + m.offset)
    model.factor, model.offset = 1.0, torch.zeros(32)
    fx_quant.compile(model, ALL)
    step, first = stepping(model, torch.randn(4, 32)), Trace(CPU)
    assert torch.equal(step(first), step(Trace(CPU, first)))
    changes = {
        "a number": (model, "factor", 2.0),
        "a tensor": (model, "offset", torch.ones(32)),
        "a block": (model.blocks[2], "use", lambda block, x: -x),
    }
    setattr(*changes[change])
    with pytest.raises((Deviation, torch._dynamo.exc.BackendCompilerFailed), match="each time"):
        step(Trace(CPU, first))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: side_by_side(m, x if x.sum() > 0 else -x), "values on the host"),
        (lambda m, x: side_by_side(m, x + 0 * len(torch.ones(2, device="meta") + 1)), "cpu and meta"),
    ],
)
def test_work_that_a_graph_would_miss_is_noticed(forward, reason):
    model, trace = stack(forward=forward), Trace(CPU)
    fx_quant.compile(model, ALL)
    stepping(model, torch.randn(4, 32))(trace)
    assert reason in trace.obstacle


@pytest.mark.gpu
def test_a_graph_outlives_the_workspaces_of_cublas():
    """Inductor's own CUDA graphs free them, as when another model runs under "reduce-overhead"."""
    layers = {"fc": torch.nn.Linear(4096, 4096), "lm_head": torch.nn.Linear(4096, 4096, False)}
    model = Module(lambda m, x: m.lm_head(m.fc(x)), **layers).cuda().bfloat16()
    fx_quant.compile(model, Config(rules=[Rule("fc", "fp8_rowwise")]))
    x = torch.randn(1, 4096, device="cuda", dtype=torch.bfloat16)
    step, replays = stepping(model, x), Replays(x.device)
    for _ in range(3):
        step(trace := Trace(x.device))
        repeat = replays.of(step, trace)
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        x.normal_()
        assert torch.equal(repeat(), step(None))
    assert len(replays._graphs) == 1
