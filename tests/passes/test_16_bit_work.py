"""The passes that speed up what stays in 16 bits."""

import dataclasses

import pytest
import torch
from torch import nn

import fx_quant
from benchmarks.workloads import Workload
from fx_quant._base.gpus import GPUS
from fx_quant.testing import generated_code
from tests.support import ALL, EagerBackend, Module, error, rewrite, rewritten


@pytest.mark.slow
def test_sines_are_computed_once_for_all_heads():
    workload = Workload("llama", width=64, mlp=64, heads=4, batch=2, tokens=5, layers=2)
    model, x = workload.model("cpu"), workload.input("cpu")
    passes = fx_quant.default_passes()
    passes.remove(fx_quant.passes.store_rotary_tables)
    static, dynamic, without = (
        sum("math.sin" in launch.source for launch in generated_code(model, x, **options).launches)
        for options in ({"dynamic": False}, {"dynamic": True}, {"passes": passes})
    )
    assert static == dynamic == 1 < without


def test_stored_tables_leave_the_result_as_it_was():
    def forward(m, x, angles):
        return m.fc(x) * (2 * angles.cos()).unsqueeze(1)

    model, inputs = Module(forward, fc=nn.Linear(32, 8)), (torch.randn(5, 3, 32), torch.randn(8, 5).T)
    backend = EagerBackend()
    backend.settings = dataclasses.replace(backend.settings, simulated=GPUS["sm90"])
    with torch.no_grad():
        result = torch.compile(model, backend=backend)(*inputs)
    assert "force_stride_order" in backend.graphs[0].code
    assert torch.equal(result, rewrite(model, *inputs)[0])


@pytest.mark.parametrize(
    ("options", "side", "unfolds"),
    [
        ({"kernel_size": (4, 2), "stride": (4, 2)}, 8, True),
        ({"kernel_size": 4, "stride": 4, "padding": "valid", "bias": False}, 8, True),
        ({"kernel_size": (1, 2, 4), "stride": (1, 2, 4)}, 8, True),
        ({"kernel_size": (2, 2, 4), "stride": (1, 2, 4)}, 8, False),
        ({"kernel_size": 4, "stride": 4}, 9, True),
        ({"kernel_size": 4, "stride": 2}, 8, False),
        ({"kernel_size": 4, "stride": 4, "padding": 2}, 8, False),
        ({"kernel_size": 2, "stride": 2, "dilation": 2}, 8, False),
        ({"kernel_size": 4, "stride": 4, "groups": 3}, 8, False),
    ],
)
def test_a_patch_embedding_becomes_a_16_bit_product(options, side, unfolds):
    def forward(m, image):
        embedded = m.embed(image)
        return embedded, m.fc(embedded.flatten(2).mT)

    axes = max(torch.tensor(options["stride"]).numel(), 2)
    model = Module(
        forward, embed=getattr(nn, f"Conv{axes}d")(3, 24, **options), fc=nn.Linear(24, 8)
    ).bfloat16()
    image, backend = torch.randn(2, 3, *[side] * axes).bfloat16(), EagerBackend()
    backend.settings = dataclasses.replace(backend.settings, simulated=GPUS["sm90"])
    result, expected = torch.compile(model, backend=backend)(image)[0], model.embed(image)
    assert (f"conv{axes}d" not in backend.graphs[0].code) == unfolds
    assert error(result, expected) < 0.004 and result.stride() == expected.stride()
    assert [layer.name for layer in backend.report().layers] == rewritten(backend.report()) == ["fc"]
    gradients = (torch.autograd.grad(y.square().sum(), model.embed.weight)[0] for y in (result, expected))
    assert error(*gradients) < 0.01


@pytest.mark.version_dependent
def test_patches_of_images_of_any_size(kernels):
    model = Module(
        lambda m, x: m.fc(m.embed(x).flatten(2).mT), embed=nn.Conv2d(3, 32, 4, 4), fc=nn.Linear(32, 16)
    )
    model, images = model.bfloat16(), [torch.randn(2, 3, *sides).bfloat16() for sides in ((12, 20), (19, 9))]
    torch._dynamo.maybe_mark_dynamic(images[0], (2, 3))
    assert "extern (convolution)" not in map(str, generated_code(model, images[0], config=ALL).launches)
    run = kernels(model, images[0])
    for image in images:
        assert error(run(image), model(image)) < 0.06
