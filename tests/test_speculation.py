"""Speculative decoding gives what plain decoding gives, whatever is guessed."""

import copy
import gc
import itertools
import pickle
import threading
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch._dynamo.utils import counters
from transformers import DynamicCache

import fx_quant
from fx_quant import Config, Rule
from fx_quant.integrations.transformers import choosing, drafts, guessers, private, speculation, workspaces
from tests import families
from tests.support import error, reasons
from tests.test_generate import WITH_OUTPUTS, build, prompt
from tests.test_generate_anything import twins

pytestmark = [
    pytest.mark.usefixtures("graphs_on_a_cpu"),
    pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten"),
]

SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 20}


@pytest.fixture(autouse=True)
def fresh_start():
    """Unlike other tests, these keep their graphs."""
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def shared():
    return {}


@pytest.fixture
def models(shared, device):
    """A model with a sliding window, the same compiled, and a draft model that is often right."""
    if device not in shared:
        stock, ours = twins(build("gemma2", device, num_hidden_layers=2, tie_word_embeddings=False))
        shared[device] = stock, ours, noisy(stock)
    return shared[device]


def noisy(model, guesses=5, noise=0.08):
    draft = copy.deepcopy(model)
    for weight in draft.parameters():
        weight.data += noise * weight.std().nan_to_num() * torch.randn_like(weight)
    draft.generation_config.update(num_assistant_tokens=guesses, assistant_confidence_threshold=0)
    return draft


def request(model, new=24, length=9):
    return prompt(model, 1, length) | {"max_new_tokens": new, "eos_token_id": None} | WITH_OUTPUTS


def assert_is_plain(stock, ours, guessing, **arguments):
    torch.manual_seed(1)
    actual = ours.generate(**copy.deepcopy(arguments), **guessing)
    torch.manual_seed(1)
    expected = stock.generate(**arguments)
    assert torch.equal(actual.sequences, expected.sequences)
    for name in ("logits", "scores"):
        assert error(*(torch.stack(each[name]).nan_to_num(neginf=0) for each in (actual, expected))) < 1e-3
    caches = (
        getattr(each[private.CACHE], "self_attention_cache", each[private.CACHE])
        for each in (actual, expected)
    )
    for own, theirs in zip(*(each.layers for each in caches), strict=True):
        assert getattr(own, "record_past", False) == getattr(theirs, "record_past", False)
        if getattr(theirs, "keys", None) is not None:
            assert own.keys.shape == theirs.keys.shape and error(own.keys, theirs.keys) < 1e-3
    return actual


@pytest.fixture
def oracle(monkeypatch):
    """Makes prompt lookup guess from a known result: in turn, so many guesses with so many right."""

    def install(sequence, script):
        turns = itertools.cycle(script)

        def guess(generator, tokens):
            count, right = next(turns)
            guesses = sequence[:, tokens.shape[1] :][:, :count].cpu().clone()
            guesses[:, right:] = (guesses[:, right:] + 1) % 96
            return torch.cat([tokens, guesses], -1), None

        monkeypatch.setattr(guessers.PromptLookupCandidateGenerator, "get_candidates", guess)
        return {"prompt_lookup_num_tokens": max(count for count, _ in script) or 1}

    return install


@pytest.mark.version_dependent
def test_guesses_of_any_length_share_a_few_steps_and_compile_nothing(models, oracle):
    stock, ours, _ = models
    inputs = request(stock, 90)
    known = stock.generate(**inputs).sequences
    assert_is_plain(stock, ours, oracle(known, [(3, 2), (0, 0)]), **inputs)
    assert speculation.tokens_a_step[ours] == pytest.approx(2, abs=0.05)
    counters.clear()
    resting = [(2, 0)] * 5 + [(2, 2)] * 3
    for script in ([(n, n // 2) for n in range(16)], [(40, 40), (1, 1), (9, 0)], resting, [(0, 0)]):
        assert_is_plain(stock, ours, oracle(known, script), **inputs)
    assert not counters["stats"]
    (workspace,) = vars(ours)[workspaces._IDLE]
    assert {name[0] for name in workspace.arena.tensors if type(name[0]) is int} <= {1, 3, 4, 8, 16, 32}


@pytest.mark.version_dependent
@pytest.mark.parametrize("options", [{}, SAMPLED | {"repetition_penalty": 1.3}], ids=["greedy", "sampled"])
def test_a_draft_model_changes_no_token(models, options):
    stock, ours, draft = models
    for _ in range(2):
        assert_is_plain(stock, ours, {"assistant_model": draft}, **request(stock, 40), **options)
        assert 1.5 < speculation.tokens_a_step[ours] < 6


def test_a_draft_with_a_window_sees_all_of_it_after_wrong_guesses(models, monkeypatch):
    stock, ours, draft = models
    errors, logits_after = [], guessers.Continuation.logits_after

    def compared(calls, sequence):
        logits = logits_after(calls, sequence)
        if calls.decoder.model is not ours:
            errors.append(error(logits[:, -1], draft(sequence).logits[:, -1]))
        return logits

    monkeypatch.setattr(guessers.Continuation, "logits_after", compared)
    ours.generate(**request(stock, 40), assistant_model=draft)
    assert len(errors) > 40 and max(errors) < 1e-3


def test_a_perfect_draft_is_always_right_even_when_sampling(models):
    stock, ours, _ = models
    draft = copy.deepcopy(stock)
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    assert_is_plain(stock, ours, {"assistant_model": draft}, **request(stock, 33), **SAMPLED)
    assert speculation.tokens_a_step[ours] == 4
    draft.generation_config.assistant_confidence_threshold = 2  # It is never so sure, and stops at one guess.
    assert_is_plain(stock, ours, {"assistant_model": draft}, **request(stock, 33))
    assert speculation.tokens_a_step[ours] == 2
    draft.generation_config.update(
        assistant_confidence_threshold=0, num_assistant_tokens_schedule="heuristic"
    )
    assert_is_plain(stock, ours, {"assistant_model": draft}, **request(stock, 1 + 4 + 6 + 8))
    assert speculation.tokens_a_step[ours] == 6 and draft.generation_config.num_assistant_tokens == 7


def test_callbacks_see_what_they_would_without_guesses(models):
    stock, ours, draft = models

    class Streamer:
        def put(self, tokens):
            seen[-1].append(("put", tokens.tolist()))

        def end(self):
            seen[-1].append("end")

    def counting(ids, scores):
        seen[-1].append(("process", ids.tolist()))
        return scores.index_fill(1, ids.new_tensor([len(seen[-1])]), -torch.inf)

    def stop(ids, scores):
        seen[-1].append(("stop", ids.tolist(), len(scores)))
        return torch.tensor([ids.shape[1] == length], device=ids.device)

    inputs = request(stock) | {"logits_processor": [counting], "stopping_criteria": [stop]}
    for length in (10, 20, 21, 22):
        seen = []
        for model, guessing in ((stock, {}), (ours, {"assistant_model": draft})):
            seen.append([])
            assert model.generate(**inputs, **guessing, streamer=Streamer()).sequences.shape[1] == length
        assert seen[0] == seen[1]
    assert speculation.tokens_a_step[ours] > 1.3


def test_an_end_token_among_right_guesses_ends_the_request(models, oracle):
    stock, ours, _ = models
    inputs = request(stock)
    known = stock.generate(**inputs).sequences
    for script, end in itertools.product(([(6, 6)], [(0, 0)]), known[0, 9:22:3].tolist()):
        assert_is_plain(stock, ours, oracle(known, script), **inputs | {"eos_token_id": end})


def test_a_callers_cache_goes_on_from_request_to_request(models):
    stock, ours, draft = models
    inputs, caches = request(stock, 11), [DynamicCache(config=stock.config) for _ in range(2)]
    for guessing in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 3}, {}):
        actual = ours.generate(**inputs, **guessing, **{private.CACHE: caches[0]}).sequences
        assert torch.equal(actual, stock.generate(**inputs, **{private.CACHE: caches[1]}).sequences)
        tokens = torch.cat([actual, actual[:, 3:8]], -1)
        inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def test_an_error_in_a_processor_leaves_the_cache_as_plain_decoding_does(models):
    stock, ours, draft = models
    inputs = request(stock) | {"logits_processor": [lambda ids, scores: scores * (1 // (ids.shape[1] < 13))]}
    cache = DynamicCache(config=stock.config)
    with pytest.raises(ZeroDivisionError):
        ours.generate(**inputs, assistant_model=draft, **{private.CACHE: cache})
    assert cache.get_seq_length() == 13


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fx_quant. generate.. runs without")
@pytest.mark.parametrize(
    "adapter",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LoraConfig(
            task_type="CAUSAL_LM", alora_invocation_tokens=[7], init_lora_weights=False, lora_alpha=64
        ),
    ],
    ids=["prompt tuning", "an activated LoRA"],
)
def test_an_adapter_that_cannot_take_guesses_gets_none(adapter):
    stock, ours = twins(peft.get_peft_model(build(num_hidden_layers=1), adapter).eval())
    tokens = torch.tensor([[*range(8, 96), 7, 9]])
    inputs = {
        "input_ids": tokens[:, -30:],
        "attention_mask": torch.ones_like(tokens[:, -30:]),
        "max_new_tokens": 12,
    }
    with pytest.warns(fx_quant.FallbackWarning, match="makes no guesses"):
        actual = ours.generate(**inputs, assistant_model=noisy(build(num_hidden_layers=1)))
    assert torch.equal(actual, stock.generate(**inputs))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fx_quant. generate.. runs without")
def test_a_drafts_later_changes_count():
    stock, calls = build(num_hidden_layers=1), []
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=512)
    ours, draft, inputs = (
        twins(stock)[1],
        peft.get_peft_model(noisy(stock, 3, noise=0), lora).eval(),
        request(stock, 17),
    )
    draft.lock = threading.Lock()  # It cannot be copied.
    assert_is_plain(stock, ours, {"assistant_model": draft}, **inputs)
    assert speculation.tokens_a_step[ours] < 3
    with draft.disable_adapter():
        assert_is_plain(stock, ours, {"assistant_model": draft}, **inputs)
    assert speculation.tokens_a_step[ours] == 4
    draft.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert_is_plain(stock, ours, {"assistant_model": draft}, **inputs)
    assert len(calls) > 12


def chi_square(ours, draft, odds):
    """Of the second and third new tokens of many requests, whose odds are known."""
    torch.manual_seed(0)
    counts, start = torch.zeros_like(odds), torch.tensor([[2, 2]])
    for _ in range(300):
        tokens = ours.generate(
            start, assistant_model=draft, max_new_tokens=4, do_sample=True, eos_token_id=None
        )
        counts[tuple(tokens[0, 3:5])] += 1
    return ((counts - 300 * odds) ** 2 / (300 * odds)).sum()


@pytest.mark.slow
def test_sampling_keeps_its_distribution(monkeypatch):
    stock = build(num_hidden_layers=1, vocab_size=3, tie_word_embeddings=False)
    stock.lm_head.weight.data *= 0.25
    draft, ours = noisy(stock, 2), twins(stock)[1]
    draft.lm_head.weight.data = 3 * draft.lm_head.weight.data.roll(1, 0)
    texts = torch.tensor([[2, 2, *each] for each in itertools.product(range(3), repeat=3)])
    odds = stock(texts).logits[:, 1:-1].softmax(-1).gather(-1, texts[:, 2:, None]).prod(1)
    odds, rarely_passed = (
        odds.detach().view(3, 3, 3).sum(0),
        26.1,
    )  # One time in 1000, at 8 degrees of freedom.
    assert chi_square(ours, draft, odds) < rarely_passed

    def favouring_guesses(loop, guessed, logits):
        logits, scores = fair(loop, guessed, logits)
        guesses = guessed[0, loop.length :, None]
        return logits, scores.scatter_add(1, guesses, torch.ones(guesses.shape))

    fair = speculation._Loop._scores
    monkeypatch.setattr(speculation._Loop, "_scores", favouring_guesses)
    assert chi_square(ours, draft, odds) > rarely_passed


def test_scores_that_rule_out_every_token_are_an_error():
    scores = torch.tensor([[0.0, 50.0], [-torch.inf, -torch.inf]])
    assert choosing.Dice(at_random=True).choose(scores, 0).tolist() == [[1], [choosing.NO_TOKEN]]


def test_a_draft_model_is_quantized_like_the_target_and_stays_as_it_was(device):
    target, draft = (build(device=device, num_hidden_layers=layers) for layers in (2, 1))
    fx_quant.compile(target, Config(recipe="int8", select="all", rules=[Rule("*.1.mlp.*", None)]))
    inputs = prompt(target, 1)
    before = draft(**inputs).logits
    target.generate(**inputs, assistant_model=draft, max_new_tokens=9, min_new_tokens=9)
    twin = drafts.compiled_like(target, draft)
    assert not reasons(fx_quant.report(twin)) and {
        str(each.recipe) for each in fx_quant.report(twin).layers
    } == {"int8"}
    assert type(draft) is transformers.LlamaForCausalLM and torch.equal(draft(**inputs).logits, before)
    assert all(a is b for a, b in zip(twin.parameters(), draft.parameters(), strict=True))
    assert drafts.compiled_like(target, twin) is twin
    assert b"fx_quant." not in pickle.dumps(draft)
    weight = weakref.ref(draft.lm_head.weight)
    del draft, twin, before
    gc.collect()
    assert weight() is None


@pytest.mark.slow
@pytest.mark.version_dependent
@pytest.mark.filterwarnings("ignore:fx_quant. generate.. runs without")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"n_positions": 32}),
        ("phi3", {"original_max_position_embeddings": 18}),
        ("t5", {}),
        ("whisper", {"max_target_positions": 32}),
    ],
)
def test_other_kinds_of_positions_and_attention(family, settings):
    stock, ours = twins(build(family, **settings))
    inputs = request(stock, 23) | ({"eos_token_id": 1, "min_new_tokens": 23} if family == "whisper" else {})
    assert_is_plain(stock, ours, {"assistant_model": noisy(stock, 7)}, **inputs)
    assert_is_plain(stock, ours, {"assistant_model": noisy(stock, 7, noise=0)}, **inputs)
    assert speculation.tokens_a_step[ours] > 1.4


@pytest.mark.slow
@pytest.mark.version_dependent
@pytest.mark.filterwarnings("ignore:fx_quant. generate.. runs without")
@pytest.mark.parametrize("name", ["Lfm2ForCausalLM", "Qwen3_5ForCausalLM", "Qwen3VLForConditionalGeneration"])
def test_recurrent_layers_roll_back_or_are_refused_as_in_stock(name, oracle):
    stock, ours = twins(families.tiny_model(name))
    inputs = request(stock, 16)
    guessing = oracle(stock.generate(**inputs).sequences, [(3, 1), (0, 0), (2, 2), (3, 0)])
    try:
        stock.generate(**inputs, **guessing)
    except ValueError:
        with pytest.raises(ValueError, match=r"stateful|cropped"):
            ours.generate(**inputs, **guessing)
    else:
        assert_is_plain(stock, ours, guessing, **inputs)
        assert speculation.tokens_a_step[ours] > 1.3


def gemma_4_with_its_assistant(folder):
    stock = families.tiny_model("Gemma4ForCausalLM")
    sizes = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 4}
    text = copy.deepcopy(stock.config)
    text.update(sizes)
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=text.hidden_size)
    head = transformers.Gemma4AssistantForCausalLM(config).eval()
    head.generation_config.num_assistant_tokens = 2
    return stock, {"assistant_model": head}


def llama_with_dflash(folder):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
        "head_dim": 8,
        "block_size": 4,
    }
    tokens = {f"{name}_token_id": 0 for name in ("bos", "eos", "pad", "mask")}
    config = transformers.MuseGlimmerAssistantConfig(**sizes, **tokens, target_layer_ids=[0, 1])
    head = transformers.MuseGlimmerAssistantModel(config).eval()
    return build(num_hidden_layers=3), {"assistant_model": head, "speculation_type": "dflash"}


def glm_with_its_own_head(folder):
    stock = families.tiny_model("Glm4MoeForCausalLM")
    stock.config.update({"num_mtp_layers": 1, "dtype": torch.float32, "name_or_path": str(folder)})
    stock._keys_to_ignore_on_load_unexpected = [r"layers\.4\."]
    stock._weight_conversions = []
    head = transformers.modeling_layers.MtpModel(stock, 1).layers[0].state_dict()
    head = {name: torch.randn_like(each) / 8 for name, each in head.items()}
    save_file(
        {f"layers.4.{name.removeprefix('mtp_block.')}": each for name, each in head.items()},
        folder / "model.safetensors",
    )
    return stock, {"use_mtp": True}


def llama_with_an_early_exit(folder):
    return build(num_hidden_layers=3), {"assistant_early_exit": 2}


@pytest.mark.slow
@pytest.mark.version_dependent
@pytest.mark.parametrize(
    "made", [gemma_4_with_its_assistant, llama_with_dflash, glm_with_its_own_head, llama_with_an_early_exit]
)
def test_draft_heads_are_given_what_stock_gives_them(made, tmp_path, monkeypatch):
    stock, guessing = made(tmp_path)
    ours, inputs, guesses = twins(stock)[1], request(stock, 14), []

    def watched(model, *args, **kwargs):
        def get_candidates(tokens, **more):
            guessed, logits = inner(tokens, **more)
            guesses[-1][tokens.shape[1]] = logits
            return guessed, logits

        generator = plain(model, *args, **kwargs)
        inner, generator.get_candidates = generator.get_candidates, get_candidates
        guesses.append({})
        return generator

    plain = transformers.GenerationMixin._get_candidate_generator
    monkeypatch.setattr(transformers.GenerationMixin, "_get_candidate_generator", watched)
    stock.generate(**inputs, **guessing)
    for options in ({}, SAMPLED):
        assert_is_plain(stock, ours, guessing, **inputs, **options)
    lengths = [length for length in guesses[0] if length in guesses[1] and guesses[0][length] is not None]
    assert lengths and all(error(guesses[1][each], guesses[0][each]) < 1e-3 for each in lengths)
