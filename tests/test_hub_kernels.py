"""transformers with the `kernels` package: its hooks under gradient checkpointing, and its opaque layers."""

import copy
import pickle
from collections import Counter

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import fx_quant
from tests.support import ALL, error, tiny_lm

pytestmark = pytest.mark.usefixtures("references_on_a_cpu")

TOKENS = torch.arange(24).view(2, 12)


def in_place(model):
    fx_quant.compile(model, ALL)
    return model


def wrapped(model):
    return torch.compile(model, backend=fx_quant.backend(ALL))


def ops_run_by(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    # `profile.events()` would spend far longer than the call on building a tree of them.
    names = (event.name() for event in profile.profiler.kineto_results.events())
    return result, Counter(name for name in names if name.startswith(("fx_quant::", "stand_in::")))


def gradients(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize(
    ("compile", "reentrant", "lora"),
    [
        (in_place, False, False),
        (wrapped, True, False),
        pytest.param(in_place, True, True, marks=pytest.mark.slow),
    ],
)
def test_gradient_checkpointing_is_quantized(compile, reentrant, lora):
    blocks = 1 if lora else 2  # peft's layers take long to trace.
    model = tiny_lm(tie_word_embeddings=False, num_hidden_layers=blocks).train()
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        )
    twin, model = compile(copy.deepcopy(model)), compile(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found, ops = ops_run_by(lambda: gradients(model))
    layers = [each for each in fx_quant.report(model).layers if "lora_" not in each.name]
    assert [each.rewritten for each in layers] == [True] * (7 * blocks + 1)
    assert ops["fx_quant::scaled_mm"] >= 2 * len(layers)
    assert error(found, gradients(twin)) < 1e-4


@pytest.mark.version_dependent
def test_checkpointing_by_another_tool_is_quantized():
    model = tiny_lm(num_hidden_layers=1).train()
    apply_activation_checkpointing(model, check_fn=lambda each: each is model.model.layers[0])
    _, ops = ops_run_by(lambda: gradients(wrapped(model)))
    assert [each.rewritten for each in fx_quant.report(model).layers] == [True] * 8
    assert ops["fx_quant::scaled_mm"] >= 16


@pytest.mark.slow
def test_a_trainer_with_gradient_checkpointing(tmp_path, monkeypatch):
    monkeypatch.undo()  # Through Inductor.
    tiny_lm(tie_word_embeddings=False, use_cache=True).save_pretrained(tmp_path)
    model = in_place(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=8, learning_rate=1e-2, logging_steps=1, gradient_checkpointing=True, use_cpu=True
    )
    samples = [{"input_ids": each, "labels": each} for each in TOKENS.tolist()]
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    _, ops = ops_run_by(trainer.train)
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    assert [each.rewritten for each in fx_quant.report(model).layers] == [True] * 15
    assert ops["fx_quant::scaled_mm"] >= 8 * 3 * 15 and losses[-1] < losses[0] / 2


torch.library.define("stand_in::kernel", "(Tensor x) -> Tensor")
torch.library.impl("stand_in::kernel", "default", torch.clone)
opaque = torch.ops.stand_in.kernel


class Norm(nn.Module):
    def forward(self, x):
        return opaque(type(self).forward(self, x))


class Activation(nn.Module):
    def forward(self, x):
        return opaque(nn.functional.silu(x))


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return opaque(q), opaque(k)


class Repository:
    def __init__(self, layer):
        self.layer = layer

    def load(self):
        return self.layer


@pytest.fixture
def models():
    """A model with the kernels that it would get on a GPU, and a twin with none."""
    kernels = pytest.importorskip("kernels")
    if not hasattr(transformers.PreTrainedModel, "reset_kernels"):
        pytest.skip("this transformers loads kernels only on request")
    model = tiny_lm(num_hidden_layers=1)
    twin = copy.deepcopy(model)
    layers = {"RMSNorm": Norm, "SiLU": Activation, "rotary_pos_emb": Rotary}
    with kernels.use_kernel_mapping({name: {"cpu": Repository(each)} for name, each in layers.items()}):
        model.set_use_kernels(True)
    assert ops_run_by(lambda: model(TOKENS))[1] == {"stand_in::kernel": 6}
    return model, twin


def exported(model):
    return fx_quant.export(model, (TOKENS,), config=ALL).module()


def in_a_function(model):
    return torch.compile(lambda tokens: model(tokens), backend=fx_quant.backend(ALL), fullgraph=True)


@pytest.mark.parametrize("compile", [in_place, wrapped, in_a_function, exported])
@torch.no_grad()
def test_default_kernels_give_way_to_fusions(models, compile):
    runs = []
    for model in map(compile, models):
        model(TOKENS)
        runs.append(ops_run_by(lambda model=model: model(TOKENS).logits))
    (found, ops), (expected, expected_ops) = runs
    assert ops == expected_ops and ops["fx_quant::rmsnorm_fp8"] and ops["fx_quant::activation_fp8"]
    assert torch.equal(found, expected)


@torch.no_grad()
def test_kernels_that_were_asked_for_stay(models):
    model, _ = models
    model.kernel_config = transformers.KernelConfig({})
    in_place(model)(TOKENS)
    _, ops = ops_run_by(lambda: model(TOKENS))
    assert ops["stand_in::kernel"] == 6 and ops["fx_quant::scaled_mm"]


def test_measuring_and_exporting_leave_the_kernels(models):
    model, _ = models
    fx_quant.compare(model, [TOKENS], ALL)
    exported(model)
    assert ops_run_by(lambda: model(TOKENS))[1] == {"stand_in::kernel": 6}


@torch.no_grad()
def test_a_compiled_model_can_be_pickled():
    model = in_place(tiny_lm(num_hidden_layers=1))
    assert torch.equal(pickle.loads(pickle.dumps(model))(TOKENS).logits, model(TOKENS).logits)
