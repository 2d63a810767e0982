import copy
import gc
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fx_quant
from fx_quant import Config, FallbackError, FallbackWarning, Rule, compress, recipes
from fx_quant.recipes import PRESETS
from fx_quant.runtime.cache import entries as weight_cache
from fx_quant.testing import generated_code
from tests.support import (
    ALL,
    EagerBackend,
    Module,
    bytes_held,
    compressed,
    error,
    everywhere,
    mlp,
    one_linear,
    reasons,
    rewrite,
    rewritten,
    tiny_lm,
)

TOKENS = torch.arange(24).view(2, 12)


def siblings(width=64, outputs=(64, 32, 32)):
    layers = nn.ModuleList(nn.Linear(width, count) for count in outputs)
    return Module(lambda m, x: torch.cat([layer(x).sin() for layer in m.layers], -1), layers=layers)


def pair(model, config=ALL):
    """The model, and a compressed copy."""
    return model, compress(copy.deepcopy(model), config)


def cached_for(model):
    return [
        tensor for entry in weight_cache.entries_of(model) if any(entry.slots) for tensor in entry.tensors
    ]


@pytest.mark.parametrize(
    ("preset", "share"),
    [
        ("fp8_rowwise", 0.52),
        ("fp8_tensorwise", 0.52),
        ("fp8_blockwise", 0.52),
        ("mxfp8", 0.52),
        ("nf4", 0.29),
    ],
)
def test_memory_drops_and_stays_down_when_compiled(preset, share):
    model = siblings(512, (512, 128, 128)).bfloat16()
    before = bytes_held(model)
    compress(model, everywhere(preset))
    assert bytes_held(model) <= share * before
    _, backend = rewrite(model, torch.randn(4, 512).bfloat16(), config=None)
    assert backend.ops["scaled_mm"] == 1 and "dequantize" not in backend.ops
    assert bytes_held(model, *cached_for(model)) <= share * before


def test_each_original_is_freed_before_the_next_is_read(monkeypatch):
    model, alive = siblings(), []
    originals = [weakref.ref(layer.weight) for layer in model.layers]
    encode = fx_quant.numerics.quantization.encode

    def counting(*args):
        alive.append(sum(original() is not None for original in originals))
        return encode(*args)

    monkeypatch.setattr(fx_quant.numerics.quantization, "encode", counting)
    compress(model)
    assert alive == [3, 2, 1] and not any(original() is not None for original in originals)


@pytest.mark.parametrize("preset", PRESETS)
def test_compiled_it_gives_what_the_backend_alone_gives(preset):
    config, x = everywhere(preset), torch.randn(5, 64)
    model, small = pair(Module(lambda m, x: m.mlp(m.qkv(x)), qkv=siblings(), mlp=mlp(128)), config)
    expected, _ = rewrite(model, x, config=config)
    actual, backend = rewrite(small, x, config=None)
    assert torch.equal(actual, expected) and backend.ops["scaled_mm"] == 3
    assert {layer.recipe for layer in backend.report().layers} == {config.recipe}
    assert [layer.shape for layer in backend.report().layers][:2] == [(64, 64), (32, 64)]


@pytest.mark.parametrize("preset", ["fp8_rowwise", "nf4"])
def test_kernels_read_the_storage_directly(kernels, preset):
    config, x = everywhere(preset), torch.randn(5, 64)
    model, small = pair(siblings(), config)
    assert torch.equal(kernels(small, x, config=config)(x), kernels(model, x, config=config)(x))
    kinds = [launch.kind for launch in generated_code(small, x, config=config).launches]
    assert kinds.count("scaled_mm") == 1 and "dequantize" not in kinds


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_language_model_runs_eagerly_and_compiled_with_its_tie_and_its_head(family):
    model, small = pair(tiny_lm(family, num_hidden_layers=1), Config())
    assert small.lm_head.weight is small.get_input_embeddings().weight
    with torch.no_grad():
        assert 0 < error(small(TOKENS).logits, model(TOKENS).logits) < 0.05
    actual, backend = rewrite(small, TOKENS, config=None, fullgraph=True)
    assert torch.equal(actual.logits, rewrite(model, TOKENS, config=Config())[0].logits)
    assert reasons(backend.report()) == {"lm_head": "it is not compressed"}
    assert rewritten(fx_quant.report(small)) == [name.removesuffix(".weight") for name in compressed(small)]
    assert small.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_eagerly_it_is_a_linear_of_the_dequantized_weight(mode):
    model, x = one_linear(64, 24), torch.randn(3, 64)
    expected = F.linear(
        x, fx_quant.quantize(model.fc.weight, recipes.nf4().forward.right).dequantize(), model.fc.bias
    )
    with mode():
        compress(model, Config(recipe="nf4"))
        assert torch.equal(model(x), expected)
        assert model.fc.weight.to("cpu", torch.float64).T[1:].shape == (63, 24)
    assert isinstance(model.fc, nn.Linear) and "Linear(\n    in_features=64" in repr(model)


@pytest.mark.parametrize("preset", ["fp8_rowwise", "fp8_tensorwise"])
def test_attention_layers_and_slices_of_their_weights(preset):
    layer = nn.TransformerDecoderLayer(32, 2, 64, dropout=0.0, batch_first=True).eval()
    model, small = pair(Module(lambda m, x, memory: m.layer(x, memory), layer=layer), everywhere(preset))
    inputs = torch.randn(2, 5, 32), torch.randn(2, 7, 32)
    with torch.no_grad():
        exact = model(*inputs)
        assert 0 < error(small(*inputs), exact) < 0.05
    actual, backend = rewrite(small, *inputs, config=None)
    assert backend.ops["scaled_mm"] == 7 and not reasons(backend.report())
    assert all(cached.dim() == 1 for cached in cached_for(small))  # Slices of the bias.
    assert error(actual, exact) < 0.05


def test_a_weight_that_is_changed_before_its_product_is_cached_with_a_warning():
    model = compress(Module(lambda m, x: F.linear(x, m.fc.weight * 2), fc=nn.Linear(32, 16)))
    x = torch.randn(4, 32)
    with pytest.warns(FallbackWarning, match="second copy"):
        assert error(rewrite(model, x, config=None)[0], model(x)) < 0.05


def test_a_cast_keeps_the_stored_tensors_and_a_move_takes_them_along(device):
    model, x = compress(siblings()), torch.randn(4, 64)
    rewrite(model, x)
    stored = copy.deepcopy(model.layers[1].weight_storage)
    for change in (lambda m: m.to(device, torch.bfloat16), lambda m: m.type(torch.float16), nn.Module.float):
        layer = change(model).layers[1]
        assert (layer.weight.dtype, layer.weight.device) == (layer.bias.dtype, layer.bias.device)
        assert torch.equal(layer.weight_storage.scale.cpu(), stored.scale)
        assert torch.equal(layer.weight_storage.data.cpu().float(), stored.data.float())
        moved = x.to(layer.bias)
        assert error(rewrite(model, moved)[0], model(moved)) < 0.05
    assert model.to("meta").layers[0].weight.is_meta


def test_tied_linears_share_one_storage_through_moves_and_copies(tmp_path):
    model = siblings(outputs=(32, 32))
    model.layers[1].weight = model.layers[0].weight
    torch.save(compress(model).half().layers, tmp_path / "layers")
    for layers in (
        model.layers,
        copy.deepcopy(model).layers,
        torch.load(tmp_path / "layers", weights_only=False),
    ):
        assert layers[0].weight_storage is layers[1].weight_storage
        assert torch.equal(layers[1].weight, model.layers[0].weight)
    assert rewrite(model, torch.randn(4, 64).half())[1].ops["scaled_mm"] == 2 and not cached_for(model)


def test_a_head_that_is_tied_to_the_embedding_is_never_compressed():
    model = compress(tiny_lm(), ALL)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with pytest.warns(FallbackWarning, match="lm_head.weight is not compressed, because .* tied"):
        compress(model, Config(rules=[Rule("lm_head", "fp8_rowwise")]))


@pytest.mark.usefixtures("references_on_a_cpu")
def test_rules_choose_layers_and_a_compile_with_no_config_follows_them():
    config = Config(rules=[Rule("layers.0", None), Rule("layers.1", "nf4")])
    model, small = pair(siblings(), config)
    assert compressed(small) == {"layers.1.weight": "nf4", "layers.2.weight": "fp8_rowwise"}
    assert fx_quant.report(small).layers[1].notes == ("compressed as nf4",)
    x = torch.randn(4, 64)
    with torch.no_grad():
        actual = torch.compile(small, backend=fx_quant.backend(), dynamic=True)(x)
    assert error(actual, rewrite(model, x, config=config)[0]) < 1e-6


@pytest.mark.parametrize("way", ["as it is", "copied", "loaded"])
def test_a_linear_that_is_added_later_is_announced_and_one_left_alone_is_not(way, tmp_path):
    model, x = compress(siblings(), Config(rules=[Rule("layers.0", None)])), torch.randn(4, 64)
    if way == "loaded":
        fx_quant.save(model, tmp_path)
        model = fx_quant.load(siblings(), tmp_path)
    model = copy.deepcopy(model) if way == "copied" else model
    assert reasons(rewrite(model, x, config=None)[1].report()) == {"layers.0": "it is not compressed"}
    model.layers.append(nn.Linear(64, 16))
    with pytest.warns(FallbackWarning, match="added after the model was compressed"):
        assert "added after" in reasons(rewrite(model, x, config=None)[1].report())["layers.3"]
    assert not reasons(rewrite(model, x)[1].report())
    compress(model, Config(rules=[Rule("layers.0", None)]))
    assert list(reasons(rewrite(model, x, config=None)[1].report())) == ["layers.0"]


def test_a_linear_beside_a_compressed_part_is_not_announced():
    model = nn.Sequential(compress(siblings()), nn.Linear(128, 8))
    assert list(reasons(rewrite(model, torch.randn(4, 64), config=None)[1].report())) == ["1"]


def test_a_config_that_disagrees_with_the_storage_is_announced():
    model, x = compress(one_linear(64, 32), Config(recipe="nf4")), torch.randn(4, 64)
    with pytest.warns(FallbackWarning, match="compressed as nf4 run as that, and not as fp8_rowwise"):
        assert torch.equal(rewrite(model, x)[0], rewrite(model, x, config=None)[0])
    with pytest.raises(FallbackError, match="compressed as nf4"):
        rewrite(model, x, config=Config(strict=True))
    _, backend = rewrite(compress(one_linear(64, 32)), x, config=everywhere("fp8_weight_only"))
    assert backend.ops == {"scaled_mm": 1}


def test_speed_counts_only_if_the_config_plans_for_it():
    def model():
        return nn.Sequential(nn.Linear(24, 16), nn.Linear(2048, 2048))

    assert len(compressed(compress(model()))) == 2
    assert list(compressed(compress(model(), Config(target="sm90")))) == ["1.weight"]


@pytest.mark.parametrize(
    ("config", "complaint", "message"),
    [
        (Config(rules=[Rule("layer.0", None)], strict=True), FallbackError, "matches no layer"),
        (Config(recipe=None, strict=True), FallbackError, "nothing was compressed.* 3 because no rule"),
        (Config(means={"layers.2.weight": torch.ones(3)}), ValueError, "has 3 values, not 64"),
        ("nf4", TypeError, "must be a Config"),
    ],
)
def test_a_refusal_comes_before_any_weight_is_touched(config, complaint, message):
    model = siblings()
    with pytest.raises(complaint, match=message):
        compress(model, config)
    assert not compressed(model)


def test_a_meta_model_and_a_second_recipe_are_refused():
    with pytest.raises(ValueError, match=r"meta device; fx_quant\.load"):
        compress(siblings().to("meta"))
    with pytest.raises(ValueError, match="already compressed, as fp8_rowwise"):
        compress(compress(compress(siblings())), Config(recipe="nf4"))
    with pytest.raises(ValueError, match="already compressed, without this mean"):
        compress(compress(siblings()), Config(means={"layers.0.weight": torch.ones(64)}))


def test_a_state_dict_of_another_format_is_refused():
    model, other = (compress(siblings(), everywhere(preset)) for preset in ("nf4", "fp4"))
    before = model.layers[0].weight.clone()
    with pytest.raises(ValueError, match=r"layers\.0\.weight is compressed as nf4 here"):
        model.load_state_dict(other.state_dict())
    assert torch.equal(model.layers[0].weight, before)


@pytest.mark.parametrize("prepare", [compress, lambda model: model])
def test_siblings_merge_under_autocast(prepare, device):
    model, x = siblings().to(device), torch.randn(4, 64, device=device)
    exact = model(x)
    with torch.autocast(device, torch.bfloat16):
        actual, backend = rewrite(prepare(model), x)
    assert backend.ops["scaled_mm"] == 1 and error(actual, exact) < 0.05


@pytest.mark.parametrize(
    "write",
    [
        lambda fc: fc.weight.add_(1),
        lambda fc: fc.weight.requires_grad_(),
        lambda fc: setattr(fc.weight, "requires_grad", True),
        lambda fc: fc.weight.data.T[0].zero_(),
        lambda fc: fc.weight.chunk(2)[1].zero_(),
        lambda fc: torch.zeros(16, 32, out=fc.weight),
        lambda fc: setattr(fc.weight, "data", torch.zeros(16, 32)),
        lambda fc: setattr(fc, "weight", nn.Parameter(torch.zeros(16, 32))),
        lambda fc: rewrite(Module(lambda m, x: x @ m.fc.weight.mul_(2).T, fc=fc), torch.ones(2, 32)),
    ],
)
@pytest.mark.version_dependent
def test_a_write_is_refused_and_not_lost(write):
    with pytest.raises(RuntimeError, match="compressed weight cannot be changed"):
        write(compress(nn.Linear(32, 16)))


@pytest.mark.parametrize(
    ("assign", "mode"), [(False, torch.inference_mode), (True, torch.inference_mode), (True, torch.no_grad)]
)
def test_joined_siblings_follow_a_state_dict_and_are_freed_with_their_model(assign, mode):
    model, other, x = compress(siblings()), compress(siblings()), torch.randn(4, 64)
    fast = torch.compile(model, backend=EagerBackend())
    with mode():
        fast(x)
        assert len({layer.weight_storage.data.untyped_storage()._cdata for layer in model.layers}) == 1
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        assert torch.equal(fast(x), rewrite(other, x)[0])
    buffers = [weakref.ref(tensor) for tensor in cached_for(model)]
    del model, fast
    gc.collect()
    assert buffers and not any(buffer() is not None for buffer in buffers)


def test_blocks_share_one_compiled_graph():
    backend, x = EagerBackend(None), torch.randn(4, 64)
    for model, small in (pair(siblings()) for _ in range(3)):
        with torch.no_grad():
            actual = torch.compile(small, backend=backend)(x)
        assert torch.equal(actual, rewrite(model, x)[0])
    assert len(backend.graphs) == 1


@pytest.mark.version_dependent
def test_siblings_are_joined_inside_a_checkpointed_region():
    model = compress(Module(lambda m, x: checkpoint(m.qkv, x, use_reentrant=False), qkv=siblings()))
    before, x = bytes_held(model), torch.randn(4, 64)
    actual, backend = rewrite(model, x)
    assert backend.ops["scaled_mm"] == 1 and torch.equal(actual, rewrite(model.qkv, x)[0])
    assert bytes_held(model, *cached_for(model)) < 1.1 * before


@pytest.mark.parametrize(("family", "preset"), [("llama", "nf4"), ("gpt2", "fp8_rowwise")])
@pytest.mark.version_dependent
def test_it_takes_a_lora(family, preset, device):
    lora = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2"
    )
    base = compress(tiny_lm(family, num_hidden_layers=1), Config(recipe=preset))
    model = peft.get_peft_model(base, lora).to(device).eval()
    adapters, tokens = [each for each in model.parameters() if each.requires_grad], TOKENS.to(device)

    def gradients(model):
        return torch.cat(
            [each.flatten() for each in torch.autograd.grad(model(tokens).logits.square().sum(), adapters)]
        )

    backend = fx_quant.backend() if device == "cuda" else EagerBackend(None)
    assert error(gradients(torch.compile(model, backend=backend)), gradients(model)) < (
        1e-2 if preset == "nf4" else 0.15
    )
    assert len(rewritten(backend.report())) == len(compressed(model)) > 0
    assert bytes_held(model, *cached_for(model)) == bytes_held(model)
    with pytest.raises(RuntimeError, match="merging a LoRA"):
        model.merge_adapter()
    assert compressed(model.unload())


@pytest.mark.parametrize(
    ("family", "preset", "options"),
    [("llama", "int8", {}), ("gpt2", "fp8_rowwise", {"safe_merge": True}), ("llama", "fp8_blockwise", {})],
)
@pytest.mark.version_dependent
def test_a_final_merge_is_rounded_again(family, preset, options):
    lora = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2"
    )
    base = compress(tiny_lm(family, num_hidden_layers=1), Config(recipe=preset))
    compiled = torch.no_grad()(torch.compile(base, backend=EagerBackend(None)))
    before, names = compiled(TOKENS).logits, compressed(base)
    model = peft.get_peft_model(base, lora).eval()
    expected, merged = model(TOKENS).logits, model.merge_and_unload(**options)
    assert set(compressed(merged)) == set(names)
    assert error(merged(TOKENS).logits, expected) < 0.1 * error(before, expected)
    assert error(compiled(TOKENS).logits, expected) < 0.2 * error(before, expected)


def test_a_merge_that_rounding_would_undo_is_announced():
    lora = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, lora_alpha=0.01)
    model = peft.get_peft_model(compress(tiny_lm(num_hidden_layers=1), Config(recipe="nf4")), lora)
    with pytest.warns(fx_quant.FallbackWarning, match="more than half the adapter's change"):
        model.merge_and_unload()


@pytest.mark.parametrize("preset", ["fp8_rowwise", "nf4"])
def test_the_backward_kernels_work_from_the_storage(preset):
    model, x = compress(mlp(), Config(recipe=preset)), torch.randn(8, 32, requires_grad=True)
    code = generated_code(model, x, config=everywhere(preset), grad=True)
    outputs = code.run(), rewrite(model, x, config=None, grad=True)[0]
    assert error(*(torch.autograd.grad(output.square().sum(), x)[0] for output in outputs)) < 0.01
    assert not cached_for(model)


def test_eager_autograd_keeps_no_dequantized_weight():
    model, saved = compress(one_linear(64, 48)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(torch.randn(4, 64, requires_grad=True)).sum().backward()
    assert [type(tensor).__name__ for tensor in saved if tensor.numel() == 64 * 48] == ["ReadOnly"]


@pytest.mark.gpu
@pytest.mark.parametrize(("preset", "share"), [("fp8_rowwise", 0.52), ("nf4", 0.29)])
def test_allocated_memory_agrees_after_compiled_calls_and_replays(preset, share):
    model, x = siblings(2048, (2048, 1024, 1024)).bfloat16(), torch.randn(4, 2048).bfloat16().cuda()
    before, start = bytes_held(model), torch.cuda.memory_allocated()
    compress(model.cuda(), Config(recipe=preset))
    with torch.no_grad():
        expected = torch.compile(model, backend=fx_quant.backend())(x)
        assert torch.cuda.memory_allocated() - start <= share * before
        replayed = torch.compile(model, backend=fx_quant.backend(), mode="reduce-overhead")
        assert all(torch.equal(replayed(x), expected) for _ in range(4))
