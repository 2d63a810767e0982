"""FileCheck tests on Inductor's CUDA output, each with a control that must fail it."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import FileCheck

import fx_quant
from fx_quant import Config
from fx_quant.lowering import template
from fx_quant.runtime import inductor
from fx_quant.testing import generated_code
from tests.support import ALL, Module, error, everywhere, one_linear, reference

SHAPES = [(40, 64), (2, 20, 64)]


def check_launches(code, *kinds):
    assert [launch.kind for launch in code.launches] == list(kinds)
    body = code.source[code.source.index("def call(") :].partition("return (")[0]
    FileCheck().check_count(".run(", len(kinds), exactly=True).run(body)
    FileCheck().check_not("extern_kernels.").run(body)
    FileCheck().check_not("torch.ops.").run(body)


def check_bias_is_inside(code):
    check_launches(code, "quantize", "scaled_mm")
    FileCheck().check("tl.load(BIAS").check("+ bias[None, :]").check("tl.store(").run(code.launches[1].source)


def check_scale_store_is_unconditional(code):
    # At the start of a line of the kernel's body, so under no `if`, and with no mask.
    FileCheck().check("\ntl.store(SCALE + row, scale)\n").run(code.launches[0].source)


def norm_then_linear():
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 48))


@pytest.mark.parametrize("shape", SHAPES)
def test_biased_linear_is_one_quantize_and_one_gemm(shape):
    check_bias_is_inside(generated_code(one_linear(64, 48), torch.randn(shape)))


@pytest.mark.parametrize(("shape", "epilogue_fusion"), [(SHAPES[0], False), (SHAPES[1], True)])
def test_control_bias_added_outside_the_gemm(shape, epilogue_fusion):
    def add_bias_outside(gm, ctx):
        (gemm,) = gm.graph.find_nodes(op="call_function", target=torch.ops.fx_quant.scaled_mm.default)
        with gm.graph.inserting_after(gemm):
            add = gm.graph.call_function(torch.add, (gemm, gemm.args[4]))
        gemm.replace_all_uses_with(add, lambda user: user is not add)
        gemm.update_arg(4, None)

    passes = [*fx_quant.default_passes(), add_bias_outside]
    with torch._inductor.config.patch(epilogue_fusion=epilogue_fusion):
        code = generated_code(one_linear(64, 48), torch.randn(shape), passes=passes)
    assert len(code.launches) == (2 if epilogue_fusion else 3)
    with pytest.raises((AssertionError, RuntimeError)):
        check_bias_is_inside(code)


@pytest.mark.parametrize("shape", SHAPES)
def test_layernorm_then_linear_is_two_launches(shape):
    code = generated_code(norm_then_linear(), torch.randn(shape))
    check_launches(code, "layernorm_fp8", "scaled_mm")
    check_scale_store_is_unconditional(code)


def test_control_layernorm_left_unfused():
    passes = fx_quant.default_passes()
    passes.remove(fx_quant.passes.fuse_norms)
    with pytest.raises(AssertionError):
        check_launches(
            generated_code(norm_then_linear(), torch.randn(40, 64), passes=passes),
            "layernorm_fp8",
            "scaled_mm",
        )


def test_control_scale_stored_by_row_0_only(monkeypatch):
    render = template._Kernel.render

    def faulty_render(*args, **kwargs):
        rendered = render(*args, **kwargs)
        store = "tl.store(SCALE + row, scale)"
        rendered._code = rendered._code.replace(store, f"if row == 0:\n        {store}")
        return rendered

    monkeypatch.setattr(template._Kernel, "render", faulty_render)
    code = generated_code(norm_then_linear(), torch.randn(40, 64))
    with pytest.raises(RuntimeError, match="Expected to find"):
        check_scale_store_is_unconditional(code)
    rows = code.run().view(40, 48)
    assert rows[0].isfinite().all() and rows[1:].isnan().all()


@pytest.mark.version_dependent
@pytest.mark.parametrize(("shape", "dynamic"), [(SHAPES[0], False), (SHAPES[1], False), (SHAPES[1], True)])
def test_pointwise_work_fuses_on_both_sides(shape, dynamic):
    model = Module(lambda m, x, y: F.relu(m.fc(x * y.sigmoid())) + y, fc=nn.Linear(64, 64))
    inputs = torch.randn(shape), torch.randn(shape)
    code = generated_code(model, *inputs, dynamic=dynamic)
    check_launches(code, "quantize", "scaled_mm")
    assert error(code.run(), reference(model, *inputs)) < 1e-5


@pytest.mark.parametrize(
    ("m", "k", "config", "target", "variant"),
    [
        (1, 512, ALL, "sm90", "one_row"),
        (1, 511, ALL, "sm90", "small_m"),
        (2, 512, ALL, "sm90", "small_m"),
        (256, 512, ALL, "sm90", "plain"),
        (4096, 512, ALL, "sm90", "cublaslt"),
        (4096, 512, Config(select="all", gemm="triton"), "sm90", "tma"),
        (4096, 512, Config(select="all", gemm="triton"), "sm89", "plain"),
        (4096, 511, ALL, "sm90", "plain"),
    ],
)
def test_which_gemm_runs(m, k, config, target, variant):
    x = torch.empty(m, k, dtype=torch.bfloat16)
    code = generated_code(one_linear(k, 4096).bfloat16(), x, config=config, target=target)
    assert code.snapshot(bodies=False) == f"quantize\nscaled_mm ({variant})\n"


def test_fast_accum_reaches_every_kind_of_gemm():
    for m, gemm in [(2, "triton"), (128, "triton"), (8192, "triton"), (8192, "auto")]:
        sources = []
        for fast_accum in (True, False):
            config = Config(
                recipe=fx_quant.recipes.fp8_rowwise(fast_accum=fast_accum), select="all", gemm=gemm
            )
            x = torch.empty(m, 256, dtype=torch.bfloat16)
            sources.append(
                generated_code(one_linear(256, 1024).bfloat16(), x, config=config).launches[1].source
            )
        exact = "fast_accum=False" if gemm == "auto" else "acc += tl.dot("
        assert exact not in sources[0] and exact in sources[1]


def test_more_than_2_to_the_31_elements_are_indexed_in_64_bits():
    x = torch.empty(1, 64, dtype=torch.bfloat16).expand(2**25 + 8, 64)
    code = generated_code(one_linear(64, 64).bfloat16(), x, config=Config(select="all", gemm="triton"))
    for launch in code.launches:
        FileCheck().check("INDEX_DTYPE : tl.constexpr = tl.int64").run(launch.source)
    assert len(code.compile()) == 2


@pytest.mark.parametrize(("width", "variants"), [(4096, ["tma"]), (16384, ["cublaslt", ""])])
def test_a_long_sum_goes_to_the_library_rather_than_take_an_epilogue(width, variants):
    model = Module(lambda m, x: m.fc(x).sin(), fc=nn.Linear(width, 256)).bfloat16()
    code = generated_code(model, torch.empty(16384, width, dtype=torch.bfloat16))
    assert [launch.variant for launch in code.launches[1:]] == variants


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("target", "recipe", "starts_early"),
    [("sm90", "fp8_rowwise", True), ("sm89", "fp8_rowwise", False), ("sm90", "int4", False)],
)
def test_a_kernel_that_starts_early_waits_before_it_reads_or_writes(
    target, recipe, starts_early, monkeypatch
):
    settings = inductor.settings
    monkeypatch.setattr(
        inductor,
        "settings",
        lambda mode, options, flags: settings(mode, options, flags | {template.DEPENDENT_LAUNCH: True}),
    )
    model, x = one_linear(1024, 64).bfloat16(), torch.randn(2, 1024).bfloat16()
    code = generated_code(model, x, config=everywhere(recipe), target=target)
    assert code.source.count("'launch_pdl': True") == 2 * starts_early
    for binary in code.compile():
        before, wait, _ = binary.ptx.partition("griddepcontrol.wait")
        assert bool(wait) == starts_early == (not re.search(r"(ld|st)\.global|cp\.async\.c", before))
        assert ("prefetch" in before) == (starts_early and binary.kind == "scaled_mm")
