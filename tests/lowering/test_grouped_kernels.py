"""The generated grouped products, against each row's product with its dequantized expert."""

import re

import pytest
import torch

import fx_quant
from fx_quant import Spec, recipes
from fx_quant._base.gpus import GPUS
from fx_quant.testing import generated_code
from tests.experts.support import Experts
from tests.support import allowing_bare_ops, binaries_of, error, everywhere

ops = torch.ops.fx_quant
E4M3 = Spec("e4m3")


def quantized_stack(count, n, k, spec):
    """The data and scales, each expert padded to whole tiles, and the values that they stand for."""
    weight = torch.randn(count, n, k) * torch.rand(count, n, 1) * torch.logspace(0, 2, count)[:, None, None]
    stack = fx_quant.quantize(torch.nn.functional.pad(weight, (0, 0, 0, -n % spec.tile[0])), spec)
    return *stack, stack.dequantize()[:, :n]


def check(
    engine, ids, *, count=4, n=80, k=144, repeats=1, specs=(E4M3, E4M3), dtype=torch.bfloat16, **options
):
    """`ids` holds the experts of one call or of several, which then share their kernels."""
    (left, right), calls = specs, [torch.as_tensor(each, dtype=torch.int64) for each in ids]
    data, scale, weight = quantized_stack(count, n, k, right)
    bias = torch.randn(count, n).to(dtype)
    storage = {"weight_format": right.format, "weight_tile": [each or 0 for each in right.tile]}
    storage |= {"x_format": left.format, "x_tile": [each or 0 for each in left.tile]} if left else {}

    def product(data, scale, bias, experts, x, x_scale=None):
        return ops.grouped_mm(x, x_scale, data, scale, bias, experts, repeats, n, dtype, **storage)

    for each in (data, scale, bias):
        torch._dynamo.mark_static(each)

    run = None
    for experts in calls:
        rows = len(experts) // repeats
        x = (torch.randn(rows, k) * torch.logspace(-1, 1, rows)[:, None]).to(dtype)
        quantized = fx_quant.quantize(x, left) if left else None
        inputs = (data, scale, bias, experts, *(quantized or [x]))
        run = run or engine(product, *inputs, **options)
        result, has_expert = run(*inputs), (experts >= 0) & (experts < count)
        x = (quantized.dequantize() if left else x).repeat_interleave(repeats, 0)[has_expert].double()
        expected = (weight[experts[has_expert]].double() @ x[..., None])[..., 0] + bias[experts[has_expert]]
        assert result.dtype == dtype and result.shape == (len(experts), n)
        assert not result[~has_expert].any()
        # A row of one value may have cancelled to almost nothing, so such rows are judged together.
        sizes = x.norm(dim=1, keepdim=True) * weight[experts[has_expert]].norm(dim=(1, 2))[:, None]
        assert (
            len(x) == 0 or error(result[has_expert] / sizes, expected / sizes, dim=-1 if n > 1 else 0) < 6e-3
        )


def routings(rows, count=4):
    spread = torch.randint(count, (rows,), generator=torch.Generator().manual_seed(rows))
    with_strays = torch.where(
        torch.arange(rows) % 3 == 0, torch.tensor([count, -1, 2**40]).repeat(rows)[:rows], spread
    )
    an_empty_expert = spread.where(spread != 1, 0)
    return spread, an_empty_expert, torch.full((rows,), count - 1), with_strays, torch.full((rows,), count)


@pytest.mark.parametrize(("rows", "repeats"), [(1, 1), (16, 2), (18, 2), (100, 1), (300, 3)])
def test_every_routing(engine, rows, repeats):
    check(engine, routings(rows), repeats=repeats)


@pytest.mark.version_dependent
@pytest.mark.parametrize("name", ["fp8_rowwise", "fp8_blockwise"])
def test_many_rows_of_many_steps(kernels, name):
    product = getattr(recipes, name)().forward
    check(kernels, routings(300)[::3], k=1152, repeats=3, specs=(product.left, product.right))


def test_no_tokens(engine):
    check(engine, [[]])


@pytest.mark.parametrize(
    ("count", "n", "k", "rows"),
    [(1, 16, 16, 70), (5, 131, 67, 3), (5, 131, 67, 70), (3, 1, 300, 3), (33, 24, 32, 70)],
)
def test_sizes_that_no_tile_divides(kernels, count, n, k, rows):
    check(kernels, routings(rows, count)[::3], count=count, n=n, k=k)


def test_one_kernel_for_any_number_of_tokens(kernels):
    calls = [routings(rows)[3] for rows in (10, 2, 60, 400)]
    check(kernels, calls, n=48, k=32, repeats=2, dynamic=True)


@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    [
        ("fp8_blockwise", 4, torch.float16),
        ("fp8_weight_only", 40, torch.bfloat16),
        ("nf4", 4, torch.float16),
        ("mxfp8", 40, torch.bfloat16),
        ("int4", 4, torch.float16),
        ("int4", 40, torch.bfloat16),
    ],
    ids=str,
)
def test_recipes(engine, name, rows, dtype):
    product = getattr(recipes, name)().forward
    check(engine, routings(rows)[::3], n=160, k=256, specs=(product.left, product.right), dtype=dtype)


@pytest.mark.slow
def test_a_stack_of_more_than_two_billion_elements(kernels):
    count, n, k = 2**13 + 2, 256, 1024
    data = torch.empty(count, n, k, dtype=torch.float8_e4m3fn)  # Only the pages that are written take memory.
    scale, x = torch.ones(count, n, 1), fx_quant.quantize(torch.randn(20, k), E4M3)
    data[-1], data[0] = torch.randn(2, n, k).to(data.dtype)
    for rows in (2, 20):
        experts = torch.tensor([count - 1, 0]).repeat(rows // 2)
        inputs = x.data[:rows], x.scale[:rows], data, scale, None, experts, 1, n, torch.bfloat16
        tensors = (*inputs[:4], experts)

        def product(x, x_scale, data, scale, experts):
            return ops.grouped_mm(x, x_scale, data, scale, None, experts, 1, n, torch.bfloat16)

        assert error(kernels(product, *tensors)(*tensors), ops.grouped_mm(*inputs), dim=-1) < 6e-3


def compiled(target, recipe, tokens, dynamic=None):
    model = Experts(16, 1024, 512).bfloat16()
    inputs = torch.empty(tokens, 1024, dtype=torch.bfloat16), torch.zeros(tokens, 4, dtype=torch.int64)
    code = generated_code(model, *inputs, config=everywhere(recipe), target=target, dynamic=dynamic)
    binaries = binaries_of(code, "grouped_mm")
    for binary in binaries:
        assert binary.spilled == 0 and binary.shared_memory <= GPUS[target].shared_memory, binary
    return binaries


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "recipe", "tokens", "dynamic"),
    [
        ("sm90", "fp8_rowwise", 1, None),
        ("sm90", "fp8_rowwise", 2000, True),
        ("sm90", "fp8_blockwise", 2000, True),
        ("sm89", "fp8_rowwise", 2000, True),
        ("sm80", "nf4", 2000, None),
    ],
)
def test_kernels_fit_and_use_tensor_cores(target, recipe, tokens, dynamic):
    instruction = {"sm90": r"wgmma\S*e4m3\.e4m3", "sm89": r"mma\.sync\S*e4m3", "sm80": r"mma\.sync\S*bf16"}
    assert re.search(instruction[target], compiled(target, recipe, tokens, dynamic)[-1].ptx)


@pytest.mark.slow
def test_int8_spills_nothing_at_the_size_of_a_real_model():
    def product(*tensors):
        formats = {"x_format": "int8", "x_tile": [1, 0], "weight_format": "int8", "weight_tile": [1, 0]}
        return ops.grouped_mm(*tensors[:4], None, tensors[4], 8, 1536, torch.bfloat16, **formats)

    x, weight = (torch.empty(*shape, 2048, dtype=torch.int8) for shape in [(4096,), (128, 1536)])
    inputs = x, torch.empty(4096, 1), weight, torch.empty(128, 1536, 1), torch.zeros(8 * 4096).long()
    with allowing_bare_ops(None):
        code = generated_code(product, *inputs)
    assert {each.spilled for each in binaries_of(code, "grouped_mm")} == {0}
