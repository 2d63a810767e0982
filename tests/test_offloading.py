"""Compressed models under accelerate's offloading."""

import copy

import accelerate
import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn

import fx_quant
from fx_quant import Config, compress
from fx_quant.model.storage import Storage
from fx_quant.runtime.backend import Backend
from tests.support import SAME_BUT_FOR_ROUNDING, Module, compressed, error, rewrite, rewritten, tiny_lm
from tests.test_other_tools import saved_and_loaded
from tests.test_warm_calls import Counting, assert_stays_warm

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32, bias=False)

    def forward(self, x):
        return self.down(self.up(self.norm(x)).sin())


def stored(model):
    return [tensor for each in model.modules() if isinstance(each, Storage) for tensor in each.buffers()]


def assert_all_ran_quantized(model, backend):
    assert {f"{name}.weight" for name in rewritten(backend.report())} == compressed(model).keys()


def dispatch(model, device, folder):
    main = 0 if device.type == "cuda" else "cpu"
    places = {"norm": main, "up": "cpu" if device.type == "cuda" else "disk", "down": "disk"}
    accelerate.dispatch_model(model, places, offload_dir=folder)


WAYS = {
    "cpu_offload": lambda model, device, _: accelerate.cpu_offload(model, device),
    "offload_buffers": lambda model, device, _: accelerate.cpu_offload(model, device, offload_buffers=True),
    "disk_offload": lambda model, device, folder: accelerate.disk_offload(model, folder, device),
    "dispatch_model": dispatch,
    "with_hook": lambda model, device, _: accelerate.cpu_offload_with_hook(model, device),
}


@pytest.mark.parametrize(
    ("way", "config"),
    [
        *((way, Config()) for way in WAYS),
        ("disk_offload", Config(recipe="nf4")),
        ("cpu_offload", Config(means={"up.weight": X[0]})),
    ],
)
@torch.no_grad()
def test_it_is_right_eagerly_and_quantized_when_compiled(way, config, device, tmp_path):
    model, x, backend = compress(Net(), config), X.to(device), Counting(None)
    resident = copy.deepcopy(model).to(device)
    eager, quantized = resident(x), rewrite(resident, x, config=None)[0]
    WAYS[way](model, torch.device(device), tmp_path)
    assert torch.equal(model(x), eager) and model.state_dict().keys() == resident.state_dict().keys()
    compiled = torch.compile(model, backend=backend)

    def call():
        assert error(compiled(x), quantized) < SAME_BUT_FOR_ROUNDING

    call()
    runs = backend.runs
    call()
    assert backend.runs == runs
    assert_all_ran_quantized(model, backend)
    assert all(tensor.is_meta for tensor in stored(model)) or way == "with_hook"
    assert torch.equal(model.up.weight.to(device), resident.up.weight)
    remove_hook_from_module(model, recurse=True)
    assert torch.equal(model.to(device)(x), eager)
    call()


@pytest.mark.slow
def test_warm_calls_leave_nothing_behind():
    backend = Counting(None)
    compiled = torch.compile(accelerate.cpu_offload(compress(Net()), "cpu"), backend=backend)
    assert_stays_warm(lambda: compiled(X), backend)


@pytest.mark.parametrize("is_compiled_first", [False, True])
@torch.no_grad()
def test_it_is_compiled_in_place(is_compiled_first, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(Backend, "compile_graph", lambda self, gm, inputs, patches: gm.forward)
    model = compress(Net())
    expected = rewrite(model, X, config=None)[0]
    steps = [lambda: accelerate.cpu_offload(model, torch.device(device)), lambda: fx_quant.compile(model)]
    for step in reversed(steps) if is_compiled_first else steps:
        step()
    assert all(error(model(X), expected) < 2 * SAME_BUT_FOR_ROUNDING for _ in range(2))
    assert rewritten(fx_quant.report(model)) == ["up", "down"]


@pytest.mark.slow
@torch.no_grad()
def test_a_language_model_that_is_partly_on_disk(tmp_path):
    model, tokens, backend = compress(tiny_lm()), torch.arange(12)[None], Counting(None)
    eager, quantized = model(tokens).logits, rewrite(model, tokens, config=None)[0].logits
    resident = ["lm_head", "model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.1"]
    places = dict.fromkeys(resident, "cpu") | {"model.layers.0": "disk"}
    accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    assert torch.equal(model(tokens).logits, eager)
    assert error(torch.compile(model, backend=backend)(tokens).logits, quantized) < SAME_BUT_FOR_ROUNDING
    assert_all_ran_quantized(model, backend)


@torch.no_grad()
@pytest.mark.version_dependent
def test_more_shapes_of_layer_than_the_recompile_limit():
    model = compress(nn.Sequential(*(nn.Linear(32 + 16 * i, 48 + 16 * i) for i in range(4))))
    with torch._dynamo.config.patch(recompile_limit=3):
        assert_all_ran_quantized(model, rewrite(accelerate.cpu_offload(model, "cpu"), X, config=None)[1])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_offloaded_alone_and_takes_further_hooks(duplicate):
    model = compress(Net())
    twin = accelerate.cpu_offload(duplicate(model), "cpu")
    add_hook_to_module(twin.down, ModelHook(), append=True)
    assert torch.equal(rewrite(twin, X, config=None)[0], rewrite(model, X, config=None)[0])
    assert not any("forward" in vars(module) for module in model.modules())


def test_tied_layers():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    expected = rewrite(compress(model), X, config=None)[0]
    assert torch.equal(rewrite(accelerate.cpu_offload(model, "cpu"), X, config=None)[0], expected)
    remove_hook_from_module(model, recurse=True)
    assert torch.equal(rewrite(model, X, config=None)[0], expected)


def test_hooks_that_have_no_map_of_weights():
    model = compress(Net())
    expected = model(X)
    accelerate.hooks.attach_align_device_hook(model, "cpu", offload=True)
    assert torch.equal(model(X), expected) and all(tensor.is_meta for tensor in stored(model))
    assert isinstance(model.up._hf_hook, AlignDevicesHook)  # Other libraries look for it.


def test_a_backward_pass_after_the_weights_are_offloaded_again():
    model, x = compress(Net()), X.clone().requires_grad_()
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    accelerate.cpu_offload(model, "cpu")
    assert torch.equal(torch.autograd.grad(model(x).square().sum(), x)[0], expected)
    output = rewrite(model, x, config=None, grad=True)[0]
    assert 0 < error(torch.autograd.grad(output.square().sum(), x)[0], expected) < 0.15


def test_a_weight_that_is_used_without_a_call_of_its_layer():
    model = compress(Module(lambda m, x: F.linear(x, m.fc.weight), fc=nn.Linear(32, 16, bias=False)))
    eager, quantized, preloaded = model(X), rewrite(model, X, config=None)[0], copy.deepcopy(model)
    accelerate.cpu_offload(model, "cpu")
    assert torch.equal(model(X), eager)
    with pytest.raises(RuntimeError, match="meta"):
        rewrite(model, X, config=None)
    accelerate.cpu_offload(preloaded, "cpu", offload_buffers=True, preload_module_classes=["Module"])
    assert torch.equal(rewrite(preloaded, X, config=None)[0], quantized)
    with pytest.raises(RuntimeError, match="meta device"):
        F.linear(X, preloaded.fc.weight)
