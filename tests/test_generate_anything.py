"""`generate()` with images, recurrent layers, beams and guesses, against the stock model."""

import copy
import functools
import itertools
import os
import queue
import random
from functools import partial

import numpy
import peft
import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

import fx_quant
from fx_quant import Config
from fx_quant.integrations.transformers import kv_cache, private, workspaces
from fx_quant.runtime.eager_attention import WithoutPlans
from tests import families
from tests.support import ALL, error, reasons, spy_on_captures, tiny_lm
from tests.test_generate import WITH_OUTPUTS, along, build, prompt, slowly

pytestmark = [
    pytest.mark.usefixtures("graphs_on_a_cpu"),
    pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten"),
]

UNLIKE = [
    *(
        f"{each}ForCausalLM"
        for each in ("Qwen3_5", "GptOss", "Mamba2", "Lfm2", "FalconH1", "Gemma3", "DeepseekV3")
    ),
    *(f"{each}ForCausalLM" for each in ("OPT", "Bloom", "Jamba")),
    *(f"{each}ForConditionalGeneration" for each in ("Qwen3VL", "Bart")),
]
SAMPLE = random.Random(0).sample(sorted(families.CLASSES), len(families.CLASSES))
# Sliding layers with recurrent states, a cache of the model's own, and two that read the mask.
ODD = {"InklingForCausalLM", "MiniMaxForCausalLM", "NllbMoeForConditionalGeneration", "GitForCausalLM"}
ODD.add("DoryForCausalLM")  # It adds layers to its cache as it runs.
SAMPLE = sorted({*SAMPLE[: int(os.environ.get("FX_QUANT_FAMILIES", 6))], *ODD})


def twins(model, config=None):
    """The stock model, and a copy that is compiled with nothing quantized."""
    ours = copy.deepcopy(model)
    fx_quant.compile(ours, config or Config(recipe=None))
    return model, ours


def assert_is_stock(stock, ours, **arguments):
    arguments = {"max_new_tokens": 8} | WITH_OUTPUTS | arguments
    actual = ours.generate(**arguments)
    expected = stock.generate(**arguments, **along(actual) if stock.device.type == "cuda" else {})
    assert torch.equal(actual.sequences, expected.sequences)
    found = (torch.stack(each.logits).nan_to_num(neginf=0) for each in (actual, expected))
    assert error(*found) < (1e-4 if stock.device.type == "cpu" else 0.01)
    return actual, expected


@pytest.mark.slow
@pytest.mark.version_dependent
@pytest.mark.filterwarnings("ignore:fx_quant. generate.. runs without")
@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_all_families(name):
    try:
        model = families.tiny_model(name)
        model.generate(**families.tiny_request(model))
    except Exception as failure:
        pytest.skip(f"It does not run from a tiny config: {failure}")
    assert_is_stock(*twins(model), **families.tiny_request(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in UNLIKE[:5]),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in UNLIKE),
    ],
)
def test_unlike_families_are_replayed(name, device):
    stock, ours = twins(families.tiny_model(name).to(device))
    for _ in range(2):
        assert_is_stock(stock, ours, **families.tiny_request(stock))


@pytest.mark.version_dependent
def test_a_recurrent_layer_compiles_once_for_all_lengths():
    stock = families.tiny_model("Qwen3_5ForCausalLM")
    del stock.model.layers[2:]
    stock.config.num_hidden_layers, stock.config.layer_types = 2, stock.config.layer_types[:2]
    ours = twins(stock, ALL)[1]
    for length in (9, 20, 3, 70, 200):
        counters.clear()
        ours.generate(**prompt(ours, 1, length), max_new_tokens=3, min_new_tokens=3)
        assert length == 9 or not counters["stats"]
    assert not reasons(fx_quant.report(ours))


def with_images(config, *grids):
    marked = [[config.vision_start_token_id, *[config.image_token_id] * (h * w // 4), 5] for h, w in grids]
    tokens = torch.tensor([[*itertools.chain(*marked), 7, 8]])
    vision = config.vision_config
    pixels = torch.randn(sum(h * w for h, w in grids), 3 * vision.temporal_patch_size * vision.patch_size**2)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "pixel_values": pixels}
    kinds = (tokens == config.image_token_id).long()
    return inputs | {
        "image_grid_thw": torch.tensor([[1, h, w] for h, w in grids]),
        "mm_token_type_ids": kinds,
    }


@pytest.mark.version_dependent
@pytest.mark.parametrize("select", ["auto", pytest.param("all", marks=pytest.mark.slow)])
def test_images_of_any_size_and_number_compile_nothing_more(select):
    text = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "vocab_size": 96,
        "eos_token_id": 1,
    }
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, image_token_id=90, vision_start_token_id=91
    )
    model = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
    stock, ours = twins(model, ALL if select == "all" else None)
    for index, grids in enumerate([[(4, 6)], [(8, 4)], [(10, 12)], [(4, 4), (6, 8), (2, 2)]]):
        counters.clear()
        inputs = with_images(config, *grids) | {"min_new_tokens": 4, "max_new_tokens": 4}
        ours.generate(**inputs) if select == "all" else assert_is_stock(stock, ours, **inputs)
        assert index < 2 or not counters["stats"]
    left = reasons(fx_quant.report(ours))
    assert not left if select == "all" else all("no rule" in left[name] for name in left if "blocks" in name)


@pytest.mark.gpu
def test_a_towers_attention_needs_no_plan():
    attend = torch.nn.functional.scaled_dot_product_attention
    query, key, value = torch.randn(3, 2, 4, 37, 64, device="cuda", dtype=torch.bfloat16)
    masked = {"attn_mask": torch.rand(37, 37, device="cuda") > 0.3}
    for options in ({}, {"is_causal": True, "scale": 0.3}, masked):
        with FlopCounterMode(display=False) as counter, WithoutPlans():
            actual = attend(query, key, value, **options)
        assert error(actual, attend(query, key, value, **options)) < 0.01
        assert ("flash" in str(counter.get_flop_counts())) == (options is not masked)


@pytest.mark.version_dependent
def test_every_loop_is_replayed_and_they_share_their_blocks(device):
    stock, ours = twins(build("gemma2", device, num_hidden_layers=2))
    inputs, draft = prompt(stock, 1, 12) | {"min_new_tokens": 8}, build("llama", device, num_hidden_layers=1)
    inputs["input_ids"][:, 6:] = inputs["input_ids"][:, :6]
    assert_is_stock(stock, ours, **inputs)
    if device == "cuda":  # The other loops cannot be steered along the same tokens.
        beams = inputs | {"num_beams": 3, "max_new_tokens": 8}
        return torch.testing.assert_close(ours.generate(**beams), stock.generate(**beams))
    embedded = {
        "input_ids": None,
        "inputs_embeds": stock.get_input_embeddings()(inputs["input_ids"]).detach(),
    }
    others = (
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": draft},
        {"prefill_chunk_size": 5},
    )
    for _ in range(2):
        counters.clear()
        for options in (*others, embedded):
            assert_is_stock(stock, ours, **inputs | options)
    assert not counters["stats"]


@pytest.mark.slow
def test_beams_reorder_recurrent_states_and_cross_attention():
    for name in ("FalconH1ForCausalLM", "BartForConditionalGeneration"):
        stock, ours = twins(families.tiny_model(name))
        assert_is_stock(stock, ours, **families.tiny_request(stock) | {"num_beams": 3})


@pytest.mark.parametrize("cache", [None, "static"])
def test_a_sliding_layer_holds_only_its_window(monkeypatch, cache):
    for name, size in (("_SLIDING_HEADROOM", 4), ("_HEADROOM", 16), ("_FEWEST_SLOTS", 1)):
        monkeypatch.setattr(kv_cache, name, size)
    stock, ours = twins(build("gemma2", num_hidden_layers=2))
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "cache_implementation": cache}
    actual, expected = assert_is_stock(stock, ours, **prompt(stock, 2, 7), **options)
    (workspace,) = vars(ours)[workspaces._IDLE]
    assert [workspace.arena.tensors["keys", index].shape[2] for index in (0, 1)] == [8, 48]
    for own, theirs in zip(*(each[private.CACHE].layers for each in (actual, expected)), strict=True):
        assert own.get_seq_length() == theirs.get_seq_length() and own.keys.shape == theirs.keys.shape
        assert error(own.keys[:, :, -4:], theirs.keys[:, :, -4:]) < 1e-4


@pytest.mark.version_dependent
def test_hooks_that_have_collected_outputs_cost_no_later_replay():
    stock, ours = twins(build(num_hidden_layers=3, attn_implementation="eager"))
    inputs = prompt(stock, 1)
    for name in ("hidden_states", "attentions", "hidden_states"):
        found = (torch.stack(each(**inputs, **{f"output_{name}": True})[name]) for each in (ours, stock))
        torch.testing.assert_close(*found)
        assert_is_stock(stock, ours, **inputs)


class Stateful(transformers.LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        self.favourite = self.favour(input_ids.shape[1])
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def forward(self, input_ids, attention_mask=None, **kwargs):
        outputs = super().forward(input_ids, attention_mask, **kwargs)
        outputs.logits[..., 50 if self.draw() < self.odds else self.favourite] += 100
        return outputs


@pytest.mark.filterwarnings("ignore:fx_quant. generate.. runs without")
@pytest.mark.parametrize(
    ("favour", "odds", "generator"),
    [
        (lambda length: length, 0, None),
        (lambda length: 5 + (length > 16), 0, None),
        (lambda length: 5, 0.3, lambda: random.seed(3) or random.random),
        (lambda length: 5, 0.3, lambda: numpy.random.seed(3) or numpy.random.rand),
        (lambda length: 5, 0.3, lambda: random.seed(3) or (lambda: random.uniform(0, 1))),
        (lambda length: 5, 0.3, lambda: numpy.random.seed(3) or (lambda: numpy.random.uniform(0, 1))),
        (lambda length: 5, 0.3, lambda: numpy.random.default_rng(3).random),
        (lambda length: 5, 0.3, lambda: random.Random(3).random),
    ],
    ids=[
        "each step",
        "late",
        "random",
        "numpy",
        "random by name",
        "numpy by name",
        "a Generator",
        "a Random",
    ],
)
def test_a_models_own_code_may_change_what_a_step_does(favour, odds, generator):
    stock, results = build(num_hidden_layers=1), []
    stock.__class__, inputs = Stateful, prompt(stock, 1)
    for model in twins(stock):
        model.favour, model.odds, model.draw = favour, odds, generator() if generator else lambda: 1
        results.append(model.generate(**inputs, max_new_tokens=14, eos_token_id=None))
    assert torch.equal(*results) and len(results[0][0, 9:].unique()) > 1


class CountsInItsCache(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, **kwargs):
        outputs, cache = super().forward(input_ids, attention_mask, **kwargs), kwargs[private.CACHE]
        cache.calls = getattr(cache, "calls", 0) + 1
        outputs.logits[..., 10 + cache.calls // 4] += 100
        return outputs


@pytest.mark.filterwarnings("ignore:fx_quant. generate.. runs without")
def test_a_model_may_keep_a_count_in_its_cache():
    stock = build(num_hidden_layers=1)
    stock.__class__, inputs = CountsInItsCache, prompt(stock, 1) | {"max_new_tokens": 12}
    assert torch.equal(*(model.generate(**inputs) for model in twins(stock)))


def test_memory_is_linear_in_what_a_request_needs():
    model, masks = twins(build(num_hidden_layers=1))[1], []
    with model.model.layers[0].register_forward_pre_hook(
        lambda block, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    ):
        slowly(model, "hooks", **prompt(model, 1, 300), max_new_tokens=1)
    model.generate(**prompt(model, 256, 8), max_new_tokens=2, min_new_tokens=2)
    (workspace,) = vars(model)[workspaces._IDLE]
    assert masks == [None] and workspace.arena.tensors["keys", 0].shape[2] <= 2 * 9


@pytest.mark.slow
@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("family", "settings", "capacity"),
    [
        ("gpt2", {"n_positions": 16}, 0),
        ("llama", {}, 16),
        ("phi3", {"original_max_position_embeddings": 16}, 0),
    ],
)
def test_a_request_may_end_just_where_another_step_would_not_fit(family, settings, capacity):
    def is_full(ids, scores):
        return torch.full((len(ids),), ids.shape[1] == 17)

    models = twins(build(family, num_hidden_layers=1, **settings))
    inputs, results = prompt(models[0], 1) | WITH_OUTPUTS | {"max_new_tokens": 50}, []
    tokens = models[0].generate(**inputs, stopping_criteria=[is_full], eos_token_id=None).sequences[0]
    for model in models:
        # The 17th token is the end. A processor of our own would keep the loop from running ahead.
        end = {"eos_token_id": 1, "sequence_bias": [[[*tokens[9:16].tolist(), 1], 1e4]], "min_new_tokens": 7}
        cache = {private.CACHE: transformers.StaticCache(model.config, capacity)} if capacity else {}
        results.append(model.generate(**inputs, **end, **cache))
        assert results[-1].sequences.shape[1] == 17 and results[-1][private.CACHE].get_seq_length() == 16
    assert torch.equal(*(each.sequences for each in results))


@pytest.mark.filterwarnings("ignore:fx_quant. generate.. runs without")
def test_a_callback_may_reset_the_callers_cache():
    models, caches = twins(build(num_hidden_layers=1)), []
    inputs = prompt(models[0], 1) | {"max_new_tokens": 11, "min_new_tokens": 11}

    def reset(ids, scores):
        if ids.shape[1] == 15:
            caches[-1].reset()
        return scores

    for model in models:
        caches.append(transformers.DynamicCache(config=model.config))
        model.generate(**inputs, **{private.CACHE: caches[-1]}, logits_processor=[reset])
    torch.testing.assert_close(*(each.layers[0].keys for each in caches))


@pytest.mark.slow
def test_each_row_may_name_its_adapter():
    lora = partial(peft.LoraConfig, task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    stock = peft.get_peft_model(build(num_hidden_layers=1), lora())
    stock.add_adapter("other", lora())
    stock, ours = twins(stock.eval())
    for names in (["default", "other"], ["__base__", "default"], ["default", "other"]):
        counters.clear()
        assert_is_stock(stock, ours, **prompt(stock, 2), adapter_names=names)
    assert not counters["stats"]


@pytest.mark.slow
def test_settings_that_once_broke_a_step():
    sizes = {"num_key_value_heads": 2, "intermediate_size": 32, "num_local_experts": 4, "use_cache": True}
    stock, ours = twins(tiny_lm("mixtral", **sizes, output_router_logits=True))
    with pytest.warns(fx_quant.FallbackWarning, match="output_router_logits"):
        assert_is_stock(stock, ours, **prompt(stock, 1))
    stock, ours = twins(tiny_lm("mixtral", **sizes, layer_types=["full_attention"] * 2))
    assert_is_stock(stock, ours, **prompt(stock))
    stock, ours = twins(families.tiny_model("Gemma3ForConditionalGeneration"))  # Its mask may use vmap.
    inputs = prompt(stock, 1, 15)
    assert_is_stock(stock, ours, **inputs, token_type_ids=0 * inputs["input_ids"], prefill_chunk_size=4)
    stock, ours = twins(build(num_hidden_layers=1))
    with torch.autocast("cpu", torch.bfloat16):
        inputs = prompt(stock) | WITH_OUTPUTS | {"max_new_tokens": 4}
        actual = ours.generate(**inputs)
        assert (
            error(torch.stack(actual.logits), torch.stack(stock.generate(**inputs, **along(actual)).logits))
            < 0.02
        )


def test_steps_under_autocast_follow_the_heads_weight(device):
    stock, ours = twins(build(num_hidden_layers=1, tie_word_embeddings=False).to(device, torch.float))
    inputs = prompt(stock) | WITH_OUTPUTS | {"max_new_tokens": 5}
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            actual = ours.generate(**inputs)
            expected = stock.generate(**inputs, **along(actual))
        assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 0.03
        for model in (stock, ours):
            model.lm_head.weight.detach().neg_()


def test_a_wrapper_around_the_forward_sees_every_step(monkeypatch):
    captures = spy_on_captures(monkeypatch)

    def wrapped(inner, seen, *args, **kwargs):
        seen.put(outputs := inner(*args, **kwargs))
        return type(outputs)(**dict(outputs, logits=outputs.logits.roll(seen.qsize(), -1)))

    models, seen = twins(build(num_hidden_layers=1).train()), (queue.SimpleQueue(), queue.SimpleQueue())
    for model, own in zip(models, seen, strict=True):
        model.forward = functools.wraps(model.forward)(partial(wrapped, model.forward, own))
    assert_is_stock(*models, **prompt(models[0]))
    assert captures and seen[0].qsize() == seen[1].qsize() == 8
    assert max(error(seen[1].get().logits, seen[0].get().logits) for _ in range(8)) < 1e-4


def test_dropout_in_training_mode_ends_with_it():
    stock, ours = twins(build(num_hidden_layers=1, attention_dropout=0.5))
    inputs = prompt(stock) | WITH_OUTPUTS | {"max_new_tokens": 8}
    assert_is_stock(stock, ours, **inputs)
    noisy = ours.train().generate(**inputs)
    exact = stock.generate(**inputs, **along(noisy))
    assert min(map(error, noisy.logits, exact.logits)) > 0.01
    assert_is_stock(stock, ours.eval(), **inputs)
