"""Stock models, called as people call them: with transformers' own attention, masks and experts."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks import timing
from benchmarks.models import kernel_times
from benchmarks.output import Row
from benchmarks.variants import VARIANTS
from benchmarks.workloads import ATTENTION, QWEN3_30B_A3B, WORKLOADS, Workload
from fx_quant.cli.timing import race as race_calls


@dataclass(frozen=True)
class Call:
    build: Callable[[], nn.Module]
    inputs: Callable[[], dict[str, Any]]

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.build().eval().bfloat16()


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _stock(workload: Workload, shortest: int | None = None, **options: Any) -> Call:
    def inputs() -> dict[str, Any]:
        lengths = torch.linspace(shortest or 0, workload.tokens, workload.batch, device="cuda").long()
        mask = (torch.arange(workload.tokens, device="cuda") < lengths[:, None]).long()
        return {"inputs_embeds": workload.input(), "attention_mask": mask if shortest else None}

    return Call(lambda: transformers.AutoModel.from_config(workload.config(), **options), inputs)


def _experts(config: Any, batch: int, tokens: int) -> Call:
    """As in `generate()`, transformers copies the chosen experts for one token, and else sorts the tokens."""
    implementation = "batched_mm" if batch * tokens == 1 else "grouped_mm"

    def build() -> nn.Module:
        return transformers.AutoModel.from_config(
            copy.deepcopy(config), experts_implementation=implementation
        )

    return Call(build, lambda: {"inputs_embeds": _random(batch, tokens, config.hidden_size)})


def _diffusion(name: str, **sizes: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import diffusers

        return getattr(diffusers, name)(**sizes)

    return build


def _flux_inputs() -> dict[str, Any]:
    states = {"hidden_states": _random(1, 4096, 64), "encoder_hidden_states": _random(1, 512, 4096)}
    places = {"img_ids": _random(4096, 3), "txt_ids": _random(512, 3)}
    return states | places | {"pooled_projections": _random(1, 768), "timestep": _random(1)}


def _wan_inputs() -> dict[str, Any]:
    states = {"hidden_states": _random(1, 16, 21, 60, 104), "encoder_hidden_states": _random(1, 512, 4096)}
    return states | {"timestep": torch.full((1,), 500, device="cuda")}


_BERT, _LLAMA = WORKLOADS["bert-large"], WORKLOADS["llama-prefill"]
_QWEN3 = transformers.Qwen3MoeConfig(**QWEN3_30B_A3B, num_hidden_layers=2, use_cache=False)
_MIXTRAL = transformers.MixtralConfig(num_hidden_layers=1, use_cache=False)
CALLS = {
    "bert-stock": _stock(_BERT),
    "bert-padded": _stock(_BERT, shortest=128),
    "llama-padded": _stock(replace(_LLAMA, tokens=2048), shortest=512),
    # With no mask, so that the baseline runs cuDNN's causal kernel.
    "llama-32k": _stock(replace(_LLAMA, batch=1, tokens=32768, layers=2), attn_implementation=ATTENTION),
    "moe-prefill": _experts(_QWEN3, 4, 1024),
    "moe-1-token": _experts(_QWEN3, 1, 1),
    **{f"moe-{tokens}-tokens": _experts(_QWEN3, 1, tokens) for tokens in (4, 16, 64, 256, 1024)},
    "moe-16384-tokens": _experts(_QWEN3, 16, 1024),
    "mixtral-layer": _experts(_MIXTRAL, 4, 1024),
    "flux": Call(_diffusion("FluxTransformer2DModel", num_layers=1, num_single_layers=2), _flux_inputs),
    "wan": Call(
        _diffusion("WanTransformer3DModel", num_attention_heads=12, ffn_dim=8960, num_layers=2), _wan_inputs
    ),
}
_LONG = "llama-32k", "flux", "wan"


def race(name: str) -> Iterator[Row]:
    call, inputs = CALLS[name], CALLS[name].inputs()
    models = {variant: VARIANTS[variant](call.model()) for variant in ("bf16", "torchao", "fx_quant")}
    if name in _LONG:
        models["8-bit attention"] = VARIANTS["fx_quant"](call.model(), attention="8bit")
    calls = {variant: functools.partial(model, **inputs) for variant, model in models.items()}
    # It reads its mask on the host, so it cannot be captured.
    eager = functools.partial(call.model(), **inputs)
    exact = eager()[0].float()
    errors = {variant: ((each()[0] - exact).norm() / exact.norm()).item() for variant, each in calls.items()}
    times = race_calls(
        {"eager": eager} | {variant: timing.capture([each]).replay for variant, each in calls.items()}
    )
    for ours in list(calls)[2:]:
        yield {
            "workload": name if ours == "fx_quant" else f"{name}, {ours}",
            **{f"{peer} µs": times[peer] for peer in ("eager", "bf16", "torchao")},
            "fx_quant µs": times[ours],
            "over eager": times["eager"] / times[ours],
            "over bf16": times["bf16"] / times[ours],
            "error": errors[ours],
        }


def profile(name: str, variant: str) -> Iterator[Row]:
    call = functools.partial(VARIANTS[variant](CALLS[name].model()), **CALLS[name].inputs())
    yield from ({"workload": name, **row} for row in kernel_times(timing.capture([call]).replay))
