"""Models that transformers' Trainer trains, and that its quantizers open."""

import os
from unittest import mock

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import fx_quant
from fx_quant.runtime.backend import Backend
from tests.checkpoints.test_hub import written_by_the_library
from tests.support import ALL, error, rewritten, tiny_lm

TOKENS = torch.arange(24).view(2, 12)


@pytest.fixture
def products(monkeypatch):
    """Leaves out Inductor, and lists the quantized products as they run."""
    ran = []

    def compile_graph(self, gm, inputs, patches):
        found = [node for node in gm.graph.nodes if "fx_quant.scaled_mm" in str(node.target)]
        return lambda *args: ran.extend(found) or gm.forward(*args)

    monkeypatch.setattr(Backend, "compile_graph", compile_graph)
    return ran


@pytest.fixture
def own_environment():
    """TrainingArguments and accelerate keep their settings for the whole process."""
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"bf16": True, "torch_compile": True}], ids=str)
def test_a_trainer_trains_a_compiled_model_and_saves_it(options, products, own_environment, tmp_path):
    model = tiny_lm(num_hidden_layers=1)
    before = model.model.layers[0].mlp.up_proj.weight.clone()
    fx_quant.compile(model, ALL)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True, **options
    )
    data = [{"input_ids": row, "labels": row, "unused": "text"} for row in TOKENS]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    assert len(products) >= 3 * 5 and fx_quant.report(model).coverage == 1
    assert not torch.equal(model.model.layers[0].mlp.up_proj.weight, before)
    trainer.save_model()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@torch.no_grad()
def test_a_compressed_tensors_checkpoint_that_transformers_opened(products, tmp_path):
    written_by_the_library(tiny_lm(num_hidden_layers=1, tie_word_embeddings=False), tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = model(TOKENS).logits
    backend = fx_quant.compile(model)
    assert all(error(model(TOKENS).logits, expected) < 0.08 for _ in range(2))
    assert len(backend.report().layers) == 8  # Its scales are matrices too, but are no layers.
    assert len(products) == 2 * len(rewritten(backend.report())) == 14
