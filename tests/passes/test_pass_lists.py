import logging
import runpy

import pytest
import torch

import fx_quant
from fx_quant import passes
from tests.support import ALL, assert_is_fp8, error, mlp, reasons, reference, rewrite


def test_default_passes_is_fresh_and_exported_by_name():
    fx_quant.default_passes().clear()
    assert all(getattr(passes, each.__name__) is each for each in fx_quant.default_passes())
    assert passes.quantize_linears in fx_quant.default_passes()


@pytest.mark.parametrize(
    "dropped", [p for p in fx_quant.default_passes() if p is not passes.quantize_linears]
)
def test_any_pass_can_be_dropped(dropped):
    model, x = mlp(), torch.randn(4, 32)
    result, backend = rewrite(model, x, passes=[p for p in fx_quant.default_passes() if p is not dropped])
    assert backend.ops["scaled_mm"] == 2
    assert_is_fp8(result, model, x)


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
