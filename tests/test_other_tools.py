"""`fx_quant.compile` stays quantized under other tools, or says that it has not."""

import copy
import inspect
import io
import pickle
import types

import accelerate
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn

import fx_quant
from fx_quant import Config, FallbackError, FallbackWarning
from fx_quant.runtime.backend import Backend
from tests.support import ALL, assert_is_fp8, reasons, rewritten, tiny_lm


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x, scale=1):
        return self.down(self.up(x).relu()) * scale

    def encode(self, x):
        return self.forward(x)


@pytest.fixture(autouse=True)
def without_inductor(monkeypatch):
    monkeypatch.setattr(Backend, "compile_graph", lambda self, gm, inputs, patches: gm.forward)
    with torch.no_grad():
        yield


X = torch.randn(4, 32, generator=torch.Generator().manual_seed(1))


def assert_runs_quantized(model, call=None):
    for each in [model, model.forward, model.encode] if call is None else [call]:
        assert_is_fp8(each(X), Net.forward, model, X)
    assert rewritten(fx_quant.report(model)) == ["up", "down"]


@pytest.mark.parametrize("hook_first", [False, True])
def test_an_offloading_hook_that_is_removed_and_added_again(hook_first):
    model = Net()
    if hook_first:
        accelerate.cpu_offload_with_hook(model, "cpu")
    fx_quant.compile(model, ALL, fullgraph=True)
    for _ in range(3):
        assert_runs_quantized(model)
        remove_hook_from_module(model)
        assert_runs_quantized(model)
        accelerate.cpu_offload_with_hook(model, "cpu")
        add_hook_to_module(model, ModelHook(), append=True)


def test_a_wrapper_from_before_the_compile_still_runs():
    model, plain = Net(), Net.forward
    model.forward = lambda x: plain(model, x, 2) / 2
    fx_quant.compile(model, ALL)
    assert_runs_quantized(model)


def test_accelerates_mixed_precision_is_wrapped_and_unwrapped():
    model = Net()
    fx_quant.compile(model, ALL)
    model._original_forward = model.forward
    model.forward = types.MethodType(torch.autocast("cpu", enabled=False)(model.forward.__func__), model)
    assert_runs_quantized(model)
    assert_runs_quantized(accelerate.utils.extract_model_from_parallel(model, keep_fp32_wrapper=False))


def test_a_forward_that_bypasses_the_compiled_one_is_announced_and_compiled():
    model = Net()
    backend = fx_quant.compile(model, ALL)
    model(X)
    model.forward = lambda x: Net.forward(model, x)
    with pytest.warns(FallbackWarning, match="forward was replaced"):
        model(X)
    assert backend.report().coverage == fx_quant.report(model).coverage == 0
    assert_runs_quantized(model)


@pytest.mark.parametrize("outer", ["torch.compile", "Module.compile", "a function"])
@pytest.mark.version_dependent
def test_an_outer_compile(outer):
    model = Net()
    fx_quant.compile(model, ALL)
    if outer == "Module.compile":
        model.compile(backend="eager")
    compiled = {"torch.compile": model, "a function": lambda x: model(x + 1 - 1)}.get(outer)
    assert_runs_quantized(model, torch.compile(compiled, backend="eager") if compiled else model)


def test_an_outer_full_graph_is_refused_with_the_reason():
    model = Net()
    fx_quant.compile(model, ALL)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="has compiled this model already"):
        torch.compile(lambda x: model(x + 1), backend="eager", fullgraph=True)(X)


def test_an_outer_backend_of_ours_is_followed():
    model, outer = Net(), fx_quant.backend(Config(recipe="nf4", select="all"))
    fx_quant.compile(model, ALL)
    torch.compile(model, backend=outer, fullgraph=True)(X)
    assert {str(layer.recipe) for layer in fx_quant.report(model).layers} == {"nf4"}


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def shallow_copy(model):
    twin = copy.copy(model)
    twin._modules = dict(twin._modules)
    return twin


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("duplicate", [saved_and_loaded, copy.deepcopy, shallow_copy])
def test_a_copy_runs_its_own_layers(duplicate, is_hooked):
    model = Net()
    fx_quant.compile(model, ALL)
    if is_hooked:
        add_hook_to_module(model, ModelHook())
        remove_hook_from_module(model)
    model(X)
    twin = duplicate(model)
    twin.up, twin.down = nn.Linear(32, 64), nn.Linear(64, 32)
    assert_runs_quantized(twin)
    assert_runs_quantized(model)
    assert isinstance(twin, Net) and list(inspect.signature(twin.forward).parameters) == ["x", "scale"]


def test_a_pickle_keeps_the_config_and_compressed_weights():
    model = fx_quant.compress(nn.Linear(32, 8), Config(recipe="nf4"))
    fx_quant.compile(model)
    twin = saved_and_loaded(model)
    assert torch.equal(twin(X), model(X)) and str(fx_quant.report(twin).layers[0].recipe) == "nf4"


@pytest.mark.parametrize("backend", ["fx_quant", fx_quant.backend(ALL)])
@pytest.mark.version_dependent
def test_a_pickle_of_torch_compiles_wrapper(backend):
    compiled = torch.compile(Net(), backend=backend)
    compiled(X)
    twin = pickle.loads(pickle.dumps(compiled))
    assert_runs_quantized(twin._orig_mod, twin)


def test_a_method_that_never_reaches_the_backend():
    model, backend = Net(), fx_quant.backend(ALL)
    torch.compile(model, backend=backend).encode(X)
    assert all("fx_quant.compile(model)" in str(each) for each in (backend.report(), fx_quant.report(model)))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.version_dependent
def test_a_call_past_the_recompile_limit(strict):
    model = Net()
    backend = fx_quant.compile(model, Config(select="all", strict=strict))
    model(X)
    with torch._dynamo.config.patch(recompile_limit=1):
        with (
            pytest.raises(FallbackError, match="ran eagerly")
            if strict
            else pytest.warns(FallbackWarning, match="ran eagerly")
        ):
            model(X[0])
        assert set(reasons(backend.report()).values()) == {"its last call ran eagerly"}
        assert fx_quant.report(model).coverage == 0
        assert_runs_quantized(model, model)


def test_a_new_instance_of_a_compiled_models_class_is_plain():
    model = tiny_lm()
    fx_quant.compile(model, ALL)
    fresh, tokens = type(model)(model.config).eval(), torch.randint(96, (1, 4))
    assert len(fresh(tokens, output_hidden_states=True).hidden_states) == 3
    assert fx_quant.report(fresh).coverage == 0


def test_a_hooks_own_graph_is_not_taken_for_the_model():
    def move(x):
        return x + 0

    def hook(module, args):
        return (torch.compiler.disable(move_later, recursive=False)(*args),)

    def move_later(x):
        return move(x)

    model = Net()
    model.register_forward_pre_hook(hook)
    assert_runs_quantized(model, torch.compile(model, backend=fx_quant.backend(ALL)))


@pytest.mark.version_dependent
def test_a_graph_break_that_leaves_the_layers_outside():
    class Partly(Net):
        def forward(self, x, scale=1):
            layers = torch.compiler.disable(Net.forward) if self.training else Net.forward
            return layers(self, x + 1 - 1) * scale

    model = Partly().eval()
    backend = fx_quant.compile(model, ALL)
    assert_runs_quantized(model, model)
    with pytest.warns(FallbackWarning, match="graph break left its layers outside"):
        model.train()(X)
    assert backend.report().coverage == fx_quant.report(model).coverage == 0
    assert_runs_quantized(model.eval(), model)
