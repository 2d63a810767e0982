"""The manual's code runs."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fx_quant
from fx_quant import Config, graph
from fx_quant.cli import main
from tests.support import rewritten, save_tiny_lm, tiny_lm
from tests.test_diffusers import save_tiny_pipeline

ROOT = Path(__file__).parents[1]
PAGES = sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))

EXAMPLE = ROOT / "examples" / "gemm_relu"


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """The page's shell commands that need no GPU, each as its words."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines if not line.endswith("# Needs a GPU.")]


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """transformers takes a folder before a name on the hub, so the code runs unchanged on a tiny model."""
    monkeypatch.chdir(tmp_path)
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        save_tiny_lm(tmp_path / name, max_position_embeddings=128, use_cache=True)


def test_every_block_is_of_a_kind_that_is_run_here():
    fences = {
        page: re.findall(r"^```(\w*)\n.*?^```", (ROOT / page).read_text(), re.S | re.M) for page in PAGES
    }
    others = {(page, kind) for page, kinds in fences.items() for kind in kinds if kind != "python"}
    assert others == {
        ("docs/cli.md", "sh"),
        ("docs/config.md", "toml"),
        ("docs/fusions.md", "jinja"),
        ("docs/testing.md", "sh"),
    }
    assert not commands("docs/testing.md")
    # The first is tested in test_installation.py, and the last is this run.
    assert commands("README.md") == [["pip", "install", "."], ["make", "demo"], ["make", "test"]]


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != "docs/diffusion.md"])
def test_a_pages_code_runs(page, stand_ins, caplog, monkeypatch):
    names, code = {"__name__": "manual"}, blocks(page)
    if page == "docs/fusions.md":  # Its last block imports the example that the others quote.
        monkeypatch.syspath_prepend(EXAMPLE)
        code = code[-1:]
    code = [block for block in code if "SmolVLM" not in block]  # test_pretrained.py runs that one.
    with caplog.at_level("WARNING", "fx_quant"):  # Restores the level that one block sets.
        for block in code:
            exec(block, names)


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu")
def test_the_diffusion_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_pipeline("black-forest-labs/FLUX.1-schnell", loras=["loras/ink", "loras/clay"])
    names = {"__name__": "manual"}
    for block in blocks("docs/diffusion.md"):
        torch.compiler.reset()
        exec(block, names)
        assert "transformer_blocks.0.ff.net.2" in rewritten(fx_quant.report(names["pipeline"].transformer))


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu", "stand_ins")
def test_the_readme_runs():
    save_tiny_pipeline("black-forest-labs/FLUX.1-schnell")
    names = {"__name__": "manual"}
    exec("".join(blocks("README.md")), names)
    assert names["tokens"].shape == (1, 11) and "scaled_mm" in str(names["program"])
    assert [each.error for each in names["results"].values()] == [None, None]
    assert rewritten(fx_quant.report(names["pipeline"].transformer))


def test_the_excerpts_match_the_example():
    page = "docs/fusions.md"
    for name, excerpts in {
        "gemm_relu.py": blocks(page)[:-1],
        "gemm_relu.py.jinja": blocks(page, "jinja"),
    }.items():
        source = (EXAMPLE / name).read_text()
        assert excerpts and not [excerpt for excerpt in excerpts if excerpt not in source]


def test_the_graph_tools_are_all_in_the_manual():
    text = (ROOT / "docs/fusions.md").read_text()
    assert not [name for name in graph.__all__ if not re.search(rf"`{name}[`(]", text)]


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    folders = ROOT, *(ROOT / "fx_quant" / each for each in ("", "graph", "deploy/checkpoints"))
    assert paths and not [path for path in paths if not any((each / path).exists() for each in folders)]


@pytest.mark.slow
def test_the_commands_run(stand_ins, tmp_path):
    found = commands("docs/cli.md")
    assert [(program, main([*rest, "--device", "cpu"])) for program, *rest in found] == [("fx-quant", 0)] * 3
    assert (tmp_path / "errors.png").exists() and (tmp_path / "gpt2-fp8" / "fx_quant.safetensors").exists()


@pytest.mark.slow
@pytest.mark.skipif(not Path(sys.prefix, "bin", "fx-quant").exists(), reason="needs the installed command")
def test_the_demo_runs(stand_ins, tmp_path):
    tiny_lm("gpt2", num_hidden_layers=2, n_positions=64).save_pretrained(tmp_path / "openai-community/gpt2")
    # In this environment, as it is, but on this checkout's code.
    make = ["make", "-f", ROOT / "Makefile", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.installed-demo"]
    output = subprocess.check_output([*make, "demo"], text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "8 of 9 linears rewritten" in output and "KL " in output and "Quantized: 'The best way" in output
    assert output.count("transformer.h.{0-1}.") == 8 and len(output.splitlines()) <= 30


def test_the_demo_installs_only_its_own_extra_and_the_tests_theirs(tmp_path):
    def extras_installed_by(target):
        plan = subprocess.check_output(["make", "--dry-run", f"VENV={tmp_path}", target], cwd=ROOT, text=True)
        return re.findall(r'--editable "\.\[(.*)\]"', plan)

    assert extras_installed_by("demo") == ["demo"]
    (tmp_path / ".installed-demo").touch()
    assert extras_installed_by("demo") == []
    assert extras_installed_by("test") == extras_installed_by("test-slow") == ["dev"]


@pytest.mark.parametrize("page", ["README.md", *PAGES])
def test_links_lead_somewhere(page):
    for target, section in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if section:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert section in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_config_file_loads(tmp_path):
    (tmp_path / "example.toml").write_text(*blocks("docs/config.md", "toml"))
    assert len(Config.load(tmp_path / "example.toml").rules) == 2
