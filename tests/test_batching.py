"""`generate_batch` and the continuous-batching manager, against each request alone in stock `generate()`."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import ContinuousBatchingConfig, GenerationConfig

import fx_quant
from fx_quant import Config
from fx_quant.integrations.transformers.batching import private
from fx_quant.integrations.transformers.batching.steps import Steps
from tests import families
from tests.support import ALL, spy_on_captures

pytestmark = [
    pytest.mark.usefixtures("graphs_on_a_cpu"),
    pytest.mark.filterwarnings("ignore:fx_quant. nothing was rewritten"),
    pytest.mark.version_dependent,
]

EXACT = Config(recipe=None)


def twins(family="Llama", config=EXACT, device="cpu", **options):
    stock = families.tiny_model(family if "LM" in family else f"{family}ForCausalLM")
    routers = [each for each in stock.modules() if "top_k" in vars(each)]
    if device == "cuda" or config.kv_cache != "exact":  # Rounding would send some tokens to other experts.
        for each in routers:
            each.top_k = 4
    # torch's product for experts in fp16 waits for the GPU.
    stock = stock.to(device, torch.float32 if device == "cpu" else torch.bfloat16 if routers else torch.half)
    stock.generation_config.eos_token_id = None
    ours = copy.deepcopy(stock)
    fx_quant.compile(ours, config, progress=False, **options)
    return stock, ours


def prompts(count=9, longest=40, seed=0):
    """Of mixed lengths. Every other one starts with a part of the same text."""
    draw = random.Random(seed)
    shared = [draw.randrange(3, 100) for _ in range(longest)]
    own = ([draw.randrange(3, 100) for _ in range(draw.randint(1, longest // 2))] for _ in range(count))
    return [shared[: i % 2 * draw.randint(8, longest // 2)] + each for i, each in enumerate(own)]


def settings(page=4, **options):
    name = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
    return ContinuousBatchingConfig(**{name: page, "max_batch_tokens": 24, "return_logprobs": True} | options)


def request(new=10, **options):
    return GenerationConfig(**{"max_new_tokens": new, "do_sample": False, "eos_token_id": -1} | options)


def batch(model, inputs, new=10, generation=None, **options):
    return list(model.generate_batch(inputs, request(new, **generation or {}), settings(**options)).values())


def assert_is_stock(stock, results, new=10, tolerance=None, *, is_greedy=True):
    """Along each reply's own tokens, so that a near tie does no harm."""
    tolerance = tolerance or max(2e-4, 30 * torch.finfo(stock.dtype).eps)
    for result in results:
        assert result.error is None and len(result.generated_tokens) == (new or len(result.generated_tokens))
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=stock.device)
        with torch.no_grad():
            expected = stock(tokens).logits[0, len(result.prompt_ids) - 1 : -1].float().log_softmax(-1)
        chosen = expected.gather(1, tokens[0, len(result.prompt_ids) :, None])[:, 0].cpu()
        torch.testing.assert_close(torch.tensor(result.logprobs), chosen, atol=tolerance, rtol=0)
        assert not is_greedy or (expected.amax(-1).cpu() - chosen).max() <= 2 * tolerance


def test_each_request_gives_its_own_logits_with_shared_prefixes_and_too_few_pages(device, monkeypatch):
    stock, ours = twins(device=device)
    seen, run, inputs = {}, Steps.run, prompts(14)

    def spy(self, requests):
        logits, given = run(self, requests)
        for each, row in zip((each for each in requests if each.wants_token), logits, strict=False):
            seen[each.name, each.position + len(each.tokens)] = row.clone()
        starts.extend((each.name, each.position) for each in requests)
        return logits, given

    starts, captures = [], spy_on_captures(monkeypatch)
    monkeypatch.setattr(Steps, "run", spy)
    results = batch(ours, inputs, num_blocks=24, safety_margin=0.0)
    assert_is_stock(stock, results)
    for prompt, result in zip(inputs, results, strict=True) if device == "cpu" else ():
        options = {"output_logits": True, "return_dict_in_generate": True}
        alone = stock.generate(torch.tensor([prompt]), generation_config=request(**options))
        assert alone.sequences[0].tolist() == result.prompt_ids + result.generated_tokens
        found = [seen[result.request_id, len(prompt) + i] for i in range(10)]
        torch.testing.assert_close(torch.stack(found), torch.cat(alone.logits), atol=1e-4, rtol=0)
    positions = [[position for name, position in starts if name == each.request_id] for each in results]
    assert any(each[0] for each in positions), "No prefix was shared."
    assert any(each != sorted(each) for each in positions), "No request had to start again."
    assert captures or device == "cuda"


@pytest.mark.parametrize(
    "family",
    [
        "GptOss",
        "GPT2LMHeadModel",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("Gemma2", "Mistral", "Qwen3Moe", "DeepseekV3", "Gemma3", "OPT", "Phi3")
        ),
    ],
)
def test_windows_sinks_caps_and_experts(family, device):
    stock, ours = twins(family, device=device)
    assert_is_stock(stock, batch(ours, prompts(4), page=8))


def test_a_long_request_keeps_only_a_ring_of_a_sliding_layers_pages():
    stock, ours = twins("Gemma2")
    manager = ours.init_continuous_batching(request(), settings(num_blocks=120, max_batch_tokens=16))
    manager.warmup()
    assert [each.ring for each in manager.batch_processor.steps._pages.groups] == [7, 0]
    assert_is_stock(stock, batch(ours, prompts(3, 150), 30, max_batch_tokens=16), 30)


@pytest.mark.parametrize(
    "options",
    [
        {"use_async_batching": False, "use_cuda_graph": False},
        {"scheduler_type": "prefill_first", "num_blocks": 20},
    ],
    ids=str,
)
def test_the_schedulers_settings(options, monkeypatch):
    (stock, ours), captures = twins(), spy_on_captures(monkeypatch)
    assert_is_stock(stock, batch(ours, prompts(), **options))
    assert bool(captures) == options.get("use_cuda_graph", True)


def test_sampling_end_tokens_and_several_sequences():
    stock, ours = twins()
    options = {"do_sample": True, "top_k": None, "num_return_sequences": 3, "eos_token_id": list(range(10))}
    with ours.continuous_batching_context_manager(
        request(**options), continuous_batching_config=settings(num_blocks=200)
    ) as manager:
        manager.add_requests([*prompts(3), [5]])
        results = [manager.get_result(timeout=60) for _ in range(12)]
    assert_is_stock(stock, results, None, is_greedy=False)
    assert len({tuple(each.generated_tokens) for each in results}) > 8
    ends = [[token < 10 for token in each.generated_tokens] for each in results]
    assert any(each[-1] for each in ends) and all(
        not any(each[:-1]) and (each[-1] or len(each) == 10) for each in ends
    )
    narrow = batch(ours, prompts(3), generation={"do_sample": True, "top_k": 1})
    assert [each.generated_tokens for each in narrow] == [
        each.generated_tokens for each in batch(ours, prompts(3))
    ]


@pytest.mark.parametrize("kv_cache", ["exact", "8bit"])
def test_a_bad_request_fails_alone_and_leaves_nothing_in_its_pages(kv_cache, device):
    stock, ours = twins(config=Config(recipe=None, kv_cache=kv_cache), device=device)
    ours.get_input_embeddings().weight.data[2] = torch.nan
    bad = {
        "not finite": [7, 2, *range(10, 40)],
        "tokens": [5] * 200,
        "from 0 to 127": [4, 128],
        "needs a prompt": [],
    }
    results = batch(
        ours,
        [*bad.values(), *[[99, 2] * 15] * 4, *prompts()],
        num_blocks=30,
        generation={"do_sample": True, "top_k": None},
    )
    assert all(cause in each.error for cause, each in zip(bad, results, strict=False))
    assert_is_stock(stock, results[8:], tolerance=0.08 if kv_cache == "8bit" else None, is_greedy=False)
    assert ("KV cache" in str(fx_quant.report(ours))) == (kv_cache == "8bit")


def test_a_malformed_or_duplicate_request_fails_alone():
    stock, ours = twins()
    options = settings(num_blocks=60, per_request_processors=True)
    manager = ours.init_continuous_batching(request(do_sample=True, top_k=1, temperature=0.5), options)
    manager.add_request([3, 4, 5], "good", top_k=2**40, temperature=1.0)
    bad = {
        "good": {},
        "float": {"input_ids": [3.5]},
        "text": {"max_new_tokens": "3"},
        "cold": {"temperature": 0.0},
    }
    for name, given in bad.items():
        manager.add_request(**{"input_ids": [6, 7], "request_id": name} | given)
    manager.start()
    *failed, good = (manager.get_result(timeout=60) for _ in range(5))
    manager.stop()
    causes = "has not finished", "prompt of tokens", "whole number", "positive temperature"
    assert all(cause in each.error for cause, each in zip(causes, failed, strict=True))
    assert_is_stock(stock, [good], is_greedy=False)


def test_a_request_cannot_pass_a_window_that_the_model_ignores():
    stock, ours = twins()
    ours.config.sliding_window = 16
    short, long = batch(ours, [[3, 4], [5] * 12])
    assert_is_stock(stock, [short])
    assert "allow 16 tokens" in long.error


def test_a_job_after_a_persistent_one_has_its_own_settings():
    stock, ours = twins()
    ours.generate_batch([[3]], request(2, do_sample=True), settings(), persistent_manager=True)
    assert_is_stock(stock, batch(copy.deepcopy(ours), prompts(2)) + batch(ours, prompts(2)))


def test_a_nan_does_not_reach_back_into_a_prefix_that_others_share(device):
    stock, ours = twins(device=device)
    ours.get_input_embeddings().weight.data[2], prefix = torch.nan, list(range(10, 26))
    with ours.continuous_batching_context_manager(
        request(), continuous_batching_config=settings(num_blocks=50)
    ) as manager:
        manager.add_request([*prefix, 2, *prefix, *prefix])
        assert "not finite" in manager.get_result(timeout=200).error
        manager.add_request([*prefix, 3])
        assert_is_stock(stock, [manager.get_result(timeout=60)])


def test_a_request_that_outgrows_the_cache_or_is_cancelled_ends_alone():
    stock, ours = twins()
    with ours.continuous_batching_context_manager(
        request(), continuous_batching_config=settings(num_blocks=16)
    ) as manager:
        manager.add_request([3, 4, 5], "cancelled", max_new_tokens=10_000, streaming=True)
        manager.get_result(timeout=60)
        manager.cancel_request("cancelled")
        manager.add_request([6, 7], "endless", max_new_tokens=10_000)
        names, results = manager.add_requests(prompts(3, 16)), {}
        while len(results.keys() - {"cancelled"}) < 4:
            result = manager.get_result(timeout=60)
            results[result.request_id] = result
    assert "allow 60 tokens" in results["endless"].error and len(results["endless"].generated_tokens) > 50
    assert_is_stock(stock, [results[name] for name in names])


def test_a_request_sees_the_weights_that_the_model_had_when_it_was_added(device):
    stock, ours = twins(config=ALL, device=device)
    with ours.continuous_batching_context_manager(
        request(), continuous_batching_config=settings(num_blocks=50)
    ) as manager:
        for prompt in prompts(3, seed=1)[::2] * 2:
            manager.add_request([*range(10, 30), *prompt])  # The prefix must be computed anew too.
            assert_is_stock(stock, [manager.get_result(timeout=200)], tolerance=0.6)
            for model in (stock, ours):
                torch._foreach_neg_([model.model.layers[0].mlp.down_proj.weight.data])
    assert fx_quant.report(ours).coverage == 1


@pytest.fixture
def starts(monkeypatch):
    """Where each request's first step starts, which is after the tokens that it shares."""
    found, run = {}, Steps.run

    def noting(steps, requests):
        for each in requests:
            found.setdefault(each.name, each.position)
        return run(steps, requests)

    monkeypatch.setattr(Steps, "run", noting)
    return found


def swap_two_tokens(model):
    table = model.get_input_embeddings().weight.data
    table[[10, 11]] = table[[11, 10]]


def take_the_second_table(model):
    table = model.get_input_embeddings().weight
    table.data = table.data.as_strided(table.shape, table.stride(), table.numel())


UNREPORTED_WRITES = {
    "a weight": lambda model: model.model.layers[0].self_attn.v_proj.weight.data.neg_(),
    "two rows": swap_two_tokens,
    "another view": take_the_second_table,
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
}


@pytest.mark.parametrize("write", UNREPORTED_WRITES)
def test_a_prefix_is_shared_until_an_unquantized_tensor_changes(write, device, starts):
    stock, ours = twins(device=device)
    for table in (model.get_input_embeddings().weight for model in (stock, ours)):
        table.data = torch.stack([table.data, table.data.flip(0)])[0]
    with ours.continuous_batching_context_manager(
        request(3), continuous_batching_config=settings(num_blocks=50)
    ) as manager:

        def shared_tokens():
            name = manager.add_request([*range(10, 19)])
            assert_is_stock(stock, [manager.get_result(timeout=200)], new=3)
            return starts[name]

        assert [shared_tokens(), shared_tokens()] == [0, 8]
        for model in (stock, ours):
            UNREPORTED_WRITES[write](model)
        assert [shared_tokens(), shared_tokens()] == [0, 8]


def test_loading_only_compressed_weights_ends_the_sharing(device, starts):
    model = fx_quant.compress(twins(device=device)[0], ALL)
    fx_quant.compile(model, ALL, progress=False)
    scales = {name: 2 * each for name, each in model.state_dict().items() if name.endswith("storage.scale")}
    with model.continuous_batching_context_manager(
        request(3), continuous_batching_config=settings(num_blocks=50)
    ) as manager:
        for update in ({}, {}, scales, {}):
            model.load_state_dict(update, strict=False)
            manager.add_request([*range(10, 19)])
            assert manager.get_result(timeout=200).error is None
    assert list(starts.values()) == [0, 8, 0, 8] and fx_quant.report(model).coverage == 1


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_no_request_takes_the_pages_of_one_that_ran_before_an_update(is_cancelled, starts, monkeypatch):
    (stock, ours), prompt, run = twins(), [*range(10, 70)], Steps.run

    def updating(steps, requests):
        """After the first step, whose pages are not yet listed for sharing."""
        result = run(steps, requests)
        if requests[0].position == 0 and list(starts) == ["old"]:
            if is_cancelled:
                manager.cancel_request("old")
            for model in (stock, ours):
                weight = model.model.layers[0].self_attn.v_proj.weight
                (weight.data if is_cancelled else weight).neg_()
            manager.add_request(prompt[:-3], "new")
        return result

    monkeypatch.setattr(Steps, "run", updating)
    with ours.continuous_batching_context_manager(
        request(3), continuous_batching_config=settings(num_blocks=50, use_async_batching=not is_cancelled)
    ) as manager:
        manager.add_request(prompt, "old")
        results = [manager.get_result(timeout=200) for _ in range(2 - is_cancelled)]
    assert starts["new"] == 0
    assert_is_stock(stock, [each for each in results if each.request_id == "new"], new=3)


def test_a_model_may_hold_tensors_with_no_plain_memory():
    stock, ours = twins()
    odd = torch.empty(3, device="meta"), torch.nn.UninitializedBuffer(), torch.eye(3).to_sparse_csr()
    for index, buffer in enumerate(odd):
        ours.model.register_buffer(f"unused{index}", buffer)
    ours.unused = torch.nn.UninitializedParameter()
    assert_is_stock(stock, batch(ours, prompts(2)))


def test_later_jobs_compile_nothing_and_free_their_cache(device, monkeypatch):
    _, ours = twins(config=ALL, device=device)
    caches, make = [], private.paged_cache
    monkeypatch.setattr(
        private, "paged_cache", lambda *given: caches.append(weakref.ref(made := make(*given))) or made
    )
    before = counters["stats"]["unique_graphs"]
    batch(ours, prompts(2), 2)
    graphs = counters["stats"]["unique_graphs"]
    assert graphs - before == 3  # A block, the last norm and the head.
    gc.disable()
    try:
        for count, longest in ((1, 16), (30, 60)):
            assert not any(
                each.error for each in batch(ours, prompts(count, longest), 3, max_batch_tokens=300)
            )
        assert counters["stats"]["unique_graphs"] == graphs and not any(each() for each in caches)
    finally:
        gc.enable()
    assert ours.config._attn_implementation == "sdpa" and fx_quant.report(ours).coverage == 1


def test_a_model_that_has_served_a_job_is_freed(device):
    _, ours = twins(config=ALL, device=device)
    assert not any(each.error for each in batch(ours, prompts(4), 12))
    assert fx_quant.report(ours).coverage == 1
    weights = [weakref.ref(each) for each in ours.parameters()]
    del ours
    gc.collect()
    assert not any(each() is not None for each in weights)


def test_a_model_whose_tokens_meet_elsewhere_is_not_served():
    _, ours = twins(config=Config(recipe=None, strict=True))
    ours.model.layers[1].register_forward_hook(lambda module, args, output: output + output.roll(1, 1))
    with pytest.raises(fx_quant.FallbackError, match="also meet outside"):
        batch(ours, prompts(2))
