"""Every way of getting the source installs the whole package. All start from the last commit."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.test_docs import ROOT, blocks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the git repository"),
]

# Of this environment it takes the dependencies, but not the .pth file that leads to this checkout.
PRELUDE = f"""
import site, sys
site.addsitedir("site")
sys.path.append({sysconfig.get_path("purelib")!r})
"""
GENERATE_CODE = """
import torch, fx_quant.testing
assert fx_quant.__file__.startswith(sys.argv[1]) and "fx_quant" in torch.compiler.list_backends()
model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 64))
print(fx_quant.testing.generated_code(model, torch.randn(4, 64)).snapshot(bodies=False))
"""
LAUNCHES = "layernorm_fp8\nscaled_mm (small_m)"


def run(*command, cwd):
    return subprocess.check_output(command, cwd=cwd, text=True)


def uv(*arguments, cwd):
    program = shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    run(program, *arguments, "--quiet", "--python", sys.executable, cwd=cwd)


def install(*requirement, folder):
    uv("pip", "install", "--no-deps", "--target", "site", *requirement, cwd=folder)


def run_installed(script, folder):
    return run(sys.executable, "-I", "-S", "-c", PRELUDE + script, folder.resolve(), cwd=folder)


def zip_archive(folder):
    run("git", "archive", "--prefix=fx_quant-main/", "--output", folder / "main.zip", "HEAD", cwd=ROOT)
    return folder / "main.zip"


def clone_without_symlinks(folder):
    run("git", "clone", "--quiet", "--config", "core.symlinks=false", ROOT, "clone", cwd=folder)
    assert (folder / "clone/fx_quant/passes").is_file()
    return folder / "clone"


def wheel_from_the_sdist(folder):
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    uv("build", "--sdist", "--out-dir", "dist", "clone", cwd=folder)
    uv("build", "--wheel", "--out-dir", "dist", *folder.glob("dist/*.tar.gz"), cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module")
def package_files():
    """Relative to the installed package."""
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", "fx_quant", "passes", "lowering", cwd=ROOT)
    return {Path(name.removeprefix("fx_quant/")) for name in tracked.split() if (ROOT / name).is_file()}


def test_pyproject_names_every_package(package_files):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(["fx_quant", *path.parent.parts]) for path in package_files}


@pytest.mark.parametrize("source", [zip_archive, clone_without_symlinks, wheel_from_the_sdist, git_url])
def test_every_file_is_installed(source, package_files, tmp_path):
    install(source(tmp_path), folder=tmp_path)
    package = tmp_path / "site" / "fx_quant"
    installed = {path.relative_to(package) for path in package.rglob("*") if path.is_file()}
    assert installed == package_files and any(path.suffix == ".jinja" for path in installed)
    assert [path.name for path in package.parent.iterdir() if (path / "__init__.py").exists()] == ["fx_quant"]


def test_the_readme_runs_from_an_installed_package(tmp_path):
    install(zip_archive(tmp_path), folder=tmp_path)
    output = run_installed(blocks("README.md")[0] + GENERATE_CODE, tmp_path)
    assert "2 of 2 linears rewritten" in output and LAUNCHES in output


def test_an_editable_install_without_symlinks_finds_the_passes_and_templates(tmp_path):
    install("--editable", clone_without_symlinks(tmp_path), folder=tmp_path)
    assert LAUNCHES in run_installed(GENERATE_CODE, tmp_path)
