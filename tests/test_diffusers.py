"""Compressed diffusers models."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

import fx_quant
from fx_quant import FallbackWarning, compress
from fx_quant.runtime.backend import Backend
from tests.checkpoints.support import assert_identical
from tests.support import (
    SAME_BUT_FOR_ROUNDING,
    EagerBackend,
    error,
    fake_quantized,
    letters,
    rewrite,
    rewritten,
)
from tests.test_offloading import assert_all_ran_quantized, stored
from tests.test_warm_calls import Counting

diffusers = pytest.importorskip("diffusers")
_VAE_BLOCKS = {"down": "DownEncoderBlock2D", "up": "UpDecoderBlock2D"}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def tiny_flux(double_blocks=1):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    inputs = {"in_channels": 16, "joint_attention_dim": 48, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(
        num_layers=double_blocks, num_single_layers=1, **sizes, **inputs
    ).eval()


def save_lora(folder):
    model = tiny_flux()
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_v", "proj_mlp"], init_lora_weights=False))
    diffusers.FluxPipeline.save_lora_weights(folder, peft.get_peft_model_state_dict(model))


def save_tiny_pipeline(folder, loras=()):
    tokenizer = letters()
    tokenizer.pad_token, tokenizer.model_max_length = " ", 32
    sizes = {"vocab_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(hidden_size=32, intermediate_size=32, eos_token_id=2, **sizes)
    t5 = transformers.T5Config(vocab_size=96, d_model=48, d_ff=32, d_kv=8, num_layers=1, num_heads=2)
    stages = {f"{way}_block_types": (kind,) * 6 for way, kind in _VAE_BLOCKS.items()}
    vae = diffusers.AutoencoderKL(block_out_channels=(2,) * 6, norm_num_groups=1, shift_factor=0.0, **stages)
    encoders = transformers.CLIPTextModel(clip), tokenizer, transformers.T5EncoderModel(t5), tokenizer
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler, vae, *encoders, tiny_flux()).save_pretrained(folder)
    for lora in loras:
        save_lora(lora)


def denoise(model, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    shapes = (1, 8, 16), (1, 4, 48), (1, 32), (1,), (8, 3), (4, 3)
    return model(*(torch.randn(shape, generator=generator).to(device) for shape in shapes)).sample


class Pipeline(diffusers.DiffusionPipeline):
    model_cpu_offload_seq = "transformer"

    def __init__(self, transformer):
        self.register_modules(transformer=transformer)


def offload(pipeline, way, device, **options):
    if (way, device) == ("sequential", "cpu"):  # diffusers would pass "cpu:0", which accelerate cannot take.
        accelerate.cpu_offload(pipeline.transformer, device)
    elif way in ("model", "sequential"):
        getattr(pipeline, f"enable_{way}_cpu_offload")(device=device)
    else:
        options |= {"num_blocks_per_group": 1} if way == "block_level" else {}
        pipeline.transformer.enable_group_offload(torch.device(device), offload_type=way, **options)


WAYS = ["model", "sequential", "block_level", "leaf_level"]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_offloading(way):
    # Where each layer has a hook, each has a graph too, and a second block would only add time.
    model, backend = compress(tiny_flux(0 if way in ("sequential", "leaf_level") else 1)), Counting(None)
    eager, pipeline = denoise(model), Pipeline(model)
    offload(pipeline, way, "cpu")
    assert torch.equal(denoise(model), eager)
    compiled, runs = torch.compile(model, backend=backend), []
    for _ in range(4):
        assert 1e-3 < error(denoise(compiled), eager) < 0.06
        pipeline.maybe_free_model_hooks()
        runs.append(backend.runs)
    assert runs[1] == runs[-1]
    assert_all_ran_quantized(model, backend)
    assert all(tensor.is_meta == (way == "sequential") for tensor in stored(model))
    pipeline.remove_all_hooks()
    assert torch.equal(denoise(model), eager)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("way", "options"), [*((way, {}) for way in WAYS[:3]), *((way, {"use_stream": True}) for way in WAYS[2:])]
)
def test_offloading_from_a_gpu(way, options, monkeypatch):
    if not (way == "block_level" and options):  # Inductor is slow, and would take minutes over small graphs.
        monkeypatch.setattr(Backend, "compile_graph", lambda self, gm, inputs, patches: gm.forward)
    model = compress(tiny_flux())
    eager, pipeline = denoise(copy.deepcopy(model).cuda(), "cuda"), Pipeline(model)
    offload(pipeline, way, "cuda", **options)

    def call():
        result = denoise(model, "cuda")
        pipeline.maybe_free_model_hooks()
        # With a stream, diffusers may have prefetched a group for the next call.
        left = sum(tensor.is_cuda for tensor in stored(model))
        assert left <= (len(stored(model)) // 4 if options else 0)
        return result

    assert all(error(call(), eager) < 1e-4 for _ in range(2))
    backend = fx_quant.compile(model)
    results = [call() for _ in range(3)]
    assert 1e-3 < error(results[0], eager) < 0.06 and error(results[2], results[0]) < SAME_BUT_FOR_ROUNDING
    assert_all_ran_quantized(model, backend)


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu")
def test_the_hooks_that_a_stream_adds_cost_no_layer_and_no_warning():
    model = compress(tiny_flux(double_blocks=0))
    offload(Pipeline(model), "leaf_level", "cpu")
    grouping, cpu = diffusers.hooks.group_offloading, torch.device("cpu")
    config = model.x_embedder._diffusers_hook.get_hook("group_offloading").config
    grouping._apply_lazy_group_offloading_hook(
        model, grouping.ModuleGroup([], cpu, cpu, model, model), config=config
    )
    eager, backend = denoise(model), fx_quant.compile(model)
    assert all(1e-3 < error(denoise(model), eager) < 0.06 for _ in range(2))
    assert_all_ran_quantized(model, backend)


def test_a_group_with_a_stream_offloads_the_compressed_weights_too():
    """With a stand-in for the stream, this runs diffusers' own code for the way back."""
    model = compress(tiny_flux())
    offload(Pipeline(model), "block_level", "cpu")
    block = model.transformer_blocks[0]
    group = block._diffusers_hook.get_hook("group_offloading").group
    group.stream, group.record_stream, group.keep_cpu_copies = object(), True, True
    group.cpu_param_dict = {tensor: tensor.clone() for tensor in (*block.parameters(), *block.buffers())}
    model.forward = model.forward  # As the hook that diffusers adds last does.
    group.offload_()
    assert all(each.data_ptr() == on_host.data_ptr() for each, on_host in group.cpu_param_dict.items())


class Conv1D(nn.Module):
    """Like that of transformers, which leaf-level offloading does not know."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        return x @ self.weight


def test_leaves_on_disk_whose_memory_is_uninitialized_between_calls(tmp_path):
    model, x = compress(nn.Sequential(Conv1D(), nn.Linear(32, 16, bias=False))), torch.randn(4, 32)

    def gradient():
        with torch.enable_grad():
            return torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)[0]

    expected, quantized = gradient(), rewrite(model, x, config=None)[0]
    diffusers.hooks.apply_group_offloading(
        model, "cpu", offload_type="leaf_level", offload_to_disk_path=str(tmp_path)
    )
    assert torch.equal(gradient(), expected) and torch.equal(rewrite(model, x, config=None)[0], quantized)


def test_weights_that_are_offloaded_to_a_disk_are_never_read_as_garbage(tmp_path):
    plain, small = nn.Sequential(nn.Linear(32, 16)), compress(nn.Sequential(nn.Linear(32, 16)))
    for name, model in {"plain": plain, "small": small}.items():
        diffusers.hooks.apply_group_offloading(
            model, "cpu", offload_type="leaf_level", offload_to_disk_path=str(tmp_path / name)
        )
    for attempt in (lambda: compress(plain), lambda: fx_quant.save(small, tmp_path / "saved")):
        with pytest.raises(ValueError, match="offloaded to a disk"):
            attempt()


@pytest.mark.slow
def test_projections_that_are_fused_after_compressing():
    model, backend = compress(tiny_flux()), EagerBackend(None)
    eager = denoise(model)
    model.fuse_qkv_projections()
    with pytest.warns(FallbackWarning, match="'to_(added_)?qkv' were added after the model was compressed"):
        assert error(denoise(torch.compile(model, backend=EagerBackend(None))), eager) < 0.06
    assert error(denoise(torch.compile(compress(model), backend=backend)), eager) < 0.06
    assert "transformer_blocks.0.attn.to_qkv" in rewritten(backend.report())


@pytest.mark.slow
def test_a_hot_swapped_lora_takes_effect_with_no_new_compile(tmp_path):
    model, backend = tiny_flux(), EagerBackend()
    for name in "ab":
        save_lora(tmp_path / name)
    options = {"adapter_name": "style", "weight_name": "pytorch_lora_weights.safetensors"}
    model.load_lora_adapter(tmp_path / "a", **options)
    compiled = torch.compile(model, backend=backend)
    first = denoise(compiled)
    model.load_lora_adapter(tmp_path / "b", hotswap=True, **options)
    second = denoise(compiled)
    with fake_quantized():
        assert error(second, denoise(model)) < SAME_BUT_FOR_ROUNDING < error(second, first)
    assert len(backend.graphs) == 1


def test_save_pretrained_comes_back_whole_and_fails_in_diffusers(tmp_path):
    model, kind = compress(tiny_flux()), diffusers.FluxTransformer2DModel
    Pipeline(model).save_pretrained(tmp_path, max_shard_size="20KB")
    loaded = fx_quant.from_pretrained(kind, tmp_path, subfolder="transformer")
    assert_identical(loaded, model)
    assert torch.equal(denoise(fx_quant.load(tiny_flux(), tmp_path / "transformer")), denoise(loaded))
    with pytest.raises(OSError):
        kind.from_pretrained(tmp_path, subfolder="transformer")
    with pytest.raises(TypeError, match="colour"):
        fx_quant.from_pretrained(kind, tmp_path / "transformer", colour=1)


@pytest.mark.parametrize(
    ("stored", "options"),
    [(torch.bfloat16, {}), (torch.float32, {"torch_dtype": torch.bfloat16, "variant": "small"})],
)
def test_quantizing_while_loading_equals_compressing(tmp_path, stored, options):
    kind = diffusers.FluxTransformer2DModel
    tiny_flux().to(stored).save_pretrained(tmp_path, max_shard_size="50KB", variant=options.get("variant"))
    expected = compress(kind.from_pretrained(tmp_path, **options))
    assert_identical(fx_quant.from_pretrained(kind, tmp_path, **options), expected)
    with pytest.raises(ValueError, match=f"{tmp_path}: it lacks transformer_blocks.1"):
        fx_quant.from_pretrained(kind, tmp_path, num_layers=2, **options)


def test_projections_that_are_fused_before_compressing_come_back(tmp_path):
    model = tiny_flux()
    model.fuse_qkv_projections()
    compress(model).save_pretrained(tmp_path)
    loaded = fx_quant.from_pretrained(diffusers.FluxTransformer2DModel, tmp_path)
    assert_identical(loaded, model)
    assert torch.equal(denoise(loaded), denoise(model))
    with pytest.raises(ValueError, match=r"^Cannot load(?!.*Cannot load)"):
        fx_quant.from_pretrained(diffusers.FluxTransformer2DModel, tmp_path, num_layers=5)
