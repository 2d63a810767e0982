"""Small mixtures of experts, and an independent fake-quantized run of them."""

import contextlib

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.support import fake_quantized, fp8_linear

_DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER |= {"vocab_size": 96, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
_DECODER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 48, "head_dim": 16},
    "mixtral": {"num_local_experts": 4, "head_dim": 16},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 48}
    | {"first_k_dense_replace": 0, **_LATENT},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48, "head_dim": 16},
}


def tiny_moe(family="qwen3_moe", spelling=None, **sizes):
    config = transformers.AutoConfig.for_model(family, **_DECODER | FAMILIES[family] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "experts" in name or "router" in name or name.endswith("gate.weight"):
            nn.init.normal_(weight, std=0.2)  # Some start as zeros.
    if spelling and family != "llama4_text":
        model.set_experts_implementation(spelling)
    return model


def stacks_of(model):
    return {name for name, weight in model.named_parameters() if weight.dim() == 3}


def rewritten_weights(report):
    return {layer.parameter for layer in report.layers if layer.rewritten}


def _expert(x, weight):
    return fp8_linear(x, weight, is_expert=True)


class _ProductsInFp8(TorchFunctionMode):
    """For the models that multiply by an expert without `F.linear`."""

    def __init__(self, model):
        super().__init__()
        self.stacks = {model.get_parameter(name).untyped_storage().data_ptr() for name in stacks_of(model)}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function.__name__ in ("matmul", "__matmul__", "bmm")
        if not (is_product and args[1].untyped_storage().data_ptr() in self.stacks):
            return function(*args, **kwargs or {})
        x, weight = args
        return _expert(x, weight.T) if weight.dim() == 2 else torch.stack([*map(_expert, x, weight.mT)])


@contextlib.contextmanager
def fake_quantized_experts(model):
    """`model` loops over its experts in Python, with every product in FP8."""
    spelling = model.config._experts_implementation
    model.config._experts_implementation = "eager"
    try:
        with fake_quantized(), _ProductsInFp8(model):
            yield
    finally:
        model.config._experts_implementation = spelling


class Experts(nn.Module):
    """A user's own mixture, with its weights as [E, N, K]. `forward` takes the tokens and their experts."""

    def __init__(self, count=4, width=32, hidden=48):
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, width, hidden) / hidden**0.5)

    def forward(self, x, chosen):
        ids, order = chosen.flatten().sort()
        counts = torch.histc(ids.float(), len(self.up), 0, len(self.up) - 1)
        offsets = counts.cumsum(0, dtype=torch.int32)
        hidden = F.silu(torch._grouped_mm(x[order // chosen.shape[1]], self.up.mT, offsets))
        rows = torch._grouped_mm(hidden, self.down.mT, offsets)
        return torch.empty_like(rows).index_copy(0, order, rows).view(*chosen.shape, -1).sum(1)

    def one_by_one(self, x, chosen, linear=_expert):
        def output(row, expert):
            return linear(F.silu(linear(row, self.up[expert])), self.down[expert])

        return torch.stack([sum(output(row, e) for e in ids) for row, ids in zip(x, chosen, strict=True)])
