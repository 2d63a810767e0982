"""The head that is fused with its loss: the op, the pass, and logits that wait until they are read."""

import copy
import os
import pickle
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fx_quant
from fx_quant import Config, ops
from fx_quant.ops import losses
from tests.support import Module, TracingBackend, error, mlp, reasons, tiny_lm

pytestmark = pytest.mark.usefixtures("references_on_a_cpu")

CLASSES = 200
# The blocks stay exact, so that any difference is the head's.
EXACT = Config(recipe=None)
quietly = pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten")


@pytest.fixture
def fused(monkeypatch):
    """The number of rows in each chunk that the fused op has taken."""
    found, differentiator = [], losses._differentiator

    def counting(device):
        return lambda logits, *others: found.append(len(logits)) or differentiator(device)(logits, *others)

    monkeypatch.setattr(losses, "_differentiator", counting)
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 8 * CLASSES)
    return found


def assert_matches_torch(device, dtype, classes, tolerance, scale=1.0, cap=0.0, **options):
    x, weight, bias = torch.randn(3, 9, 32), torch.randn(classes, 32) / 3, torch.randn(classes)
    target = torch.randint(classes, (3, 9))
    target[1, :5], target[0, 0] = options.get("ignore_index", -100), classes - 1
    ours = [each.to(device, dtype).requires_grad_() for each in (x, weight, bias)]
    wide = [each.detach().cpu().double().requires_grad_() for each in ours]
    scores = F.linear(*wide) * scale
    expected = F.cross_entropy((cap * scores.tanh() if cap else scores).mT, target, **options)
    actual = ops.head_loss(*ours, target.to(device), scale=scale, cap=cap, **options)
    assert actual.dtype == torch.float32 and error(actual.cpu(), expected) < tolerance
    pairs = zip(torch.autograd.grad(3 * actual, ours), torch.autograd.grad(3 * expected, wide), strict=True)
    assert all(found.dtype == dtype and error(found.cpu(), wanted) < tolerance for found, wanted in pairs)


OPTIONS = [
    {},
    {"reduction": "sum", "ignore_index": 7},
    {"label_smoothing": 0.2, "scale": 0.5},
    {"scale": 0.25, "cap": 4.0, "label_smoothing": 0.1},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float, 1e-5), (torch.half, 0.003), (torch.bfloat16, 0.02)]
)
def test_the_op(device, fused, dtype, tolerance, options):
    assert_matches_torch(device, dtype, 9001, tolerance, **options)
    assert len(fused) > 1 and sum(fused) <= 22  # Rows with no label are skipped.


@pytest.mark.slow
def test_the_kernel_in_the_interpreter():
    command = [sys.executable, "-m", "tests.loss_in_the_interpreter"]
    subprocess.run(command, check=True, env=os.environ | {"TRITON_INTERPRET": "1"})


def test_no_label_at_all_and_a_wrong_one():
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(20, 8, requires_grad=True)
    loss = ops.head_loss(x, weight, None, torch.full((4,), -100))
    assert loss.isnan() and not any(each.any() for each in torch.autograd.grad(loss, [x, weight]))
    for wrong in (20, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            ops.head_loss(x, weight, None, torch.tensor([1, 2, wrong, -100]))


def shifted(logits, y):
    return F.cross_entropy(logits[:, :-1].contiguous().view(-1, logits.size(-1)), y[:, 1:].flatten())


FUSED = {
    "flat": lambda logits, y: F.cross_entropy(logits.float().view(-1, CLASSES), y.view(-1), reduction="sum"),
    "shifted": shifted,
    "turned": lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y, label_smoothing=0.1),
    "capped": lambda logits, y: shifted(3 * torch.tanh(logits / 3) * 2, y),
    "every other row": lambda logits, y: nn.CrossEntropyLoss()(
        logits[1:][:, ::2].flatten(0, 1), y[1:, ::2].flatten()
    ),
}
UNFUSED = {
    "by row": lambda logits, y: F.cross_entropy(logits.mT, y, reduction="none").square().mean(),
    "class weights": lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y, torch.arange(CLASSES) / 9),
    "some classes": lambda logits, y: F.cross_entropy(logits[..., :150].flatten(0, 1), y.flatten() % 150),
    "soft labels": lambda logits, y: F.cross_entropy(
        logits.flatten(0, 1), F.one_hot(y.flatten().abs(), CLASSES) / 1
    ),
    "reordered": lambda logits, y: F.cross_entropy(logits.transpose(0, 1).flatten(0, 1), y.flatten()),
    "a z-loss": lambda logits, y: logits.logsumexp(-1).square().mean() + shifted(logits, y),
    "written": lambda logits, y: (
        (logits * 2, logits.view(-1).add_(torch.arange(logits.numel()) % 3))[0].std() + shifted(logits, y)
    ),
}


def own_model(loss):
    def forward(model, x, y):
        for block in model.blocks:
            x = x + block(x)
        return loss(model.lm_head(x), y)

    return Module(forward, blocks=nn.ModuleList(mlp() for _ in range(3)), lm_head=nn.Linear(32, CLASSES))


def gradients(loss, model):
    return [loss, *torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])]


def assert_same(actual, expected, tolerance=1e-4):
    assert max(error(a, b) for a, b in zip(actual, expected, strict=True)) < tolerance


@quietly
@pytest.mark.parametrize("way", ["by block", "one graph"])
@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_a_users_own_loss(fused, name, way):
    plain, x, y = own_model((FUSED | UNFUSED)[name]), torch.randn(3, 10, 32), torch.randint(CLASSES, (3, 10))
    y[0, 4:], run = -100, (model := copy.deepcopy(plain))
    if way == "by block":
        backend = fx_quant.compile(model, EXACT)
    else:
        run = torch.compile(model, backend=(backend := TracingBackend(EXACT)), dynamic=name == "shifted")
    assert_same(gradients(run(x, y), model), gradients(plain(x, y), plain))
    assert bool(fused) == (name in FUSED) and "lm_head" in reasons(backend.report())


def language_models(family="llama", **sizes):
    plain = tiny_lm(family, vocab_size=CLASSES, num_hidden_layers=1, **sizes).train()
    fx_quant.compile(model := copy.deepcopy(plain), EXACT)
    tokens = torch.randint(CLASSES, (3, 10))
    return model, plain, {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(3, 10) < 0.3, -100)}


class Largest(TorchDispatchMode):
    """The most rows of logits that any op has given."""

    rows = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta and result.shape[-1:] == (CLASSES,):
            self.rows = max(self.rows, result.numel() // CLASSES)
        return result


SMALL = {"intermediate_size": 64, "num_key_value_heads": 2, "pad_token_id": None}


@quietly
@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("family", "sizes", "given"),
    [
        ("llama", {}, {}),
        ("llama", {"tie_word_embeddings": False}, {"num_items_in_batch": torch.tensor(77)}),
        ("gemma2", SMALL | {"head_dim": 32, "final_logit_softcapping": 0.3}, {}),
        ("cohere", SMALL, {}),
        ("granite", SMALL | {"logits_scaling": 3.0}, {"ignore_index": -100}),
    ],
)
def test_stock_models(fused, family, sizes, given):
    model, plain, inputs = language_models(family, **sizes)
    model(**inputs, **given)
    with Largest() as largest:
        found = gradients(model(**inputs, **given).loss, model)
    assert_same(found, gradients(plain(**inputs, **given).loss, plain))
    assert fused and largest.rows < 27


@quietly
def test_under_autocast_the_logits_are_as_exact_as_the_models(fused):
    model, plain, inputs = language_models()
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = model(**inputs), plain(**inputs)
    assert_same(gradients(ours.loss, model), gradients(theirs.loss, plain), 0.02)
    assert fused and ours.loss.dtype == theirs.loss.dtype and torch.equal(ours.logits, theirs.logits)


@quietly
def test_logits_are_those_of_their_own_call(fused):
    model, plain, inputs = language_models()
    outputs, expected = model(**inputs), plain(**inputs).logits
    in_half = outputs.logits.half()
    outputs.loss.backward()
    torch.optim.SGD(model.parameters(), 10).step()
    with Largest() as largest:
        assert outputs.logits.shape == (3, 10, CLASSES) and outputs.logits.requires_grad
    assert fused and not largest.rows
    outputs.logits[0] = 0
    assert error(in_half, expected) < 1e-3 and not outputs.logits[0].any()
    assert torch.allclose(pickle.loads(pickle.dumps(outputs.logits.detach()))[1:], expected[1:], atol=1e-6)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


@quietly
@pytest.mark.parametrize(
    "penalty",
    [
        lambda x: x.float().logsumexp(-1).mean(),
        Squared.apply,
        torch.compile(lambda x: x.std(), backend="aot_eager"),
    ],
    ids=["plain", "an autograd function", "compiled"],
)
def test_gradients_flow_through_logits_that_are_read(fused, penalty):
    model, plain, inputs = language_models()
    ours, theirs = model(**inputs), plain(**inputs)
    assert_same(
        gradients(ours.loss + penalty(ours.logits), model),
        gradients(theirs.loss + penalty(theirs.logits), plain),
    )
    assert fused


@quietly
def test_the_gradient_of_fused_logits_cannot_be_observed(fused):
    model, _, inputs = language_models()
    outputs = model(**inputs)
    for observe in (
        torch.Tensor.retain_grad,
        lambda x: x.register_hook(print),
        lambda x: torch.autograd.grad(outputs.loss, x),
    ):
        with pytest.raises(RuntimeError, match="without labels"):
            observe(outputs.logits)
    assert type(model(inputs["input_ids"]).logits) is torch.Tensor


@pytest.mark.parametrize("why", ["a hook", "it is quantized", "no gradients"])
@quietly
def test_heads_that_are_not_fused(fused, why):
    model, plain, inputs = language_models()
    if why == "it is quantized":
        fx_quant.compile(model, Config(select="all"))
    for each in (model, plain) if why == "a hook" else ():
        each.lm_head.register_forward_hook(lambda module, args, logits: logits * 20)
    with torch.set_grad_enabled(why != "no gradients"):
        ours, theirs = model(**inputs), plain(**inputs)
    assert not fused and type(ours.logits) is torch.Tensor and error(ours.loss, theirs.loss) < 0.01


@quietly
def test_logits_in_a_class_of_the_models_own_are_those_of_their_call(fused):
    plain = own_model(lambda logits, y: types.SimpleNamespace(logits=logits))
    fx_quant.compile(model := copy.deepcopy(plain), EXACT)
    x, y = torch.randn(10, 32), torch.randint(CLASSES, (10,))
    outputs = model(x, y)
    F.cross_entropy(outputs.logits, y).backward()
    torch.optim.SGD(model.parameters(), 10).step()
    assert error(outputs.logits, plain(x, y).logits) < 1e-5


@quietly
@pytest.mark.version_dependent
@pytest.mark.parametrize("part", ["the head and the loss", "the loss", "a later penalty"])
def test_checkpointing(fused, part):
    def forward(model, x, y):
        for block in model.blocks:
            x = block(x)
        if part == "the head and the loss":
            return checkpoint(lambda x: F.cross_entropy(model.lm_head(x), y), x, use_reentrant=False)
        logits = model.lm_head(x)
        if part == "the loss":
            return checkpoint(F.cross_entropy, logits, y, use_reentrant=False) + logits.std()
        return F.cross_entropy(logits, y) + checkpoint(torch.std, logits, use_reentrant=False)

    plain = Module(forward, blocks=nn.ModuleList(mlp() for _ in range(3)), lm_head=nn.Linear(32, CLASSES))
    fx_quant.compile(model := copy.deepcopy(plain), EXACT)
    inputs = torch.randn(10, 32), torch.randint(CLASSES, (10,))
    assert_same(gradients(model(*inputs), model), gradients(plain(*inputs), plain))
    assert bool(fused) == (part == "a later penalty")
