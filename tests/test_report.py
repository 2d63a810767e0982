"""How reports and comparisons print."""

import itertools
import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fx_quant
from fx_quant import Config, Rule, recipes
from fx_quant.model.reporting import Layer, Report
from tests.support import ALL, mlp

FP8 = recipes.fp8_rowwise()


def layer(name, shape=(8, 8), recipe=FP8, reason=None, notes=()):
    return Layer(name, f"{name}.weight", shape, recipe, reason, notes)


def rows(table):
    return [re.split(r"  +", line) for line in str(table).splitlines()[1:-1]]


def labels(table):
    return [row[0] for row in rows(table)]


def expanded(label):
    def values(part):
        if not part.startswith("{"):
            return [part]
        runs = [run.split("-") for run in part.strip("{}").split(",")]
        return [str(index) for run in runs for index in range(int(run[0]), int(run[-1]) + 1)]

    return [".".join(parts) for parts in itertools.product(*map(values, label.split(".")))]


def test_blocks_that_fared_alike_share_a_line():
    layers = [layer(f"h.{index}.{name}") for index in range(12) for name in ("up", "down")]
    layers[12] = layer("h.6.up", recipe=None, reason="a rule")
    report = Report([*layers, layer("head")])
    assert str(report).splitlines() == [
        "layer            weight  runs as",
        "h.{0-5,7-11}.up   8 x 8  fp8_rowwise",
        "h.{0-11}.down     8 x 8  fp8_rowwise",
        "h.6.up            8 x 8  left alone: a rule",
        "head              8 x 8  fp8_rowwise",
        "24 of 25 linears rewritten, 96.0% of their weights",
    ]
    assert labels(report.table(fold=False)) == [each.name for each in report.layers]
    assert len(report.layers) == 25 and repr(report) == str(report) == report.table()


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ({}, {"shape": (4, 16)}),
        ({}, {"recipe": recipes.nf4()}),
        ({}, {"recipe": recipes.fp8_rowwise(use_gradient_sr=True)}),
        ({}, {"notes": ("centred",)}),
        ({"recipe": None, "reason": "a rule"}, {"recipe": None, "reason": "too small"}),
    ],
)
def test_any_difference_keeps_a_layer_apart(usual, odd):
    report = Report([layer("h.0", **usual), layer("h.1", **odd), layer("h.2", **usual)])
    assert labels(report) == ["h.{0,2}", "h.1"]


def test_only_a_whole_number_is_an_index():
    names = ["fc1", "fc2", "h.01", "h.1", "h.²", "h.1.fc", "g.2.fc"]
    assert labels(Report(map(layer, names))) == names


def test_nested_indices_fold_around_a_gap():
    names = [f"h.{block}.experts.{expert}" for block in range(4) for expert in range(8)]
    assert labels(Report(map(layer, names))) == ["h.{0-3}.experts.{0-7}"]
    names.remove("h.2.experts.5")
    assert labels(Report(map(layer, names))) == ["h.{0-1,3}.experts.{0-7}", "h.2.experts.{0-4,6-7}"]


@settings(max_examples=50)
@given(st.dictionaries(st.tuples(*[st.sampled_from([0, 1, 2, 10])] * 3), st.sampled_from("ab"), min_size=1))
def test_the_lines_cover_each_layer_once_with_its_own_outcome(reasons):
    layers = [layer("h.{}.{}.fc.{}".format(*at), recipe=None, reason=why) for at, why in reasons.items()]
    claimed = [(name, text) for label, _, text in rows(Report(layers)) for name in expanded(label)]
    assert sorted(claimed) == sorted((each.name, f"left alone: {each.reason}") for each in layers)


def test_a_comparison_shows_the_worst_layer_of_each_line():
    model = nn.Sequential(mlp(), mlp(), mlp(), mlp(), mlp(hidden=96))
    config = Config(select="all", rules=[Rule("1.up", "nf4")])
    found = fx_quant.compare(model, [torch.randn(16, 32)], config)
    assert set(labels(found)) == {"{0,2-3}.up", "1.up", "4.up", "{0-3}.down", "4.down"}
    worsts = []
    for label, error, sqnr, text in rows(found):
        members = [each for each in found.layers if each.name in expanded(label)]
        worst = max(members, key=lambda each: each.error)
        assert (error, sqnr) == (f"{worst.error:.2%}", f"{worst.sqnr:.1f} dB")
        assert text == str(worst.recipe) + (f"; worst: {worst.name}" if len(members) > 1 else "")
        worsts.append(worst.error)
    assert worsts == sorted(worsts, reverse=True)
    assert labels(found.table(fold=False)) == [each.name for each in found.layers] and len(found.layers) == 10


def test_folding_does_not_hide_a_nan():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[0, 0] = math.nan
    found = fx_quant.compare(model, [torch.randn(4, 32)], ALL)
    assert rows(found) == [["{0-1}", "nan%", "nan dB", "fp8_rowwise; worst: 1"]]
