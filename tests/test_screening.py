"""A screened head finds the token that the head itself would."""

import os
import subprocess
import sys
from concurrent.futures import Future

import pytest
import torch
import torch.nn.functional as F

from fx_quant import Config, Rule
from fx_quant.runtime import screening
from tests.test_generate import build, prompt
from tests.test_generate_anything import twins

pytestmark = [
    pytest.mark.usefixtures("graphs_on_a_cpu"),
    pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten"),
]


def assert_finds_the_largest(device, dtype, n, k):
    torch.manual_seed(0)
    weight, x = torch.randn(n, k, device=device).to(dtype) / 8, torch.randn(1, 5, k, device=device).to(dtype)
    # In 8 bits these two rows are the same, and the second wins only by what rounding loses.
    weight[7:9] = x[0, 1].sign() * torch.tensor([[19.6], [20.4]], device=device) / 127
    weight[7:9, 0], weight[20], x[0, 3], x[0, 4, 5] = 1, 0, 0, torch.nan
    memory = screening._memory_for(weight)
    screening._encode(weight, *memory)
    found, exact = screening._screened(x, weight, *memory), F.linear(x.double(), weight.double())
    assert torch.equal(memory[0][7], memory[0][8]) and found[0, 1].argmax() == 8
    assert (
        torch.equal(found[0, :4].argmax(-1), exact[0, :4].to(dtype).argmax(-1)) and found[0, 4].isnan().all()
    )
    memory[-1][8] = torch.inf  # It may be ruled out, so the next largest must be there.
    assert screening._screened(x, weight, *memory)[0, 1].topk(2).indices.tolist() == [8, 7]
    memory[-1][7] = torch.inf
    assert torch.equal(
        screening._screened(x, weight, *memory)[0, 1].topk(3).indices, exact[0, 1].topk(3).indices
    )
    is_kept = found[0, :3].isfinite()
    assert is_kept.float().mean() < 0.1
    torch.testing.assert_close(found[0, :3][is_kept], exact[0, :3][is_kept].to(dtype))


def test_the_kernels_in_the_interpreter():
    command = [sys.executable, "-m", "tests.screen_in_the_interpreter"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernels(dtype):
    assert not screening._compiling(1536, dtype, torch.device("cuda", 0)).result().any()
    assert_finds_the_largest("cuda", dtype, 50_257, 1536)


@pytest.fixture
def screened(monkeypatch, device):
    """The inputs of each screened call, for a head of any size. A CPU keeps just the largest logit."""
    inputs, kernels, done = [], screening._screened, Future()
    done.set_result(None)

    def reference(x, weight, codes, scales, radii):
        logits = F.linear(x, weight)
        floors = logits.masked_fill(radii.isinf(), -torch.inf).amax(-1, keepdim=True)
        return logits.masked_fill(logits < floors, -torch.inf)

    def counted(x, *others):
        inputs.append(x.shape)
        return (reference if device == "cpu" else kernels)(x, *others)

    monkeypatch.setattr(screening, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(screening, "_screened", counted)
    monkeypatch.setattr(screening, "_compiling", lambda *_: done)
    if device == "cpu":
        for name in ("_has_kernels", "_has_room"):
            monkeypatch.setattr(screening, name, lambda *_: True)
        monkeypatch.setattr(screening, "_encode", lambda *tensors: tensors[-1].zero_())
    return inputs


def test_only_a_request_that_reads_just_the_largest_logit_is_screened(screened, device):
    model = build(device=device, hidden_size=64, num_hidden_layers=1, tie_word_embeddings=False).bfloat16()
    ours, inputs = twins(model)[1], prompt(model, 1) | {"max_new_tokens": 12, "eos_token_id": None}
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    for _ in range(2):
        exact = ours.generate(**inputs, **outputs)
        assert torch.stack(exact.logits).isfinite().all()
        assert torch.equal(ours.generate(**inputs), exact.sequences) and screened
        barring = {"suppress_tokens": exact.sequences[0, -9:].tolist()}
        assert torch.equal(
            ours.generate(**inputs, **barring), ours.generate(**inputs, **barring, **outputs).sequences
        )
        ours.lm_head.weight.data.neg_()
    for options in ({"do_sample": True}, {"repetition_penalty": 1.2}, {"num_beams": 2}):
        screened.clear()
        ours.generate(**inputs | prompt(model, 3), **options)
        assert not screened


@pytest.mark.parametrize(
    ("family", "config"),
    [("gemma2", Config(recipe=None)), ("llama", Config(recipe=None, rules=[Rule("lm_head", "int8")]))],
    ids=["capped logits", "a quantized head"],
)
def test_a_head_whose_result_is_changed_runs_as_it_is(screened, device, family, config):
    ours = twins(build(family, device, hidden_size=64, num_hidden_layers=1).bfloat16(), config)[1]
    ours.generate(**prompt(ours, 1), max_new_tokens=5, eos_token_id=None)
    assert not screened
