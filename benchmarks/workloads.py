"""Stock Hugging Face base models with random weights, no head and no KV cache."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# Under compile, "sdpa" builds a mask that drops encoders to fp32 math attention, which hides everything
# else. Under a name that transformers does not know, it builds none, and all variants get the fused kernel.
ATTENTION = "fused_sdpa"
transformers.AttentionInterface.register(ATTENTION, sdpa_attention_forward)


@dataclass(frozen=True)
class Workload:
    family: str
    width: int
    mlp: int
    heads: int
    batch: int
    tokens: int
    layers: int = 4
    queries_per_key: int = 4

    def config(self) -> Any:
        if self.family == "gpt2":
            sizes = {"n_embd": self.width, "n_inner": self.mlp, "n_head": self.heads, "n_layer": self.layers}
        else:
            sizes = {
                "hidden_size": self.width,
                "intermediate_size": self.mlp,
                "num_attention_heads": self.heads,
                "num_hidden_layers": self.layers,
            }
        if self.family == "llama":
            sizes["num_key_value_heads"] = max(self.heads // self.queries_per_key, 1)
        return transformers.AutoConfig.for_model(self.family, use_cache=False, **sizes)

    def model(self, device: str = "cuda") -> nn.Module:
        """The same weights on every call."""
        torch.manual_seed(0)
        with torch.device(device):
            base = transformers.AutoModel.from_config(self.config(), attn_implementation=ATTENTION)
        return HiddenStates(base).eval().bfloat16()

    def input(self, device: str = "cuda") -> Tensor:
        torch.manual_seed(1)
        shape = (3, 224, 224) if self.family == "vit" else (self.tokens, self.width)
        return torch.randn(self.batch, *shape, device=device, dtype=torch.bfloat16)


class HiddenStates(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base

    def forward(self, x: Tensor) -> Tensor:
        return self.base(**{"pixel_values" if x.dim() == 4 else "inputs_embeds": x}).last_hidden_state


WORKLOADS = {
    "llama-prefill": Workload("llama", 4096, 14336, 32, batch=4, tokens=1024),
    "llama-16-tokens": Workload("llama", 4096, 14336, 32, batch=16, tokens=1),
    "llama-1-token": Workload("llama", 4096, 14336, 32, batch=1, tokens=1),
    "bert-large": Workload("bert", 1024, 4096, 16, batch=32, tokens=512),
    "vit-large": Workload("vit", 1024, 4096, 16, batch=64, tokens=197),
    "gpt2-large": Workload("gpt2", 1280, 5120, 20, batch=16, tokens=1024),
}
# The shapes, at full depth, of the two models that accuracy is measured on.
SMALL_MODELS = {
    "gpt2": Workload("gpt2", 768, 3072, 12, batch=16, tokens=1024, layers=12),
    "SmolLM2-135M-Instruct": Workload("llama", 576, 1536, 9, 16, 1024, layers=30, queries_per_key=3),
}
QWEN3_30B_A3B = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
TRAINING = Workload("llama", 4096, 14336, 32, batch=2, tokens=4096, layers=2)
