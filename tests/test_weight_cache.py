"""The cache follows every update by itself, in place, and lets go of dead models."""

import copy
import ctypes
import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import fx_quant
from fx_quant.graph.effects import can_repeat
from fx_quant.runtime.cache import entries as weight_cache
from fx_quant.runtime.cache import watch
from tests.support import (
    ALL,
    EagerBackend,
    Module,
    TracingBackend,
    assert_is_fp8,
    error,
    everywhere,
    mlp,
    rewrite,
)


def siblings():
    return Module(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(32, 32), b=nn.Linear(32, 32))


def other_state(model):
    return {name: torch.randn_like(tensor) for name, tensor in model.state_dict().items()}


def optimizer_step(**options):
    def step(model):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        torch.optim.Adam(model.parameters(), lr=0.1, **options).step()

    return step


def set_one_element(model):
    model.b.weight.data[3, 4] = 50


def swap_data(model):
    model.a.weight.data, model.b.weight.data = model.b.weight.data, model.a.weight.data


UPDATES = {
    "load_state_dict": lambda m: m.load_state_dict(other_state(m)),
    "load_state_dict, assigning": lambda m: m.load_state_dict(other_state(m), assign=True),
    "data += d": lambda m: m.a.weight.data.add_(torch.randn_like(m.a.weight)),
    "data.copy_": lambda m: m.a.weight.data.copy_(torch.randn_like(m.a.weight)),
    "data[i, j] = v": set_one_element,
    "data = t": lambda m: setattr(m.a.weight, "data", torch.randn_like(m.a.weight)),
    "data swapped": swap_data,
    "merged bias": lambda m: m.b.bias.data.add_(1),
    "foreach optimizer": optimizer_step(foreach=True),
    "fused optimizer": optimizer_step(fused=True),
    "to and back": lambda m: m.double().a.weight.data.neg_() is m.float(),
}


@pytest.fixture
def refreshes(monkeypatch):
    done, refresh = [], weight_cache.Entry._refresh
    monkeypatch.setattr(weight_cache.Entry, "_refresh", lambda *args: (done.append(1), refresh(*args)))
    return done


def cached(model):
    return [
        tensor for entry in weight_cache.entries_of(model) if any(entry.slots) for tensor in entry.tensors
    ]


def assert_follows(update, model, compiled, x):
    with torch.no_grad():
        for _ in range(3):  # CUDA graphs replay from the third call.
            before = compiled(x).clone()
        update(model)
        with torch.compiler.set_stance("fail_on_recompile"):
            after = compiled(x)
    assert not torch.allclose(before, after, rtol=0.05)
    assert_is_fp8(after, model, x)


@pytest.mark.version_dependent
def test_follows_each_update(device):
    backend = fx_quant.backend(ALL)  # The models share one compile.
    for name, update in UPDATES.items():
        print(name)  # For a failure's report.
        model, x = siblings().to(device), torch.randn(4, 32, device=device)
        assert_follows(update, model, torch.compile(model, backend=backend), x)


@pytest.mark.version_dependent
@torch.no_grad()
def test_follows_a_weight_that_is_transposed_in_its_own_memory(device):
    model, x = siblings().to(device), torch.randn(4, 32, device=device)
    compiled = torch.compile(model, backend=fx_quant.backend(ALL))
    for _ in range(3):
        compiled(x)
    model.a.weight.data = model.a.weight.data.T
    assert_is_fp8(compiled(x), model, x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "update",
    ["load_state_dict, assigning", "data[i, j] = v", "data swapped", "merged bias", "fused optimizer"],
)
def test_follows_an_update_under_cuda_graphs(update, refreshes):
    model, x = siblings().cuda(), torch.randn(4, 32, device="cuda")
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(model, backend=fx_quant.backend(ALL), mode="reduce-overhead")
    assert_follows(UPDATES[update], model, compiled, x)
    assert torch._inductor.cudagraph_trees.get_manager(0, False).roots
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] and len(refreshes) <= 4


@pytest.mark.parametrize("memory", ["mapped", "shared"])
@pytest.mark.parametrize("update", ["data += d", "data[i, j] = v", "fused optimizer"])
@pytest.mark.version_dependent
def test_memory_that_cannot_be_marked(tmp_path, memory, update, refreshes):
    model = siblings()
    if memory == "mapped":
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
        model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), assign=True)
    else:
        model.share_memory()
    assert_follows(UPDATES[update], model, torch.compile(model, backend=EagerBackend()), torch.randn(4, 32))
    assert len(refreshes) <= 4


@pytest.mark.parametrize("built_inside", [False, True])
def test_inference_mode(device, built_inside):
    with torch.inference_mode(built_inside):
        model = siblings().to(device)
    with torch.inference_mode():
        compiled = torch.compile(model, backend=fx_quant.backend(ALL))
        assert_follows(lambda m: m.a.weight.mul_(-2), model, compiled, torch.randn(4, 32, device=device))


@pytest.mark.usefixtures("references_on_a_cpu")
def test_quantizes_once_for_all_graphs_and_refreshes_in_place(device, refreshes):
    model = siblings().to(device)
    with torch.no_grad():
        for rows in (4, 4, 9, 1):
            torch.compile(model, backend=fx_quant.backend(ALL))(torch.randn(rows, 32, device=device))
        assert len(refreshes) == 2  # The merged weight, and the merged bias.
        addresses = [tensor.data_ptr() for tensor in cached(model)]
        model.load_state_dict(other_state(model))
        torch.compile(model, backend=fx_quant.backend(ALL))(torch.randn(4, 32, device=device))
    assert len(refreshes) == 4 and [tensor.data_ptr() for tensor in cached(model)] == addresses


def test_weights_that_share_a_storage():
    model, flat = (
        Module(lambda m, x: m.b(m.a(x)), a=nn.Linear(32, 32), b=nn.Linear(32, 32)),
        torch.randn(2, 32, 32),
    )
    model.a.weight.data, model.b.weight.data = flat
    compiled = torch.compile(model, backend=EagerBackend())
    assert_follows(lambda m: m.b.weight.data.neg_(), model, compiled, torch.randn(4, 32))


@pytest.mark.usefixtures("references_on_a_cpu")
def test_a_tied_head_keeps_its_tie_and_one_copy(device, refreshes):
    def forward(m, tokens):
        embedded = m.table(tokens)
        return embedded, m.head(embedded), m.head(embedded.sin())

    model = Module(forward, table=nn.Embedding(48, 32), head=nn.Linear(32, 48, False)).to(device)
    model.head.weight = model.table.weight
    backend, tokens = fx_quant.backend(ALL), torch.arange(5, device=device)
    with torch.no_grad():
        for _ in range(3):
            embedded, logits, _ = torch.compile(model, backend=backend)(tokens)
    assert model.head.weight is model.table.weight and torch.equal(embedded, model.table(tokens))
    assert [layer.name for layer in backend.report().layers] == ["head"]
    assert len(refreshes) == 1 and len(cached(model)) == 2
    assert_is_fp8(logits, model.head, embedded)


@pytest.mark.usefixtures("references_on_a_cpu")
def test_a_weight_that_another_graph_reads_in_16_bits_is_quantized_once(device, refreshes):
    model, x = siblings().to(device), torch.randn(4, 32, device=device)
    only_a = fx_quant.Config(recipe=None, rules=[fx_quant.Rule("a", "fp8_rowwise")])
    both, one = (torch.compile(model, backend=fx_quant.backend(each)) for each in (ALL, only_a))
    with torch.no_grad():
        before, _ = both(x), one(x)
        refreshes.clear()
        both(x), one(x), both(x)
        assert not refreshes
        model.b.weight.data.neg_()
        model.b.bias.data.neg_()
        one(x)
        assert torch.equal(both(x), -before)


def test_a_write_behind_torchs_back_is_followed_on_a_cpu():
    model, x = siblings(), torch.randn(4, 32)
    array, address = model.a.weight.detach().numpy(), model.b.weight.data_ptr()
    compiled = torch.compile(model, backend=EagerBackend())
    assert_follows(lambda _: array.__imul__(-1), model, compiled, x)
    assert_follows(lambda _: array.__setitem__((31, 31), 50), model, compiled, x)
    assert_follows(lambda _: ctypes.memset(address, 0, 32 * 16 * 4), model, compiled, x)


def test_refresh_takes_one_models_weights(refreshes):
    models, x = [siblings(), siblings()], torch.randn(4, 32)
    with torch.no_grad():
        for model in models:
            torch.compile(model, backend=EagerBackend())(x)
    each = len(refreshes) // 2
    fx_quant.refresh(models[0])
    assert len(refreshes) == 3 * each > 0


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: m.a(x).relu_() + torch.arange(32), True),
        (lambda m, x: nn.functional.scaled_dot_product_attention(*[m.a(x)[None, None]] * 3), True),
        (lambda m, x: nn.functional.scaled_dot_product_attention(*[m.a(x)[None]] * 3, dropout_p=0.5), False),
        (lambda m, x: x[0].add_(m.a(x)[0]), False),
        (lambda m, x: m.a(x) + torch.randn(32), False),
        (lambda m, x: nn.functional.dropout(m.a(x)), False),
    ],
)
def test_only_a_call_that_leaves_no_trace_may_be_repeated(forward, expected):
    _, backend = rewrite(Module(forward, a=nn.Linear(32, 32)), torch.randn(4, 32))
    assert can_repeat(backend.graphs[0]) == expected


def test_endless_requantizing_is_pointed_out():
    model = siblings()
    compiled = torch.compile(model, backend=EagerBackend())
    with torch.no_grad(), pytest.warns(fx_quant.FallbackWarning, match="requantized in 20 calls in a row"):
        for _ in range(21):
            compiled(torch.randn(4, 32))
            model.a.weight.data_ptr()


@pytest.mark.parametrize("how", ["torch.compile", "fx_quant.compile"])
def test_a_dead_model_frees_its_cache(device, how):
    model, x = siblings().to(device), torch.randn(4, 32, device=device)
    with torch.no_grad():
        if how == "torch.compile":
            backend = fx_quant.backend(ALL, model=model)
            torch.compile(model, backend=backend)(x)
        else:
            backend = fx_quant.compile(model, ALL)
            model(x)
    alive = [weakref.ref(tensor) for tensor in (*cached(model), *model.parameters())]
    del model
    gc.collect()
    assert len(alive) == 7 and not any(ref() is not None for ref in alive)
    assert len(backend.report().layers) == 2


def test_several_threads(device):
    models, x = [siblings().to(device) for _ in range(4)], torch.randn(4, 32, device=device)
    expected = [rewrite(copy.deepcopy(model), x)[0] for model in models[:2]]
    backend = fx_quant.backend(ALL)
    compiled = [torch.compile(model, backend=backend) for model in models[::-1]][::-1]

    def run(index):
        with torch.no_grad():
            if index % 7 == 0:
                fx_quant.refresh()
            return compiled[index % 2](x)

    with torch.no_grad():
        compiled[3](x)
    with ThreadPoolExecutor(8) as pool:
        for index, result in enumerate(pool.map(run, range(200))):
            torch.testing.assert_close(result, expected[index % 2], rtol=0.01, atol=0.002)


def test_weights_that_lie_in_one_flat_buffer_are_cached():
    model, x = mlp(), torch.randn(4, 32)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    actual, backend = rewrite(model, x)
    assert backend.ops == {"layernorm_fp8": 1, "activation_fp8": 1, "scaled_mm": 2}
    assert_is_fp8(actual, model, x)


@pytest.mark.version_dependent
def test_swapped_tensors(device):
    def swap(model):
        torch.utils.swap_tensors(model.a.weight, nn.Parameter(torch.randn_like(model.a.weight)))

    def load_by_swapping(model):
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            model.load_state_dict(other_state(model))
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)

    backend = fx_quant.backend(ALL)
    for update in (swap, load_by_swapping):
        model, x = siblings().to(device), torch.randn(4, 32, device=device)
        assert_follows(update, model, torch.compile(model, backend=backend), x)
        assert fx_quant.report(model).coverage == 1


@pytest.mark.parametrize("recipe", ["fp8_rowwise", "nf4"])
@pytest.mark.version_dependent
def test_an_update_before_an_earlier_calls_backward(device, recipe):
    model, x = (
        siblings().to(device).requires_grad_(False),
        torch.randn(4, 32, device=device, requires_grad=True),
    )
    backend = fx_quant.backend if device == "cuda" else TracingBackend
    compiled = torch.compile(model, backend=backend(everywhere(recipe)))
    (expected,) = torch.autograd.grad(compiled(x).sum(), x)
    first = compiled(x)
    model.a.weight.data.neg_()
    second = compiled(x)
    assert error(torch.autograd.grad(first.sum(), x)[0], expected) < 1e-6
    assert error(torch.autograd.grad(second.sum(), x)[0], expected) > 0.1


def test_a_weight_that_cannot_be_marked_is_not_requantized_on_every_call(device, refreshes, monkeypatch):
    """Newer versions copy instead of marking, with no error, under some of CUDA's allocators."""
    monkeypatch.setattr(torch, "_lazy_clone", torch.clone)
    model, x = siblings().to(device), torch.randn(4, 32, device=device)
    assert_follows(UPDATES["load_state_dict"], model, torch.compile(model, backend=EagerBackend()), x)
    assert len(refreshes) == 4


def test_a_weight_that_the_graph_reads_is_not_marked_where_a_capture_would_raise(monkeypatch, refreshes):
    monkeypatch.setattr(watch, "can_read_marked", lambda weight: False)
    model = Module(lambda m, x: m.head(x) + m.head.weight[0, 0], head=nn.Linear(32, 48))
    compiled = torch.compile(model, backend=EagerBackend())
    with torch.no_grad():
        for _ in range(3):
            compiled(torch.randn(4, 32))
    assert not torch._C._is_cow_tensor(model.head.weight) and len(refreshes) == 1


def test_a_sample_shows_a_dense_update_and_a_hash_any_update():
    script = Path(__file__).with_name("sample_in_the_interpreter.py")
    subprocess.run([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
