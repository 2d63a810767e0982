"""What differs between versions of torch and Triton, and between GPUs."""

import contextvars
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import fx_quant
from fx_quant import Config, FallbackWarning
from fx_quant._base import gpus
from fx_quant._base.torch_api import inductor
from fx_quant.lowering import gemm
from fx_quant.testing import generated_code
from tests.support import ALL, EagerBackend, assert_is_fp8, error, mlp, one_linear, reasons, rewritten

TEMPLATES = Config(select="all", gemm="triton")


def large(device="cpu"):
    return one_linear(512, 4096).to(device, torch.bfloat16), torch.randn(4096, 512, device=device).bfloat16()


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="older versions set it on every launch")
def test_each_tma_launch_sets_its_threads_allocator():
    model, x = large()
    code = generated_code(model, x.requires_grad_(), config=TEMPLATES, grad=True)
    lines = [line.strip() for line in code.source.splitlines()]
    assert lines.count("set_scratch_allocator()") == [each.variant for each in code.launches].count("tma") > 0
    context = contextvars.Context()  # As empty as a new thread's.
    context.run(inductor.set_scratch_allocator)
    assert context[triton.runtime._allocation._allocator] is inductor._scratch


@pytest.mark.gpu
def test_a_warm_model_in_a_new_thread():
    model, x = large("cuda")
    compiled = torch.compile(model, backend=fx_quant.backend(TEMPLATES))

    def step():
        return torch.autograd.grad(compiled(x.requires_grad_()).float().square().sum(), x)[0]

    expected = [step() for _ in range(3)][-1]
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(step).result(), expected)


def test_no_tma_where_the_wrapper_would_allocate_too_little(monkeypatch, caplog):
    assert "tma" in generated_code(*large(), config=TEMPLATES).snapshot(bodies=False)
    monkeypatch.setattr(gemm, "can_allocate_tma_scratch", lambda: False)
    assert "scaled_mm (plain)" in generated_code(*large(), config=TEMPLATES).snapshot(bodies=False)
    assert "cannot run TMA" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_cpp_wrapper_writes_only_to_its_own_tensors(dynamic):
    model, x = large("cuda")
    compiled = torch.compile(
        model, backend=fx_quant.backend(ALL), options={"cpp_wrapper": True}, dynamic=dynamic
    )
    with torch.no_grad():
        compiled(x)
        # With every other block free, a small scratch buffer lands among the canaries.
        canaries = [torch.full((512,), 7, dtype=torch.uint8, device="cuda") for _ in range(4000)][::2]
        for _ in range(3):
            result = compiled(x)
    assert (torch.stack(canaries) == 7).all()
    assert_is_fp8(result, model, x)


@pytest.mark.parametrize(
    ("capability", "cause"), [(110, "cannot compile for sm110"), (121, "emulates FP8 on sm121")]
)
def test_gpus_that_an_old_triton_does_not_know(capability, cause, monkeypatch):
    def report(is_old):
        monkeypatch.setattr(gpus, "_has_old_triton", lambda: is_old)
        backend = EagerBackend(simulated=dataclasses.replace(gpus.GPUS["sm120"], capability=capability))
        torch.compile(mlp(), backend=backend)(torch.randn(4, 32))
        return backend.report()

    assert rewritten(report(False)) == ["up", "down"]
    with pytest.warns(FallbackWarning, match=cause):
        assert all(cause in reason for reason in reasons(report(True)).values())


def test_a_compressed_model_on_rocm(monkeypatch):
    assert "ROCm" in gpus.obstacle(torch.device("cuda"), None)
    model, x = fx_quant.compress(mlp()), torch.randn(4, 32)
    monkeypatch.setattr(gpus, "gpu_of", lambda device: None)
    monkeypatch.setattr(gpus, "obstacle", lambda *args, **kwargs: "an AMD GPU (ROCm) is not supported")
    with pytest.warns(FallbackWarning, match="ROCm"):
        code = generated_code(model, x)
        assert error(code.run(), model(x)) < 1e-5
    assert [str(launch) for launch in code.launches].count("extern (dequantize)") == 2
