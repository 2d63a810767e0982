"""`Config(kv_cache="8bit")` in `generate()` and `compare`."""

import pytest
import torch

import fx_quant
from fx_quant import Config
from fx_quant.cli import pretrained, text
from fx_quant.integrations.transformers import coded_layers, kv_cache
from tests import families
from tests.support import error, one_linear
from tests.test_batching import assert_is_stock, batch, prompts, request, settings, twins
from tests.test_generate import along

pytestmark = [
    pytest.mark.usefixtures("graphs_on_a_cpu"),
    pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten"),
]

CONFIG = Config(recipe=None, kv_cache="8bit")


def assert_is_near(stock, ours, **arguments):
    """The prompt's logits are exact, and later ones are off by the cache's rounding."""
    actual = ours.generate(**arguments)
    expected = stock.generate(**arguments, **along(actual))
    first, *later = (error(*pair) for pair in zip(actual.logits, expected.logits, strict=True))
    assert first < max(1e-4, 3 * torch.finfo(stock.dtype).eps) and 5e-4 < max(later) < 0.03
    return actual, expected


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    "family",
    ["Llama", "Gemma2", *(pytest.param(each, marks=pytest.mark.slow) for each in ("GptOss", "Lfm2"))],
)
def test_generate_keeps_codes_and_gives_back_the_models_precision(family, device, monkeypatch):
    monkeypatch.setattr(kv_cache, "_HEADROOM", 3)  # So that the cache is laid out anew.
    monkeypatch.setattr(kv_cache, "_FEWEST_SLOTS", 2)
    stock, ours = twins(family, CONFIG, device)
    actual, expected = assert_is_near(stock, ours, **families.tiny_request(stock) | {"max_new_tokens": 20})
    layers = zip(actual.past_key_values.layers, expected.past_key_values.layers, strict=True)
    pairs = [each for each in layers if hasattr(each[1], "keys")]
    for found, wanted in pairs:
        assert type(found) is type(wanted) and vars(found).keys() == vars(wanted).keys()
        assert found.keys.dtype == stock.dtype and error(found.values[1], wanted.values[1]) < 0.03
    [workspace] = vars(ours)["_fx_quant_workspaces"]
    assert {name[0] for name, each in workspace.arena.tensors.items() if each.dtype == torch.int8} == set(
        coded_layers.PARTS[:2]
    )
    assert fx_quant.report(ours).cached_in_8_bits == len(pairs)


def test_each_layer_of_a_prompt_is_packed_before_the_next_runs(monkeypatch):
    (stock, ours), pack, exact = twins(config=CONFIG), coded_layers.pack, []

    def spy(layers, index):
        pack(layers, index)
        exact.append(sum(vars(each)["keys"] is not None for each in layers))

    monkeypatch.setattr(coded_layers, "pack", spy)
    request = families.tiny_request(stock) | {"max_new_tokens": 1, "min_new_tokens": 1}
    found, wanted = (each.generate(**request).past_key_values.layers[3] for each in (ours, stock))
    assert (
        exact == [0] * 4 and type(found) is type(wanted) and 0 < error(found.keys[1], wanted.keys[1]) < 0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 5}], ids=str
)
def test_other_loops_and_a_second_turn(options, device):
    stock, ours = twins(config=CONFIG, device=device)
    request = families.tiny_request(stock) | {
        "input_ids": torch.tensor([[5, 6, 7] * 4], device=device),
        "attention_mask": None,
    }
    first, expected = (each.generate(**request | options) for each in (ours, stock))
    assert (
        torch.equal(first.sequences[:, :15], expected.sequences[:, :15])
        and fx_quant.report(ours).cached_in_8_bits == 4
    )
    if "num_beams" not in options:
        request["input_ids"] = torch.cat([first.sequences, first.sequences[:, :4]], 1)
        second = ours.generate(**request, past_key_values=first.past_key_values)
        assert (
            error(torch.stack(second.logits), torch.stack(stock.generate(**request, **along(second)).logits))
            < 0.03
        )


def test_a_large_bias_in_the_keys_costs_nothing(device):
    stock, ours = twins("Qwen2", CONFIG, device)
    for layer in (
        *stock.model.layers,
        *ours.model.layers,
    ):  # In the channels that turn most slowly, as in Qwen2.5.
        layer.self_attn.k_proj.bias.data.view(4, 2, 8)[:, :, -1] = 100 if device == "cpu" else 30
    assert_is_near(stock, ours, **families.tiny_request(stock))
    assert_is_stock(stock, batch(ours, prompts(3)), tolerance=0.2)


def test_the_centre_follows_new_weights_between_jobs_and_in_a_running_manager():
    stock, ours = twins("Qwen2", CONFIG)

    def set_bias(size, through_data):
        for layer in (*stock.model.layers, *ours.model.layers):
            bias = layer.self_attn.k_proj.bias
            (bias.data if through_data else bias.detach()).view(4, 2, 8)[:, :, -1] = size

    for _ in range(2):
        batch(ours, prompts(1), 2)
    set_bias(100, through_data=True)
    with ours.continuous_batching_context_manager(
        request(), continuous_batching_config=settings(num_blocks=60)
    ) as manager:
        for prompt in prompts(2):
            manager.add_request(prompt)
            assert_is_stock(stock, [manager.get_result(timeout=60)], tolerance=0.2)
            set_bias(-100, through_data=False)


@pytest.mark.version_dependent
def test_compare_measures_it():
    model, tokens = families.tiny_model("LlamaForCausalLM"), torch.randint(3, 100, (2, 20))
    found = fx_quant.compare(model, [tokens], CONFIG)
    assert 1e-6 < found.kl < 1e-3 and found.report.cached_in_8_bits == 4
    with pytest.raises(ValueError, match="cannot be measured"):
        fx_quant.compare(one_linear(16, 16), [torch.randn(2, 16)], CONFIG)


def test_it_is_never_ignored_in_silence():
    config = Config(select="all", kv_cache="8bit", strict=True)
    stock, ours = twins(config=config)
    request = families.tiny_request(stock)
    with pytest.raises(fx_quant.FallbackError, match="KV cache stays"):
        ours.generate(**request, disable_compile=True)
    with pytest.raises(fx_quant.FallbackError, match="has no effect"):
        fx_quant.compile(one_linear(16, 16), config)
    with pytest.raises(Exception, match="has no effect"):
        torch.compile(stock, backend=fx_quant.backend(config))(request["input_ids"])
    fx_quant.compress(stock, config, progress=False)
    fx_quant.compile(stock)
    with pytest.warns(fx_quant.FallbackWarning, match="kv_cache='8bit' is not kept"):
        stock.generate(**request)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_it_adds_little_kl_to_real_models(name):
    model = pretrained.Checkpoint(name).original(torch.device("cpu"), torch.float32)
    tokens = text.for_testing(text.sequences(pretrained.tokenizer(name), 256), 1)
    assert 0 < fx_quant.compare(model, [tokens], CONFIG).kl < 0.005
