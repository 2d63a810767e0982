"""Whole fine-tuning runs: hand-written loops, transformers' Trainer and TRL's."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch._dynamo.utils import counters

import fx_quant
from fx_quant import Config
from fx_quant._base.gpus import GPUS
from fx_quant.graph.context import PassContext
from tests.support import error, letters, rewritten, spy_on_captures, tiny_lm

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("references_on_a_cpu")]

TEXTS = ["word " * (3 + index * 5 % 7) + "end" for index in range(16)]


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=4)


def graphs():
    return counters["stats"]["unique_graphs"]


def batch_of(kind, rows, length):
    tokens, places = torch.randint(1, 96, (rows, length)), torch.arange(length).expand(rows, -1)
    if kind == "packed":
        positions = places % torch.randint(3, 9, (rows, 1))
        return {
            "input_ids": tokens,
            "position_ids": positions,
            "labels": tokens.masked_fill(positions == 0, -100),
        }
    mask = places < length - (kind != "no padding") * 2 * torch.arange(rows)[:, None]
    mask = mask.flip(1) if kind == "left padding" else mask
    labels = tokens.masked_fill(~(mask & mask.roll(1, 1)), -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


@pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten")
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"num_key_value_heads": 1}),
        ("mistral", {"num_key_value_heads": 1, "intermediate_size": 64, "sliding_window": 5}),
    ],
)
def test_gradients_match_eager_whatever_mask_a_later_batch_brings(device, monkeypatch, family, sizes):
    if device == "cpu":
        monkeypatch.setattr(PassContext, "gpu", lambda self, device: GPUS["sm90"])
    attended, attend = [], fx_quant.ops.masked_attention.attention_backward
    monkeypatch.setattr(
        fx_quant.ops.masked_attention,
        "attention_backward",
        lambda **given: attended.append(0) or attend(**given),
    )
    exact = tiny_lm(family, initializer_range=0.1, **sizes).to(device).half().train()
    model, exact = copy.deepcopy(exact), exact.double()
    fx_quant.compile(model, Config(recipe=None), progress=False)
    kinds, counts = ["right padding", "left padding", "packed"] * 7, []
    for step, kind in enumerate([*kinds, "no padding"]):
        inputs = {name: each.to(device) for name, each in batch_of(kind, 2 + step % 4, 33 + 3 * step).items()}
        losses = [each(**inputs).loss for each in (model, exact)]
        found, expected = (
            torch.autograd.grad(256 * x, [*m.parameters()])
            for x, m in zip(losses, (model, exact), strict=True)
        )
        assert error(*losses) < 1e-3 and max(map(error, found, expected)) < 0.01
        counts.append(graphs())
    # Each document has its own positions, which gives the rotary table a batch axis.
    assert attended and counts[20] == counts[2]


class Counting(transformers.TrainerCallback):
    def __init__(self):
        self.graphs, self.layers = [], []

    def on_step_end(self, args, state, control, model, **others):
        self.graphs.append(graphs())
        self.layers.append(len([name for name in rewritten(fx_quant.report(model)) if "lora_" not in name]))


def trainer_of(kind, folder, adding="by the trainer", **options):
    if not (folder / "base").exists():
        torch.manual_seed(0)
        tiny_lm(initializer_range=0.1, eos_token_id=94, use_cache=True).save_pretrained(folder / "base")
    torch.manual_seed(0)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder / "base"), letters()
    tokenizer.add_special_tokens({"eos_token": "~", "pad_token": "}"})
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    model = fx_quant.compress(model) if adding == "to a compressed base" else model
    model = peft.get_peft_model(model, lora()) if adding == "before" else model
    fx_quant.compile(model, progress=False)
    options = {
        "max_steps": 4,
        "save_steps": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
    } | options
    options |= {
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
        "logging_strategy": "no",
    }
    options |= {"output_dir": folder, "per_device_train_batch_size": 2, "gradient_checkpointing": True}
    given = {"processing_class": tokenizer, "callbacks": [counting := Counting()]}
    given["peft_config"] = None if adding in ("before", "never") else lora()
    if kind == "SFT":
        columns = {"text": TEXTS}
    elif kind == "DPO":
        columns = {"prompt": TEXTS, "chosen": [" yes"] * 16, "rejected": [" no no"] * 16}
    else:
        columns, options = {"prompt": TEXTS}, options | {"num_generations": 2, "max_completion_length": 6}
        given["reward_funcs"] = lambda completions, **others: [
            float(sum(map(ord, each))) for each in completions
        ]
    rows = datasets.Dataset.from_dict(columns)
    arguments = getattr(trl, f"{kind}Config")(**options)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=rows, eval_dataset=rows, **given
    )
    return trainer, counting


def trained(trainer):
    return torch.cat([each.flatten() for each in trainer.model.parameters() if each.requires_grad]).detach()


@pytest.mark.parametrize(
    ("kind", "adding"),
    [
        ("SFT", "never"),
        ("SFT", "before"),
        ("SFT", "to a compressed base"),
        ("DPO", "by the trainer"),
    ],
)
def test_trl_is_quantized_from_its_first_step_and_resumes(tmp_path, kind, adding):
    trainer, counting = trainer_of(kind, tmp_path, adding)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert counting.layers == [14] * 4 and len(set(counting.graphs)) == 1
    assert trainer.evaluate()["eval_loss"] < 0.97 * before
    resumed = trainer_of(kind, tmp_path, adding)[0]
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert error(trained(resumed), trained(trainer)) < 1e-4


@pytest.mark.usefixtures("graphs_on_a_cpu")
@pytest.mark.parametrize("adding", ["never", "by the trainer"])
def test_grpo_replays_its_steps_on_the_new_weights(tmp_path, monkeypatch, adding):
    captures = spy_on_captures(monkeypatch)
    trainer, counting = trainer_of("GRPO", tmp_path, adding)
    start = trained(trainer)
    trainer.train()
    assert captures and counting.layers == [14] * 4 and len(set(counting.graphs[1:])) == 1
    assert error(trained(trainer), start) > 0.01
    tokens, model = torch.randint(90, (4, 9)), trainer.model.eval()
    reply = model.generate(
        tokens, do_sample=False, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    with torch.no_grad():
        assert (
            error(torch.stack(reply.logits, 1), copy.deepcopy(model)(reply.sequences).logits[:, 8:-1]) < 0.02
        )
