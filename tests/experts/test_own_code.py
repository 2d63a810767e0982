"""Experts that a user wrote, and their gradients."""

import pytest
import torch
import torch.nn.functional as F

import fx_quant
from fx_quant import Config
from tests.experts.support import Experts, rewritten_weights, tiny_moe
from tests.support import ALL, Module, TracingBackend, error, everywhere, fp8_linear, reasons, rewrite


def tokens(count=9, per_token=2, experts=4):
    return torch.randn(count, 32).bfloat16(), torch.randint(experts, (count, per_token))


def test_a_sorted_mixture(engine):
    model, inputs = Experts().bfloat16(), tokens()
    expected = model.one_by_one(*inputs)
    lost = error(model(*inputs), expected)
    assert error(engine(model, *inputs)(*inputs), expected) < 0.5 * lost


@pytest.mark.parametrize("outputs", [16, 20])
def test_offsets_that_the_caller_gives(engine, outputs):
    weight = torch.randn(3, outputs, 32)
    model = Module(lambda m, x, ends: F.grouped_mm(x, m.w.mT, offs=ends).relu(), w=weight).bfloat16()
    x, ends = torch.randn(10, 32).bfloat16(), torch.tensor([4, 4, 10], dtype=torch.int32)
    expected = torch.cat([fp8_linear(x[:4], model.w[0]), fp8_linear(x[4:], model.w[2])]).relu()
    assert error(engine(model, x, ends)(x, ends), expected) < 0.005


@pytest.mark.parametrize(
    "between",
    [
        lambda rows, ids: rows.cumsum(0),
        lambda rows, ids: rows.flip(0),
        lambda rows, ids: rows - rows[:1],
        lambda rows, ids: rows * torch.arange(len(rows))[:, None].bfloat16(),
        lambda rows, ids: rows.view(16, -1).mT.reshape(rows.shape),
        lambda rows, ids: rows * (ids[:, None] + 1),
        lambda rows, ids: F.layer_norm(rows, (16,)),
    ],
)
def test_work_between_the_sort_and_its_undoing_keeps_its_meaning(between):
    def forward(m, x, chosen, product=torch._grouped_mm):
        ids, order = chosen.flatten().sort(stable=True)
        ends = torch.histc(ids.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
        rows = between(product(x[order // 2], m.w.mT, ends), ids)
        return torch.empty_like(rows).index_copy(0, order, rows)

    def in_fp8(x, weight, ends):
        return torch.cat(
            [fp8_linear(*each) for each in zip(x.tensor_split(ends[:-1].long()), weight.mT, strict=True)]
        )

    model, inputs = Module(forward, w=torch.randn(4, 16, 32)).bfloat16(), tokens(8)
    result, backend = rewrite(model, *inputs)
    assert backend.ops["grouped_mm"] == 1 and error(result, forward(model, *inputs, in_fp8)) < 0.005


def test_a_negative_id_counts_from_the_end_as_in_the_model():
    model = Module(lambda m, x, ids: torch.bmm(m.w[ids], x[..., None])[..., 0], w=torch.randn(4, 8, 32))
    x, ids = torch.randn(3, 32), torch.tensor([-1, 0, -3])
    result, backend = rewrite(model, x, ids)
    expected = torch.stack([*map(fp8_linear, x, model.w[ids])])
    assert backend.ops["grouped_mm"] == 1 and error(result, expected) < 1e-5


def test_auto_leaves_experts_that_would_not_get_faster():
    parts = {"small": Experts(4, 32, 48), "large": Experts(4, 2048, 768)}
    model = Module(lambda m, x, y, ids: (m.small(x, ids), m.large(y, ids)), **parts).bfloat16()
    (x, ids), y = tokens(2), torch.randn(2, 2048).bfloat16()
    report = rewrite(model, x, y, ids, config=Config(target="sm90"))[1].report()
    assert rewritten_weights(report) == {"large.up", "large.down"} and "no faster" in reasons(report)["small"]


def gradients(model, *inputs, config=None):
    inputs = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
    backend = TracingBackend(config or None)
    output = (model if config is False else torch.compile(model, backend=backend))(*inputs)
    output = output[0] if isinstance(output, tuple) else output
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    named |= {f"input {index}": each for index, each in enumerate(inputs) if each.requires_grad}
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return dict(
        zip(named, torch.autograd.grad(output, list(named.values()), direction), strict=True)
    ), backend


def assert_close_to_exact(found, exact):
    assert found and all(error(found[name], exact[name]) < 0.12 for name in found)


@pytest.mark.parametrize(
    ("family", "spelling", "recipe"),
    [
        ("qwen3_moe", "grouped_mm", "fp8_rowwise"),
        ("gpt_oss", "grouped_mm", "fp8_weight_only"),
        ("gpt_oss", "batched_mm", "fp8_rowwise"),
        ("llama4_text", None, "fp8_rowwise"),
    ],
)
def test_inputs_routers_and_experts_get_their_gradients(family, spelling, recipe):
    layer = tiny_moe(family, spelling).model.layers[0]
    block, x = getattr(layer, "mlp", None) or layer.feed_forward, torch.randn(2, 20, 32)
    found, backend = gradients(block, x, config=Config(recipe=recipe))
    assert_close_to_exact(found, gradients(block, x, config=False)[0])
    assert backend.ops["grouped_mm"] == 2


def test_an_idle_expert_gets_a_gradient_of_zero():
    found, _ = gradients(Experts().bfloat16(), *tokens(experts=3), config=ALL)
    assert found["up"][:3].any() and not found["up"][3].any() and not found["down"][3].any()


@pytest.mark.filterwarnings("ignore:fx_quant.*tile")
def test_a_lora_trains_beside_compressed_experts():
    experts, inputs = Experts(), tokens()
    experts.is_transposed = False
    parts = {"experts": experts, "lora_a": torch.randn(32, 4) / 6, "lora_b": torch.randn(4, 32) / 2}
    model = Module(lambda m, x, ids: m.experts(x + x @ m.lora_a @ m.lora_b, ids), **parts).bfloat16()
    exact, _ = gradients(model, *inputs, config=False)
    found, backend = gradients(fx_quant.compress(model, everywhere("fp8_blockwise")), *inputs)
    assert found.keys() == {"lora_a", "lora_b", "input 0"} and backend.ops["grouped_mm"] == 2
    assert_close_to_exact(found, exact)


def test_a_lora_that_is_added_to_the_stack():
    def forward(m, x, ids):
        return torch.bmm((m.w + m.b @ m.a)[ids], x[..., None])

    model = Module(forward, w=torch.randn(4, 16, 32), a=torch.randn(4, 2, 32), b=torch.randn(4, 16, 2))
    model.w.requires_grad_(False)
    inputs = torch.randn(20, 32), torch.randint(4, (20,))
    found, backend = gradients(model, *inputs, config=ALL)
    assert backend.ops["grouped_mm"] == 1 and not reasons(backend.report())
    assert_close_to_exact(found, gradients(model, *inputs, config=False)[0])


def test_a_mask_for_ids_that_were_clamped_in_place_stays():
    def forward(m, x, ids):
        ids = ids.clone()
        is_dropped = (ids >= 4).unsqueeze(-1)
        ids.clamp_(max=3)
        return torch.bmm(m.w[ids], x.unsqueeze(-1)).squeeze(-1).masked_fill(is_dropped, 0)

    model, inputs = Module(forward, w=torch.randn(4, 8, 32)), (torch.randn(3, 32), torch.tensor([1, 4, 3]))
    result, backend = rewrite(model, *inputs)
    assert backend.ops["grouped_mm"] == 1 and not result[1].any() and error(result, model(*inputs)) < 0.06


def test_rows_past_the_last_offset_do_not_set_the_scale():
    model = Module(
        lambda m, x, ends: torch._grouped_mm(x, m.w.mT, ends)[:6], w=torch.randn(2, 16, 32)
    ).bfloat16()
    x, ends = torch.randn(8, 32).bfloat16(), torch.tensor([3, 6], dtype=torch.int32)
    x[6:] = 1e30
    with pytest.warns(fx_quant.FallbackWarning, match="each has its own"):
        assert error(rewrite(model, x, ends, config=everywhere("fp8_tensorwise"))[0], model(x, ends)) < 0.06


def sorted_rows(m, x, ids):
    ids, order = ids.sort()
    ends = torch.histc(ids.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
    return order, torch._grouped_mm(x[order], m.w.mT, ends)


def test_narrow_ids_and_a_result_added_to_the_input():
    def forward(m, x, ids):
        x = x * 2
        return x.index_add_(0, *sorted_rows(m, x, ids))

    model = Module(forward, w=torch.randn(4, 32, 32) / 6).bfloat16()
    inputs = torch.randn(16, 32).bfloat16(), torch.randint(4, (16,), dtype=torch.uint8)
    assert_close_to_exact(
        gradients(model, *inputs, config=ALL)[0], gradients(model, *inputs, config=False)[0]
    )


def test_rows_go_back_into_a_tensor_of_any_layout():
    def forward(m, x, ids):
        order, rows = sorted_rows(m, x, ids)
        result = torch.zeros_like(x)
        result[order] = rows
        return result.T.view(-1)

    model = Module(forward, w=torch.randn(4, 32, 32)).bfloat16()
    inputs = torch.randn(32, 16).bfloat16().T, torch.randint(4, (16,))
    assert 0 < error(rewrite(model, *inputs)[0], model(*inputs)) < 0.06
