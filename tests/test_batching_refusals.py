"""Continuous batching raises, or fails a request, where it would differ from `generate()`."""

import copy

import peft
import pytest
import torch
from transformers import PhimoeForCausalLM

import fx_quant
from tests import families
from tests.test_batching import EXACT, assert_is_stock, batch, prompts, request, twins

pytestmark = [
    pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten"),
    pytest.mark.version_dependent,
]


def test_an_option_that_would_not_be_applied_is_named():
    _, ours = twins()
    options = {
        "min_new_tokens": 1,
        "num_beams": 2,
        "no_repeat_ngram_size": 1,
        "forced_eos_token_id": 0,
        "bad_words_ids": [[5]],
        "stop_strings": ["."],
        "sequence_bias": [[[5], 1.0], [[5, 6], 1.0]],
    }
    for name, value in options.items():
        with pytest.raises(ValueError, match=f"does not apply {name} of"):
            batch(ours, prompts(2), generation={name: value})


def test_idle_options_pass_and_max_length_counts_the_prompt():
    stock, ours = twins()
    options = {"num_beams": 1, "min_length": 0, "guidance_scale": 1.0, "sequence_bias": [[[5], 0.0]]}
    *served, long = batch(
        ours, [[3] * 2, [4] * 9, [5] * 13], None, options | {"max_length": 12}, num_blocks=30
    )
    assert [len(each.generated_tokens) for each in served] == [10, 3] and "max_length" in long.error
    assert_is_stock(stock, served, new=None)
    assert_is_stock(stock, batch(ours, [[5] * 13], 2, {"max_length": 12}), new=2)


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "virtual tokens"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5, 6]), "activated LoRA"),
    ],
    ids=["prompt", "activated"],
)
def test_an_adapter_that_would_be_left_out(adapter, cause):
    model = peft.get_peft_model(families.tiny_model("LlamaForCausalLM"), adapter)
    fx_quant.compile(model, EXACT, progress=False)
    for call in (lambda: batch(model, prompts(2)), lambda: model.init_continuous_batching(request())):
        with pytest.raises(ValueError, match=cause):
            call()


def test_a_plain_lora_is_served():
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    stock = peft.get_peft_model(families.tiny_model("LlamaForCausalLM"), adapter).eval()
    fx_quant.compile(ours := copy.deepcopy(stock), EXACT, progress=False)
    assert_is_stock(stock, batch(ours, prompts(2)))


def test_a_model_that_scales_queries_by_their_place():
    _, ours = twins("Llama4")
    with pytest.raises(ValueError, match="by their place"):
        batch(ours, prompts(2))


def test_a_long_request_does_not_change_the_rotary_scale_of_others():
    config = families.tiny_config(PhimoeForCausalLM.config_class())
    config.rope_parameters |= {"rope_type": "linear", "factor": 2.0, "original_max_position_embeddings": 16}
    config.rope_parameters |= {"short_mscale": 1.0, "long_mscale": 3.0}
    torch.manual_seed(0)
    stock = PhimoeForCausalLM(config).eval()
    fx_quant.compile(ours := copy.deepcopy(stock), EXACT, progress=False)
    short, long = batch(ours, [[3, 4], [5] * 20])
    assert_is_stock(stock, [short])
    assert "allow 16 tokens" in long.error
