"""The manual's code runs, also from an installed package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fx_quant import Config

ROOT = Path(__file__).parents[1]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["config", "recipes", "passes", "testing", "training"])
def test_a_pages_code_runs(page, caplog):
    found = blocks(f"docs/{page}.md")
    assert found
    with caplog.at_level("WARNING", "fx_quant"):  # Restores the level that one block sets.
        for block in found:
            exec(block, {"__name__": "manual"})


def test_the_config_file_loads(tmp_path):
    (tmp_path / "example.toml").write_text(*blocks("docs/config.md", "toml"))
    assert len(Config.load(tmp_path / "example.toml").rules) == 2


AFTER_THE_EXAMPLE = """
assert "site" in fx_quant.__file__ and "fx_quant" in torch.compiler.list_backends()
from fx_quant.testing import generated_code
print(generated_code(model.cpu(), torch.randn(4, 1024).bfloat16()).snapshot(bodies=False))
"""


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the git repository")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_runs_from_an_installed_package(source, tmp_path):
    def run(*command, **options):
        return subprocess.check_output(command, cwd=tmp_path, text=True, **options)

    uv = shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(uv, "build", "--quiet", "--python", sys.executable, "--out-dir", "dist", "clone")
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(
        uv,
        "pip",
        "install",
        "--quiet",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        "site",
        requirement,
    )
    script = blocks("README.md")[0] + AFTER_THE_EXAMPLE
    output = run(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert "2 of 2 linears rewritten" in output and "layernorm_fp8\nscaled_mm (small_m)" in output
