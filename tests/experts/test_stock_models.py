"""transformers' mixtures of experts, against an independent fake-quantized eager run."""

import pytest
import torch

import fx_quant
from fx_quant import Config, FallbackWarning, Rule
from fx_quant.testing import generated_code
from tests.experts.support import FAMILIES, fake_quantized_experts, rewritten_weights, stacks_of, tiny_moe
from tests.support import ALL, EagerBackend, Module, error, reasons, rewrite


def block_of(model):
    """The router and the experts of the first layer, as a model from rows to rows."""
    layer = model.model.layers[0]

    def forward(m, x):
        output = m.mlp(x)
        return (output[0] if isinstance(output, tuple) else output).view_as(x)

    return Module(forward, mlp=layer.mlp if hasattr(layer, "mlp") else layer.feed_forward)


def typical_error(actual, expected):
    """In 16 bits a few tokens go to another expert, and a few codes round the other way."""
    return ((actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).median()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.version_dependent
def test_every_expert_is_rewritten(family):
    model, tokens, backend = tiny_moe(family), torch.randint(2, 96, (2, 9)), EagerBackend()
    with torch.no_grad():
        result = torch.compile(model, backend=backend, fullgraph=True)(tokens, use_cache=False).logits
    with fake_quantized_experts(model):
        assert error(result, model(tokens).logits) < 1e-4
    assert stacks_of(model) <= rewritten_weights(backend.report()) and not reasons(backend.report())
    assert backend.ops["grouped_mm"] == 2
    shapes = {layer.parameter: layer.shape for layer in backend.report().layers}
    assert all(shapes[name] == model.get_parameter(name).shape for name in stacks_of(model))


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("family", "spelling", "dtype"),
    [
        ("qwen3_moe", "grouped_mm", torch.bfloat16),
        ("mixtral", "batched_mm", torch.bfloat16),
        ("deepseek_v3", "grouped_mm", torch.float16),
        ("gpt_oss", "grouped_mm", torch.bfloat16),
        ("gpt_oss", "grouped_mm", torch.float16),
        ("gpt_oss", "batched_mm", torch.bfloat16),
        ("llama4_text", None, torch.bfloat16),
    ],
    ids=str,
)
def test_each_spelling_in_16_bits(family, spelling, dtype):
    model = tiny_moe(family, spelling).to(dtype)
    block, x = block_of(model), torch.randn(2, 20, 32, dtype=dtype)
    result, backend = rewrite(block, x, fullgraph=True)
    with fake_quantized_experts(model):
        fake = block(x)
    with torch.no_grad():
        assert typical_error(result, fake) < 0.4 * typical_error(block(x), fake)
    assert stacks_of(block) <= rewritten_weights(backend.report())


@pytest.mark.parametrize(
    ("family", "spelling"), [("qwen3_moe", "batched_mm"), ("gpt_oss", "grouped_mm"), ("llama4_text", None)]
)
def test_the_generated_kernels_at_any_length(kernels, family, spelling):
    model = tiny_moe(family, spelling)
    run = kernels(block_of(model), torch.randn(1, 5, 32), dynamic=True)
    for length in (5, 23):
        result = run(x := torch.randn(1, length, 32))
        with fake_quantized_experts(model):
            assert typical_error(result, block_of(model)(x)) < 0.004


@pytest.mark.parametrize(("spelling", "tokens"), [("grouped_mm", 64), ("batched_mm", 1)])
def test_no_launch_sorts_gathers_or_copies_for_the_model(spelling, tokens):
    experts = tiny_moe("qwen3_moe", spelling, num_experts=16).bfloat16().model.layers[0].mlp.experts
    model = Module(lambda m, x: m.experts(x, *reversed(x[:, :16].topk(8))), experts=experts)
    code = generated_code(model, torch.empty(tokens, 32, dtype=torch.bfloat16))
    kinds = [launch.kind for launch in code.launches if launch.variant not in ("sort", "topk")]
    assert kinds == ["quantize", "grouped_mm", "activation_fp8", "grouped_mm", "pointwise"]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.version_dependent
def test_ids_past_the_last_expert_add_nothing(family):
    model = tiny_moe(family, "grouped_mm")
    experts, x, weights = model.model.layers[0].mlp.experts, torch.randn(12, 32), torch.rand(12, 2)
    experts._is_expert_parallel = True
    chosen = torch.stack([torch.randperm(experts.num_experts + 1)[:2] for _ in x])
    is_here = chosen < experts.num_experts
    result, backend = rewrite(experts, x, chosen, weights)
    with fake_quantized_experts(model):
        assert error(result, experts(x, chosen * is_here, weights * is_here)) < 1e-5
    assert not is_here.all() and backend.ops["grouped_mm"] == 2 and "sort" not in backend.graphs[0].code


def test_by_default_the_router_stays_exact():
    model = tiny_moe("mixtral")
    report = rewrite(model, torch.randint(2, 96, (2, 9)), config=Config())[1].report()
    assert "MoE router" in reasons(report)["model.layers.0.mlp.gate"]
    attention, experts, router, head = 4 * 32 * 32, 4 * 3 * 32 * 48, 4 * 32, 96 * 32
    assert report.coverage == pytest.approx((attention + experts) / (attention + experts + router + head))


@pytest.mark.parametrize(
    ("pattern", "left"),
    [("*.experts", ["gate_up_proj", "down_proj"]), ("*.experts.down_proj", ["down_proj"])],
)
def test_rules_name_a_module_or_one_stack(pattern, left):
    block, x = block_of(tiny_moe()), torch.randn(2, 9, 32)
    config = Config(select="all", rules=[Rule(pattern, None)])
    result, backend = rewrite(block, x, config=config)
    assert stacks_of(block) - rewritten_weights(backend.report()) == {f"mlp.experts.{name}" for name in left}
    assert backend.ops["grouped_mm"] == 2 - len(left) and 0 < typical_error(result, block(x)) < 0.1


def test_the_eager_loop_is_reported_with_the_setting_that_avoids_it():
    block = block_of(tiny_moe("mixtral", "eager"))
    with pytest.warns(FallbackWarning, match=r"set_experts_implementation\('grouped_mm'\)"):
        rewrite(block, torch.randn(1, 3, 32), config=ALL)
    assert "set_experts_implementation" in reasons(fx_quant.report(block))["mlp.experts"]
