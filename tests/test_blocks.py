"""`fx_quant.compile` compiles each kind of block once, and every block still gets its own result."""

import copy
import pickle
from unittest import mock

import accelerate
import diffusers
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import fx_quant
from fx_quant import Config, Rule
from fx_quant.runtime import runner
from fx_quant.runtime.backend import Backend
from tests import families
from tests.support import ALL, Module, error, fake_quantized, reasons, reference, rewritten, tiny_lm
from tests.test_generate import WITH_OUTPUTS, along, fast, own_loop, prompt

pytestmark = pytest.mark.usefixtures("references_on_a_cpu")
# These compare fp32 with fp32, so only a rare code rounds the other way.
CLOSE = 0.008


class Block(nn.Module):
    def __init__(self, index, use=lambda block, x: x):
        super().__init__()
        self.index, self.use, self.gain = index, use, 1.0
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return self.use(self, self.down(self.up(x).relu()) * self.gain)


def side_by_side(model, x):
    return torch.stack([block(x) for block in model.blocks])


def stack(count=5, forward=side_by_side, use=lambda block, x: x, **parts):
    return Module(forward, blocks=nn.ModuleList(Block(index, use) for index in range(count)), **parts)


def tokens(length):
    return torch.randint(2, 96, (2, length))


def generating(model, length):
    return model.generate(tokens(length), max_new_tokens=3, min_new_tokens=3, use_cache=True)


def t5(layers):
    sizes = {
        "d_model": 32,
        "d_ff": 32,
        "d_kv": 16,
        "num_heads": 2,
        "vocab_size": 96,
        "decoder_start_token_id": 0,
    }
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, num_layers=layers)).eval()


def experts(layers):
    sizes = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "num_key_value_heads": 2,
    }
    return tiny_lm("qwen3_moe", num_hidden_layers=layers, **sizes).bfloat16()


def flux(layers):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "in_channels": 16}
    return diffusers.FluxTransformer2DModel(
        **sizes,
        num_layers=layers,
        num_single_layers=layers,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    ).eval()


@torch.no_grad()
def denoising(model, length):
    text, pooled, time = torch.randn(1, 5, 32), torch.randn(1, 32), torch.ones(1)
    return model(torch.randn(1, length, 16), text, pooled, time, torch.zeros(length, 3), torch.zeros(5, 3))


def checkpointed(layers):
    model = tiny_lm(num_hidden_layers=layers).train()
    model.gradient_checkpointing_enable()
    return model


def training(model, length):
    model(tokens(length), labels=tokens(length)).loss.backward()


JOBS = {
    "a decoder": (lambda layers: tiny_lm(num_hidden_layers=layers), generating),
    "an encoder-decoder": (t5, generating),
    "experts": (experts, generating),
    "diffusion": (flux, denoising),
    "training": (checkpointed, training),
}


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    "job", [job if job == "a decoder" else pytest.param(job, marks=pytest.mark.slow) for job in JOBS]
)
def test_depth_and_length_cost_no_graph_and_no_pass(job):
    build, call = JOBS[job]

    def counts(model, length):
        counters.clear()
        with mock.patch.object(runner, "rewrite", wraps=runner.rewrite) as rewrite:
            call(model, length)
        return counters["stats"]["unique_graphs"], rewrite.call_count

    found = []
    for layers in (4, 16):
        model = build(layers)
        fx_quant.compile(model, ALL)
        found.append(counts(model, 9))
        assert counts(model, 14) == (0, 0)
        report = fx_quant.report(model)
        assert not reasons(report) and len(report.layers) > 4 * layers
    assert found[0] == found[1] and found[0][0] == found[0][1]


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    "use",
    [
        lambda block, x: x * (block.index + 1),
        lambda block, x: x / float(block.index + 1) ** 0.5,
        lambda block, x: -x if block.index % 3 == 2 else x,
        lambda block, x: x * (-1) ** block.index * {"3": 5}.get("{}".format(block.index), 1),  # noqa: UP032
        lambda block, x: x * [1, 2, 3, 4, 5][block.index],
        lambda block, x: x * len(f"{block.index}{block.index // 2}") * {"0": 1}.get(str(block.index), 2),
    ],
)
@torch.no_grad()
def test_a_block_may_use_its_index(use):
    model, x = stack(use=use), torch.randn(4, 32)
    expected = reference(model, x)
    fx_quant.compile(model, ALL)
    assert error(model(x), expected, dim=(1, 2)) < CLOSE and len(rewritten(fx_quant.report(model))) == 10


@pytest.mark.parametrize(
    "use",
    [
        lambda block, x: x / x.abs().max().item() if x.sum() > 0 else -x,
        lambda block, x: torch.stack([x[: row + 1].mean(0) for row in range(len(x))]),
    ],
    ids=["graph break", "loop over the length"],
)
@torch.no_grad()
def test_a_block_that_cannot_be_one_graph_is_compiled_in_parts(use):
    model = stack(use=use)
    stock = copy.deepcopy(model)
    fx_quant.compile(model, ALL)
    for index, x in enumerate(torch.randn(length, 32) for length in (4, 5, 6, 7, 20)):
        expected = reference(stock, x)
        counters.clear()
        assert error(model(x), expected, dim=(1, 2)) < CLOSE and (index < 3 or not counters["stats"])
    assert len(rewritten(fx_quant.report(model))) == 10


@torch.no_grad()
def test_no_number_of_variants_sends_a_block_to_its_own_precision():
    model, x = stack(7), torch.randn(4, 32)
    for index, block in enumerate(model.blocks):
        block.use = lambda block, x, name=str(index): x * (1 + int(name))
    expected = reference(model, x)
    fx_quant.compile(model, ALL)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert error(model(x), expected, dim=(1, 2)) < CLOSE
        with torch.compiler.set_stance("fail_on_recompile"):
            assert error(model(x), expected, dim=(1, 2)) < CLOSE


@torch.no_grad()
def test_blocks_that_look_alike_but_differ_match_the_whole_graph():
    model, x = stack(8), torch.randn(4, 32) + 1
    lora = peft.LoraConfig(target_modules=["blocks.6.up"], init_lora_weights=False)
    peft.inject_adapter_in_model(lora, model)
    model.blocks[4].gain = 2.0
    model.blocks[5].up.register_forward_hook(lambda module, inputs, output: -output)
    rules = [Rule("blocks.1.up", None), Rule("blocks.2.*", "int8")]
    config = Config(select="all", rules=rules, means={"blocks.3.up.weight": torch.ones(32)})
    whole = fx_quant.backend(config)
    expected = torch.compile(copy.deepcopy(model), backend=whole)(x)
    by_block = fx_quant.compile(model, config)
    assert torch.equal(model(x), expected)
    assert set(by_block.report().layers) == set(fx_quant.report(model).layers) == set(whole.report().layers)


@pytest.mark.parametrize("is_compressed", [False, True])
@torch.no_grad()
def test_linears_outside_the_blocks_are_quantized(is_compressed):
    def forward(m, x):
        x = side_by_side(m, m.first(x))
        scaled = (2 * m.halved.data.to(x.dtype)).chunk(2)[1]
        products = F.linear(x, m.bare), x @ m.turned.weight.T, torch.einsum("...k,nk->...n", x, scaled)
        return torch.stack([*products, m.blocks[0].down(m.blocks[0].up(x))])

    parts = {"first": nn.Linear(32, 32), "turned": nn.Linear(32, 32), "bare": torch.randn(32, 32)}
    model, x = stack(forward=forward, halved=torch.randn(64, 32).half(), **parts), torch.randn(4, 32)
    model = fx_quant.compress(model, ALL) if is_compressed else model
    whole = fx_quant.backend(ALL)
    expected = torch.compile(copy.deepcopy(model), backend=whole)(x)
    by_block = fx_quant.compile(model, ALL)
    assert torch.equal(model(x), expected)
    assert sorted(rewritten(by_block.report())) == sorted(rewritten(whole.report()))


def test_a_weight_that_is_edited_between_the_blocks_is_used_as_it_then_is():
    edits = (
        lambda w: w[0].zero_(),
        lambda w: w.diagonal().fill_(0),
        lambda w: w.view(-1).__setitem__(slice(40), 0),
        lambda w: w.data[0].zero_(),
        lambda w: torch.add(w.detach(), 1, out=w.detach()),
        lambda w: F.relu(w, inplace=True),
        lambda w: setattr(w, "data", w.data.sign()),
        lambda w: w.register_hook(torch.neg),
    )

    def forward(m, x, edit):
        edit(weight := m.bare * 2)
        return side_by_side(m, x), x @ weight

    model, x = stack(forward=forward, bare=nn.Parameter(torch.randn(32, 32))), torch.randn(4, 32)
    stock = copy.deepcopy(model)
    fx_quant.compile(model, ALL)
    for edit in edits:
        found = [(y := each(x, edit)[1], *torch.autograd.grad(y.sum(), each.bare)) for each in (model, stock)]
        torch.testing.assert_close(*found)
    assert len(rewritten(fx_quant.report(model))) == 10


def test_the_gradient_of_a_weight_that_a_graph_makes_again_is_refused():
    def forward(m, x, observe):
        observe(y := side_by_side(m, x) @ (weight := m.bare * 2), weight)
        return y

    model = stack(forward=forward, bare=nn.Parameter(torch.randn(32, 32)))
    fx_quant.compile(model, ALL)
    for observe in (lambda y, w: w.register_hook(torch.neg), lambda y, w: torch.autograd.grad(y.sum(), w)):
        with pytest.raises(RuntimeError, match="no gradient reaches it"):
            model(torch.randn(4, 32), observe)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_a_linear_outside_the_blocks_in_fp8(reentrant):
    def gradient(call):
        torch.manual_seed(0)
        model = stack(3, lambda m, x: side_by_side(m, call(m.first, x)), first=nn.Linear(32, 32))
        fx_quant.compile(model, ALL)
        model(torch.randn(4, 32, requires_grad=True)).square().sum().backward()
        return model.first.weight.grad

    checkpointed = gradient(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant))
    assert torch.equal(checkpointed, gradient(lambda layer, x: layer(x)))


@torch.no_grad()
def test_rules_follow_the_names_after_a_block_is_deleted():
    model, x = stack(), torch.randn(4, 32)
    fx_quant.compile(model, Config(select="all", rules=[Rule("blocks.0.*", None)]))
    model(x)
    del model.blocks[0]
    with torch.compiler.set_stance("force_eager"):
        exact = model.blocks[0](x)
    assert torch.equal(model(x)[0], exact) and len(rewritten(fx_quant.report(model))) == 6


@torch.no_grad()
def test_two_models_that_share_blocks_keep_their_own_configs():
    first, x = stack(3), torch.randn(4, 32)
    second, expected = Module(side_by_side, blocks=first.blocks), reference(first, x)
    fx_quant.compile(first, ALL)
    fx_quant.compile(second, Config(select="all", recipe="int4"))
    for _ in range(2):
        assert error(first(x), expected) < CLOSE < error(second(x), expected)


@pytest.mark.slow
@torch.no_grad()
def test_offloading_after_compiling_keeps_the_names_right():
    model, x = tiny_lm(num_hidden_layers=8), tokens(6)
    expected = reference(model, x).logits
    fx_quant.compile(model, ALL)
    accelerate.cpu_offload(model, "cpu")
    assert error(model(x).logits, expected) < CLOSE and fx_quant.report(model).coverage == 1


@pytest.mark.slow
def test_diffusers_still_knows_its_blocks():
    model = flux(3)
    fx_quant.compile(model, ALL)
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
    with model.cache_context("image"):
        assert all(denoising(model, 9).sample.isfinite().all() for _ in range(2))
    assert fx_quant.report(model).coverage == 1


@torch.no_grad()
def test_a_model_that_changes_or_is_copied_stays_quantized():
    model, x = (
        nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64) for _ in range(3))).eval(),
        torch.randn(4, 32),
    )
    fx_quant.compile(model, ALL)
    model(x)
    model.append(nn.TransformerEncoderLayer(32, 2, 64).eval())
    first = model(x)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(each(x), first) and len(rewritten(fx_quant.report(each))) == 16


@pytest.mark.version_dependent
@torch.no_grad()
def test_a_block_may_read_the_cache_of_another():
    model = tiny_lm(num_hidden_layers=4, use_cache=True, initializer_range=0.2)

    def add_the_first_layers_keys(module, args, kwargs, output):
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        gain = {"layer 3": 2}.get("layer {}".format(module.layer_idx), 1)  # noqa: UP032
        return output[0] + gain * cache.layers[module.layer_idx // 2].keys.transpose(1, 2).flatten(2), output[
            1
        ]

    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(add_the_first_layers_keys, with_kwargs=True)
    x = tokens(6)
    expected = reference(model, x)
    fx_quant.compile(model, ALL)
    assert error(model(x).logits, expected.logits) < CLOSE and fx_quant.report(model).coverage == 1


@pytest.mark.version_dependent
def test_gradients_match_the_whole_graph(device, monkeypatch):
    if device == "cpu":  # AOTAutograd then traces the backward pass inside transformers' checkpoint.
        tracing = torch._dynamo.lookup_backend("aot_eager")
        monkeypatch.setattr(Backend, "compile_graph", lambda self, gm, inputs, patches: tracing(gm, inputs))
    model, x = checkpointed(3).to(device), tokens(8).to(device)
    whole = copy.deepcopy(model)
    fx_quant.compile(model, ALL)
    fx_quant.compile(whole, ALL, fullgraph=True)
    for each in (model, whole):
        each(x, labels=x).loss.backward()
    ours, theirs = (torch.cat([each.grad.flatten() for each in m.parameters()]) for m in (model, whole))
    assert error(ours, theirs) < (
        CLOSE if device == "cpu" else 0.05
    )  # A GPU's two compiles round differently.


@pytest.mark.gpu
@pytest.mark.parametrize("build", [lambda: tiny_lm(num_hidden_layers=3), lambda: t5(3)], ids=["llama", "t5"])
def test_steps_between_blocks_are_replayed_in_16_bits(build, caplog):
    model = build().cuda().bfloat16()
    fx_quant.compile(model, ALL)
    for length in (70, 40):
        inputs = prompt(model, length=length) | WITH_OUTPUTS | {"max_new_tokens": 6, "use_cache": True}
        actual = fast(model, caplog, **inputs)
        with torch.compiler.set_stance("force_eager"), fake_quantized():
            expected = own_loop(model, **inputs, **along(actual))
        assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 0.12


@torch.no_grad()
def test_a_call_that_bypasses_forward_is_quantized():
    model, x = tiny_lm(num_hidden_layers=3), tokens(6)
    with fake_quantized():
        expected = model.model(x).last_hidden_state
    fx_quant.compile(model, ALL)
    assert error(model.model(x).last_hidden_state, expected) < CLOSE


@torch.no_grad()
def test_a_config_that_does_nothing_is_announced():
    model = stack(unused=nn.Linear(32, 32))
    fx_quant.compile(model, Config(recipe=None))
    with pytest.warns(fx_quant.FallbackWarning, match="nothing was rewritten"):
        model(torch.randn(4, 32))
    fx_quant.compile(model, Config(attention="8bit", select="all"))
    with pytest.warns(fx_quant.FallbackWarning, match="has no effect"):
        model(torch.randn(4, 32))


@pytest.mark.parametrize("progress", [True, False])
@torch.no_grad()
def test_only_a_call_that_compiles_shows_progress(capsys, progress):
    model, shown = stack(), []
    fx_quant.compile(model, ALL, progress=progress)
    for _ in range(2):
        model(torch.randn(4, 32))
        shown.append("fx_quant: compiled Block in " in capsys.readouterr().err)
    assert shown == [progress, False]


@pytest.mark.version_dependent
@torch.no_grad()
def test_the_other_tools_take_a_model_that_is_compiled_by_block():
    model, x = stack(use=lambda block, x: x * (block.index + 1)), torch.randn(4, 32)
    before = fx_quant.compare(model, [x], ALL).sqnr
    fx_quant.compile(model, ALL)
    assert fx_quant.compare(model, [x], ALL).sqnr == before
    assert torch.equal(fx_quant.export(model, (x,)).module()(x), model(x))
    assert torch.equal(torch.compile(model, backend=fx_quant.backend(ALL), fullgraph=True)(x), model(x))


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu")
@pytest.mark.parametrize("names", [["experts.down_proj"], ["experts.gate_up_proj", "experts.down_proj"]])
def test_an_adapter_that_parametrizes_experts_during_its_call_trains(names):
    lora = peft.LoraConfig(target_modules=[], target_parameters=names, init_lora_weights=False, r=2)
    stock = peft.get_peft_model(families.tiny_model("Qwen3MoeForCausalLM"), lora).train()
    ours = copy.deepcopy(stock)
    fx_quant.compile(ours, Config(recipe="int8", rules=[Rule("*.o_proj", "int8"), Rule("*", None)]))
    with pytest.warns(fx_quant.FallbackWarning, match="its weights are parametrized"):
        ours(input_ids=torch.ones(2, 5).long(), use_cache=False)
    counters.clear()
    for length in (9, 12):
        x, found = torch.randint(3, 99, (2, length)), []
        for model in (ours, stock):
            trained = [each for each in model.parameters() if each.requires_grad]
            loss = model(input_ids=x, labels=x, use_cache=False).loss
            found.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)]))
        assert error(*found) < 0.1
    assert sum(each.rewritten for each in fx_quant.report(ours).layers) == 4
    assert counters["stats"]["unique_graphs"] <= 1  # The loss.
