"""GPT-2 with and without FP8: the layer report, generated text, the KL and, on an FP8 GPU, the speed-up."""

import argparse
import copy
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import fx_quant

PROMPT = "The best way to make a program faster is"


def sample_text(tokenizer: Callable[..., dict[str, list[int]]], rows: int = 4, length: int = 512) -> Tensor:
    """Prose that every Python has: the start of its own help topics."""
    text = "\n".join(topics[name] for name in sorted(topics))[: 16 * rows * length]
    return torch.tensor(tokenizer(text, verbose=False)["input_ids"][: rows * length]).view(rows, length)


def kl_per_token(exact_logits: Tensor, logits: Tensor) -> float:
    """The mean KL divergence from the exact model's next-token distribution, in nats."""
    expected, actual = (each.flatten(0, -2).float().log_softmax(-1) for each in (exact_logits, logits))
    return F.kl_div(actual, expected, reduction="batchmean", log_target=True).item()


def speed_up(baseline: torch.nn.Module, fp8: torch.nn.Module, tokens: Tensor) -> float:
    from triton.testing import do_bench

    def milliseconds(model: Callable[..., object]) -> float:
        return do_bench(
            lambda: model(tokens, use_cache=False, logits_to_keep=1), rep=500, return_mode="median"
        )

    return milliseconds(torch.compile(baseline, dynamic=False)) / milliseconds(fp8)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="openai-community/gpt2", help="a causal LM's name or folder"
    )
    name = parser.parse_args().model
    has_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    device, dtype = ("cuda", torch.bfloat16) if has_fp8 else ("cpu", torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    exact = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    fp8 = copy.deepcopy(exact)

    print(f"Compiling {name} on the {'GPU' if has_fp8 else 'CPU, which previews accuracy but not speed'}...")
    backend = fx_quant.compile(fp8)
    tokens = sample_text(tokenizer).to(device)
    kl = kl_per_token(*(model(tokens, use_cache=False).logits for model in (exact, fp8)))
    print(backend.report())

    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    for label, model in (("Without FP8", exact), ("With FP8", fp8)):
        generated = model.generate(
            **prompt, max_new_tokens=24, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        print(f"\n{label}: {tokenizer.decode(generated[0])!r}")
    print(f"\nKL between them: {kl:.4f} nats per token, over {tokens.numel()} tokens")
    if has_fp8:
        batch = tokens.repeat(16, 1)
        static = torch.compile(exact, backend=fx_quant.backend(), dynamic=False)
        print(f"Speed-up over compiled bf16: {speed_up(exact, static, batch):.2f}x on {batch.numel()} tokens")


if __name__ == "__main__":
    main()
