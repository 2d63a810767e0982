"""Snapshots of the generated code. ``EXPECTTEST_ACCEPT=1`` updates them."""

import os
import subprocess
import sys
from pathlib import Path

import expecttest
import pytest
import torch
from expecttest import assert_expected_inline

from benchmarks.workloads import Workload
from fx_quant import Config
from fx_quant.testing import generated_code
from tests.support import Module, assert_is_fp8, mlp, one_linear

TEMPLATES = Config(select="all", gemm="triton")


def block_launches(family):
    """From the first block's norm to the second's, without the model's rotary embedding and attention."""
    workload = Workload(family, width=256, mlp=512, heads=4, batch=64, tokens=512, layers=2)
    code = generated_code(workload.model("cpu"), workload.input("cpu"), config=TEMPLATES)
    launches = code.snapshot(bodies=False).splitlines()
    first, _, second, _ = (index for index, launch in enumerate(launches) if "norm_fp8" in launch)
    attention = launches.index("extern (attention)")
    if family == "llama":  # Each version of transformers has its own kernels for the rotary embedding.
        return "\n".join([*launches[first : first + 2], "...", *launches[attention : second + 1]])
    return "\n".join(launches[first : second + 1])


@pytest.mark.version_dependent
def test_llama_block():
    assert_expected_inline(
        block_launches("llama"),
        """\
rmsnorm_fp8
scaled_mm (tma)
...
extern (attention)
quantize
scaled_mm (tma)
rmsnorm_fp8
scaled_mm (tma)
activation_fp8 (silu)
scaled_mm (tma)
rmsnorm_fp8""",
    )


def test_bert_block():
    assert_expected_inline(
        block_launches("bert"),
        """\
layernorm_fp8
scaled_mm (tma)
extern (attention)
quantize
scaled_mm (tma)
layernorm_fp8
scaled_mm (tma)
activation_fp8 (gelu)
scaled_mm (tma)
layernorm_fp8""",
    )


def test_gpt2_block():
    assert_expected_inline(
        block_launches("gpt2"),
        """\
layernorm_fp8
scaled_mm (tma)
extern (attention)
quantize
scaled_mm (tma)
layernorm_fp8
scaled_mm (tma)
activation_fp8 (gelu_tanh)
scaled_mm (tma)
layernorm_fp8""",
    )


def mlp_snapshot(rows):
    x = torch.empty(rows, 256, dtype=torch.bfloat16)
    return generated_code(mlp(256, 512).bfloat16(), x, config=TEMPLATES).snapshot()


@pytest.mark.version_dependent
def test_kernel_bodies():
    path, snapshot = Path(__file__).parent / "mlp.snapshot", mlp_snapshot(8192)
    if expecttest.ACCEPT:
        path.write_text(snapshot)
    assert snapshot == path.read_text()


@pytest.mark.slow
def test_a_snapshot_is_the_same_in_another_process(tmp_path, request):
    script = "from tests.testing.test_snapshots import mlp_snapshot; print(mlp_snapshot(8), end='')"
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": "7"}
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", script], cwd=request.config.rootpath, env=environment, text=True
    )
    assert elsewhere == mlp_snapshot(8)


@pytest.mark.version_dependent
def test_every_graph_of_a_model_with_breaks_and_literals():
    def forward(m, x):
        x = m.first(x) * torch.tensor([1.0, 2.0] * 16)
        return m.second(x) if x.abs().sum() > 0 else x

    model, x = Module(forward, first=one_linear(32, 32), second=one_linear(32, 8)), torch.randn(4, 32)
    code = generated_code(model, x)
    assert [launch.kind for launch in code.launches].count("scaled_mm") == 2
    assert_is_fp8(code.run(), model, x)


def test_the_interpreter_catches_a_read_out_of_bounds(monkeypatch):
    from fx_quant.lowering import template

    original = template._MaskedLoads.__init__
    monkeypatch.setattr(template._MaskedLoads, "__init__", lambda *args: original(*args[:-1], None))
    with pytest.raises(Exception, match="outside its tensors"):
        generated_code(mlp(24, 24), torch.randn(4, 24)).run()


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match="target must be one of 'sm80', 'sm89', 'sm90'"):
        generated_code(mlp(), torch.randn(4, 32), target="sm91")
