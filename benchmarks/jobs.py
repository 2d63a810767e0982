"""Whole jobs: stock models with random weights, called as users call them, on requests of many sizes."""

import copy
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

import fx_quant
from benchmarks import variants
from benchmarks.generation import LLAMA_1B, LLAMA_8B, llama
from benchmarks.workloads import QWEN3_30B_A3B

_NEW_TOKENS = 48
_LENGTHS = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "pad_token_id": 0}
_STATIC = {"cache_implementation": "static", "max_cache_len": 1024}
# Room for all requests, in steps of the default size. Left alone, stock takes the other runs' memory too.
_PAGES = {"num_blocks": 512, "max_batch_tokens": 8192}
_FASTER_BATCHING = {"graphed": {"use_cuda_graph": True}, "compiled": {"default_compile_level": 1}}

# Each item is one request. Calling it serves the request, and gives the number of tokens that count.
Requests = Iterator[Callable[[], int]]


@dataclass(frozen=True)
class Job:
    build: Callable[[], Any]
    requests: Callable[[Any, dict[str, Any]], Requests]  # From the model, and the options of `generate()`.
    first: int = 2  # The requests whose time is the wait.
    options: dict[str, Any] = field(default_factory=dict)
    # What stock's `generate()` is also given. With None, stock is the model under `torch.compile`.
    stock_options: dict[str, Any] | None = None
    compression: fx_quant.Config | None = None  # Ours is compressed so first.
    contestants: tuple[str, ...] = ("stock", "fx_quant")

    def model(self) -> Any:
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.build()

    def start(self, model: Any, variant: str) -> Requests:
        if variant == "fx_quant":
            if self.compression:
                fx_quant.compress(model, self.compression)
            fx_quant.compile(model, progress=False)
        elif variant == "unquantized":
            fx_quant.compile(model, fx_quant.Config(recipe=None), progress=False)
        elif variant in _FASTER_BATCHING:
            return self.requests(model, _PAGES | _FASTER_BATCHING[variant])
        elif self.stock_options is None:
            if variant == "torchao":
                variants.convert_for_training(model.model)
            model.compile()
        return self.requests(model, self.options | ((self.stock_options or {}) if variant == "stock" else {}))


def _model(config: Any, kind: Any = transformers.AutoModelForCausalLM) -> Callable[[], Any]:
    return lambda: kind.from_config(copy.deepcopy(config), dtype=torch.bfloat16).eval()


def _sizes(low: int, high: int) -> Iterator[int]:
    draw = random.Random(0)
    return (draw.randint(low, high) for _ in itertools.count())


def _tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1, 1000, shape, device="cuda")


def _padded(lengths: list[int]) -> dict[str, torch.Tensor]:
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().cuda()
    return {"input_ids": _tokens(*mask.shape) * mask, "attention_mask": mask}


def _counted(count: int, function: Callable[..., Any], **arguments: Any) -> Callable[[], int]:
    def serve() -> int:
        function(**arguments)
        return count

    return serve


def _chats(model: Any, options: dict[str, Any], shortest: int = 100) -> Requests:
    for length in _sizes(shortest, 600):
        yield _counted(_NEW_TOKENS, model.generate, **_padded([length]), **_LENGTHS, **options)


def _chats_with_an_image(model: Any, options: dict[str, Any]) -> Requests:
    config, vision, sides = model.config, model.config.vision_config, _sizes(14, 24)
    for height, width in zip(sides, sides, strict=False):  # In tokens, of two by two patches.
        text = [
            config.vision_start_token_id,
            *[config.image_token_id] * (height * width),
            config.vision_end_token_id,
        ]
        tokens = torch.cat([torch.tensor([text], device="cuda"), _tokens(1, 20)], 1)
        patch = 3 * vision.temporal_patch_size * vision.patch_size**2
        image = {
            "pixel_values": torch.randn(4 * height * width, patch, device="cuda", dtype=torch.bfloat16),
            "image_grid_thw": torch.tensor([[1, 2 * height, 2 * width]], device="cuda"),
            "mm_token_type_ids": (tokens == config.image_token_id).long(),
        }
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **image}
        yield _counted(_NEW_TOKENS, model.generate, **inputs, **_LENGTHS, **options)


def _batches_of_prompts(
    count: int, low: int, high: int, new: int
) -> Callable[[Any, dict[str, Any]], Requests]:
    def requests(model: Any, options: dict[str, Any]) -> Requests:
        def serve(prompts: list[list[int]]) -> int:
            config = transformers.GenerationConfig(max_new_tokens=new, eos_token_id=-1)
            results = model.generate_batch(prompts, config, transformers.ContinuousBatchingConfig(**options))
            assert [len(each.generated_tokens) for each in results.values()] == [new] * count
            return count * new

        lengths = _sizes(low, high)
        while True:
            prompts = [torch.randint(1, 1000, (each,)).tolist() for each in itertools.islice(lengths, count)]
            yield functools.partial(serve, prompts)

    return requests


def _padded_rows(low: int, high: int) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
    lengths = _sizes(low, high)
    while rows := list(itertools.islice(lengths, 4)):
        inputs = _padded(rows)
        yield (
            sum(rows),
            inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)},
        )


def _packed_rows(low: int, high: int) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
    """Each row is full of documents, the last of which is cut short."""
    lengths = _sizes(low, high)
    while True:
        rows = (itertools.chain.from_iterable(map(range, lengths)) for _ in range(4))
        positions = torch.tensor([list(itertools.islice(row, 2048)) for row in rows], device="cuda")
        tokens = _tokens(*positions.shape)
        labels = tokens.masked_fill(positions == 0, -100)
        yield tokens.numel(), {"input_ids": tokens, "position_ids": positions, "labels": labels}


def _steps(batches: Callable[..., Any], *lengths: int) -> Callable[[Any, dict[str, Any]], Requests]:
    def requests(model: Any, options: dict[str, Any]) -> Requests:
        trained = [each for each in model.train().parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

        def step(**inputs: torch.Tensor) -> None:
            with torch.autocast("cuda", torch.bfloat16, enabled=hasattr(model, "peft_config")):
                loss = model(**inputs, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return (_counted(count, step, **inputs) for count, inputs in batches(*lengths))

    return requests


def _documents(model: Any, options: dict[str, Any]) -> Requests:
    lengths = sorted(itertools.islice(_sizes(16, 400), 300), reverse=True)
    for rows in itertools.cycle([lengths[start : start + 32] for start in range(0, 300, 32)]):
        yield _counted(sum(rows), torch.no_grad()(model), **_padded(rows))


def _queries(model: Any, options: dict[str, Any]) -> Requests:
    return (_counted(length, torch.no_grad()(model), **_padded([length])) for length in _sizes(16, 40))


def _denoising_steps(model: Any, options: dict[str, Any]) -> Requests:
    shapes = {"hidden_states": (1, 4096, 64), "encoder_hidden_states": (1, 512, 4096), "timestep": (1,)}
    shapes |= {"pooled_projections": (1, 768), "img_ids": (4096, 3), "txt_ids": (512, 3)}
    inputs = {name: torch.rand(shape, device="cuda", dtype=torch.bfloat16) for name, shape in shapes.items()}
    return itertools.repeat(_counted(4096, torch.no_grad()(model), **inputs))


def _flux() -> Any:
    import diffusers

    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel().bfloat16()
    for parameter in model.to_empty(device="cuda").parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return model.eval()


def _with_a_lora() -> Any:
    import peft

    model = _model(llama(4096, 14336, 8))()
    model.gradient_checkpointing_enable()
    return peft.get_peft_model(
        model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def _chat(config: Any, **options: Any) -> Job:
    return Job(_model(config), _chats, options=options, stock_options={} if options else _STATIC)


_SIZES_2B = {"hidden_size": 2048, "intermediate_size": 6144}
_VISION = transformers.Qwen3VLConfig(
    text_config=_SIZES_2B | {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8},
    vision_config={"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
    | {"deepstack_visual_indexes": [5, 11, 17]},
)
_HYBRID = transformers.Qwen3_5TextConfig(
    **_SIZES_2B, num_hidden_layers=24, num_attention_heads=8, num_key_value_heads=2, linear_num_value_heads=16
)
_EXPERTS = transformers.Qwen3MoeConfig(**QWEN3_30B_A3B, num_hidden_layers=2, vocab_size=1024)
_BERT_LARGE = transformers.BertConfig(
    hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
)
_FULL_ROWS, _RAGGED_ROWS = _steps(_padded_rows, 2048, 2048), _steps(_padded_rows, 600, 1500)
_AS_GPT_OSS = fx_quant.Config(recipe=None, rules=[fx_quant.Rule("*.experts", "mxfp4_weight_only")])
_TUNERS = "stock", "fx_quant", "unquantized"
JOBS = {
    "chat": _chat(LLAMA_1B),
    "chat-8b": _chat(LLAMA_8B),
    "chat-4-layers": _chat(llama(1024, 2048, 4)),
    "chat-80-layers": _chat(llama(1024, 2048, 80)),
    "vision-chat": Job(
        _model(_VISION, transformers.AutoModelForImageTextToText), _chats_with_an_image, 2, {}, _STATIC
    ),
    "hybrid-chat": _chat(_HYBRID),
    "gpt-oss-chat": _chat(transformers.GptOssConfig(num_hidden_layers=4, num_local_experts=32)),
    "gpt-oss-20b": replace(
        _chat(transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)),
        compression=_AS_GPT_OSS,
        # Stock compiles again for a prompt within the window.
        requests=functools.partial(_chats, shortest=129),
    ),
    "beams": _chat(LLAMA_1B, num_beams=4),
    "lookup": _chat(LLAMA_1B, prompt_lookup_num_tokens=8),
    "many-requests": Job(
        _model(LLAMA_1B),
        _batches_of_prompts(128, 32, 512, _NEW_TOKENS),
        stock_options=_PAGES,
        contestants=("stock", *_FASTER_BATCHING, "fx_quant"),
    ),
    "many-requests-8b": Job(
        _model(LLAMA_8B), _batches_of_prompts(512, 128, 128, 128), contestants=("fx_quant",)
    ),
    "full-tuning": Job(_model(LLAMA_1B), _FULL_ROWS, 1, contestants=(*_TUNERS, "torchao")),
    "packed-tuning": Job(_model(LLAMA_1B), _steps(_packed_rows, 100, 1500), 1, contestants=_TUNERS),
    "lora": Job(_with_a_lora, _RAGGED_ROWS, 4, contestants=_TUNERS),
    "qlora-nf4": Job(
        _with_a_lora, _RAGGED_ROWS, 4, compression=fx_quant.Config(recipe="nf4"), contestants=("fx_quant",)
    ),
    "qlora-int4": Job(
        _with_a_lora, _RAGGED_ROWS, 4, compression=fx_quant.Config(recipe="int4"), contestants=("fx_quant",)
    ),
    "moe-tuning": Job(_model(_EXPERTS), _FULL_ROWS, 1, contestants=_TUNERS),
    "documents": Job(_model(_BERT_LARGE, transformers.AutoModel), _documents, 10),
    "queries": Job(_model(transformers.BertConfig(), transformers.AutoModel), _queries),
    "flux": Job(_flux, _denoising_steps, 1),
}
