"""The released interface only ever grows. If a test here fails, mend the code and not the record."""

import argparse
import json
import logging
from pathlib import Path

import pytest
import torch
from torch import nn

import fx_quant
from tests.compatibility.interface import breaks, commands, describe, member

RECORD = json.loads((Path(__file__).parents[1] / "fixtures" / "interface_v1.json").read_text())
TRAINABLE = ["fp8_rowwise", "fp8_tensorwise", "fp8_blockwise", "mxfp8", "mxfp4"]


@pytest.fixture(scope="module")
def current():
    torch.compiler.reset()  # This runs before the reset that each test gets.
    return describe()


@pytest.mark.parametrize("section", RECORD)
def test_the_released_interface_is_kept(section, current):
    assert breaks(section, RECORD[section], current[section]) == []


@pytest.mark.parametrize("name", RECORD["ops"])
def test_an_op_has_both_its_names(name):
    assert getattr(fx_quant.ops, name) is getattr(torch.ops.fx_quant, name).default


def test_dynamo_knows_the_backend_by_name():
    model = nn.Sequential(nn.Linear(64, 64))
    with torch.no_grad():
        torch.compile(model, backend="fx_quant")(torch.randn(4, 64))
    assert fx_quant.report(model).coverage == 1


def test_one_logger_controls_the_other():
    assert RECORD["loggers"] == ["fx_quant", "fx_quant.passes"]
    assert logging.getLogger("fx_quant.passes").level == logging.NOTSET


@pytest.mark.parametrize("name", [*TRAINABLE, "fp8_weight_only", "nf4", "fp4"])
def test_a_preset_is_known_by_name(name):
    # These are the choices of --recipe too, which argparse does not list.
    assert fx_quant.Config(recipe=name).recipe == getattr(fx_quant.recipes, name)()


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_preset_takes_the_knobs_that_its_signature_hides(name):
    preset = getattr(fx_quant.recipes, name)
    knobs = ["use_gradient_sr", "use_gradient_rht", "high_precision_wgrad", "fast_accum_backward"]
    assert preset(**dict.fromkeys(knobs, False)).forward == preset().forward


# The rest shows that the comparison itself tells growth from breakage.


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        pytest.param(lambda a, b=1, *, c=2: 0, True, id="same"),
        pytest.param(lambda a, b=1, d=3, *, c=2: 0, True, id="optional at the end"),
        pytest.param(lambda a, b=1, *, d=3, c=2: 0, True, id="optional keyword"),
        pytest.param(lambda a, b=1, *, c=2, _d: 0, True, id="private"),
        pytest.param(lambda a, *, c=2: 0, False, id="removed"),
        pytest.param(lambda x, b=1, *, c=2: 0, False, id="renamed"),
        pytest.param(lambda a, b=5, *, c=2: 0, False, id="changed default"),
        pytest.param(lambda a, b, *, c=2: 0, False, id="lost default"),
        pytest.param(lambda a, *, b=1, c=2: 0, False, id="made keyword-only"),
        pytest.param(lambda a, d=3, b=1, *, c=2: 0, False, id="optional in the middle"),
        pytest.param(lambda a, b=1, *, c=2, d: 0, False, id="newly required"),
    ],
)
def test_how_a_signature_may_change(function, is_compatible):
    old = {"f": member(lambda a, b=1, *, c=2: 0)}
    assert (not breaks("names", old, {"f": member(function)})) == is_compatible


def test_parameters_may_not_be_reordered():
    assert breaks("names", {"f": member(lambda a, b: 0)}, {"f": member(lambda b, a: 0)})


def test_attributes_may_come_but_not_go():
    few, many = {"Report": {"a": member(1)}}, {"Report": {"a": member(1), "b": member(2)}}
    assert not breaks("objects", few, many)
    assert breaks("objects", many, few)
    assert breaks("objects", few, {"Report": {"a": member(lambda: 1)}})


@pytest.mark.parametrize(
    ("schema", "is_compatible"),
    [
        ("(Tensor x, int n=1, Tensor? y=None) -> Tensor", True),
        ("(Tensor x, int n=1, *, int[] sizes=[1, 2]) -> Tensor", True),
        ("(Tensor x, int n=1, *, Tensor y) -> Tensor", False),
        ("(Tensor x, Tensor? y=None, int n=1) -> Tensor", False),
        ("(Tensor x) -> Tensor", False),
        ("(Tensor y, int n=1) -> Tensor", False),
        ("(Tensor x, int n=12) -> Tensor", False),
        ("(Tensor x, int n=1) -> (Tensor, Tensor)", False),
    ],
)
def test_how_a_schema_may_change(schema, is_compatible):
    old = {"op": "ns::op(Tensor x, int n=1) -> Tensor"}
    assert (not breaks("ops", old, {"op": f"ns::op{schema}"})) == is_compatible


@pytest.mark.parametrize(("passes", "is_compatible"), [("axb", True), ("a", False), ("ba", False)])
def test_how_the_default_passes_may_change(passes, is_compatible):
    assert (not breaks("default_passes", ["a", "b"], list(passes))) == is_compatible


LAYOUT = {"choices": ["a", "b"], "default": "a"}


@pytest.mark.parametrize(
    ("arguments", "is_compatible"),
    [
        ({"--layout": LAYOUT | {"choices": ["a", "c", "b"]}, "--new": {}}, True),
        ({"--layout": LAYOUT | {"choices": ["a"]}}, False),
        ({"--layout": LAYOUT | {"default": "b"}}, False),
        ({"--format": LAYOUT}, False),
        ({"--layout": LAYOUT, "--new": {"required": True}}, False),
        ({"--layout": LAYOUT, "new": {}}, False),
    ],
)
def test_how_a_command_may_change(arguments, is_compatible):
    def described(arguments):
        parser = argparse.ArgumentParser()
        command = parser.add_subparsers().add_parser("run")
        for name, settings in arguments.items():
            command.add_argument(name, **settings)
        return commands(parser)

    assert (not breaks("commands", described({"--layout": LAYOUT}), described(arguments))) == is_compatible
