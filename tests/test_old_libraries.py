"""Libraries that are older than fx_quant needs."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, pytest, torch, transformers
from tests.support import EagerBackend, rewritten, save_tiny_lm, tiny_lm

model, folder = tiny_lm(num_hidden_layers=1), save_tiny_lm(sys.argv[1])
sys.modules["transformers"].__version__ = "5.8.0"
import fx_quant.cli

for call in (
    lambda: fx_quant.compile(model),
    lambda: fx_quant.from_pretrained(transformers.AutoModelForCausalLM, folder),
    lambda: fx_quant.compress(tiny_lm()).save_pretrained(folder),
):
    with pytest.raises(ImportError, match="needs transformers 5.17 or later.*5.8.0 is installed"):
        call()
assert fx_quant.cli.main(["report", folder]) == 1

backend = EagerBackend()
torch.compile(model, backend=backend)(torch.ones(1, 4, dtype=torch.long))
assert len(rewritten(backend.report())) == 8
"""


@pytest.mark.slow
def test_an_old_transformers_is_named_only_where_it_matters(tmp_path, pytestconfig):
    command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "fx-quant: error: fx_quant needs transformers 5.17" in run.stderr
