import contextlib
import logging
import runpy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import fx_quant
from fx_quant import passes
from fx_quant._base.gpus import GPUS
from fx_quant.graph import subgraphs
from fx_quant.graph.nodes import op_name
from tests.passes.test_gates import gated_mlp
from tests.passes.test_rotary import by_channel
from tests.support import (
    ALL,
    SAME_BUT_FOR_ROUNDING,
    EagerBackend,
    Module,
    assert_is_fp8,
    error,
    everywhere,
    mlp,
    reasons,
    reference,
    rewrite,
)


def test_default_passes_is_fresh_and_exported_by_name():
    fx_quant.default_passes().clear()
    assert all(getattr(passes, each.__name__) is each for each in fx_quant.default_passes())
    assert passes.quantize_linears in fx_quant.default_passes()


# A case gives a model on which one pass has work to do, its input, and what it must compute without
# that pass if that is not FP8 throughout.


def norm_and_activation():
    return mlp(), torch.randn(4, 32), None


def shared_region():
    region = torch.compiler.nested_compile_region(lambda block, x: block(x))
    parts = {"first": mlp(), "second": mlp(), "fc": nn.Linear(32, 8)}
    model = Module(lambda m, x: m.fc(region(m.second, region(m.first, x))), **parts)
    return model, torch.randn(4, 32), lambda x: reference(model.fc, model.second(model.first(x)))


def attention():
    parts = {"attention": nn.MultiheadAttention(32, 2), "fc": nn.Linear(32, 8)}
    model = Module(lambda m, x: m.fc(m.attention(x, x, x)[0]), **parts)
    return model, torch.randn(5, 2, 32), lambda x: reference(model.fc, model.attention(x, x, x)[0])


def idle_dropout():
    return nn.Sequential(nn.LayerNorm(32), nn.Dropout(), nn.Linear(32, 8)).eval(), torch.randn(4, 32), None


def matmul():
    model = Module(lambda m, x: m.fc(x @ m.matrix), matrix=torch.randn(32, 32), fc=nn.Linear(32, 8))
    return model, torch.randn(4, 32), lambda x: reference(model.fc, x @ model.matrix)


def sharded_linear():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    model = Module(lambda m, x: m.fc(m.split(x)), split=nn.Linear(32, 32), fc=nn.Linear(32, 8))
    # A fake group's scatter would leave the shards uninitialized.
    parallelize_module(model.split, init_device_mesh("cpu", (1,)), ColwiseParallel(), src_data_rank=None)
    return model, torch.randn(4, 32), lambda x: reference(model.fc, model.split(x))


def nothing_quantized():
    model = mlp()
    return model, torch.randn(4, 32), model


def experts():
    model = Module(lambda m, x: m.fc(x @ m.stack), stack=torch.randn(2, 32, 32), fc=nn.Linear(32, 8))
    return model, torch.randn(2, 4, 32), lambda x: reference(model.fc, x @ model.stack)


def siblings():
    model = Module(lambda m, x: m.a(x) + m.b(x), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    return model, torch.randn(4, 32), None


def rotary_table():
    model = Module(lambda m, x: m.fc(x) * m.angles.cos(), fc=nn.Linear(32, 8))
    model.register_buffer("angles", torch.randn(3, 8))
    return model, torch.randn(5, 3, 32), None


def patch_embedding():
    parts = {"embed": nn.Conv2d(3, 32, 4, stride=4), "fc": nn.Linear(32, 8)}
    model = Module(lambda m, image: m.fc(m.embed(image).flatten(2).mT), **parts)
    return model.bfloat16(), torch.randn(2, 3, 8, 8).bfloat16(), None


def masked_attention():
    def forward(m, x):
        return m.fc(torch.nn.functional.scaled_dot_product_attention(x, x, x, x[..., :5] > -1))

    return Module(forward, fc=nn.Linear(32, 8)).half(), torch.randn(2, 2, 5, 32).half(), None


def repeated_input():
    model = Module(lambda m, x: m.a(x.sin()) + m.b(x.sin()), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    return model, torch.randn(4, 32), None


def concatenation():
    return Module(lambda m, x: m.fc(torch.cat([x, -x], 1)), fc=nn.Linear(64, 8)), torch.randn(4, 32), None


def rotary_embedding():
    model = Module(
        lambda m, x: m.fc(by_channel(x, x[:, :, :1].cos(), x[:, :, :1].sin())), fc=nn.Linear(32, 8)
    )
    return model, torch.randn(2, 4, 2, 32), None


def gated():
    model = gated_mlp()
    return model, torch.randn(4, 32), lambda x: rewrite(model, x, config=everywhere("int8"))[0]


def with_a_loss():
    def forward(model, x):
        with torch.enable_grad():
            return F.cross_entropy(model.head(model.fc(x)), torch.arange(4))

    return Module(forward, fc=nn.Linear(32, 32), head=nn.Linear(32, 64)), torch.randn(4, 32), None


def with_an_adapter():
    def forward(model, x):
        with torch.enable_grad():
            return model.fc(x) + 0.01 * model.lora_b(model.lora_a(x))

    parts = {"lora_a": nn.Linear(32, 4, bias=False), "lora_b": nn.Linear(4, 32, bias=False)}
    return Module(forward, fc=nn.Linear(32, 32), **parts), torch.randn(4, 32), None


CASES = {
    passes.fuse_losses: with_a_loss,
    passes.speed_up_adapters: with_an_adapter,
    passes.fuse_rotary: rotary_embedding,
    passes.fuse_gates: gated,
    passes.share_inputs: repeated_input,
    passes.fuse_concatenations: concatenation,
    passes.quantize_attention: masked_attention,
    passes.speed_up_masks: masked_attention,
    passes.inline_regions: shared_region,
    passes.expand_attention: attention,
    passes.drop_identities: idle_dropout,
    passes.canonicalize_linears: matmul,
    passes.localize_shards: sharded_linear,
    passes.quantize_linears: nothing_quantized,
    passes.quantize_experts: experts,
    passes.merge_siblings: siblings,
    passes.fuse_norms: norm_and_activation,
    passes.fuse_activations: norm_and_activation,
    passes.store_rotary_tables: rotary_table,
    passes.unfold_patches: patch_embedding,
}


@pytest.fixture
def no_process_group_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.usefixtures("no_process_group_left")
@pytest.mark.parametrize("dropped", fx_quant.default_passes())
@torch.no_grad()
def test_any_pass_can_be_dropped(dropped):
    assert dropped in CASES, f"Add a model on which {dropped.__name__} has work to do."
    model, x, expected = CASES[dropped]()

    def run(chosen):
        torch.compiler.reset()
        wants_8_bits = dropped is passes.quantize_attention
        recipe = "int8" if dropped is passes.fuse_gates else "fp8_rowwise"
        config = everywhere(recipe, attention="8bit" if wants_8_bits else "exact")
        if dropped in (passes.fuse_losses, passes.speed_up_adapters):
            config = everywhere(
                recipe, rules=[fx_quant.Rule("lora_*" if hasattr(model, "lora_a") else "head", None)]
            )
        backend = EagerBackend(config, chosen, simulated=GPUS["sm90"])
        result = torch.compile(model, backend=backend)(x)
        parts = [part for gm in backend.graphs for part in subgraphs.walk(gm)]
        return result, [
            op_name(n) or str(n.target) for part in parts for n in part.graph.nodes if n.op.startswith("call")
        ]

    _, all_calls = run(fx_quant.default_passes())
    is_all_lost = dropped in (passes.quantize_linears, passes.quantize_attention)
    with pytest.warns(fx_quant.FallbackWarning) if is_all_lost else contextlib.nullcontext():
        result, calls = run([each for each in fx_quant.default_passes() if each is not dropped])
    assert calls != all_calls
    assert error(result, expected(x) if expected else reference(model, x)) < SAME_BUT_FOR_ROUNDING


def test_passes_in_reverse_and_twice():
    model, x = mlp(), torch.randn(4, 32)
    result, backend = rewrite(model, x, passes=fx_quant.default_passes()[::-1] * 2)
    assert backend.ops == {"layernorm_fp8": 1, "activation_fp8": 1, "scaled_mm": 2}
    assert_is_fp8(result, model, x)


def test_no_passes_is_not_silent():
    with pytest.warns(fx_quant.FallbackWarning, match="nothing was rewritten"):
        backend = rewrite(mlp(), torch.randn(4, 32), passes=[])[1]
    assert reasons(backend.report()) == {"up": "no pass rewrote it", "down": "no pass rewrote it"}


def test_a_pass_sees_the_context_and_adds_plain_fx_nodes():
    seen = []

    def clip_inputs(gm, ctx):
        for linear in ctx.linears(gm):
            seen.append((linear.name, linear.in_features, linear.out_features, ctx.target, ctx.config))
            with gm.graph.inserting_before(linear.node):
                linear.node.replace_input_with(
                    linear.input, gm.graph.call_method("clamp", (linear.input, -1, 1))
                )

    model, x = mlp(), torch.randn(4, 32)
    result, backend = rewrite(model, x, passes=[clip_inputs, *fx_quant.default_passes()])
    assert seen == [("up", 32, 64, "cpu", ALL), ("down", 64, 32, "cpu", ALL)]
    for layer in (model.up, model.down):
        layer.register_forward_pre_hook(lambda _, args: args[0].clamp(-1, 1))
    assert backend.ops["scaled_mm"] == 2 and error(result, reference(model, x)) < 1e-5


def test_the_example_pass(capsys, request):
    runpy.run_path(str(request.config.rootpath / "examples" / "custom_pass.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert sorted(line[0] for line in lines if line.endswith("it feeds attention's softmax")) == ["a", "b"]
    assert lines[-1].startswith("2 of 4 linears rewritten")


def test_logging_shows_what_each_pass_did(caplog):
    with caplog.at_level(logging.INFO, "fx_quant"):
        rewrite(mlp(), torch.randn(4, 32))
    assert "fx_quant.layernorm_fp8 +1, fx_quant.quantize -1, layer_norm -1" in caplog.text
    assert "graph after" not in caplog.text
    with caplog.at_level(logging.DEBUG, "fx_quant"):
        rewrite(mlp(), torch.randn(4, 32))
    assert caplog.text.count("graph after") == len(fx_quant.default_passes())
