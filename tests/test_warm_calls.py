"""A warm call runs no pass and leaves nothing behind, whatever state is replaced between calls."""

import gc
import weakref
from collections import Counter

import accelerate
import pytest
import torch
import transformers
from torch import nn

import fx_quant
from fx_quant import Config, Rule
from fx_quant.runtime.cache import entries
from tests.support import (
    ALL,
    EagerBackend,
    Module,
    assert_is_fp8,
    error,
    fake_quantized,
    mlp,
    reference,
    rewritten,
    tiny_lm,
)


class Counting(EagerBackend):
    def __init__(self, config=ALL):
        self.runs = 0
        super().__init__(config, [self.count, *fx_quant.default_passes()])

    def count(self, gm, ctx):
        self.runs += 1


def census():
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    ours = sum(count for kind, count in kinds.items() if str(kind.__module__).startswith("fx_quant"))
    return ours, len(weakref.finalize._registry)


def assert_stays_warm(call, backend):
    with torch.no_grad():
        for _ in range(3):
            call()
        runs, before = backend.runs, census()
        for _ in range(6):
            call()
    assert backend.runs == runs > 0 and all(now <= then for now, then in zip(census(), before, strict=True))


def test_a_buffer_that_forward_replaces():
    def forward(m, x):
        m.count = m.count + 1
        return m.mlp(x)

    model, x, backend = Module(forward, mlp=mlp()), torch.randn(4, 32), Counting()
    model.register_buffer("count", torch.zeros(()))
    compiled = torch.compile(model, backend=backend)
    assert_stays_warm(lambda: assert_is_fp8(compiled(x), model.mlp, x), backend)
    assert model.count == 9


def test_a_new_static_cache_for_each_request():
    model, tokens, backend = tiny_lm(num_hidden_layers=1), torch.randint(96, (1, 4)), Counting()
    compiled = torch.compile(model, backend=backend)

    def request():
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        model(tokens, past_key_values=cache, use_cache=True)
        compiled(tokens[:, :1], past_key_values=cache, use_cache=True)

    assert_stays_warm(request, backend)
    assert backend.report().coverage == 1


def test_offloaded_parameters(device):
    layers = nn.Sequential(
        *(Module(lambda m, x: x @ m.weight.T, weight=torch.randn(32, 32) / 6) for _ in range(4))
    )
    model, x = Module(lambda m, x: m.layers(x), layers=layers), torch.randn(4, 32, device=device)
    expected = x
    for index, layer in enumerate(layers):
        with fake_quantized() if index != 2 else torch.no_grad():
            expected = torch.nn.functional.linear(expected, layer.weight.to(device))
    backend = Counting(Config(select="all", rules=[Rule("layers.2", None)]))
    compiled = torch.compile(accelerate.cpu_offload(model, torch.device(device)), backend=backend)

    def call():
        assert error(compiled(x), expected) < 0.008

    assert_stays_warm(call, backend)
    assert rewritten(backend.report()) == ["layers.0", "layers.1", "layers.3"]
    if device == "cuda":
        assert not any(entry.tensors for entry in entries.entries_of(model)), (
            "copies would undo the offloading"
        )


def test_parameters_that_are_assigned_or_passed_in():
    model, x, backend = mlp(), torch.randn(4, 32), Counting()
    compiled = torch.compile(model, backend=backend)

    def call():
        model.load_state_dict(mlp().state_dict(), assign=True)
        assert_is_fp8(compiled(x), model, x)

    assert_stays_warm(call, backend)


def test_new_weights_that_no_module_holds():
    backend, x = Counting(), torch.randn(4, 32)
    compiled = torch.compile(lambda x, weight: torch.nn.functional.linear(x, weight), backend=backend)

    def call():
        weight = nn.Parameter(torch.randn(8, 32))
        assert error(compiled(x, weight), reference(lambda: torch.nn.functional.linear(x, weight))) < 1e-5

    with pytest.warns(fx_quant.FallbackWarning, match="was not found"):
        assert_stays_warm(call, backend)


def test_a_state_dict_that_brings_other_means():
    def centred():
        return fx_quant.compress(mlp(), Config(means={"up.weight": torch.randn(32)}))

    model, other, x = centred(), centred(), torch.randn(4, 32)
    compiled = torch.compile(model, backend=EagerBackend(None))
    with torch.no_grad():
        compiled(x)
        model.load_state_dict(other.state_dict(), assign=True)
        assert torch.equal(compiled(x), torch.compile(other, backend=EagerBackend(None))(x))


def test_the_report_follows_the_latest_call():
    model, x = mlp(), torch.randn(4, 32)
    first, second = (
        torch.compile(model, backend=EagerBackend(Config(recipe=r, select="all"))) for r in ("nf4", "mxfp8")
    )
    with torch.no_grad():
        for compiled, recipe in ((first, "nf4"), (second, "mxfp8"), (first, "nf4")):
            compiled(x)
            assert {str(layer.recipe) for layer in fx_quant.report(model).layers} == {recipe}
