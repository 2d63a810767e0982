"""Stock diffusion transformers: each norm that feeds a linear is fused, and the result is FP8's."""

import pytest
import torch
from expecttest import assert_expected_inline

from fx_quant import ops
from fx_quant._base.gpus import GPUS
from fx_quant.graph.nodes import calls_to, named_arguments
from fx_quant.testing import generated_code
from tests.support import SAME_BUT_FOR_ROUNDING, EagerBackend, Module, error, reasons, reference, rewrite

diffusers = pytest.importorskip("diffusers")
transformer_flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
transformer_wan = pytest.importorskip("diffusers.models.transformers.transformer_wan")

pytestmark = pytest.mark.slow
HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}


def called(model, **inputs):
    """A module of the latents alone."""
    return Module(lambda m, x: m.inner(x, return_dict=False, **inputs)[0], inner=model.eval())


def flux():
    sizes = {"in_channels": 16, "joint_attention_dim": 48, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **HEADS, **sizes
    )
    text = {"encoder_hidden_states": torch.randn(2, 4, 48), "pooled_projections": torch.randn(2, 32)}
    places = {"img_ids": torch.randn(8, 3), "txt_ids": torch.randn(4, 3)}
    return called(model, timestep=torch.rand(2), **text, **places), torch.randn(2, 8, 16)


def wan(timesteps=(2,)):
    model = diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=48, freq_dim=32, ffn_dim=64, num_layers=1, **HEADS
    )
    inputs = {"timestep": torch.randint(1000, timesteps), "encoder_hidden_states": torch.randn(2, 4, 48)}
    return called(model, **inputs), torch.randn(2, 4, 2, 4, 4)


def wan_with_a_timestep_for_each_token():
    return wan((2, 8))


def sd3():
    sizes = {"joint_attention_dim": 48, "caption_projection_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(sample_size=8, num_layers=2, **HEADS, **sizes)
    text = {"encoder_hidden_states": torch.randn(2, 4, 48), "pooled_projections": torch.randn(2, 32)}
    return called(model, timestep=torch.rand(2), **text), torch.randn(2, 16, 4, 4)


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16, num_layers=2, joint_attention_dim=48, axes_dims_rope=(4, 4, 8), **HEADS
    )
    inputs = {"encoder_hidden_states": torch.randn(2, 4, 48), "img_shapes": [[(1, 2, 4)]] * 2}
    return called(model, timestep=torch.rand(2), **inputs), torch.randn(2, 8, 16)


@pytest.mark.parametrize("build", [flux, wan, wan_with_a_timestep_for_each_token, sd3, qwen_image])
def test_every_layer_norm_is_fused_and_the_result_is_fp8s(build):
    model, x = build()
    result, backend = rewrite(model, x)
    assert not reasons(backend.report()) and backend.ops["layernorm_fp8"] >= 4
    assert not any("layer_norm(" in gm.code for gm in backend.graphs)
    assert error(result, reference(model, x)) < SAME_BUT_FOR_ROUNDING


def launches(block, *inputs):
    """Without Inductor's own pointwise and reduction kernels, which vary with its version."""
    code = generated_code(block.eval().bfloat16(), *(each.bfloat16() for each in inputs))
    kinds = [launch.kind for launch in code.launches if launch.kind not in ("pointwise", "reduction")]
    return " ".join(kinds).replace("scaled_mm ", "scaled_mm\n")


def flux_inputs():
    return torch.randn(2, 24, 64), torch.randn(2, 8, 64), torch.randn(2, 64)


def test_flux_double_block():
    block = transformer_flux.FluxTransformerBlock(64, 2, 32)
    assert_expected_inline(
        launches(block, *flux_inputs()),
        """\
activation_fp8 scaled_mm
layernorm_fp8 layernorm_fp8 scaled_mm
scaled_mm
extern quantize quantize scaled_mm
layernorm_fp8 scaled_mm
activation_fp8 scaled_mm
layernorm_fp8 scaled_mm
activation_fp8 scaled_mm
scaled_mm""",
    )


def test_flux_single_block():
    block = transformer_flux.FluxSingleTransformerBlock(64, 2, 32)
    assert_expected_inline(
        launches(block, *flux_inputs()),
        """\
activation_fp8 scaled_mm
layernorm_fp8 scaled_mm
extern quantize scaled_mm""",
    )


@pytest.mark.parametrize(("build", "count"), [(flux, 4), (wan, 2), (qwen_image, 8)])
@torch.no_grad()
def test_qk_norm_and_the_rotary_embedding_take_one_pass(build, count):
    (model, x), backend = build(), EagerBackend(simulated=GPUS["sm90"])
    result = torch.compile(model, backend=backend)(x)
    calls = [named_arguments(node) for gm in backend.graphs for node in calls_to(gm, ops.rotary)]
    assert len(calls) == count and all(call["norm_width"] and call["weights"] for call in calls)
    assert error(result, reference(model, x)) < SAME_BUT_FOR_ROUNDING


def test_wan_block():
    block = transformer_wan.WanTransformerBlock(64, 128, 2, cross_attn_norm=True)
    model = Module(lambda m, *inputs: m.block(*inputs, None), block=block)
    assert_expected_inline(
        launches(model, *flux_inputs()[:2], torch.randn(2, 6, 64)),
        """\
layernorm_fp8 scaled_mm
extern quantize scaled_mm
layernorm_fp8 quantize scaled_mm
scaled_mm
extern quantize scaled_mm
layernorm_fp8 scaled_mm
activation_fp8 scaled_mm""",
    )
