"""Real weights."""

import copy
import os
import statistics

import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

import fx_quant
from fx_quant import Config
from fx_quant.accuracy.metrics import kl_divergence
from fx_quant.cli import text
from tests.support import error, reasons, rewritten
from tests.test_docs import blocks
from tests.test_generate import WITH_OUTPUTS, along

pytestmark = [pytest.mark.pretrained, pytest.mark.usefixtures("references_on_a_cpu")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "A compiler turns source code into something that a machine can run.",
    "Rain is expected over the northern hills by late evening.",
    "How long should I boil an egg?",
    "The committee postponed its vote until the budget had been published.",
    "Yes.",
    "She tuned the cello, closed her eyes and began the slow movement.",
    "Error 404: the page you asked for does not exist",
    "Photosynthesis stores the energy of sunlight in sugar, and releases oxygen as it does so.",
]


def with_text(name, length):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, text.sequences(transformers.AutoTokenizer.from_pretrained(name), length)


def test_gpt2_stays_close_and_centring_brings_it_closer():
    (model, rows), backend = with_text("openai-community/gpt2", 512), fx_quant.backend()
    seen, unseen = (
        [{"input_ids": row, "use_cache": False} for row in each.split(1)]
        for each in (text.for_tuning(rows, 1), text.for_testing(rows))
    )
    compiled = torch.compile(model, backend=backend)
    with torch.no_grad():
        kls = [kl_divergence(model(**each).logits, compiled(**each).logits).mean().item() for each in unseen]
    assert len(rewritten(backend.report())) == 48 and list(reasons(backend.report())) == ["lm_head"]
    assert 0 < statistics.mean(kls) < 0.03
    tuned = fx_quant.tune(model, seen)
    assert not tuned.rules and fx_quant.compare(model, unseen[:1], tuned).kl < 0.8 * kls[0]


@torch.no_grad()
def test_smollm2_stays_close():
    model, rows = with_text(SMOL, 256)
    tokens, backend = text.for_testing(rows, 1), fx_quant.backend(model=model)
    exact = model(tokens, use_cache=False).logits
    for block in model.model.layers:  # All thirty share one trace.
        block.compile(backend=backend)
    assert 0 < kl_divergence(exact, model(tokens, use_cache=False).logits).mean() < 0.04
    assert len(rewritten(backend.report())) == 210


def test_smolvlm_describes_a_picture_as_in_16_bits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(load_sample_image("china.jpg")).save("picture.jpg")
    names = {}
    exec(next(block for block in blocks("docs/generation.md") if "SmolVLM" in block), names)
    model, inputs = names["vlm"], names["inputs"]
    assert "Chinese" in capsys.readouterr().out and len(rewritten(fx_quant.report(model))) == 210
    actual = model.generate(**inputs, max_new_tokens=10, **WITH_OUTPUTS)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(names["name"])
    expected = stock.generate(**inputs, max_new_tokens=10, **WITH_OUTPUTS, **along(actual))
    assert 0 < kl_divergence(torch.stack(expected.logits), torch.stack(actual.logits)).mean() < 0.05


def test_a_lora_merged_and_unmerged_after_compiling():
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, num_hidden_layers=3)
    lora = peft.LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=16
    )
    model, tokens = peft.get_peft_model(base, lora).eval(), torch.arange(100, 116)[None]

    def compile_blocks(model):
        backend = fx_quant.backend()
        for block in model.get_base_model().model.layers:
            block.compile(backend=backend)

    @torch.no_grad()
    def run(model):
        return model(tokens, use_cache=False).logits

    compile_blocks(model)
    outputs = [run(model)]
    for change in (model.merge_adapter, model.unmerge_adapter):
        change()
        outputs.append(run(model))
        fresh = copy.deepcopy(model)
        compile_blocks(fresh)
        assert torch.equal(outputs[-1], run(fresh))
        assert sum("lora" not in name for name in rewritten(fx_quant.report(fresh))) == 21
    with model.disable_adapter():
        # Stale weights would give the base model's output once merged.
        assert error(outputs[1], outputs[0]) < 0.5 * error(run(model), outputs[0])


@pytest.mark.gpu
def test_sentence_embeddings_through_the_templates():
    name = os.environ.get("FX_QUANT_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).cuda()
    batch = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt").to(
        "cuda"
    )

    @torch.no_grad()
    def embed(model):
        return (model(**batch).last_hidden_state.float() * batch.attention_mask[..., None]).sum(1)

    exact, backend = embed(model), fx_quant.backend(Config(select="all", gemm="triton"))
    cosines = torch.cosine_similarity(embed(torch.compile(model.bfloat16(), backend=backend)), exact).tolist()
    print(f"cosine: least {min(cosines):.4f}, mean {statistics.mean(cosines):.4f}")
    assert len(rewritten(backend.report())) == 37 and min(cosines) > 0.99
