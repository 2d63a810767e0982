"""What differs between versions of torch and Triton, and between GPUs."""

import contextvars
import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from torch import nn
from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides

import fx_quant
from fx_quant import Config, FallbackWarning
from fx_quant._base import gpus
from fx_quant._base.torch_api import inductor
from fx_quant.testing import generated_code
from tests.lowering.test_attention_8bit import ALONE, attention
from tests.support import (
    ALL,
    EagerBackend,
    Module,
    assert_is_fp8,
    binaries_of,
    error,
    mlp,
    one_linear,
    reasons,
    rewritten,
)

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


@pytest.mark.version_dependent
def test_the_cpp_wrapper_allocates_scratch_for_every_program():
    wrapper = SimpleNamespace(device_codegen=CUDADeviceOpOverrides())
    with inductor.V.set_graph_handler(SimpleNamespace(cpp_wrapper=True, wrapper_code=wrapper)):
        inductor.provide_tma_scratch()
        inductor.provide_tma_scratch()
    (size, *_), _ = wrapper.device_codegen.cpp_scratch(0, workspace=mock.Mock(size=384))
    assert "384" in size and size.count("* grid_0 * grid_1 * grid_2") == 1
    assert len(wrapper.device_codegen.cpp_scratch(0, workspace=mock.Mock(size=0))[0]) == 1


def quantized_both_ways(x):
    transposed = fx_quant.ops.quantize_transposed(x, 16, False, False, "e4m3", [1, 128], "fp32", None)
    return *fx_quant.ops.quantize(x, "e5m2"), *transposed


@pytest.mark.version_dependent
@pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten")
@pytest.mark.parametrize(
    ("model", "shapes", "config", "casting"),
    [
        (mlp(), [(4, 32)], ALL, ["layernorm_fp8", "activation_fp8"]),
        (quantized_both_ways, [(40, 64)], ALL, ["quantize", "quantize_transposed"]),
        (attention(), [(1, 2, 40, 32)] * 3, ALONE, ["quantize", "8bit"]),
    ],
    ids=["linears", "gradients", "attention"],
)
def test_casts_to_fp8_round_once_on_sm89(model, shapes, config, casting):
    inputs = [torch.randn(shape) for shape in shapes]
    code, later = (generated_code(model, *inputs, config=config, target=each) for each in ("sm89", "sm90"))
    binaries = binaries_of(code, *casting)
    assert [set(re.findall(r"cvt\S*\.e[45]m[32]x2\.(\w+)", each.ptx)) for each in binaries] == [{"f32"}] * 2
    torch.testing.assert_close(code.run(), later.run(), rtol=0, atol=0)


@pytest.mark.gpu
def test_operands_on_two_devices_are_refused():
    data, scale = fx_quant.ops.quantize(torch.randn(16, 32))

    def product(x):
        return fx_quant.ops.scaled_mm(*fx_quant.ops.quantize(x), data, scale, None, x.dtype)

    with pytest.raises(RuntimeError, match="needs its tensors on one device"):
        torch.compile(product, backend=fx_quant.backend(ALL))(torch.randn(4, 32, device="cuda"))


@pytest.mark.gpu
@torch.no_grad()
def test_a_scalar_on_the_cpu_in_a_row_kernel():
    model = Module(lambda m, x, factor: m.fc(x.clamp(max=1) * factor), fc=nn.Linear(32, 16)).cuda()
    compiled, x = torch.compile(model, backend=fx_quant.backend(ALL)), torch.randn(4, 32, device="cuda")
    for factor in torch.tensor([0.5, -3.0]):
        assert_is_fp8(compiled(x, factor), model, x, factor)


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
