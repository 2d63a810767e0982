"""The backward products in low precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fx_quant
from fx_quant import Config, quantize, recipes
from fx_quant._base.gpus import GPUS
from fx_quant.recipes import PRESETS
from fx_quant.testing import generated_code
from tests.support import (
    ALL,
    EagerBackend,
    Module,
    TracingBackend,
    error,
    everywhere,
    mlp,
    one_linear,
    rewrite,
    rewritten,
    tiny_lm,
)

pytestmark = pytest.mark.slow


@pytest.fixture(params=["reference", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def trainer(request):
    """Compiles a model to a function from an input and the output's gradient to all gradients."""

    def compile(model, x, recipe, dynamic=None):
        device = "cuda" if request.param == "gpu" else "cpu"
        model, config = copy.deepcopy(model).to(device), everywhere(recipe)
        if request.param == "interpreted":
            run = generated_code(model, x.requires_grad_(), config=config, dynamic=dynamic, grad=True).run
        else:
            backend = fx_quant.backend(config) if device == "cuda" else EagerBackend(config)
            run = torch.compile(model, backend=backend, dynamic=dynamic)

        def differentiate(x, upstream):
            found = gradients(run, model, x.to(device), upstream.to(device))
            assert fx_quant.report(model).coverage == 1
            return [each.cpu() for each in found]

        return differentiate

    return compile


def gradients(run, model, x, upstream):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(run(x), [x, *(p for p in model.parameters() if p.requires_grad)], upstream)


def once(recipe, model, x, upstream):
    torch.compiler.reset()
    return gradients(torch.compile(model, backend=EagerBackend(everywhere(recipe))), model, x, upstream)


def fake_backward(recipe, x, weight, upstream):
    def fake(tensor, spec):
        return quantize(tensor, spec).dequantize()

    def by_column(tensor, spec):
        """Each sequence has tiles of its own."""
        parts = tensor if spec.tile[1] else [tensor.flatten(0, -2)]
        return torch.cat([fake(part.T, spec) for part in parts], 1)

    dgrad, wgrad = recipe.dgrad, recipe.wgrad
    if dgrad is None:
        d_x = upstream @ (weight if recipe.forward.left else fake(weight, recipe.forward.right))
    else:
        d_x = fake(upstream, dgrad.left) @ fake(weight.T, dgrad.right).T
    if wgrad is None:
        return d_x, upstream.flatten(0, -2).T @ x.flatten(0, -2), upstream.flatten(0, -2).sum(0)
    return d_x, by_column(upstream, wgrad.left) @ by_column(x, wgrad.right).T, upstream.flatten(0, -2).sum(0)


def test_rowwise_gradients_are_above_26_decibels(trainer):
    model, x = one_linear(256, 128), torch.randn(256, 256)
    nn.init.normal_(model.fc.weight)
    differentiate = trainer(model, x, "fp8_rowwise")
    for size in (1, 1e-5):
        upstream = size * torch.randn(256, 128)
        for actual, exact in zip(
            differentiate(x, upstream)[:2], gradients(model, model, x, upstream)[:2], strict=True
        ):
            assert 0.02 < error(actual, exact) < 10 ** (-26 / 20)


RECIPES = {name: preset() for name, preset in PRESETS.items()} | {
    "square mxfp4": recipes.mxfp4(use_2d_block_weight_scaling=True),
    "high_precision_wgrad": recipes.fp8_rowwise(high_precision_wgrad=True, fast_accum_backward=True),
}


@pytest.mark.parametrize("trainer", ["reference"], indirect=True)
@pytest.mark.parametrize("name", RECIPES)
def test_each_preset_matches_a_fake_quantized_backward(trainer, name):
    assert_matches_a_fake_quantized_backward(trainer, RECIPES[name], dynamic=True)


@pytest.mark.parametrize(
    "trainer", ["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    ("name", "dynamic"),
    [
        ("fp8_rowwise", True),
        ("fp8_tensorwise", False),
        ("fp8_blockwise", True),
        ("mxfp8", False),
        ("square mxfp4", True),
        ("high_precision_wgrad", False),
        # The other presets have no backward products either, and differ only in how a weight is decoded.
        ("nf4", True),
        ("int8", False),
    ],
)
def test_the_kernels_match_a_fake_quantized_backward(trainer, name, dynamic):
    assert_matches_a_fake_quantized_backward(trainer, RECIPES[name], dynamic)


def assert_matches_a_fake_quantized_backward(trainer, recipe, dynamic):
    model, differentiate = one_linear(128, 72), None
    for batch, length in [(3, 150), (2, 17)][: 1 + dynamic]:
        # Sequences of very different sizes show any tile that spans two.
        x = torch.randn(batch, length, 128) * torch.logspace(0, 3, batch)[:, None, None]
        upstream = torch.randn(batch, length, 72) * torch.logspace(0, -3, batch)[:, None, None]
        with torch.compiler.set_stance("fail_on_recompile" if differentiate else "default"):
            differentiate = differentiate or trainer(model, x, recipe, dynamic)
            found = differentiate(x, upstream)
        for actual, expected in zip(found, fake_backward(recipe, x, model.fc.weight, upstream), strict=True):
            assert error(actual, expected) < 3e-3


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("fp8_rowwise", (1, 32)),
        ("fp8_rowwise", (0, 32)),
        ("mxfp8", (17, 32)),
        ("mxfp8", (32,)),
        ("mxfp8", (0, 32)),
    ],
    ids=str,
)
def test_few_rows(trainer, shape, name):
    model, x = mlp(), torch.randn(shape)
    upstream = torch.randn(shape)
    found = trainer(model, x, name)(x, upstream)
    for actual, exact in zip(found, gradients(model, model, x, upstream), strict=True):
        assert error(actual, exact) < 0.12 if x.numel() else not actual.any()


def test_a_sequence_that_the_tile_does_not_divide_has_one_scale():
    model, x, upstream = one_linear(64, 64), torch.randn(2, 100, 64), torch.randn(2, 100, 64)
    with pytest.warns(fx_quant.FallbackWarning, match="64 does not divide an axis of 100"):
        found = once(recipes.fp8_rowwise(tile_size=64), model, x, upstream)[1]
    each = [once("fp8_rowwise", model, *pair)[1] for pair in zip(x, upstream, strict=True)]
    assert error(found, sum(each)) < 1e-6


def test_the_generated_code_keeps_its_fusions_and_saves_quantized_inputs():
    model, x = mlp(256, 512).bfloat16(), torch.randn(2, 64, 256, dtype=torch.bfloat16, requires_grad=True)
    code, saved = generated_code(model, x, config=everywhere("fp8_blockwise"), grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        code.run().sum().backward()
    kinds = [launch.kind for launch in code.launches]
    assert {"layernorm_fp8", "activation_fp8"} < set(kinds) and kinds.count("scaled_mm") == 6
    assert kinds.count("quantize_both") == 2 and "extern" not in kinds
    assert {(256, 128), (512, 128)} <= {tuple(t.shape) for t in saved if t.dtype == torch.float8_e4m3fn}


@pytest.mark.parametrize("name", ["fp8_rowwise", "nf4"])
def test_a_frozen_base_under_a_lora_stays_cached(name):
    parts = {"base": nn.Linear(64, 64).requires_grad_(False), "a": nn.Linear(64, 4), "b": nn.Linear(4, 64)}
    model = Module(lambda m, x: m.base(x) + m.b(m.a(x)), **parts)
    config = Config(recipe=None, rules=[fx_quant.Rule("base", name)])
    x = torch.randn(9, 64, requires_grad=True)
    code = generated_code(model, x, config=config, grad=True)
    code.run().square().sum().backward()
    ours = [
        launch.kind for launch in code.launches if launch.kind not in ("extern", "pointwise", "reduction")
    ]
    assert ours == (["scaled_mm", "dequantize"] if name == "nf4" else ["quantize", "scaled_mm"] * 2)
    assert error(x.grad, torch.autograd.grad(model(x).square().sum(), x)[0]) < 0.2


def test_trained_weights_are_requantized_and_gradients_accumulate(device):
    model, batches = mlp().to(device), torch.randn(2, 8, 32, device=device)
    compiled, optimizer = (
        torch.compile(model, backend=fx_quant.backend(ALL)),
        torch.optim.Adam(model.parameters(), 0.02),
    )
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            parts = [F.mse_loss(compiled(x).float(), x) for x in batches]
        each = [torch.autograd.grad(F.mse_loss(compiled(x), x), model.up.weight)[0] for x in batches]
        for part in parts:
            part.backward()
        assert model.up.weight.grad.dtype == torch.float32
        assert losses or error(model.up.weight.grad, sum(each)) < 0.06
        optimizer.step()
        losses.append(sum(parts).item())
    assert losses[-1] < 0.1 * losses[0]


def test_the_mean_of_stochastic_gradients_approaches_the_unrounded_one():
    model, x, upstream = one_linear(32, 32), torch.randn(32, 32).sign(), torch.randn(32, 32)
    model.fc.weight.data.sign_()  # So that only the gradient is rounded.
    exact, nearest = gradients(model, model, x, upstream), once("mxfp4", model, x, upstream)
    compiled = torch.compile(model, backend=EagerBackend(everywhere(recipes.mxfp4(use_gradient_sr=True))))
    samples = [gradients(compiled, model, x, upstream) for _ in range(400)]
    for index in (0, 1):
        mean = torch.stack([sample[index] for sample in samples]).mean(0)
        assert error(mean, exact[index]) < 1.2 * error(samples[0][index], exact[index]) / 400**0.5
        assert error(mean, exact[index]) < 0.1 * error(nearest[index], exact[index])


def test_noise_variance_grows_with_the_summed_length_and_not_its_square():
    variances = []
    for length in (64, 1024):
        model, x, upstream = one_linear(32, 512), torch.ones(length, 32), torch.full((length, 512), 0.25)
        upstream[::32] = 6
        found = once(recipes.mxfp4(use_gradient_sr=True), model, x, upstream)[1]
        variances.append(found[:, 0].var().item())
    assert variances[1] / variances[0] == pytest.approx(16, rel=0.3)


@pytest.mark.usefixtures("references_on_a_cpu")
def test_stochastic_rounding_changes_the_loss_curve_and_repeats_with_its_seed(device):
    def curve(seed, **knobs):
        torch.manual_seed(0)
        model, x = mlp().to(device), torch.randn(16, 32, device=device)
        backend = backends.setdefault(str(knobs), fx_quant.backend(everywhere(recipes.fp8_rowwise(**knobs))))
        compiled, optimizer = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters(), 0.5)
        torch.manual_seed(seed)
        for _ in range(5):
            optimizer.zero_grad()
            (loss := F.mse_loss(compiled(x), x)).backward()
            optimizer.step()
            yield loss.item()

    backends = {}
    nearest, first, again, other = (
        list(curve(seed, use_gradient_sr=sr)) for seed, sr in [(1, False), (1, True), (1, True), (2, True)]
    )
    assert nearest[0] == first[0] and nearest != first == again != other


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.version_dependent
def test_checkpointing_changes_nothing(device, frozen):
    inner, x, upstream = mlp().to(device).requires_grad_(not frozen), *torch.randn(2, 8, 32, device=device)
    found = []
    for forward in (lambda m, x: m.inner(x), lambda m, x: checkpoint(m.inner, x, use_reentrant=False)):
        config = everywhere(recipes.fp8_rowwise(use_gradient_sr=True))
        backend = fx_quant.backend(config) if device == "cuda" else TracingBackend(config)
        model = Module(forward, inner=inner)
        compiled = torch.compile(model, backend=backend)
        torch.manual_seed(1)
        found.append([*gradients(compiled, model, x, upstream), torch.rand(4, device=device)])
        assert rewritten(backend.report()) == ["inner.up", "inner.down"]
    for plain, recomputed in zip(*found, strict=True):
        assert error(recomputed, plain) < 1e-5


def test_rotation_lowers_mxfp4s_wgrad_error_on_heavy_tails(trainer):
    model, x = one_linear(64, 64), torch.randn(512, 64)
    upstream = torch.distributions.StudentT(2.5).sample((512, 64))
    plain = once("mxfp4", model, x, upstream)[1]
    rotated = trainer(model, x, recipes.mxfp4(use_gradient_rht=True))(x, upstream)[1]
    assert error(rotated, upstream.T @ x) < 0.9 * error(plain, upstream.T @ x)


def test_fast_accum_backward_reaches_both_products():
    counts = []
    for fast in (False, True):
        x, config = (
            torch.randn(64, 256, requires_grad=True),
            everywhere(recipes.fp8_rowwise(fast_accum_backward=fast)),
        )
        code = generated_code(one_linear(256, 256), x, config=config, grad=True)
        code.run().sum().backward()
        counts.append(sum("acc += tl.dot(" in launch.source for launch in code.launches))
    assert counts == [2, 0]


def test_double_backward_is_refused():
    model, x = mlp(), torch.randn(4, 32, requires_grad=True)
    for result in (rewrite(model, x, grad=True)[0], torch.compile(model, backend=TracingBackend())(x)):
        with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
            torch.autograd.grad(result.square().sum(), x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_trained_siblings_merge_and_keep_no_copy_of_their_weights(dynamic):
    parts = {name: nn.Linear(64, 96) for name in ("gate", "up")}
    model = Module(lambda m, x: F.silu(m.gate(x)) * m.up(x), **parts).bfloat16()
    x, upstream = torch.randn(40, 64).bfloat16().requires_grad_(), torch.randn(40, 96).bfloat16()
    code, saved = generated_code(model, x, config=ALL, dynamic=dynamic, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        found = gradients(code.run, model, x, upstream)
    assert [each.kind for each in code.launches].count("scaled_mm") == 3
    assert all(isinstance(each, nn.Parameter) or each.numel() < 96 * 64 for each in saved)
    apart = EagerBackend(
        ALL, [each for each in fx_quant.default_passes() if each is not fx_quant.passes.merge_siblings]
    )
    expected = gradients(torch.compile(model, backend=apart), model, x, upstream)
    assert apart.ops["scaled_mm"] == 2 and max(map(error, found[1:], expected[1:])) < 0.02
    assert error(found[0], gradients(model, model, x, upstream)[0]) < 0.07


def test_a_sibling_that_gets_no_gradient_gets_none():
    model = Module(
        lambda m, x: m.a(x) * m.b(x).detach() + m.c(x), **{name: nn.Linear(64, 64) for name in "abc"}
    )
    backend = TracingBackend(ALL)
    torch.compile(model, backend=backend)(torch.randn(8, 64)).sum().backward()
    assert backend.ops["scaled_mm"] == 2 and model.b.weight.grad is None and model.c.weight.grad.any()


def test_a_decoders_siblings_merge_on_either_side_of_our_attention():
    model, tokens = tiny_lm(num_hidden_layers=1).bfloat16().train(), torch.randint(96, (2, 9))
    backend = EagerBackend(Config(rules=[fx_quant.Rule("*_proj", "fp8_rowwise")]), simulated=GPUS["sm90"])
    torch.compile(model, backend=backend)(
        tokens, attention_mask=(tokens > 9).long(), labels=tokens
    ).loss.backward()
    assert backend.ops["attention"] == 1 and backend.ops["scaled_mm"] == 4
