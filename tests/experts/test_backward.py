"""The experts' backward products, against each expert's own from fake-quantized operands."""

import copy

import pytest
import torch

import fx_quant
from fx_quant import quantize, recipes
from fx_quant.testing import generated_code
from tests.support import SAME_BUT_FOR_ROUNDING, EagerBackend, Module, binaries_of, error, everywhere

COUNT = 3


def one_stack(outputs, width, is_transposed=False):
    def forward(model, x, ends):
        return torch._grouped_mm(x, model.stack if is_transposed else model.stack.mT, ends)

    stack = torch.randn(COUNT, outputs, width) * torch.logspace(-1, 1, COUNT)[:, None, None]
    return Module(forward, stack=stack.mT.contiguous() if is_transposed else stack).bfloat16()


def fake_backward(recipe, x, stack, upstream, ends):
    """One scale for each channel spans all experts' rows, and a tile of rows never spans two experts."""

    def fake(tensor, spec):
        return quantize(tensor, spec).dequantize()

    def by_column(tensor, spec):
        parts = tensor.tensor_split(ends.long())[:-1]
        padded = [torch.nn.functional.pad(part.T, (0, -len(part) % 128)) for part in parts]
        return fake(torch.cat(padded, 1), spec).split([each.shape[1] for each in padded], 1)

    rows = fake(upstream, recipe.dgrad.left).tensor_split(ends.long())
    d_x = [part @ fake(weight.T, recipe.dgrad.right).T for part, weight in zip(rows, stack, strict=False)]
    pairs = zip(by_column(upstream, recipe.wgrad.left), by_column(x, recipe.wgrad.right), strict=True)
    return torch.cat([*d_x, torch.zeros(len(rows[-1]), x.shape[1])]), torch.stack([a @ b.T for a, b in pairs])


@pytest.mark.usefixtures("few_processors")
@pytest.mark.filterwarnings("ignore:fx_quant.*cannot share a scale")
@pytest.mark.parametrize("way", ["reference", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("fp8_rowwise", (144, 160)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("fp8_rowwise", (144, 160, True)),
                ("fp8_tensorwise", (144, 160)),
                ("fp8_blockwise", (144, 256)),
                ("fp8_blockwise", (144, 160)),
                ("mxfp4", (64, 96)),
            ]
        ),
    ],
    ids=str,
)
def test_both_products_are_quantized(way, name, sizes):
    model, recipe, device = one_stack(*sizes), recipes.PRESETS[name](), "cuda" if way == "gpu" else "cpu"
    stack, moved = model.stack.mT if sizes[2:] else model.stack, copy.deepcopy(model).to(device)
    backend = fx_quant.backend(everywhere(name)) if way == "gpu" else EagerBackend(everywhere(name))
    run = None if way == "interpreted" else torch.compile(moved, backend=backend)
    # The second expert has no rows, and the last rows have no expert.
    for rows, ends in ((200, [140, 140, 197]), (70, [1, 40, 70])):
        x, ends = torch.randn(rows, sizes[1]).bfloat16(), torch.tensor(ends, dtype=torch.int32)
        upstream, leaf = 1e-4 * torch.randn(rows, sizes[0]).bfloat16(), x.to(device).clone().requires_grad_()
        torch._dynamo.maybe_mark_dynamic(leaf, 0)
        if run is None:
            run = generated_code(moved, leaf, ends, config=everywhere(name), grad=True).run
        d_x, d_stack = torch.autograd.grad(
            run(leaf, ends.to(device)), [leaf, moved.stack], upstream.to(device)
        )
        found = d_x.cpu(), (d_stack.mT if sizes[2:] else d_stack).cpu()
        for actual, expected in zip(found, fake_backward(recipe, x, stack, upstream, ends), strict=True):
            # A GPU divides approximately, so a bf16 value that lies between two codes may get the other.
            assert error(actual, expected) < (SAME_BUT_FOR_ROUNDING if way == "gpu" else 0.002)
            assert not actual[expected.flatten(1).abs().sum(1) == 0].any()


@pytest.mark.slow
def test_the_backward_pass_is_all_kernels():
    model, x = one_stack(256, 256), torch.randn(300, 256).bfloat16().requires_grad_()
    code = generated_code(model, x, torch.tensor([100, 200, 300], dtype=torch.int32), grad=True)
    code.run().sum().backward()
    kinds = [launch.kind for launch in code.launches]
    assert "grouped_sums" in kinds and "extern" not in kinds
    assert not any(binary.spilled for binary in binaries_of(code, "grouped_sums"))
