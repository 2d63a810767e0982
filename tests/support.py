"""Ways to run a model, and an independent reference to compare it with."""

import contextlib
import copy
import warnings
from collections import Counter
from unittest import mock

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fx_quant
from fx_quant import Config
from fx_quant.graph import subgraphs
from fx_quant.model.naming import Names
from fx_quant.runtime.backend import Backend
from fx_quant.testing import generated_code

ALL = Config(select="all")


def everywhere(recipe, **fields):
    return Config(recipe=recipe, select="all", **fields)


class Module(nn.Module):
    """A model from a function `(self, *inputs)` and its parts. Tensors become parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(width=32, hidden=64, activation=F.gelu):
    parts = {"norm": nn.LayerNorm(width), "up": nn.Linear(width, hidden), "down": nn.Linear(hidden, width)}
    return Module(lambda m, x: m.down(activation(m.up(m.norm(x)))), **parts)


def one_linear(k, n, bias=True):
    return Module(lambda m, x: m.fc(x), fc=nn.Linear(k, n, bias))


def tiny_lm(family="llama", **sizes):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 96} | sizes
    sizes |= {"intermediate_size": 128} if family == "llama" else {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, **{"tie_word_embeddings": True, "use_cache": False} | sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def letters():
    vocabulary = {chr(code): code - 32 for code in range(32, 127)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=["input_ids"])


def save_tiny_lm(folder, **sizes):
    torch.manual_seed(0)
    tiny_lm(num_hidden_layers=1, initializer_range=0.2, eos_token_id=None, **sizes).save_pretrained(folder)
    letters().save_pretrained(folder)
    return folder


def compressed(model):
    """The recipe of each compressed weight."""
    return {name: str(storage.packing.recipe) for name, storage in Names(model).storages.items()}


def bytes_held(model, *tensors):
    storages = [each.untyped_storage() for each in (*model.parameters(), *model.buffers(), *tensors)]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


class EagerBackend(Backend):
    """The whole backend but for Inductor. It is quick, and keeps the rewritten graphs."""

    def __init__(self, config=ALL, passes=None, model=None, simulated=None):
        super().__init__(config, passes, model, simulated=simulated)
        self.graphs = []

    def compile_graph(self, gm, inputs, patches):
        self.graphs.append(gm)
        return gm.forward

    @property
    def ops(self):
        nodes = [node for gm in self.graphs for part in subgraphs.walk(gm) for node in part.graph.nodes]
        return Counter(str(n.target).split(".")[1] for n in nodes if str(n.target).startswith("fx_quant."))


class TracingBackend(EagerBackend):
    """Also runs AOTAutograd, which traces the rewritten graph as it would for Inductor."""

    def compile_graph(self, gm, inputs, patches):
        self.graphs.append(gm)
        return torch._dynamo.lookup_backend("aot_eager")(gm, inputs)


def rewrite(model, *inputs, config=ALL, passes=None, grad=False, **options):
    """The model's output through the passes, and the backend that ran them."""
    backend = EagerBackend(config, passes)
    with torch.set_grad_enabled(grad):
        return torch.compile(model, backend=backend, **options)(*inputs), backend


def rewritten(report):
    return [layer.name for layer in report.layers if layer.rewritten]


def reasons(report):
    return {layer.name: layer.reason for layer in report.layers if not layer.rewritten}


def by_reference(model, *inputs, config=ALL, dynamic=None):
    backend = EagerBackend(config)
    return _checked(torch.compile(model, backend=backend, dynamic=dynamic), backend.report, model)


def interpreted(model, *inputs, config=ALL, dynamic=None):
    with allowing_bare_ops(model):
        code = generated_code(model, *inputs, config=config, dynamic=dynamic)
    return _checked(code.run, code.report, model)


def binaries_of(code, *names):
    """Like `code.compile()`, for the launches of these kinds or variants only. Each takes seconds."""
    found = code._launches_and_kernels()
    kernels = [kernel for launch, kernel in found if kernel and {launch.kind, launch.variant} & set(names)]
    assert kernels, code.launches
    return [kernel.compile(code._backend.gpu.capability) for kernel in kernels]


def on_the_gpu(model, *inputs, config=ALL, dynamic=None):
    backend = fx_quant.backend(config)
    moved = copy.deepcopy(model).cuda() if isinstance(model, nn.Module) else model
    compiled = torch.compile(moved, backend=backend, dynamic=dynamic)

    def run(*inputs):
        # Freed at once, so the kernels' outputs start as NaN.
        torch.full((2**22,), -1, dtype=torch.int8, device="cuda")
        [torch.full((2**18,), -1, dtype=torch.int8, device="cuda") for _ in range(8)]
        return tree_map_only(
            torch.Tensor,
            torch.Tensor.cpu,
            compiled(*tree_map_only(torch.Tensor, _with_layout_on_gpu, inputs)),
        )

    return _checked(run, backend.report, model)


def _with_layout_on_gpu(x):
    whole = torch.empty(0, dtype=x.dtype, device="cuda").set_(x.untyped_storage().cuda())
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def _checked(run, report, model):
    def checked(*inputs):
        with torch.no_grad(), allowing_bare_ops(model):
            result = run(*inputs)
        if isinstance(model, nn.Module):
            assert report().layers and not reasons(report()), report()
        return result

    return checked


@contextlib.contextmanager
def allowing_bare_ops(model):
    with warnings.catch_warnings():
        if not isinstance(model, nn.Module):
            warnings.filterwarnings("ignore", "fx_quant: nothing was rewritten")
        yield


def _codes_and_scales(x):
    """Rowwise e4m3, written without fx_quant."""
    scale = (x.float().abs().amax(-1, keepdim=True).double() / 448).float().clamp_min(2.0**-126)
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def round_rows(x):
    codes, scale = _codes_and_scales(x)
    return codes.double() * scale


def _on_tensor_cores(x, weight):
    """They sum in fewer bits than fp32. Left out, that would flip codes in each later layer."""
    (left, left_scale), (right, right_scale) = map(_codes_and_scales, (x.reshape(-1, x.shape[-1]), weight))
    left, right = (
        F.pad(each.float(), (0, -each.shape[1] % 16, 0, -len(each) % 16)) for each in (left, right)
    )
    left, right = (each.contiguous().to(torch.float8_e4m3fn) for each in (left, right))
    one = torch.ones((), device=x.device)
    is_one_run = left.shape[1] <= 256
    product = torch._scaled_mm(left, right.T, one, one, out_dtype=torch.float32, use_fast_accum=is_one_run)
    product = product[: len(left_scale), : len(right_scale)].double() * left_scale * right_scale.T
    return product.view(*x.shape[:-1], len(weight))


def in_runs_of_fp16(x, weight):
    """How a GPU sums a single row: of each 16 products, the even and the odd ones in a tree of fp16."""
    (left, left_scale), (right, right_scale) = map(_codes_and_scales, (x.reshape(1, -1), weight))
    sums = (left.half() / 32 * right.half()).view(len(weight), -1, 8, 2)
    while sums.shape[2] > 1:
        sums = sums[:, :, 0::2] + sums[:, :, 1::2]
    return (32 * sums.double().sum((1, 2, 3)) * left_scale * right_scale.T).view(*x.shape[:-1], len(weight))


def fp8_linear(x, weight, bias=None, *, is_expert=False):
    is_one_row = x.numel() == x.shape[-1] and x.numel() % 16 == 0 and not is_expert
    on_a_gpu = in_runs_of_fp16 if is_one_row else _on_tensor_cores
    product = on_a_gpu(x, weight) if x.is_cuda else round_rows(x) @ round_rows(weight).T
    return (product if bias is None else product + bias).to(x.dtype)


@contextlib.contextmanager
def fake_quantized():
    """Eager models compute each `F.linear` and `addmm` in FP8 here."""
    with (
        torch.no_grad(),
        mock.patch.object(F, "linear", fp8_linear),
        mock.patch.object(torch, "addmm", lambda bias, x, weight: fp8_linear(x, weight.T, bias)),
        mock.patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False),
    ):
        yield


def reference(model, *inputs):
    with fake_quantized():
        return model(*inputs)


def error(actual, expected, dim=None):
    """The relative error; along `dim`, that of the worst row."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm(dim=dim) / expected.norm(dim=dim)).max().item()


# FP8 itself costs about 0.04. This leaves room for a 16-bit result, and for a few codes that round the
# other way, but not for a layer that was skipped or rounded twice.
SAME_BUT_FOR_ROUNDING = 0.008


def assert_is_fp8(actual, model, *inputs):
    assert error(actual, reference(model, *inputs)) < SAME_BUT_FOR_ROUNDING


def spy_on_captures(monkeypatch):
    """A list that grows with each step that is captured on a CPU."""
    found, capture = [], Recording.capture
    monkeypatch.setattr(Recording, "capture", lambda self, call: (capture(self, call), found.append(0))[0])
    return found


class Recording(TorchDispatchMode):
    """Stands in for `Recorder` on a CPU: a replay repeats the captured ops, and runs no other Python."""

    def __init__(self, device):
        super().__init__()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            op is torch.ops.aten._local_scalar_dense.default and args[0].dtype != torch.double
        ):  # Dynamo's floats.
            raise RuntimeError("A capture cannot wait for the GPU.")
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        for each in op._schema.arguments:
            if each.alias_info and each.alias_info.is_write and torch.Tag.inplace_view not in op.tags:
                self.written += [(tensor, tensor.clone()) for tensor in tree_leaves(given.get(each.name))]
        result = op(*args, **kwargs)
        if not any(each.alias_info and not each.alias_info.is_write for each in op._schema.returns):
            self.ops.append((op, args, kwargs, result))
        return result

    def capture(self, call):
        self.ops, self.written = ops, _ = [], []
        try:
            with self:
                result = call()
        finally:
            for tensor, before in reversed(self.written):  # A capture does no work.
                tensor.copy_(before)
            del self.ops, self.written  # A spare recorder holds no tensors.

        @torch.no_grad()
        def replay():
            for op, args, kwargs, results in ops:
                for old, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)

        return replay, result
