"""Experts in the weight cache, compressed, saved, generating and measured."""

import copy
import logging

import pytest
import torch

import fx_quant
from fx_quant import Config, FallbackWarning, Rule
from tests.experts.support import Experts, fake_quantized_experts, rewritten_weights, stacks_of, tiny_moe
from tests.support import ALL, EagerBackend, Module, bytes_held, compressed, error, everywhere, rewrite

TOKENS = torch.randint(2, 96, (2, 9), generator=torch.Generator().manual_seed(0))


def experts_of(family, spelling="grouped_mm"):
    model = tiny_moe(family, spelling)
    layer = model.model.layers[0]
    if family == "llama4_text":
        return layer.feed_forward.experts, (torch.randn(12, 32),)
    return layer.mlp.experts, (torch.randn(7, 32), torch.randint(4, (7, 2)), torch.rand(7, 2))


@pytest.mark.parametrize(
    ("family", "spelling", "recipe"),
    [
        ("qwen3_moe", "grouped_mm", "fp8_rowwise"),
        ("qwen3_moe", "batched_mm", "nf4"),
        ("gpt_oss", "grouped_mm", "fp8_blockwise"),
        ("gpt_oss", "batched_mm", "fp8_weight_only"),
        ("llama4_text", None, "fp8_rowwise"),
    ],
)
@pytest.mark.filterwarnings("ignore:fx_quant.*tile")
def test_compressed_experts_are_read_where_they_lie(family, spelling, recipe):
    experts, inputs = experts_of(family, spelling)
    cached, _ = rewrite(experts, *inputs, config=everywhere(recipe))
    names = stacks_of(experts)
    assert compressed(fx_quant.compress(experts, everywhere(recipe))) == dict.fromkeys(names, recipe)
    result, backend = rewrite(experts, *inputs, config=None)
    assert torch.equal(result, cached)
    assert backend.ops["grouped_mm"] == 2 and not backend.ops["dequantize"]
    assert not any(layer.notes and "copy" in layer.notes[-1] for layer in backend.report().layers)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("spelling", ["eager", "grouped_mm", "batched_mm"])
def test_compressed_experts_run_eagerly(family, spelling):
    experts, inputs = experts_of(family, spelling)
    twin, recipe = copy.deepcopy(experts), fx_quant.recipes.fp8_weight_only(tile_size=16)
    fx_quant.compress(experts, everywhere(recipe))
    with torch.no_grad():
        for name in stacks_of(twin):
            assert 0.01 < error(getattr(experts, name), getattr(twin, name)) < 0.04
            getattr(twin, name).copy_(getattr(experts, name))
        assert error(experts(*inputs), twin(*inputs)) < 1e-6


def test_a_stack_whose_axes_are_unknown_is_not_compressed():
    model = Module(None, experts=Experts(), fc=torch.nn.Linear(8, 8))
    with pytest.warns(FallbackWarning, match="is_transposed"):
        fx_quant.compress(model, Config(rules=[Rule("experts", "nf4")]))
    model.experts.is_transposed = False
    assert compressed(fx_quant.compress(model)).keys() == {"experts.up", "experts.down", "fc.weight"}


def test_a_compressed_model_takes_half_its_bytes():
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 16, "head_dim": 64}
    layer = tiny_moe("qwen3_moe", **sizes).bfloat16().model.layers[0]
    before = bytes_held(layer)
    assert bytes_held(fx_quant.compress(layer)) <= 0.53 * before


def test_a_changed_expert_is_quantized_again():
    experts, inputs = experts_of("mixtral")
    compiled = torch.compile(experts, backend=EagerBackend())
    with torch.no_grad():
        before = compiled(*inputs)
        experts.down_proj.mul_(2)
        assert torch.equal(compiled(*inputs), 2 * before)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.filterwarnings("ignore:fx_quant.*tile")
def test_checkpoints_come_back_bit_for_bit(family, tmp_path):
    means = {"model.layers.0.mlp.experts.gate_up_proj": torch.randn(32)}
    model = fx_quant.compress(tiny_moe(family), Config(recipe="fp8_blockwise", means=means))
    fx_quant.save(model, tmp_path)
    with torch.device("meta"):
        blank = tiny_moe(family)
    torch.testing.assert_close(
        fx_quant.load(blank, tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0
    )
    assert compressed(blank) == compressed(model) and torch.equal(blank(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    ("is_compressed", "device"),
    [(False, "cpu"), (True, "cpu"), pytest.param(True, "cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.usefixtures("references_on_a_cpu")
@pytest.mark.slow
def test_generate_takes_the_fast_path(is_compressed, device, caplog):
    model = tiny_moe("qwen3_moe").to(device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda batch, ids: [len(ids) + 2]  # The same text for every run.
    with fake_quantized_experts(model):
        fake = torch.stack(model.generate(TOKENS.to(device), **options).logits)
    names = stacks_of(model)
    fx_quant.compile(fx_quant.compress(model, ALL) if is_compressed else model, ALL)
    with caplog.at_level(logging.INFO, "fx_quant"):
        result = torch.stack(model.generate(TOKENS.to(device), **options).logits)
    assert "own loop" not in caplog.text and names <= rewritten_weights(fx_quant.report(model))
    assert ((result - fake).norm(dim=-1) / fake.norm(dim=-1)).median() < (1e-3 if device == "cpu" else 0.1)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_compare_measures_what_the_backend_runs(family):
    model = tiny_moe(family)
    comparison = fx_quant.compare(model, [{"input_ids": TOKENS, "use_cache": False}], ALL)
    errors = {layer.parameter: layer.error for layer in comparison.layers}
    assert all(0.01 < errors[name] < 0.06 for name in stacks_of(model))
    with fake_quantized_experts(model):
        fake = model(TOKENS).logits
    assert 10 ** (-comparison.sqnr / 20) == pytest.approx(error(fake, model(TOKENS).logits), rel=1e-3)


def test_padding_does_not_count_in_an_experts_error():
    model, mask = tiny_moe(), (torch.arange(9) < 5).long().expand(2, 9)
    samples = [{"input_ids": TOKENS.where(mask == 1, pad), "attention_mask": mask} for pad in (2, 3)]
    first, second = (
        {each.parameter: each.sqnr for each in fx_quant.compare(model, [s]).layers} for s in samples
    )
    assert stacks_of(model) <= first.keys() and first == pytest.approx(second, rel=1e-4)


def test_tune_centres_and_moves_experts():
    block, samples, config = tiny_moe().model.layers[0].mlp, [torch.randn(2, 9, 32) + 0.5], Config()
    model = Module(lambda m, x: {"logits": m.mlp(x)}, mlp=block)
    budget = fx_quant.compare(model, samples, config).kl * 0.7
    tuned = fx_quant.tune(model, samples, config, max_kl=budget)
    assert ".experts." in tuned.rules[0].pattern and any(".experts." in name for name in tuned.means)
    assert fx_quant.compare(model, samples, tuned).kl <= budget


def test_centred_experts_lose_less(engine):
    model, inputs = Experts(), (torch.randn(9, 32) + 20, torch.randint(4, (9, 2)))
    model, inputs = model.bfloat16(), (inputs[0].bfloat16(), inputs[1])
    exact = model.one_by_one(*inputs, linear=torch.nn.functional.linear)
    config = Config(select="all", means={"up": torch.full((32,), 20.0)})
    plain = error(rewrite(model, *inputs)[0], exact)
    centred = error(engine(model, *inputs, config=config)(*inputs), exact)
    assert centred < 0.85 * plain
