"""Presets and their knobs, in whole models."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import FileCheck

import fx_quant
from fx_quant import Config, Product, Recipe, Rule, Spec, recipes
from fx_quant._base.gpus import GPUS
from fx_quant.recipes import PRESETS
from fx_quant.testing import generated_code
from tests.support import (
    Module,
    TracingBackend,
    error,
    everywhere,
    mlp,
    one_linear,
    reasons,
    rewrite,
    rewritten,
)

WEIGHT_ONLY_MXFP4 = Recipe(forward=Product(None, Spec("e2m1", (1, 32), "e8m0", "partial")))


def fake_linear(x, layer, recipe):
    left, right = recipe.forward.left, recipe.forward.right
    x = fx_quant.quantize(x, left).dequantize() if left else x
    return F.linear(x, fx_quant.quantize(layer.weight, right).dequantize(), layer.bias)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dynamic"),
    [(name, name in ("fp8_rowwise", "fp8_blockwise", "mxfp4", "nf4")) for name in PRESETS],
)
def test_preset_with_merged_siblings_and_a_fused_norm(engine, name, dynamic):
    parts = {"norm": nn.LayerNorm(192), "a": nn.Linear(192, 40), "b": nn.Linear(192, 136, False)}
    model = Module(lambda m, x: (lambda h: (m.a(h).relu(), m.b(h).relu()))(m.norm(x)), **parts)
    model.b.weight.data *= 100  # Each sibling must keep its own scales.
    x, config = torch.randn(2, 9, 192), everywhere(name)
    ops = rewrite(model, x, config=config)[1].ops
    assert ops == {"scaled_mm": 1} | ({"layernorm_fp8": 1} if config.recipe.forward.left else {})
    results = engine(model, x, config=config, dynamic=dynamic)(x)
    for result, layer in zip(results, (model.a, model.b), strict=True):
        assert error(result, fake_linear(model.norm(x), layer, config.recipe).relu()) < 2e-3


@pytest.mark.parametrize("name", PRESETS)
def test_a_special_row_touches_no_other(engine, name):
    model, rows = one_linear(128, 16), torch.randn(5, 128)
    rows[0, 0] = 9
    run = engine(model, rows, config=everywhere(name))
    clean = run(rows)
    for value in (0, torch.nan, torch.inf):
        x = rows.clone()
        x[2, slice(None) if value == 0 else 70] = value
        result = run(x)
        assert torch.equal(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])
        assert torch.equal(result[2], model.fc.bias) if value == 0 else not result[2].isfinite().any()


@pytest.mark.parametrize(
    ("name", "rows", "target"),
    [(name, 4096, "sm90") for name in PRESETS]
    + [(name, 4, "sm90") for name in ("fp8_blockwise", "mxfp8", "nf4", "fp8_weight_only")]
    + [
        ("mxfp8", 4096, "sm100"),
        ("mxfp4", 4, "sm100"),
        ("fp8_blockwise", 4096, "sm100"),
        ("nf4", 4, "sm100"),
    ],
)
@pytest.mark.slow
def test_the_bias_is_inside_and_the_kernels_fit(name, rows, target):
    model, x = one_linear(1024, 2048).bfloat16(), torch.empty(rows, 1024, dtype=torch.bfloat16)
    code = generated_code(model, x, config=everywhere(name, gemm="triton"), target=target)
    assert [launch.kind for launch in code.launches].index("scaled_mm") == len(code.launches) - 1
    FileCheck().check("tl.load(BIAS").check("+ bias[None, :]").run(code.launches[-1].source)
    binaries = code.compile()
    assert all(each.shared_memory <= GPUS[target].shared_memory for each in binaries)
    assert target != "sm90" or not any(each.spilled for each in binaries)
    has_units = name in ("mxfp8", "mxfp4") and target == "sm100"
    assert ("dot_scaled" in code.launches[-1].source) == ("block_scale" in binaries[-1].ptx) == has_units


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "target"),
    [
        ("fp8_weight_only", "sm80"),
        ("nf4", "sm89"),
        ("fp4", "sm80"),
        ("mxfp4", "sm89"),
        (WEIGHT_ONLY_MXFP4, "sm80"),
    ],
    ids=str,
)
def test_older_cards(recipe, target):
    model, x = one_linear(512, 64).bfloat16(), torch.randn(4, 512).bfloat16()
    code = generated_code(model, x, config=Config(recipe=recipe), target=target, dynamic=True)
    assert rewritten(code.report()) == ["fc"]
    assert all(each.shared_memory <= GPUS[target].shared_memory for each in code.compile())
    assert error(code.run(), rewrite(model, x, config=Config(recipe=recipe))[0]) < 6e-3


def test_a_large_batch_decodes_the_weight_once():
    x = torch.empty(4096, 256, dtype=torch.bfloat16)
    code = generated_code(one_linear(256, 256).bfloat16(), x, config=Config(recipe="nf4", prefill="exact"))
    assert code.snapshot(bodies=False) == "dequantize\nscaled_mm (cublas)\n"


@pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten")
@pytest.mark.parametrize(("tokens", "pays_off"), [(None, True), (1, True), (8192, False)])
def test_auto_weighs_a_weight_only_recipe_only_for_given_tokens(tokens, pays_off):
    config = Config(recipe="nf4", tokens=tokens, target="sm90")
    (layer,) = rewrite(one_linear(2048, 1024), torch.randn(1, 2048), config=config)[1].report().layers
    assert layer.rewritten == pays_off


def knobs(*wanted):
    parameters = {name: inspect.signature(preset).parameters for name, preset in PRESETS.items()}
    return [(name, knob) for name in PRESETS for knob in parameters[name] if knob in wanted]


@pytest.mark.parametrize(("name", "knob"), knobs("tile_size", "use_2d_block_weight_scaling"))
def test_each_knob_changes_the_result(name, knob):
    defaults = {key: each.default for key, each in inspect.signature(PRESETS[name]).parameters.items()}
    base = {"tile_size": defaults["tile_size"] or 128}
    changed = base | {knob: 2 * base[knob] if knob == "tile_size" else not defaults[knob]}
    # A power of two changes codes only where values fall below the normal range.
    model, x = one_linear(256, 256), torch.randn(4, 256) * 1e-8 ** torch.rand(4, 256)
    model.fc.weight.data *= 1e-8 ** torch.rand(256, 256)
    first, second = (
        rewrite(model, x, config=everywhere(PRESETS[name](**each)))[0] for each in (base, changed)
    )
    assert not torch.equal(first, second)


@pytest.mark.parametrize(("name", "knob"), knobs("fast_accum"))
@pytest.mark.parametrize("rows", [1, 8192])
def test_fast_accum_changes_the_code(name, knob, rows):
    model, x = one_linear(512, 1024).bfloat16(), torch.empty(rows, 512, dtype=torch.bfloat16)
    configs = [everywhere(PRESETS[name](fast_accum=fast)) for fast in (True, False)]
    assert len({generated_code(model, x, config=each).launches[-1].source for each in configs}) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "knob"), knobs("fast_accum"))
def test_fast_accum_changes_the_result(name, knob):
    model, x = one_linear(4096, 128).cuda().requires_grad_(False), torch.rand(64, 4096, device="cuda")
    model.fc.weight.abs_()
    errors = []
    for fast in (True, False):
        config = everywhere(PRESETS[name](fast_accum=fast))
        result = torch.compile(model, backend=fx_quant.backend(config))(x)
        errors.append(error(result, fake_linear(x, model.fc, config.recipe)))
    assert errors[1] < errors[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: recipes.fp8_rowwise(use_2d_block_weight_scaling=True), "needs a tile_size"),
        (lambda: recipes.fp8_tensorwise(tile_size=128), "no knob 'tile_size'"),
        (lambda: recipes.mxfp4(use_gradient_rht=True, high_precision_wgrad=True), "cannot go with"),
        (lambda: recipes.mxfp8(fast_accum_backward=True), "always summed in fp32"),
        (lambda: recipes.nf4(use_gradient_sr=True), "use_gradient_sr"),
        (lambda: Recipe(forward=Product(None, Spec("nf4"), hadamard=True)), "wgrad only"),
        (lambda: recipes.fp8_blockwise(tile_size=0), "tile_size must be a positive integer"),
        (lambda: recipes.fp8_blockwise(tile_size=48, fast_accum=True), "always summed in fp32"),
        (lambda: recipes.mxfp8(tile_size=16), "multiple of 32"),
        (lambda: recipes.nf4(tile_size=8192), "from 32 to 4096"),
        (lambda: recipes.nf4(fast_accum=True), "fast_accum"),
        (lambda: Product(None, Spec("e4m3"), fast_accum=True), "always summed in fp32"),
        (lambda: Spec("nf4", (1, 33)), "even length"),
        (lambda: Spec("nf4", scale="e8m0_even"), "has none"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_tiles_that_do_not_fit():
    config = everywhere(recipes.fp8_rowwise(tile_size=256), strict=True)
    model, x = mlp(16, 576), torch.randn(4, 16)
    with pytest.warns(fx_quant.FallbackWarning, match="256 does not divide an axis of 576") as caught:
        result, backend = rewrite(model, x, config=config)
    assert sum(each.category is fx_quant.FallbackWarning for each in caught) == 1
    assert [len(layer.notes) for layer in backend.report().layers] == [0, 1] and "576" in str(
        backend.report()
    )
    assert torch.equal(result, rewrite(model, x)[0])


def test_three_recipes_mixed_by_rules(engine, tmp_path):
    rules = [Rule("a", "nf4"), Rule("b", recipes.mxfp8(tile_size=64)), Rule("d", WEIGHT_ONLY_MXFP4)]
    everywhere("fp8_blockwise", rules=rules).save(tmp_path / "mixed.toml")
    config, x = Config.load(tmp_path / "mixed.toml"), torch.randn(5, 256)
    model = Module(lambda m, x: [m.a(x), m.b(x), m.c(x), m.d(x)], **{n: nn.Linear(256, 32) for n in "abcd"})
    report = rewrite(model, x, config=config)[1].report()
    assert [str(layer.recipe) for layer in report.layers][:3:2] == ["nf4", "fp8_blockwise"]
    assert config.rules == tuple(rules) and not reasons(report)
    for result, layer in zip(engine(model, x, config=config)(x), report.layers, strict=True):
        assert error(result, fake_linear(x, model.get_submodule(layer.name), layer.recipe)) < 1e-3


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_a_stochastic_input_gets_fresh_noise_on_every_call(mode):
    device = "cuda" if mode else "cpu"
    recipe = Recipe(forward=Product(Spec("e4m3", rounding="stochastic"), Spec("e4m3")))
    model, x = mlp().to(device).requires_grad_(False), torch.randn(4, 32, device=device)
    backend = (fx_quant.backend if mode else TracingBackend)(everywhere(recipe))
    compiled = torch.compile(model, backend=backend, mode=mode)
    runs = []
    for _ in range(3):
        torch.manual_seed(1)
        runs.append(torch.stack([compiled(x).clone() for _ in range(3)]))
    assert len(runs[2].unique(dim=0)) == 3 and torch.equal(runs[1], runs[2])
