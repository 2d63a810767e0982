"""Names and rules follow the weights of each call, however Dynamo shares its graphs."""

import warnings

import pytest
import torch
from torch import nn

import fx_quant
from fx_quant import Config, Rule
from fx_quant.model.reporting import NEVER_RAN
from tests.support import (
    ALL,
    EagerBackend,
    Module,
    assert_is_fp8,
    error,
    mlp,
    reasons,
    reference,
    rewrite,
    rewritten,
)

SPARE_BLOCK_3 = Config(select="all", rules=[Rule("blocks.3.*", None)])


def run_blocks(m, x):
    outputs = []
    for block in m.blocks:
        outputs.append(block(x))
    return outputs


def stack(count, make=mlp):
    return Module(run_blocks, blocks=nn.ModuleList(make() for _ in range(count)))


def assert_only_block_3_is_exact(outputs, blocks, x):
    for index, (output, block) in enumerate(zip(outputs, blocks, strict=True)):
        eager = block.forward
        assert error(output, eager(x) if index == 3 else reference(eager, x)) < 0.002


def test_two_models_share_a_graph_but_not_their_weights(device):
    backend, x = fx_quant.backend(ALL), torch.randn(4, 32, device=device)
    first, second = mlp().to(device), mlp().to(device)
    with torch.no_grad():
        assert_is_fp8(torch.compile(first, backend=backend)(x), first, x)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_is_fp8(torch.compile(second, backend=backend)(x), second, x)


@pytest.mark.parametrize("how", ["Module.compile", "torch.compile"])
@pytest.mark.slow
def test_forty_blocks_compiled_one_by_one(device, how):
    # ReLU, which the kernels compute exactly, so that every one of the 200 outputs can be held this close.
    model, backend = stack(40, lambda: mlp(activation=torch.relu)).to(device), fx_quant.backend(SPARE_BLOCK_3)
    blocks = list(model.blocks)
    for index, block in enumerate(blocks):
        if how == "Module.compile":
            block.compile(backend=backend)
        else:
            model.blocks[index] = torch.compile(block, backend=backend)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
        for rows in (4, 9, 300, 1, 16):
            x = torch.randn(rows, 32, device=device)
            assert_only_block_3_is_exact(model(x), blocks, x)
    assert list(reasons(backend.report())) == ["blocks.3.up", "blocks.3.down"]
    assert len(rewritten(backend.report())) == 78


@torch.no_grad()
def test_a_block_of_a_partly_compressed_model_shares_no_plan_with_another_models():
    backend, x = EagerBackend(None), torch.randn(4, 32)
    partly, plain = stack(2), stack(2)
    fx_quant.compress(partly.blocks[0])
    for model in (partly, plain):
        for block in model.blocks:
            block.compile(backend=backend)
    exact = partly.blocks[1].forward(x)
    assert torch.equal(partly(x)[1], exact)
    assert_is_fp8(plain(x)[1], plain.blocks[1].forward, x)


def test_a_late_variant_checks_its_own_guards():
    compiles = []

    class Specializing(EagerBackend):
        def compile_graph(self, gm, inputs, patches):
            is_late = "fx_quant" not in gm.code
            rows = next(each for each in inputs if isinstance(each, torch.SymInt))
            small = is_late and bool(rows <= 16)  # Adds a guard, as Inductor does for 32-bit indexing.
            compiles.append(is_late)

            def run(*args):
                result = gm.forward(*args)
                assert not is_late or small == (len(result[0]) <= 16)
                return result

            return run

    model = stack(4, lambda: Module(lambda m, x: m.fc(x), fc=nn.Linear(32, 8)))
    backend = Specializing(SPARE_BLOCK_3)
    for block in model.blocks:
        block.compile(backend=backend, dynamic=True)
    with torch.no_grad():
        for rows in (4, 1000, 9, 500):
            model(torch.randn(rows, 32))
    assert compiles == [False, True, True]


def test_names_survive_graph_breaks():
    def forward(m, x):
        x = m.up(m.norm(x))
        torch._dynamo.graph_break()
        return m.down(x)

    model, x = stack(12, lambda: Module(forward, **dict(mlp().named_children()))), torch.randn(4, 32)
    outputs, backend = rewrite(model, x, config=SPARE_BLOCK_3)
    assert_only_block_3_is_exact(outputs, model.blocks, x)
    assert [layer.name for layer in backend.report().layers] == [
        f"blocks.{i}.{n}" for i in range(12) for n in ("up", "down")
    ]


def test_a_custom_pass_that_reads_names_is_applied_per_block():
    def spare_block_3(gm, ctx):
        for linear in ctx.linears(gm):
            if linear.name.startswith("blocks.3."):
                ctx.leave_alone(linear, "chosen")

    model, x = stack(6), torch.randn(4, 32)
    backend = EagerBackend(passes=[spare_block_3, *fx_quant.default_passes()])
    for block in model.blocks:
        block.compile(backend=backend)
    with torch.no_grad():
        assert_only_block_3_is_exact(model(x), model.blocks, x)
    assert len(backend.graphs) == 2


def test_a_function_around_the_model():
    model = stack(4)
    backend = rewrite(lambda x: model(x), torch.randn(4, 32), config=SPARE_BLOCK_3)[1]
    assert list(reasons(backend.report())) == ["blocks.3.up", "blocks.3.down"]


def test_blocks_called_from_outside_their_model_need_it_named():
    model, x = stack(4), torch.randn(4, 32)
    with torch.no_grad(), pytest.warns(fx_quant.FallbackWarning, match="matches no layer.*model=model"):
        torch.compile(model.blocks[3], backend=EagerBackend(SPARE_BLOCK_3))(x)
    backend = EagerBackend(SPARE_BLOCK_3, model=model)
    with torch.no_grad():
        outputs = [torch.compile(block, backend=backend)(x) for block in model.blocks]
    assert_only_block_3_is_exact(outputs, model.blocks, x)


def test_weights_with_no_model_in_sight():
    weights = [nn.Parameter(torch.randn(8, 32))]
    with pytest.warns(fx_quant.FallbackWarning, match="was not found.*model=model"):
        rewrite(lambda x: x @ weights[0].T, torch.randn(4, 32))


def test_a_misspelt_rule_names_the_nearest_layers():
    rules = [Rule("blocks.1.dwn", None)]
    with pytest.warns(
        fx_quant.FallbackWarning, match="'blocks.1.dwn' matches no layer.*nearest are 'blocks.1.down'"
    ):
        rewrite(stack(2), torch.randn(4, 32), config=Config(rules=rules))
    with pytest.raises(fx_quant.FallbackError, match="matches no layer"):
        rewrite(stack(2), torch.randn(4, 32), config=Config(rules=rules, strict=True))


def test_the_report_of_a_model_lists_what_never_ran():
    model = Module(lambda m, x: m.used(x), used=nn.Linear(32, 24), unused=nn.Linear(32, 8))
    assert list(reasons(fx_quant.report(model))) == ["used", "unused"]
    backend = fx_quant.compile(model, ALL)
    model(torch.randn(4, 32))
    for report in (fx_quant.report(model), backend.report()):
        assert str(report).splitlines() == [
            "layer    weight  runs as",
            "used    24 x 32  fp8_rowwise",
            f"unused   8 x 32  left alone: {NEVER_RAN}",
            "1 of 2 linears rewritten, 75.0% of their weights and 72.7% of the model's",
        ]


def test_twelve_configs_in_one_process():
    model, x = mlp(), torch.randn(4, 32)
    warned = False
    for _ in range(12):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result, backend = rewrite(model, x)
        assert backend.report().coverage == 1 or warned
        warned |= any("recompile limit" in str(warning.message) for warning in caught)
    assert "No linear has reached the backend" in str(backend.report()) and torch.equal(result, model(x))
    for _ in range(12):
        backend = fx_quant.compile(model, ALL)
        with torch.no_grad():
            model(x)
        assert backend.report().coverage == 1
