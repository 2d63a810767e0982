"""A fusion from outside the package gets what our own get."""

import ast
import functools
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import fx_quant
from fx_quant import Config, FallbackWarning
from fx_quant.graph import Builder, Quantizer, calls_to
from fx_quant.runtime import sources
from fx_quant.testing import generated_code
from tests.support import (
    ALL,
    EagerBackend,
    Module,
    assert_is_fp8,
    binaries_of,
    error,
    reasons,
    rewrite,
    rewritten,
)

EXAMPLE = Path(__file__).parents[1] / "examples" / "gemm_relu"


def load_example(folder=EXAMPLE):
    return runpy.run_path(str(folder / "gemm_relu.py"))


@pytest.fixture
def example():
    return load_example()


def model_of(width=72, hidden=100, bias=True):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden, bias), nn.ReLU(), nn.Linear(hidden, 8))


def test_the_example_uses_public_names_only():
    tree = ast.parse((EXAMPLE / "gemm_relu.py").read_text())
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and n.module.startswith("fx_quant")]
    assert len(imports) == 3
    for node in imports:
        assert {alias.name for alias in node.names} <= set(__import__(node.module, fromlist=["*"]).__all__)
    assert not [n.attr for n in ast.walk(tree) if isinstance(n, ast.Attribute) and n.attr.startswith("_")]


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE / "gemm_relu.py"), run_name="__main__")
    assert "2 of 2 linears rewritten" in capsys.readouterr().out


# ruff: disable[E501]
@pytest.mark.version_dependent
def test_its_snapshot(example):
    code = generated_code(model_of(64, 64, bias=False), torch.randn(4, 64), passes=example["passes"]())
    assert_expected_inline(
        code.snapshot(bodies=False),
        """\
layernorm_fp8
user (example::gemm_relu)
quantize
scaled_mm (small_m)
""",
    )
    assert_expected_inline(
        code.launches[1].source,
        """\
INDEX_DTYPE : tl.constexpr = tl.int32
X_DATA = arg_X_DATA
X_SCALE = arg_X_SCALE
WEIGHT_DATA = arg_WEIGHT_DATA
WEIGHT_SCALE = arg_WEIGHT_SCALE
OUT = arg_OUT
# fx_quant: user example::gemm_relu
BLOCK: tl.constexpr = 64
M = 4
blocks_across = tl.cdiv(64, BLOCK)
rows = (tl.program_id(0) // blocks_across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
columns = (tl.program_id(0) % blocks_across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
acc = tl.zeros((BLOCK, BLOCK), tl.float32)
for start in range(0, 64, BLOCK):
    depth = start + tl.arange(0, BLOCK)
    x = tl.load(X_DATA + rows * 64 + depth[None, :], (rows < M) & (depth[None, :] < 64), other=0.0)
    weight = tl.load(WEIGHT_DATA + columns * 64 + depth[:, None], (columns < 64) & (depth[:, None] < 64), other=0.0)
    acc = tl.dot(x, weight, acc)
acc *= tl.load(WEIGHT_SCALE + columns, columns < 64)
acc *= tl.load(X_SCALE + rows, rows < M)
tl.store(OUT + rows * 64 + columns, tl.where(acc < 0, 0.0, acc), (rows < M) & (columns < 64))""",
    )
    assert [binary.spilled for binary in binaries_of(code, "user")] == [0]


# ruff: enable[E501]


@pytest.mark.parametrize("dynamic", [False, True])
def test_its_kernel_matches_the_reference(example, dynamic):
    model = model_of()
    code = generated_code(model, torch.randn(3, 23, 72), passes=example["passes"](), dynamic=dynamic)
    for x in (torch.randn(3, 23, 72), torch.randn(2, 5, 72))[: 1 + dynamic]:
        assert_is_fp8(code.run(x), model, x)
    assert "user" in [launch.kind for launch in code.launches] and rewritten(code.report()) == ["1", "3"]


@pytest.mark.gpu
def test_its_kernel_on_a_gpu(example):
    model, x = model_of(128, 256).cuda(), torch.randn(70, 128, device="cuda")
    backend = fx_quant.backend(ALL, passes=example["passes"]())
    with torch.no_grad():
        assert_is_fp8(torch.compile(model, backend=backend)(x), model, x)
    assert rewritten(backend.report()) == ["1", "3"]


def test_its_weight_is_quantized_once_and_follows_updates(example, monkeypatch):
    model, x, shapes = model_of(), torch.randn(4, 72), []
    encode = fx_quant.numerics.quantization.encode
    monkeypatch.setattr(
        fx_quant.numerics.quantization, "encode", lambda x, *a: shapes.append(x.shape) or encode(x, *a)
    )
    backend = EagerBackend(passes=example["passes"]())
    compiled = torch.compile(model, backend=backend)
    with torch.no_grad():
        for _ in range(3):
            compiled(x)
        assert shapes.count((100, 72)) == 1 and calls_to(backend.graphs[0], example["gemm_relu"])
        model[1].weight.neg_()
        assert_is_fp8(compiled(x), model, x)
    assert shapes.count((100, 72)) == 2


def test_it_gets_centring_and_compressed_weights(example):
    model, x = model_of(), torch.randn(4, 72)
    config = Config(select="all", means={"1.weight": torch.randn(72)})
    expected, plain = rewrite(model, x, config=config)[0], rewrite(model, x)[0]
    actual, backend = rewrite(fx_quant.compress(model, config), x, config=None, passes=example["passes"]())
    assert calls_to(backend.graphs[0], example["gemm_relu"])
    assert error(actual, expected) < 1e-6 and error(actual, plain) > 0.01


@pytest.mark.version_dependent
@pytest.mark.parametrize("edited", ["gemm_relu.py.jinja", "gemm_relu.py"])
def test_an_edit_misses_the_compile_cache(edited, tmp_path, device):
    folder, model = shutil.copytree(EXAMPLE, tmp_path / "copy"), model_of(64, 64)[1:3].to(device)

    def hits():
        torch.compiler.reset()
        counters.clear()
        backend = fx_quant.backend(ALL, passes=load_example(folder)["passes"]())
        with torch.no_grad():
            torch.compile(model, backend=backend)(torch.randn(4, 64, device=device))
        return counters["inductor"]["fxgraph_cache_hit"]

    with fresh_cache():
        before = [hits(), hits()]
        (folder / edited).write_text((folder / edited).read_text().replace("BLOCK", "SIDE"))
        assert [*before, hits()] == [0, 1, 0]


def test_an_edited_template_is_the_one_that_is_generated(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "copy")
    example, path = load_example(folder), folder / "gemm_relu.py.jinja"
    for name in ("acc", "total"):
        path.write_text(path.read_text().replace("acc", name))
        assert (
            f"{name} = tl.dot"
            in generated_code(model_of(), torch.randn(4, 72), passes=example["passes"]()).source
        )


def substituting(make):
    def substitute(gm, ctx):
        for linear, recipe in ctx.select(gm):
            ctx.rewrite(linear, make(linear, Quantizer(gm, ctx).operands(linear, recipe)), recipe)

    return [substitute]


@pytest.mark.parametrize(
    ("dtype", "grad", "message"),
    [(torch.half, False, "float16 of shape"), (torch.float, True, "needs gradients")],
)
def test_a_wrong_substitute_is_refused(example, dtype, grad, message):
    passes = substituting(
        lambda linear, given: Builder(linear.node).call(example["gemm_relu"], **given, dtype=dtype)
    )
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        rewrite(model_of(bias=False)[1:2], torch.randn(4, 72), passes=passes, grad=grad)


def test_ignoring_the_means_is_not_silent():
    def as_matmul(gm, ctx):
        for linear, recipe in ctx.select(gm):
            build = Builder(linear.node)
            ctx.rewrite(
                linear, build.call(torch.matmul, linear.input, build.call("t", linear.weight)), recipe
            )

    model = Module(lambda m, x: m.fc(x), fc=nn.Linear(8, 8, False))
    with pytest.warns(FallbackWarning) as caught:
        rewrite(
            model, torch.randn(4, 8), config=Config(means={"fc.weight": torch.ones(8)}), passes=[as_matmul]
        )
    assert any("fc without a Quantizer" in str(each.message) for each in caught)


def test_an_unrecorded_rewrite_is_not_silent(example):
    def forgetful(gm, ctx):
        (linear, recipe), _ = ctx.select(gm)
        operands = Quantizer(gm, ctx).operands(linear, recipe)
        fx_quant.graph.replace(
            linear.node, Builder(linear.node).call(example["gemm_relu"], **operands, dtype=torch.float)
        )

    backend = rewrite(model_of(), torch.randn(4, 72), passes=[forgetful, *fx_quant.default_passes()])[1]
    assert "ctx.rewrite" in reasons(backend.report())["1"]


def double(x: Tensor) -> Tensor:
    return 2 * x


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "double"}, "like 'my_library::my_op'"),
        ({"name": "fx_quant::double"}, "namespace of your own"),
        ({"sources": "x"}, "must be a list"),
        ({"template": "absent.jinja"}, "There is no file"),
        ({"lowering": None}, "lowering must be a function"),
    ],
)
def test_a_wrong_registration_is_refused(changes, message):
    given = {
        "name": "example::double",
        "reference": double,
        "lowering": double,
        "template": EXAMPLE / "gemm_relu.py.jinja",
    }
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        fx_quant.ops.register(**given | changes)


def register(name, reference, lowering=double, template=EXAMPLE / "gemm_relu.py.jinja"):
    return fx_quant.ops.register(f"example::{name}", reference, lowering=lowering, template=template)


def replacing_relus(make):
    def substitute(gm, ctx):
        for node in [node for node in gm.graph.nodes if fx_quant.graph.op_name(node) == "relu"]:
            fx_quant.graph.replace(node, make(Builder(node), node.args[0]))

    return [substitute, *fx_quant.default_passes()]


def through_fp8(build, x):
    data, scale, _ = build.unpack(fx_quant.ops.activation_fp8, x, "relu")
    return build.call(fx_quant.ops.dequantize, data, scale, 100, torch.float, "e4m3", None)


@pytest.mark.parametrize(
    ("make", "message"),
    [(through_fp8, "needs gradients"), (lambda build, x: build.call("half", x), "float16")],
)
def test_replace_refuses_a_lost_gradient_or_another_dtype(make, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        rewrite(model_of(), torch.randn(4, 72), passes=replacing_relus(make), grad=True)


def test_a_centred_input_needs_its_bias(example):
    def with_the_old_bias(linear, given):
        return Builder(linear.node).call(
            example["gemm_relu"], **given | {"bias": linear.bias}, dtype=torch.float
        )

    config = Config(select="all", means={"1.weight": torch.ones(72)})
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="needs the bias"):
        rewrite(model_of(), torch.randn(4, 72), config=config, passes=substituting(with_the_old_bias))


def test_a_weight_prepared_by_plain_torch_and_by_an_op_that_is_defined_again():
    model, x = nn.Sequential(nn.Linear(8, 8, False)), torch.randn(4, 8)

    def product(x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T

    kept = []
    for factor in (1, 2):
        calls = []

        def scaled(weight: Tensor) -> Tensor:
            calls.append(type(weight))  # noqa: B023
            return weight * factor  # noqa: B023

        prepare, multiply = register("scaled", scaled), register("product", product)

        def make(linear, given):
            build = Builder(linear.node)
            return build.call(multiply, linear.input, build.call(prepare, build.call("abs", linear.weight)))  # noqa: B023

        kept.append(torch.compile(model, backend=EagerBackend(passes=substituting(make))))
        with torch.no_grad():
            for _ in range(3):
                assert torch.allclose(kept[-1](x), x @ (factor * model[0].weight.abs()).T)
        assert calls.count(Tensor) == 1


def test_the_cache_key_covers_closures_and_imported_templates(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "main.jinja").write_text('{% include "parts/body.jinja" %}')

    def key(block, body):
        (tmp_path / "parts" / "body.jinja").write_text(body)
        register(
            "double",
            double,
            functools.partial(lambda kernel, x, warps: block, warps=4),
            tmp_path / "main.jinja",
        )
        return sources.cache_key()

    assert key(64, "a") == key(64, "a") and len({key(64, "a"), key(128, "a"), key(64, "b"), None}) == 4


def test_a_lowering_must_give_what_its_reference_does(example):
    def lower(kernel, dtype, **operands):
        return example["lower"](kernel, torch.half, **operands)

    op = register("wrong", example["reference"], lower)
    passes = substituting(lambda linear, given: Builder(linear.node).call(op, **given, dtype=torch.float))
    with pytest.raises(Exception, match=r"example::wrong gives.*float16.*its reference gives.*float32"):
        generated_code(model_of(), torch.randn(4, 72), passes=passes)
