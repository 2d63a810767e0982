"""Whether a model learns as well in FP8: the held-out loss after the same steps, with and without it."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import fx_quant
from benchmarks.output import Row
from fx_quant.cli import text

_PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HELD_OUT_ROWS = 32
_EXPERTS = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 2}
_EXPERTS |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 256}


def losses() -> Iterator[Row]:
    """The runs are in bf16 on a GPU, and in fp32 on a CPU."""
    import peft

    tokenizer = transformers.AutoTokenizer.from_pretrained(_PRETRAINED)
    rows = text.sequences(tokenizer, 96)
    letters = text.sequences(lambda prose, **_: {"input_ids": list(prose.encode())}, 64)

    def with_a_lora() -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(_PRETRAINED, dtype=torch.float32)
        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        )

    def with_experts() -> Any:
        return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**_EXPERTS))

    yield _compared("a byte-level model with experts", with_experts, letters, tokenizer, steps=300, batch=16)
    yield _compared("SmolLM2-135M-Instruct with a LoRA", with_a_lora, rows, tokenizer, steps=40, batch=4)


def _compared(name: str, build: Callable[[], Any], rows: torch.Tensor, tokenizer: Any, **sizes: int) -> Row:
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    row: Row = {"model": name}
    for variant in ("unquantized", "fp8_rowwise"):
        torch.manual_seed(0)
        model = build()
        if variant != "unquantized":
            fx_quant.compile(model, fx_quant.Config(recipe=variant), progress=False)
        with tempfile.TemporaryDirectory() as folder:
            trainer = _trainer(model, rows, tokenizer, folder, **sizes)
            if variant == "unquantized":
                row["before"] = trainer.evaluate()["eval_loss"]
            trainer.train()
            row[variant] = trainer.evaluate()["eval_loss"]
    return row | {"more, %": 100 * (row["fp8_rowwise"] / row["unquantized"] - 1)}


def _trainer(model: Any, rows: torch.Tensor, tokenizer: Any, folder: str, steps: int, batch: int) -> Any:
    import datasets
    import trl

    held_out, seen = (
        datasets.Dataset.from_dict({"input_ids": each.tolist()})
        for each in rows.tensor_split([_HELD_OUT_ROWS])
    )
    has_gpu = torch.cuda.is_available()
    options = {
        "max_steps": steps,
        "per_device_train_batch_size": batch,
        "learning_rate": 2e-3,
        "warmup_steps": 4,
    }
    options |= {
        "use_cpu": not has_gpu,
        "bf16": has_gpu,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
    }
    arguments = trl.SFTConfig(folder, save_strategy="no", report_to=[], **options)
    return trl.SFTTrainer(
        model, arguments, train_dataset=seen, eval_dataset=held_out, processing_class=tokenizer
    )
