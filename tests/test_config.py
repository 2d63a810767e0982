import dataclasses
import difflib
import json
import re
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from torch import nn

import fx_quant
from fx_quant import Config, Product, Recipe, Rule, Spec, recipes

MIXED = Recipe(forward=Product(Spec("e5m2"), Spec("e4m3"), fast_accum=False))
FULL = Config(
    recipe=None,
    rules=[Rule("*.layers.0.*", None), Rule(r"re:.*\.\d+\.mlp\..*", "fp8_rowwise"), Rule("é*", MIXED)],
    tokens=16,
    target="sm89",
    gemm="triton",
    strict=True,
)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Config(recipe="fp8_rowise"), "Config.recipe must be one of .*Did you mean 'fp8_rowwise'"),
        (lambda: Config(select="some"), "Config.select must be one of 'auto', 'all'"),
        (lambda: Config(gemm=None), "Config.gemm must be one of 'auto', 'triton'"),
        (lambda: Config(target="h9000"), "Config.target must be one of .*'sm90'"),
        (lambda: Config(tokens=0), "Config.tokens must be a positive integer"),
        (lambda: Config(tokens=True), "Config.tokens must be a positive integer"),
        (lambda: Config(select="all", tokens=4), "Config.tokens only guides select='auto'"),
        (lambda: Config(strict="no"), "Config.strict must be True or False"),
        (lambda: Config(rules=Rule("*", None)), "Config.rules must be a list of Rule"),
        (lambda: Config(rules=[("*", None)]), "Config.rules must be a list of Rule"),
        (lambda: Config("fp8_rowwise"), "positional"),
        (lambda: Rule("re:(", None), "Rule.pattern .* no regular expression"),
        (lambda: Rule(3, None), "Rule.pattern must be a glob"),
        (lambda: Rule("*", recipes.fp8_rowwise), "Rule.recipe must be one of"),
        (lambda: Spec("int3"), "Spec.format must be one of 'e4m3', 'e5m2'"),
        (lambda: Spec("e4m3", tile=(1, 0)), "Spec.tile must"),
        (lambda: Recipe(forward=Spec("e4m3")), "Recipe.forward must be a Product"),
        (lambda: recipes.fp8_rowwise(fast_accum=1), "fast_accum must be True or False"),
        (lambda: fx_quant.backend("fp8_rowwise"), "cfg must be a Config"),
        (lambda: fx_quant.backend(passes=["fuse_norms"]), r"passes\[0\] must be a callable"),
        (lambda: fx_quant.backend(model=print), "model must be an nn.Module"),
    ],
)
def test_a_wrong_setting_fails_when_it_is_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_configs_are_frozen_values():
    assert len({Config(), Config(recipe=recipes.fp8_rowwise(), rules=[]), Config(select="all")}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().select = "all"


def test_patterns_match_whole_names():
    assert Rule("*.0.*", None).matches("h.0.fc") and not Rule("*.0.*", None).matches("h.10.fc")
    assert Rule(r"re:h\.\d\.fc", None).matches("h.0.fc") and not Rule(r"re:h\.\d", None).matches("h.0.fc")


@pytest.mark.parametrize("suffix", [".toml", ".json"])
@pytest.mark.parametrize("config", [Config(), FULL])
def test_save_then_load(tmp_path, suffix, config):
    config.save(tmp_path / f"config{suffix}")
    assert Config.load(tmp_path / f"config{suffix}") == config
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["config_v1.toml", "config_v1.json"])
def test_files_of_version_1_still_open(name):
    assert Config.load(Path(__file__).parent / "fixtures" / name) == FULL


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    texts = {
        "a.TOML": 'Recipe = " FP8_Rowwise "\ntarget = "SM_90"\n\n'
        '[[rules]]\npattern = " head "\nrecipe = "None"\n',
        "a.json": '{" recipe": "FP8-Rowwise",\n"target": "sm90 ", '
        '"rules": [{"pattern": "head", "recipe": null}]}',
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        assert Config.load(tmp_path / name) == Config(target="sm90", rules=[Rule("head", None)])


def test_a_preset_with_knobs(tmp_path):
    (tmp_path / "a.toml").write_text('recipe = { preset = "fp8_rowwise", fast_accum = false }')
    assert Config.load(tmp_path / "a.toml").recipe == recipes.fp8_rowwise(fast_accum=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"selct": "all"}, "no key 'selct'. Did you mean 'select'"),
        ({"rules": [{"patern": "*", "recipe": "none"}]}, "no key 'patern'. Did you mean 'pattern'"),
        ({"rules": [{"pattern": "*"}]}, "a rule needs the key 'recipe'"),
        ({"rules": {"pattern": "*"}}, "rules must be a list"),
        ({"recipe": {"preset": "fp8_rowwise", "fast_acum": True}}, "Did you mean 'fast_accum'"),
        ({"version": 2, "novelty": 1}, "version is 2, and this release of fx_quant reads version 1"),
        ({"select": "all", "Select": "auto"}, "'select' is given twice"),
        ({"tokens": "many"}, "Config.tokens must be a positive integer"),
        ([1], "must be a table of settings"),
        ("", "the file is empty"),
        ('{"select": ', "line 1 column"),
        pytest.param("[" * 100_000, "recursion", id="deep"),
        pytest.param(" " * 1_000_001, "at most 1 MB", id="large"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=f"bad.json: .*{message}"):
        Config.load(tmp_path / "bad.json")


def test_an_unknown_suffix_is_refused_and_the_file_is_kept(tmp_path):
    (tmp_path / "a.yaml").write_text("mine")
    with pytest.raises(ValueError, match=r"ends in \.toml or \.json"):
        Config().save(tmp_path / "a.yaml")
    assert (tmp_path / "a.yaml").read_text() == "mine"


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[{}]]", "a = {{ b = '#', {} = 1 }}", "{}"])
@pytest.mark.parametrize("part", ["a", '"=" ', "'#'", '"\\""'])
def test_a_huge_dotted_key_never_reaches_the_parser(tmp_path, monkeypatch, form, part):
    (tmp_path / "bad.toml").write_text('b = """\n\'""""\n' + form.format(".".join([part] * 20_000)))
    monkeypatch.setattr(tomllib, "loads", lambda _: pytest.fail("Parsing this takes a gigabyte."))
    with pytest.raises(ValueError, match=r"bad\.toml: line 3 has a key of more than 8 parts"):
        Config.load(tmp_path / "bad.toml")


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_strings_and_comments_are_no_keys(tmp_path, quote):
    name = ".".join("abcdefghijkl")
    (tmp_path / "a.toml").write_text(f"# {name}\n[[rules]]\npattern = {quote}{name}{quote}\nrecipe = 'none'")
    assert Config.load(tmp_path / "a.toml").rules == (Rule(name, None),)


@pytest.mark.parametrize(
    "pattern",
    [
        "a{99999999999}",
        "(a?){2000000}",
        "(((){200}){200}){50}",
        pytest.param("a{" + "9" * 5000 + "}", id="digits"),
        pytest.param("(" * 5000 + ")" * 5000, id="deep"),
    ],
)
def test_a_regular_expression_that_overflows_is_refused_by_name(tmp_path, pattern):
    (tmp_path / "bad.json").write_text(json.dumps({"rules": [{"pattern": f"re:{pattern}", "recipe": None}]}))
    with pytest.raises(
        ValueError, match=rf"bad\.json: Rule.pattern 're:{re.escape(pattern[:6])}.* is no regular"
    ):
        Config.load(tmp_path / "bad.json")


def test_many_rules_are_each_compiled_once_and_few_get_a_search_for_near_names():
    config = Config(rules=[Rule(rf"re:absent\.{index}", None) for index in range(1000)])
    with (
        mock.patch.object(re._compiler, "compile", wraps=re._compiler.compile) as compiles,
        mock.patch.object(difflib, "get_close_matches", wraps=difflib.get_close_matches) as searches,
        pytest.warns(fx_quant.FallbackWarning, match="matches no layer") as complaints,
    ):
        fx_quant.compress(nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), config)
    assert compiles.call_count < 100 and searches.call_count <= 10 and len(complaints) == 1000


def test_a_pattern_full_of_brackets_is_refused_at_once():
    for pattern in ("[" * 60_000, "[!" * 30_000, "re:" + "[0-\uffff]" * 8000):
        with pytest.raises(ValueError, match=r"too many '\['"):
            Rule(pattern, None)
    assert Rule("layers.[0-3].[", None).matches("layers.2.[")
