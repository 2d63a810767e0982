"""The backend as torch.compile sees it."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache

import fx_quant
from fx_quant import Config, Product, Recipe, Spec
from fx_quant.runtime import sources
from tests.support import ALL, EagerBackend, assert_is_fp8, mlp, rewritten


def test_importing_and_compiling_change_no_setting(request):
    script = """
import torch, torch._inductor.config, torch._functorch.config, torch._inductor.compile_fx
def settings():
    modules = torch._inductor.config, torch._dynamo.config, torch._functorch.config
    return repr([m.get_config_copy() for m in modules]), torch.get_float32_matmul_precision()
before = settings()
import fx_quant, fx_quant.testing
assert settings() == before and not torch.cuda.is_initialized()
model = torch.nn.Linear(16, 16)
fx_quant.compile(model)
# Code from Inductor's cache calls these, in a process that has lowered nothing.
from torch._inductor.select_algorithm import extern_kernels
assert extern_kernels.fx_quant_scaled_mm and extern_kernels.fx_quant_linear
model(torch.ones(2, 16))
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", script], cwd=request.config.rootpath, check=True)


def test_mode_and_options_reach_inductor():
    seen = []

    class Spy(CustomGraphPass):
        def __call__(self, graph):
            seen.append((torch._inductor.config.max_autotune, torch._inductor.config.max_fusion_size))

        def uuid(self):
            return None

    model, x = mlp(), torch.randn(4, 32)
    with torch.no_grad():
        options = {"post_grad_custom_post_pass": Spy(), "max_fusion_size": 7}
        assert_is_fp8(torch.compile(model, backend=fx_quant.backend(ALL), options=options)(x), model, x)
        with torch._inductor.config.patch(post_grad_custom_post_pass=Spy()):
            torch.compile(model, backend=fx_quant.backend(ALL), mode="max-autotune-no-cudagraphs")(x)
    assert seen == [(False, 7), (True, torch._inductor.config.max_fusion_size)]


@pytest.mark.parametrize(
    ("options", "message"), [({"mode": "quick"}, "mode=quick"), ({"options": {"x": 1}}, "option x")]
)
def test_a_wrong_mode_or_option_is_refused(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(mlp(), backend=fx_quant.backend(), **options)(torch.randn(4, 32))


@pytest.mark.parametrize("dynamic", [False, True])
def test_fullgraph(device, dynamic):
    model, x = mlp().to(device), torch.randn(2, 3, 32, device=device)
    with torch.no_grad():
        result = torch.compile(model, backend=fx_quant.backend(ALL), fullgraph=True, dynamic=dynamic)(x)
    assert_is_fp8(result, model, x)


def test_the_compile_cache_tells_configs_and_releases_apart(device, monkeypatch):
    model, x = mlp().to(device), torch.randn(4, 32, device=device)

    def run(config):
        torch.compiler.reset()
        counters.clear()
        backend = fx_quant.backend(config)
        with torch.no_grad():
            result = torch.compile(model, backend=backend)(x)
        assert rewritten(backend.report()) == ["up", "down"]
        return result, counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"][
            "fxgraph_cache_hit"
        ]

    coarse = Config(select="all", recipe=Recipe(forward=Product(Spec("e5m2"), Spec("e4m3"))))
    configs = [ALL, coarse, Config(select="all", gemm="triton")]
    with fresh_cache():
        cold = [run(config) for config in configs]
        warm = [run(config) for config in configs]
        monkeypatch.setattr(sources, "_package_digest", lambda: "the next release")
        upgraded = run(ALL)
    assert [hits for _, hits in (*cold, *warm, upgraded)] == [0, 0, 0, 2, 2, 2, 0]
    assert all(torch.equal(first, again) for (first, _), (again, _) in zip(cold, warm, strict=True))
    assert not torch.equal(cold[0][0], cold[1][0])


@pytest.mark.gpu
@pytest.mark.parametrize("gemm", ["auto", "triton"])
def test_max_autotune_measures_the_candidates(gemm):
    model, x = mlp(256, 512).cuda().bfloat16(), torch.randn(2, 300, 256, device="cuda", dtype=torch.bfloat16)
    counters.clear()
    with torch.no_grad(), fresh_cache():
        backend = fx_quant.backend(Config(select="all", gemm=gemm))
        result = torch.compile(model, backend=backend, mode="max-autotune-no-cudagraphs")(x)
        assert counters["inductor"]["select_algorithm_autotune"] == 2
        torch.testing.assert_close(result, torch.compile(model, backend=backend)(x), rtol=0.02, atol=0.01)


def test_the_cache_key_covers_every_source_file(request):
    folders = [request.config.rootpath / name for name in ("fx_quant", "passes", "lowering")]
    files = {file.resolve() for folder in folders for file in folder.rglob("*") if file.is_file()}
    expected = {file for file in files if file.suffix not in ("", ".pyc", ".typed")}
    assert len(expected) > 80 and set(sources.package_files()) == expected


def test_a_hook_that_is_added_after_the_first_call_runs():
    model, x = mlp(), torch.randn(4, 32)
    compiled = torch.no_grad()(torch.compile(model, backend=EagerBackend()))
    plain = compiled(x)
    with model.down.register_forward_hook(lambda module, inputs, output: -output):
        assert torch.equal(compiled(x), -plain)
    assert torch.equal(compiled(x), plain)
    everywhere = torch.nn.modules.module.register_module_forward_hook
    with everywhere(lambda module, inputs, output: -output if module is model.down else None):
        assert torch.equal(compiled(x), -plain)
