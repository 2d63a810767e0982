"""The fast path of `generate()` against transformers' own loop, on the same backend."""

import copy
import gc
import logging
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peft
import pytest
import torch
import transformers
from accelerate import hooks
from torch._dynamo.utils import counters
from transformers import DynamicCache, StaticCache

import fx_quant
from fx_quant._base.gpus import GPUS
from fx_quant.integrations.transformers import choosing, decoder, kv_cache, private, workspaces
from fx_quant.runtime import in_place, runner, steps
from fx_quant.testing import generated
from fx_quant.testing.launches import find_launches
from tests.support import ALL, error, fake_quantized, reasons, tiny_lm
from tests.test_models import DECODER, MODELS, TOKEN_IDS

pytestmark = pytest.mark.usefixtures("graphs_on_a_cpu")

LLAMA_4 = {"attention_chunk_size": 5, "num_local_experts": 2, "intermediate_size_mlp": 64, "head_dim": 16}
FAMILIES = {name: MODELS[name] for name in ("llama", "qwen3", "gpt2", "t5", "whisper")} | {
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"sliding_window": 5, "attn_logit_softcapping": None}),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "llama4_text": ("Llama4ForCausalLM", DECODER | LLAMA_4),
}
WITH_OUTPUTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture(autouse=True)
def fresh_start():
    """Unlike other tests, these keep their graphs, so that the shared Llama is traced once."""
    torch.manual_seed(0)


def build(family="llama", device="cpu", **changes):
    torch.manual_seed(0)
    name, sizes = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **sizes | TOKEN_IDS | changes)
    model = getattr(transformers, name)(config).eval()
    for weight in model.parameters():  # Large enough that each token depends on those before it.
        if weight.dim() == 2:
            weight.data.normal_(std=0.25)
    model.generation_config.begin_suppress_tokens = None
    return model.to(device)


def compiled(family="llama", device="cpu", **changes):
    model = build(family, device, **changes)
    fx_quant.compile(model, ALL)
    return model


@pytest.fixture(scope="module")
def shared():
    return {}


@pytest.fixture
def llama(shared, device):
    if device not in shared:
        shared[device] = compiled(device=device, num_hidden_layers=3)
    return shared[device]


def prompt(model, batch=3, length=9, is_padded=True):
    if model.config.model_type == "whisper":
        return {"input_features": torch.randn(batch, 8, 12).to(model.device)}
    tokens = torch.randint(2, 96, (batch, length), device=model.device)
    mask = torch.ones_like(tokens)
    if is_padded and batch > 1:
        mask[0, : length // 2] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


def fast(model, caplog, **arguments):
    torch.manual_seed(1)
    with caplog.at_level(logging.INFO, "fx_quant"):
        caplog.clear()
        result = model.generate(**arguments)
    assert "without CUDA graphs" not in caplog.text
    assert not reasons(fx_quant.report(model))
    return result


def slowly(model, reason, **arguments):
    in_place.compiler_of(model).backend.ledger.announce._said.clear()
    with pytest.warns(fx_quant.FallbackWarning, match=f"without CUDA graphs.*{reason}") as caught:
        result = model.generate(**arguments)
    assert sum("without CUDA graphs" in str(each.message) for each in caught) == 1
    return result


def own_loop(model, **arguments):
    torch.manual_seed(1)
    return model.generate(**arguments, disable_compile=True)


def along(result):
    """The option that makes a request choose the tokens of `result`."""

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, result.sequences[:, ids.shape[1], None], 0)

    return {"logits_processor": [force]}


def assert_same(actual, generate):
    """`generate` gives what is expected. A GPU rounds differently in two loops, so there it is steered."""
    is_steered = actual.sequences.is_cuda
    expected = generate(**along(actual) if is_steered else {})
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    assert torch.equal(actual.sequences, expected.sequences)
    for name in ["logits"] if is_steered else ["logits", "scores"]:
        ours, theirs = (torch.stack(each[name]).nan_to_num(neginf=0) for each in (actual, expected))
        assert error(ours, theirs) < (0.05 if is_steered else 0.005)


def assert_like_the_own_loop(model, caplog, **arguments):
    arguments = {"max_new_tokens": 8} | WITH_OUTPUTS | arguments
    actual = fast(model, caplog, **copy.deepcopy(arguments))
    assert_same(actual, partial(own_loop, model, **arguments))
    if not arguments.keys() & {"do_sample", "stopping_criteria"}:
        best, chosen = torch.stack(actual.scores).argmax(-1).T, actual.sequences[:, -len(actual.scores) :]
        assert ((chosen == best) | (chosen == model.generation_config.pad_token_id)).all()
    return actual


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in FAMILIES if family != "llama"),
        *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in ("whisper", "llama4_text")),
    ],
)
def test_each_family(family, device, caplog):
    model = compiled(family, device)
    counters.clear()
    fast(model, caplog, **prompt(model), max_new_tokens=2)
    assert not counters["graph_break"]  # A step with one could not be replayed on a GPU.
    actual = assert_like_the_own_loop(model, caplog, **prompt(model))
    assert actual.sequences[:, -6:].unique().numel() > 2


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "t5"])
def test_in_16_bits_on_our_attention(family, caplog):
    model = build(family, "cuda").bfloat16()
    # T5 does not scale its scores, which magnifies any rounding.
    for name, weight in model.named_parameters():
        if name.endswith("Attention.q.weight"):
            weight.data /= 4
    fx_quant.compile(
        fx_quant.compress(model, ALL) if family == "llama" else model, ALL, mode="reduce-overhead"
    )
    inputs = prompt(model, length=70) | WITH_OUTPUTS
    for _ in range(2):
        actual = fast(model, caplog, **inputs, max_new_tokens=6)
    with torch.compiler.set_stance("force_eager"), fake_quantized():
        expected = own_loop(model, **inputs, max_new_tokens=6, **along(actual))
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 0.12


@pytest.mark.gpu
def test_a_long_first_prompt_is_replayed(caplog):
    model = build(device="cuda", num_hidden_layers=2).bfloat16()
    fx_quant.compile(model, ALL)
    inputs = prompt(model, length=9000) | WITH_OUTPUTS | {"max_new_tokens": 6, "min_new_tokens": 6}
    actual = fast(model, caplog, **inputs)
    expected = own_loop(model, **inputs, **along(actual))
    assert error(*(torch.stack(each.logits) for each in (actual, expected))) < 0.12


class Counting(transformers.LogitsProcessor, transformers.StoppingCriteria):
    """Stops each row at its own length, and keeps what it was shown."""

    def __init__(self, stops):
        self.stops, self.seen = stops, []

    def __call__(self, ids, scores):
        self.seen.append(ids.view(-1).tolist())
        return (
            ids.shape[1] >= 11 + torch.arange(len(ids), device=ids.device) if self.stops else scores.mul_(2)
        )


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


OPTIONS = {
    "greedy": {},
    "one new token": {"max_new_tokens": 1},
    "sampled": {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
    "several for each prompt": {"do_sample": True, "num_return_sequences": 2},
    "penalties": {
        "repetition_penalty": 1.5,
        "no_repeat_ngram_size": 2,
        "min_new_tokens": 3,
        "eos_token_id": 5,
    },
    "end tokens": {"eos_token_id": list(range(30)), "max_new_tokens": 30},
    "a static cache": {"cache_implementation": "static"},
}


@pytest.mark.slow
def test_options(llama, caplog):
    for name, options in OPTIONS.items():
        torch.manual_seed(0)
        actual = assert_like_the_own_loop(llama, caplog, **prompt(llama), **options)
        assert name != "end tokens" or (len(actual.logits) < 30 and (actual.sequences[:, -1] == 0).any())


@pytest.mark.parametrize("vocabulary", [50257, 128256])
def test_greedy_search_takes_the_first_of_equal_scores(device, vocabulary):
    scores = torch.randn(5, vocabulary, device=device)
    scores[1, [300, 301, 9000]], scores[2], scores[3, -1], scores[4, [777, 5000]] = (
        9,
        -torch.inf,
        9,
        torch.nan,
    )
    assert torch.equal(choosing.choose(scores, at_random=False), scores.argmax(-1, keepdim=True))


def test_callbacks_and_the_generator_see_no_extra_step(llama, caplog):
    inputs = prompt(llama) | {"max_new_tokens": 20, "do_sample": True, "top_k": 1, "eos_token_id": 200}
    found = []
    for run in (lambda **given: fast(llama, caplog, **given), lambda **given: own_loop(llama, **given)):
        processor, criterion, streamer = Counting(False), Counting(True), Streamer()
        tokens = run(**inputs, logits_processor=[processor], stopping_criteria=[criterion], streamer=streamer)
        assert tokens.shape[1] == 13 and tokens[0, 11:].tolist() == [0, 0]
        assert streamer.seen == [inputs["input_ids"].tolist(), *tokens[:, 9:].T.tolist(), "end"]
        found.append((processor.seen, criterion.seen, torch.rand(1, device=llama.device).item()))
    assert len(found[0][0]) == len(found[0][1]) == 4 and (llama.device.type == "cuda" or found[0] == found[1])


def test_a_criterion_that_edits_tokens_and_answers_in_integers(llama, caplog):
    def criterion(ids, scores):
        ids[:, -1] = (ids[:, -1] - 2) % 7 + 2
        return torch.full((len(ids),), int(ids.shape[1] == 13), device=ids.device)

    actual = assert_like_the_own_loop(llama, caplog, **prompt(llama), stopping_criteria=[criterion])
    assert actual.sequences.shape[1] == 13


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {}, {"is_causal": False}),
        ("llama", {"is_causal": False}, {}),
        ("gemma2", {"use_bidirectional_attention": True}, {}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_attention_that_is_not_causal_takes_the_own_loop(family, settings, options):
    model = compiled(family, **settings)
    inputs = prompt(model, 1) | WITH_OUTPUTS | options | {"max_new_tokens": 3}
    actual = slowly(model, "not causal", **inputs)
    assert fx_quant.report(model).coverage == 1
    assert_same(actual, partial(own_loop, model, **inputs))


@pytest.mark.slow
def test_text_alone_takes_the_fast_path_of_a_multimodal_model(caplog):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=DECODER | TOKEN_IDS, vision_config=sizes)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    fx_quant.compile(model, ALL)
    inputs = prompt(model) | WITH_OUTPUTS | {"max_new_tokens": 3}
    with caplog.at_level(logging.INFO, "fx_quant"):
        actual = model.generate(**inputs)
    assert "without CUDA" not in caplog.text and any(
        layer.rewritten for layer in fx_quant.report(model).layers
    )
    assert_same(actual, partial(own_loop, model, **inputs))


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
@pytest.mark.version_dependent
def test_a_conversation_in_the_callers_cache(llama, caplog, family):
    model = llama if family == "llama" else compiled(family, llama.device)
    for cache in (DynamicCache(config=model.config), DynamicCache(), StaticCache(model.config, 64)):
        converse(model, cache, caplog)


def converse(model, cache, caplog):
    inputs = prompt(model)
    for _ in range(2):
        actual = fast(model, caplog, **inputs, **WITH_OUTPUTS, max_new_tokens=4, past_key_values=cache)
        assert_same(actual, partial(fast, model, caplog, **inputs, **WITH_OUTPUTS, max_new_tokens=4))
        assert actual[private.CACHE] is cache and cache.get_seq_length() == actual.sequences.shape[1] - 1
        tokens = torch.cat([actual.sequences, prompt(model, length=3, is_padded=False)["input_ids"]], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 7), value=1)
        inputs = {"input_ids": tokens, "attention_mask": mask}
    # transformers' loop can go on from what the fast path left.
    inputs |= WITH_OUTPUTS | {"max_new_tokens": 2}
    actual = fast(model, caplog, **inputs)
    with torch.compiler.set_stance("force_eager"), fake_quantized():
        assert_same(actual, partial(own_loop, model, **inputs, past_key_values=cache))


@pytest.mark.version_dependent
def test_a_callback_finds_the_callers_cache_up_to_date(llama):
    cache, seen = DynamicCache(), []

    def criterion(ids, scores):
        seen.append(cache.get_seq_length())
        return torch.full((len(ids),), seen[-1] >= 11, device=ids.device)

    llama.generate(**prompt(llama), max_new_tokens=8, past_key_values=cache, stopping_criteria=[criterion])
    assert seen == [9, 10, 11]


@pytest.mark.filterwarnings("ignore:fx_quant. generate.. runs without")
@torch.inference_mode()
def test_a_callback_may_keep_hold_of_a_layer(llama):
    for cache in (DynamicCache(config=llama.config), transformers.StaticCache(llama.config, 20)):
        layer, seen = cache.layers[0], []

        def note(ids, scores, layer=layer, seen=seen):
            seen.append(int(layer.get_seq_length()))
            return scores

        llama.generate(**prompt(llama), max_new_tokens=4, past_key_values=cache, logits_processor=[note])
        assert seen == [9, 10, 11, 12] and cache.layers[0] is layer


def test_the_callers_cache_is_whole_when_the_stream_ends(llama, caplog):
    cache, streamer = DynamicCache(), Streamer()
    streamer.end = lambda: streamer.seen.append(cache.get_seq_length())
    tokens = fast(
        llama, caplog, **prompt(llama, 1), max_new_tokens=5, past_key_values=cache, streamer=streamer
    )
    assert streamer.seen[-1] == cache.get_seq_length() == tokens.shape[1] - 1


@pytest.mark.parametrize("culprit", ["prefix_allowed_tokens_fn", "stopping_criteria", "streamer"])
def test_an_interrupt_leaves_the_callers_cache_as_the_own_loop_does(llama, caplog, culprit):
    inputs, caches = prompt(llama, 1) | {"max_new_tokens": 8, "min_new_tokens": 8}, []
    for run in (lambda **given: fast(llama, caplog, **given), lambda **given: own_loop(llama, **given)):
        calls, streamer = [], Streamer()

        def interrupt(ids, scores=None, calls=calls):
            calls.append(1)
            if len(calls) == 4:
                raise KeyboardInterrupt
            return torch.zeros(1, device=llama.device).bool() if culprit == "stopping_criteria" else range(96)

        streamer.put = interrupt
        caches.append(DynamicCache())
        given = {"streamer": streamer, "stopping_criteria": [interrupt]}.get(culprit, interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(**inputs, past_key_values=caches[-1], **{culprit: given})
    ours, theirs = (cache.layers[0].keys for cache in caches)
    assert ours.shape == theirs.shape and error(ours[:, :, :10], theirs[:, :, :10]) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen2", "phi", "mistral"])
def test_a_window_means_what_it_does_to_the_stock_model(family):
    model = tiny_lm(family, num_hidden_layers=1, num_key_value_heads=2, initializer_range=0.2, use_cache=True)
    model.config.sliding_window = 4
    inputs = prompt(model, 1) | WITH_OUTPUTS | {"max_new_tokens": 3}
    with fake_quantized():
        expected = model.generate(**inputs)
    fx_quant.compile(model, ALL)
    assert_same(model.generate(**inputs), lambda: expected)
    assert fx_quant.report(model).coverage == 1


def test_the_cache_grows_and_is_reused(llama, caplog, monkeypatch):
    monkeypatch.setattr(kv_cache, "_HEADROOM", 3)
    monkeypatch.setattr(kv_cache, "_FEWEST_SLOTS", 8)
    inputs = prompt(llama)
    first = assert_like_the_own_loop(llama, caplog, **inputs, max_new_tokens=20)
    kept = [each.clone() for each in (*first.logits, first[private.CACHE].layers[0].keys)]
    fast(llama, caplog, **prompt(llama, 2, 30), max_new_tokens=3)
    assert all(map(torch.equal, kept, (*first.logits, first[private.CACHE].layers[0].keys)))


@pytest.mark.version_dependent
def test_fifty_requests_compile_nothing(llama, caplog, monkeypatch):
    for batch, is_padded in ((1, False), (2, False), (2, True)):
        llama.generate(**prompt(llama, batch, 4, is_padded), max_new_tokens=2, min_new_tokens=2)
    counters.clear()
    monkeypatch.setattr(runner, "rewrite", None)
    draw = random.Random(0)
    for _ in range(50):
        inputs = prompt(
            llama, draw.choice([1, 1, 2, 3, 17]), draw.choice([2, 3, 7, 64, 256, 300]), draw.random() < 0.5
        )
        cache = draw.choice([{}, {}, {"cache_implementation": "static"}, {"past_key_values": DynamicCache()}])
        with torch.inference_mode(draw.random() < 0.3):
            fast(
                llama,
                caplog,
                **inputs,
                **cache,
                max_new_tokens=draw.randint(1, 4),
                do_sample=draw.random() < 0.3,
            )
    assert not counters["stats"] and not counters["frames"]


def test_an_update_between_requests_is_followed(llama, caplog):
    inputs, layer = prompt(llama), llama.model.layers[1].mlp.down_proj
    before = fast(llama, caplog, **inputs, max_new_tokens=8)
    for update in (
        lambda: layer.weight.data.neg_(),
        lambda: setattr(layer.weight, "data", -layer.weight.data),
        *[lambda: torch._foreach_copy_([layer.weight.data], [-layer.weight.data])] * 2,
    ):
        update()
        after = assert_like_the_own_loop(llama, caplog, **inputs)
    assert torch.equal(after.sequences, before)


@pytest.mark.gpu
def test_another_thread_may_use_the_gpu_during_a_capture(caplog):
    model, done = compiled(device="cuda", num_hidden_layers=3), threading.Event()
    fast(model, caplog, **prompt(model), max_new_tokens=3)

    def keep_busy():
        while not done.is_set():
            torch.randn(1000, device="cuda").sum().item()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_busy)
        try:
            requests = [prompt(model, batch) | {"max_new_tokens": 4} for batch in range(4, 24)]
            replies = [fast(model, caplog, **each) for each in requests]
        finally:
            done.set()
        other.result()
    assert all(
        torch.equal(fast(model, caplog, **each), reply) for each, reply in zip(requests, replies, strict=True)
    )


def test_several_threads(llama, caplog):
    prompts = [prompt(llama, 2 + index % 2, 5 + index) for index in range(8)]
    expected = [fast(llama, caplog, **each, max_new_tokens=12) for each in prompts]
    with ThreadPoolExecutor(4) as pool:
        actual = pool.map(
            lambda each: llama.generate(**each, max_new_tokens=12, do_sample=True, top_k=1), prompts
        )
        assert all(map(torch.equal, actual, expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_cache": False}, "no cache"),
        ({"output_hidden_states": True} | WITH_OUTPUTS, "output_hidden_states"),
    ],
)
def test_what_is_not_replayed_runs_quantized_and_is_announced(options, reason):
    llama = compiled()
    inputs = prompt(llama) | {"max_new_tokens": 3} | WITH_OUTPUTS | options
    actual = slowly(llama, reason, **inputs)
    assert fx_quant.report(llama).coverage == 1
    with torch.compiler.set_stance("force_eager"):
        exact = llama.generate(**inputs)
        with fake_quantized():
            expected = llama.generate(**inputs)
    assert error(actual.logits[0], expected.logits[0]) < 0.7 * error(exact.logits[0], expected.logits[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "earlier"),
    [
        ("cpu", None),
        ("cpu", {}),
        ("cpu", {"disable_compile": True}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_hook_sees_the_callers_tokens_and_no_others(device, earlier):
    model, seen = compiled(device=device, num_hidden_layers=1), torch.zeros((), device=device)

    def add_up(module, ids):
        seen.add_(ids[0].sum())

    inputs = prompt(model) | {"max_new_tokens": 3, "min_new_tokens": 3}
    if earlier is not None:
        model.generate(**inputs, **earlier)
    with model.model.embed_tokens.register_forward_pre_hook(add_up):
        tokens = slowly(model, "hooks", **inputs)
    model.generate(**inputs)
    assert seen == tokens[:, :-1].sum() and fx_quant.report(model).coverage == 1


def test_a_hook_of_accelerate_sees_no_other_tokens():
    model, seen = compiled(num_hidden_layers=1), []

    class Watching(hooks.ModelHook):
        def pre_forward(self, module, ids):
            seen.append(ids.shape[1])
            return (ids,), {}

    hooks.add_hook_to_module(model.model.embed_tokens, Watching())
    slowly(model, "offloaded", **prompt(model), max_new_tokens=3, min_new_tokens=3)
    assert seen == [9, 1, 1]


@pytest.mark.slow
def test_a_step_with_a_graph_break(device):
    model = compiled(
        device=device,
        num_hidden_layers=1,
        rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0},
        max_position_embeddings=12,
    )
    inputs = prompt(model) | WITH_OUTPUTS | {"max_new_tokens": 7}
    assert_same(slowly(model, "on the host", **inputs), partial(own_loop, model, **inputs))
    assert fx_quant.report(model).coverage == 1


@pytest.mark.slow
def test_a_lora_that_is_switched_off_and_on(device, caplog):
    model = peft.get_peft_model(
        build(device=device, num_hidden_layers=1),
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64),
    ).eval()
    fx_quant.compile(model, ALL)
    inputs = prompt(model) | {"max_new_tokens": 8}
    adapted = fast(model, caplog, **inputs)
    with model.disable_adapter():
        assert not torch.equal(model.generate(**inputs), adapted)
    assert torch.equal(fast(model, caplog, **inputs), adapted)


def test_a_dead_model_frees_its_decoder(device):
    model = compiled(device=device, num_hidden_layers=1)
    model.generate(**prompt(model), max_new_tokens=3)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.slow
def test_through_inductor(monkeypatch, caplog):
    monkeypatch.undo()
    model = compiled("gemma2", num_hidden_layers=4)
    inputs = prompt(model) | WITH_OUTPUTS | {"max_new_tokens": 8}
    actual = fast(model, caplog, **inputs)
    with torch.compiler.set_stance("force_eager"), fake_quantized():
        assert_same(actual, partial(own_loop, model, **inputs))
    counters.clear()
    fast(model, caplog, **prompt(model, 5, 300), max_new_tokens=2)
    assert not counters["stats"]


@pytest.mark.slow
def test_another_requests_end_is_no_change_to_the_model(llama, caplog):
    inputs = prompt(llama) | {"max_new_tokens": 12, "min_new_tokens": 12}

    def interrupt(ids, scores):
        idle = vars(llama)[workspaces._IDLE]
        idle.clear() if idle else idle.append(decoder.Workspace(llama.device))
        return scores

    assert torch.equal(fast(llama, caplog, **inputs, logits_processor=[interrupt]), llama.generate(**inputs))


def test_a_step_that_comes_once_in_a_request_is_replayed_in_the_next(llama, monkeypatch):
    inputs, watched = prompt(llama, 5) | {"max_new_tokens": 2, "min_new_tokens": 2}, []
    for _ in range(2):
        expected = llama.generate(**inputs)
    monkeypatch.setattr(steps.Step, "_watch", watched.append)
    assert torch.equal(llama.generate(**inputs), expected) and not watched


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.version_dependent
def test_the_launches_of_a_block(batch, monkeypatch):
    backend = generated._SimulatedBackend(GPUS["sm90"], ALL, None, None)
    monkeypatch.setattr(in_place, "backend", lambda *args, **kwargs: backend)
    model = build(num_hidden_layers=3).bfloat16()
    fx_quant.compile(model)
    model.generate(**prompt(model, batch), max_new_tokens=2)
    graphs = ([launch.kind for launch, _ in find_launches(source)] for source in backend.sources)
    prefill, decode = (kinds for kinds in graphs if "attention" in kinds)
    after = ["quantize", "scaled_mm", "rmsnorm_fp8", "scaled_mm", "activation_fp8", "scaled_mm"]
    assert prefill == ["rmsnorm_fp8", "scaled_mm", *["pointwise"] * 3, "attention", *after]
    if batch == 1:  # One row's gate is applied in its product.
        after[3:5] = "gated_mm", "quantize"
    assert decode == ["rmsnorm_fp8", "scaled_mm", *["pointwise"] * 3, "attention", "attention", *after]


@pytest.mark.slow
@pytest.mark.version_dependent
def test_a_step_with_guesses_has_the_kernels_of_decoding(monkeypatch):
    backend = generated._SimulatedBackend(GPUS["sm90"], ALL, None, None)
    monkeypatch.setattr(in_place, "backend", lambda *args, **kwargs: backend)
    model = build(num_hidden_layers=3, hidden_size=256, intermediate_size=1024).bfloat16()
    fx_quant.compile(model)
    model.generate(
        torch.arange(96).repeat(1, 2), prompt_lookup_num_tokens=4, max_new_tokens=4, eos_token_id=None
    )
    graphs = ([str(launch) for launch, _ in find_launches(source)] for source in backend.sources)
    step = next(each for each in graphs if "attention (decode)" in each)
    assert [each for each in step if "_mm" in each] == ["scaled_mm (small_m+small_m)"] * 4


@pytest.mark.slow
def test_a_model_that_only_claims_to_take_a_static_cache():
    model = tiny_lm("falcon", alibi=True, num_hidden_layers=1, use_cache=True)
    fx_quant.compile(model, ALL)
    assert slowly(model, "a static cache", **prompt(model), max_new_tokens=2, min_new_tokens=2).shape == (
        3,
        11,
    )
    assert fx_quant.report(model).coverage == 1
