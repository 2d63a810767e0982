import dataclasses

import pytest
import torch
from torch import nn

import fx_quant
from fx_quant import Config, Rule
from fx_quant._base.gpus import GPUS
from fx_quant.testing import generated_code
from tests.support import ALL, EagerBackend, Module, mlp, one_linear, reasons, rewrite, rewritten


def language_model():
    def forward(m, x):
        return m.lm_head(m.tied(m.moe.experts[0](x) * m.moe.gate(x) * m.mlp.gate(x)))

    model = Module(
        forward,
        table=nn.Embedding(32, 32),
        moe=nn.ModuleDict({"gate": nn.Linear(32, 1), "experts": nn.ModuleList([nn.Linear(32, 32)])}),
        mlp=nn.ModuleDict({"gate": nn.Linear(32, 32)}),
        tied=nn.Linear(32, 32),
        lm_head=nn.Linear(32, 50),
    )
    model.tied.weight = model.table.weight
    return model


def test_auto_leaves_heads_and_routers():
    report = rewrite(language_model(), torch.randn(4, 32), config=Config())[1].report()
    assert rewritten(report) == ["moe.experts.0", "mlp.gate"]
    assert {name: reason.split(",")[0] for name, reason in reasons(report).items()} == {
        "moe.gate": "it is a MoE router",
        "tied": "it is an output head",
        "lm_head": "it is an output head",
    }


def test_the_first_matching_rule_wins_and_overrides_auto():
    config = Config(recipe=None, rules=[Rule("mlp.*", None), Rule("re:lm_head|.*gate", "fp8_rowwise")])
    report = rewrite(language_model(), torch.randn(4, 32), config=config)[1].report()
    assert rewritten(report) == ["moe.gate", "lm_head"]
    assert reasons(report)["mlp.gate"] == "the rule 'mlp.*' says so"


@pytest.mark.filterwarnings("ignore::fx_quant.FallbackWarning")
@pytest.mark.parametrize(
    ("k", "n", "tokens", "pays_off"),
    [
        (4096, 4096, None, True),
        (4096, 4096, 1, True),
        (256, 256, None, False),
        (1024, 1024, 1, False),
        (4095, 4096, None, False),
    ],
)
def test_auto_plans_for_tokens_and_target_and_not_for_the_call(k, n, tokens, pays_off):
    for rows in (1, 64):
        config = Config(tokens=tokens, target="sm90")
        (layer,) = rewrite(one_linear(k, n), torch.randn(rows, k), config=config)[1].report().layers
        assert layer.rewritten == pays_off
        assert pays_off or layer.reason.startswith("FP8 would be")


def test_auto_plans_for_the_tensors_own_gpu():
    model = Module(lambda m, x: m.small(m.large(x)), large=nn.Linear(4096, 4096), small=nn.Linear(4096, 16))
    report = generated_code(model, torch.empty(4, 4096), config=Config()).report()
    assert rewritten(report) == ["large"] and "8192 tokens on sm90" in reasons(report)["small"]


def test_a_card_without_fp8_says_so_once():
    with pytest.warns(fx_quant.FallbackWarning, match="sm80 has no FP8 units") as caught:
        code = generated_code(mlp(), torch.randn(4, 32), target="sm80")
        code.run(torch.randn(9, 32))
    assert sum(warning.category is fx_quant.FallbackWarning for warning in caught) == 1
    assert "scaled_mm" not in code.snapshot(bodies=False)


def test_strict_refuses_a_card_without_fp8():
    backend = EagerBackend(Config(select="all", strict=True))
    backend.settings = dataclasses.replace(backend.settings, simulated=GPUS["sm80"])
    for _ in range(2):
        with pytest.raises(fx_quant.FallbackError, match="sm80 has no FP8 units"):
            torch.compile(mlp(), backend=backend)(torch.randn(4, 32))


def test_an_unsupported_device():
    with pytest.warns(fx_quant.FallbackWarning, match="the device 'meta' is not supported"):
        rewrite(mlp().to("meta"), torch.empty(4, 32, device="meta"), config=ALL)
