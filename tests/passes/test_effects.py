"""Writes, changes of layout and uses of strides that no pass may move work past."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fx_quant
from fx_quant.runtime.cache import entries as weight_cache
from tests.support import (
    ALL,
    SAME_BUT_FOR_ROUNDING,
    EagerBackend,
    Module,
    TracingBackend,
    error,
    fake_quantized,
    fp8_linear,
    reasons,
    rewrite,
    rewritten,
)
from tests.user_kernels import negate_by_custom_op, negate_by_library_op, negate_by_triton, negate_in_graph


def parts(forward):
    layers = {name: nn.Linear(32, 32) for name in ("first", "second")}
    return Module(forward, norm=nn.LayerNorm(32), **layers)


def assert_keeps_eagers_meaning(forward, products, device="cpu", calls=1, shape=(4, 32), **options):
    for backend in (EagerBackend(), TracingBackend() if device == "cpu" else fx_quant.backend(ALL)):
        torch.compiler.reset()
        ours, theirs = (torch.manual_seed(0) and parts(forward).to(device) for _ in range(2))
        x, compiled = torch.randn(shape, device=device), torch.compile(ours, backend=backend, **options)
        for _ in range(calls):
            with torch.no_grad():
                actual = compiled(x.clone())
            with fake_quantized():
                expected = theirs(x.clone())
            for found, wanted in zip(actual, expected, strict=True):
                assert error(found, wanted) < SAME_BUT_FOR_ROUNDING
        assert len(rewritten(backend.report())) == products and not reasons(backend.report())


WRITES = {
    "a library op": negate_by_library_op,
    "its overload": negate_by_library_op.default,
    "a custom op": negate_by_custom_op,
    "a function in the graph": negate_in_graph,
    "an ATen op": torch.ops.aten.neg_.default,
    "out=": lambda h: torch.neg(h, out=h),
    "a foreach op": lambda h: torch._foreach_neg_([h]),
    "through a view": lambda h: h.T[::2].neg_(),
    "a positional inplace": lambda h: F.hardtanh(h, -0.01, 0.01, True),
    "an embedding's max_norm": lambda h: F.embedding(torch.arange(4, device=h.device), h, max_norm=0.1),
    "batch norm's statistics": lambda h: F.batch_norm(h[2:] * 9 + 5, h[0], h[1], training=True, momentum=1.0),
    "a Triton kernel": negate_by_triton,
}
CASES = [
    pytest.param(name, device, marks=[pytest.mark.gpu] * (device == "cuda"))
    for name in WRITES
    for device in ("cpu", "cuda")
    if ("Triton" in name) == (device == "cuda")
]


@pytest.mark.parametrize(("write", "device"), CASES)
def test_a_write_between_a_norm_and_its_linear(write, device):
    def forward(m, x):
        h = m.norm(x)
        before = m.first(h)
        WRITES[write](h)
        return before, m.second(h)

    assert_keeps_eagers_meaning(forward, 2, device)


@pytest.mark.parametrize(("write", "device"), [case for case in CASES if "batch" not in case.values[0]])
def test_a_write_to_the_weight(write, device):
    def forward(m, x):
        WRITES[write](m.first.weight)
        return (m.first(x),)

    assert_keeps_eagers_meaning(forward, 1, device, calls=2)


@pytest.mark.version_dependent
def test_a_weight_whose_data_is_assigned_in_forward():
    def forward(m, x):
        m.first.weight.data = torch.renorm(m.first.weight.data, 2, 0, 0.1)
        return (m.first(x),)

    assert_keeps_eagers_meaning(forward, 1, calls=2)


def test_a_write_between_two_casts():
    def forward(m, x):
        h = m.norm(x).half()
        h[:, :2] = 0
        return (m.first(h.float()),)

    assert_keeps_eagers_meaning(forward, 1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("change", [lambda h: h.transpose_(0, 1), lambda h: h.unsqueeze_(0).swapaxes_(0, 2)])
def test_a_layout_changed_in_place(change, dynamic):
    def forward(m, x):
        h = m.norm(x)
        rows = h.view(-1, 32)
        before = m.first(h)
        change(h)
        return before, m.second(h), m.first(rows), h

    assert_keeps_eagers_meaning(forward, 2, shape=(3, 5, 32), dynamic=dynamic)


def test_a_layout_that_cannot_be_followed_is_announced():
    def forward(m, x):
        h = torch.ones(3, 5, 32)
        before = m.first(h)
        return before, m.second(h.transpose_(0, 1))

    model = parts(forward)
    with pytest.warns(fx_quant.FallbackWarning, match="in place, with transpose_"):
        actual, _ = rewrite(model, torch.ones(1))
    assert all(map(torch.equal, actual, model(None)))


USES = {
    "a view by keyword": lambda y: y.view(size=(-1,)),
    "an ATen view": lambda y: torch.ops.aten.view.default(y, [-1]),
    "view_as": lambda y: y.view_as(other=y.new_empty(y.numel())),
    "a view as integers": lambda y: y.view(torch.int32).view(torch.float32).view(-1),
    "a view of a view": lambda y: y.T.T.unsqueeze(0).view(2, -1),
    "as_strided": lambda y: torch.as_strided(y, (3, 32), (32, 1), 5),
    "as_strided_copy": lambda y: torch.as_strided_copy(y, (2, 32), (32, 1), 32),
    "view_as_complex": lambda y: torch.view_as_real(torch.view_as_complex(y.view(-1, 2)) * 1j),
    "its strides": lambda y: y * y.stride(0),
    "a function in the graph": torch.compiler.allow_in_graph(lambda y: y.view(-1) * 2),
}


@pytest.mark.parametrize("use", USES)
def test_a_merged_result_is_laid_out_as_its_users_need(use):
    def forward(m, x):
        return USES[use](m.first(x)), USES[use](m.second(x))

    assert_keeps_eagers_meaning(forward, 2)
    assert rewrite(parts(forward), torch.randn(4, 32))[1].ops["scaled_mm"] == 1


def test_a_merged_result_of_a_reshaped_input():
    def forward(m, x):
        rows = x.view(2, 2, 32)
        return m.first(rows).view(-1), m.second(rows).mul_(2)

    assert_keeps_eagers_meaning(forward, 2)


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda y: F.relu(y) - F.relu(y - 2e4),
        lambda y: F.silu(y) - F.silu(y - 2e4),
        lambda y: F.silu(y) + y * y * 1e-14,
        lambda y: F.relu(y) + torch.sigmoid(y - 25000) - torch.sigmoid(y - 25100),
    ],
)
def test_a_formula_that_only_looks_like_an_activation(lookalike):
    model, x = parts(lambda m, x: m.first(lookalike(x))), torch.randn(4, 32) * 3e4
    actual, backend = rewrite(model, x)
    assert backend.ops == {"quantize": 1, "scaled_mm": 1}
    assert error(actual, fp8_linear(lookalike(x), model.first.weight, model.first.bias)) < 1e-5


@pytest.mark.parametrize("autocast", [False, True])
def test_an_unmerged_lora_is_rewritten_and_followed(autocast):
    def forward(m, x):
        return F.linear(x, m.weight + 2.0 * (m.b @ m.a))

    model = Module(forward, weight=torch.randn(48, 32), a=torch.randn(4, 32), b=torch.randn(48, 4))
    backend, x = EagerBackend(), torch.randn(4, 32)
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        for factor in (model.a, model.b, model.weight):
            expected = fp8_linear(x, model.weight + 2.0 * (model.b @ model.a))
            assert error(torch.compile(model, backend=backend)(x), expected) < (0.004 if autocast else 1e-5)
            factor.neg_()
    assert backend.ops == {"quantize": 1, "scaled_mm": 1} and weight_cache.entries_of(model)
    assert [layer.parameter for layer in backend.report().layers] == ["weight"]


@pytest.mark.version_dependent
@pytest.mark.parametrize("saves", [False, True])
def test_selective_checkpointing_saves_our_products_as_it_would_mm(saves):
    def policy(ctx, op, *args, **kwargs):
        is_product = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and args[-1].shape == (
            32,
            32,
        )
        return CheckpointPolicy.MUST_SAVE if saves and is_product else CheckpointPolicy.PREFER_RECOMPUTE

    def forward(m, x):
        context_fn = functools.partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(
            lambda x: m.second(m.first(x).sin()).sin(), x, use_reentrant=False, context_fn=context_fn
        )

    backend, x = TracingBackend(), torch.randn(64, 32, requires_grad=True)
    compiled = torch.compile(parts(forward), backend=backend)
    compiled(x).sum().backward()
    result = compiled(x)
    with torch.profiler.profile() as profile:
        result.sum().backward()
    products = sum(event.name == "fx_quant::scaled_mm" for event in profile.events())
    assert products == (4 if saves else 6) and len(rewritten(backend.report())) == 2
