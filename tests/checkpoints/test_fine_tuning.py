"""A compressed model trains what the user asked for, or is refused."""

import peft
import pytest
import torch
import transformers

from fx_quant import compress, from_pretrained
from tests.checkpoints.support import TOKENS, assert_identical, logits
from tests.support import compressed, letters, tiny_lm

pytestmark = pytest.mark.version_dependent


def trainer_for(model, folder, steps=1, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, learning_rate=0.1, use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(
        model, arguments, transformers.default_data_collator, rows, rows, processing_class=letters()
    )


def test_a_trainer_refuses_a_compressed_model_with_no_adapter(tmp_path):
    whole, partly = compress(tiny_lm()), tiny_lm()
    compress(partly.model)
    whole.save_pretrained(tmp_path)
    for model in (whole, partly, from_pretrained(transformers.AutoModelForCausalLM, tmp_path)):
        with pytest.raises(ValueError, match="attach trainable adapters"):
            trainer_for(model, tmp_path)
    assert whole.half().dtype == torch.float16


def test_a_trainer_trains_an_adapter(tmp_path):
    lora, added = peft.LoraConfig(target_modules=["up_proj"], task_type="CAUSAL_LM"), compress(tiny_lm())
    added.add_adapter(lora)
    for model in (added, peft.get_peft_model(compress(tiny_lm()), lora)):
        before = logits(model)
        trainer_for(model, tmp_path).train()
        assert not torch.equal(logits(model), before)


def test_a_trainer_trains_a_head_on_a_frozen_backbone_and_saves_it(tmp_path):
    model = compress(tiny_lm(tie_word_embeddings=False))
    model.model.requires_grad_(False)
    before, trainer = model.lm_head.weight.clone(), trainer_for(model, tmp_path)
    trainer.train()
    trainer.save_model()
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        assert_identical(from_pretrained(transformers.AutoModelForCausalLM, folder), model)
    assert not torch.equal(model.lm_head.weight, before)


@pytest.mark.filterwarnings("ignore:fx_quant.*native layout")
@pytest.mark.parametrize("family", ["gpt2", "llama"], ids=["native", "standard"])
def test_a_trainer_resumes_and_finds_its_best_model(tmp_path, family):
    def trained(folder, resumed=None, **options):
        torch.manual_seed(0)
        model = compress(tiny_lm(family, tie_word_embeddings=False))
        model.base_model.requires_grad_(False)
        trainer_for(model, folder, 2, save_steps=1, **options).train(resumed)
        return model

    whole, first = trained(tmp_path), tmp_path / "checkpoint-1"
    assert (first / "fx_quant.safetensors").exists() == (family == "gpt2")
    assert_identical(trained(tmp_path, str(first)), whole)
    worst = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    earlier = trained(tmp_path / "other", load_best_model_at_end=True, **worst)
    assert_identical(from_pretrained(transformers.AutoModelForCausalLM, first), earlier)
    if family == "gpt2":
        with pytest.raises(KeyError, match="metadata"):
            transformers.AutoModelForCausalLM.from_pretrained(first)


def test_an_uncompressed_state_dict_is_refused_even_if_not_strict():
    with pytest.raises(RuntimeError, match=r"q_proj\.weight is compressed in the model"):
        compress(tiny_lm()).load_state_dict(tiny_lm().state_dict(), strict=False)


@pytest.mark.parametrize("saved", ["down_proj", "mlp"])
@pytest.mark.parametrize("is_compressed_first", [True, False])
def test_the_modules_to_save_train_and_come_back(tmp_path, saved, is_compressed_first):
    def base():
        torch.manual_seed(0)
        return tiny_lm(num_hidden_layers=1)

    lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[saved])
    model = (
        peft.get_peft_model(compress(base()), lora)
        if is_compressed_first
        else compress(peft.get_peft_model(base(), lora))
    )
    model(TOKENS, labels=TOKENS).loss.backward()
    trained = [
        name for name, each in model.named_parameters() if each.grad is not None and "down_proj" in name
    ]
    assert len(trained) == 1 and len(compressed(model)) == 7
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(compress(base()), tmp_path)), logits(model))
