"""Small instances of stock models, against an independent fake-quantized eager run."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import fx_quant
from tests.support import ALL, SAME_BUT_FOR_ROUNDING, error, fake_quantized, reasons, rewritten

ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**ENCODER, "vocab_size": 96, "num_key_value_heads": 1, "head_dim": 16}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "decoder_start_token_id": 1}
WHISPER_STACK = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 96}),
    "bert": ("BertModel", {**ENCODER, "vocab_size": 96}),
    "vit": ("ViTModel", {**ENCODER, "image_size": 32, "patch_size": 16}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": 96},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {"d_model": 32, "vocab_size": 96, "num_mel_bins": 8, "max_source_positions": 6}
        | {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in WHISPER_STACK.items()},
    ),
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", DECODER),
}


def build(family, device="cpu", layers=1):
    name, sizes = MODELS[family]
    sizes = sizes | {key: layers for key in ("n_layer", "num_layers", "num_hidden_layers") if key in sizes}
    config = transformers.AutoConfig.for_model(family, **sizes, **TOKEN_IDS)
    return getattr(transformers, name)(config).eval().to(device)


def inputs_for(family, device):
    tokens = torch.randint(2, 96, (2, 7), device=device)
    return {
        "vit": {"pixel_values": torch.randn(2, 3, 32, 32, device=device)},
        "t5": {"input_ids": tokens, "decoder_input_ids": tokens[:, :5]},
        "whisper": {"input_features": torch.randn(2, 8, 12, device=device), "decoder_input_ids": tokens},
    }.get(family, {"input_ids": tokens})


def linear_names(model):
    kinds = nn.Linear | Conv1D | nn.MultiheadAttention
    return {name for name, module in model.named_modules() if isinstance(module, kinds)}


def assert_matches(result, exact, fake, device):
    # A GPU sums in another order, and a code that rounds the other way spreads through later layers.
    # So there, only a comparison layer by layer can be tight.
    assert error(result, fake) < (1e-3 if device == "cpu" else 0.7) * error(exact, fake)


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu")
@pytest.mark.parametrize("family", MODELS)
def test_every_linear_is_rewritten_under_its_own_name(family):
    model = build(family, layers=2 if family in ("gpt2", "llama") else 1)
    inputs, backend = inputs_for(family, "cpu"), fx_quant.backend(ALL)
    with torch.no_grad():
        result, exact = torch.compile(model, backend=backend)(**inputs)[0], model(**inputs)[0]
    with fake_quantized():
        fake = model(**inputs)[0]
    for report in (backend.report(), fx_quant.report(model)):
        assert set(rewritten(report)) == linear_names(model)
        assert not reasons(report)
    assert_matches(result, exact, fake, "cpu")


@contextlib.contextmanager
def after_each_linear(model, hook):
    """Calls `hook(name, output)`. A result other than None replaces the output."""
    with contextlib.ExitStack() as hooks:
        for name in linear_names(model):
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(lambda _, __, y, name=name: hook(name, y)))
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu")
@pytest.mark.parametrize("family", ["gpt2", "vit", "t5", "gemma2"])
def test_each_linear_gives_fp8s_result(family, device):
    """The eager run goes on from each compiled output, so that a flipped code cannot spread."""
    model, inputs, backend = build(family, device), inputs_for(family, device), fx_quant.backend(ALL)
    outputs, errors = {}, {}

    def record(name, output):
        outputs[name] = output.clone()

    def compare(name, expected):
        errors[name] = ((outputs[name] - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
        return outputs[name]

    with torch.no_grad(), after_each_linear(model, record):
        result = torch.compile(model, backend=backend)(**inputs)[0]
    with fake_quantized(), after_each_linear(model, compare):
        expected = model(**inputs)[0]
    assert errors.keys() == set(rewritten(backend.report())) == linear_names(model)
    assert all(each < SAME_BUT_FOR_ROUNDING for each in errors.values()), errors
    assert error(result, expected) < SAME_BUT_FOR_ROUNDING


@pytest.mark.usefixtures("references_on_a_cpu")
@pytest.mark.parametrize(
    ("batch_first", "device"),
    [(False, "cpu"), (True, "cpu"), pytest.param(True, "cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.version_dependent
def test_nn_transformer(batch_first, device):
    model = nn.Transformer(32, 2, 1, 1, 64, batch_first=batch_first).eval().to(device)
    inputs = torch.randn(3, 3, 32, device=device), torch.randn(3, 3, 32, device=device)
    with torch.no_grad():
        exact = model(*inputs)
    with fake_quantized():
        fake = model(*inputs)
    backend = fx_quant.compile(model, ALL)
    with torch.no_grad():
        assert_matches(model(*inputs), exact, fake, device)
    assert set(rewritten(backend.report())) == linear_names(model) and backend.report().coverage == 1


def assert_generates_in_fp8(family, cache, device):
    model, tokens = build(family, device), torch.randint(2, 96, (2, 7), device=device)

    def logits():
        options = {"output_logits": True, "return_dict_in_generate": True, "cache_implementation": cache}
        # The same text for every run, so that the logits can be compared step by step.
        script = lambda batch, ids: [len(ids) + 2]  # noqa: E731
        generated = model.generate(tokens, max_new_tokens=5, prefix_allowed_tokens_fn=script, **options)
        return torch.stack(generated.logits)

    with torch.compiler.set_stance("force_eager"):
        exact = logits()
        with fake_quantized():
            fake = logits()
    fx_quant.compile(model, ALL)
    for step in zip(logits(), exact, fake, strict=True):
        assert_matches(*step, device)
    assert set(rewritten(fx_quant.report(model))) == linear_names(model)


@pytest.mark.slow
@pytest.mark.version_dependent
def test_generate_through_inductor():
    assert_generates_in_fp8("llama", None, "cpu")


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu")
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_generate(family):
    assert_generates_in_fp8(family, "static", "cpu")


@pytest.mark.usefixtures("references_on_a_cpu")
def test_compile_in_place_on_a_bare_sequential_and_its_copy():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)), torch.randn(4, 32)
    keys, twin = list(model.state_dict()), copy.deepcopy(model)
    backend = fx_quant.compile(model, ALL, fullgraph=True)
    clone = copy.deepcopy(model)
    for each in (clone, twin):
        each[2].weight.data.neg_()
    with torch.no_grad():
        assert error(model(x), clone(x)) > 0.5
        with fake_quantized():
            expected = twin(x)
        assert error(clone(x), expected) < 1e-5
    assert rewritten(backend.report()) == ["0", "2"] and list(model.state_dict()) == keys
