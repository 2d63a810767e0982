"""The hub's 4-bit kinds open exactly, run from their codes, save, and take a LoRA."""

import copy

import pytest
import torch
import transformers

import fx_quant
from fx_quant import Config, FallbackWarning, Rule, compress, from_pretrained, load
from fx_quant.model.naming import Names
from fx_quant.runtime import runner
from fx_quant.testing import generated_code
from tests.checkpoints.four_bits import E2M1, KINDS, in_bytes, written
from tests.checkpoints.support import MAY_BE_NATIVE, TOKENS, assert_identical, logits, written_by_the_library
from tests.checkpoints.test_hub_kinds import assert_has_weights, editing, opened
from tests.checkpoints.test_pretrained import UP, build, settings_in, tensors_in
from tests.support import Module, compressed, error, everywhere, rewrite

REORDERED = KINDS["gptq, reordered"]


def assert_has_the_weights_of(model, expected):
    assert len(Names(model).storages) >= 4
    for name in Names(model).storages:
        path, _, attribute = name.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(path), attribute), expected.get_parameter(name)), name


@MAY_BE_NATIVE
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("llama", kind) for kind in KINDS),
        *(("qwen3_moe", kind) for kind in ("awq", "gptq, reordered", "modelopt", "fp4, twice")),
        ("mixtral", "compressed-tensors, reordered"),
        ("gpt2", "gptq, reordered"),
        ("gpt2", "nf4"),
    ],
)
def test_a_kind_opens_exactly_runs_from_its_codes_and_saves(tmp_path, family, kind):
    expected = written(build(family, intermediate_size=192), tmp_path, *KINDS[kind])
    model = opened(tmp_path)
    assert_has_the_weights_of(model, expected)
    result, backend = rewrite(model, TOKENS, config=None)
    assert backend.ops["scaled_mm"] + backend.ops["grouped_mm"] == 4 and "dequantize" not in backend.ops
    assert error(result.logits, logits(expected)) < (0.1 if kind == "fbgemm_fp8" else 0.02)
    model.save_pretrained(tmp_path / "again")
    assert_identical(opened(tmp_path / "again"), model)


def test_load_reads_them_too_and_drops_only_biases_of_zero(tmp_path):
    expected = written(build("llama"), tmp_path, *KINDS["gptq"])
    with editing(tmp_path) as (_, tensors):
        tensors[f"{UP}.bias"] = torch.zeros(128)
    for attempt in (opened, lambda folder: load(build("llama"), folder)):
        assert_has_the_weights_of(attempt(tmp_path), expected)
    with editing(tmp_path) as (_, tensors):
        tensors[f"{UP}.bias"][3] = 1
    for attempt in (opened, lambda folder: load(build("llama"), folder)):
        with pytest.raises(ValueError, match=f"the model has no {UP}.bias"):
            attempt(tmp_path)


@pytest.mark.parametrize(
    "kind", ["awq", "gptq, reordered", "compressed-tensors, reordered", "modelopt", "fp4, twice"]
)
def test_no_missing_or_shortened_tensor_is_guessed(tmp_path, kind):
    written(build("llama"), tmp_path, *KINDS[kind])
    whole = {name: each.clone() for name, each in tensors_in(tmp_path).items()}
    for name in (name for name in whole if name.startswith(UP) and "input_scale" not in name):
        for damaged in (None, whole[name][:-1] if whole[name].dim() else whole[name].repeat(2)):
            with editing(tmp_path) as (_, tensors):
                tensors |= whole | {name: damaged}
                if damaged is None:
                    del tensors[name]
            with pytest.raises(ValueError, match=f"Cannot load.*{UP}"):
                opened(tmp_path)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("awq", "version", "gemv"),
        ("awq", "group_size", 32),
        ("gptq", "bits", 3),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "group_size", "32"),
        ("auto-round", "packing_format", "auto_round:fake"),
        ("modelopt", "quant_algo", "NVFP4_AWQ"),
        ("modelopt", "group_size", 32),
        ("nf4", "load_in_8bit", True),
        ("nf4", "quant_method", "hqq"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, kind, key, value):
    write, settings = KINDS[kind]
    written(build("llama"), tmp_path, write, settings | {key: value})
    with pytest.raises(ValueError, match=key):
        opened(tmp_path)


@pytest.mark.parametrize("kind", ["gptq, reordered", "modelopt", "fp4, twice"])
def test_codes_with_no_settings_are_refused(tmp_path, kind):
    written(build("llama"), tmp_path, KINDS[kind][0], None)
    with pytest.raises(ValueError, match="belongs to a quantized weight"):
        opened(tmp_path)


def test_groups_of_unequal_sizes_and_experts_in_two_orders_are_refused(tmp_path):
    written(build("qwen3_moe"), tmp_path, *REORDERED)
    name = "model.layers.0.mlp.experts.1.up_proj.g_idx"
    for change, message in (
        (lambda x: x.roll(1), "g_idx differ"),
        (lambda x: x // 2, "32 inputs in each group"),
    ):
        with editing(tmp_path) as (_, tensors):
            tensors[name] = change(tensors[name])
        with pytest.raises(ValueError, match=message):
            opened(tmp_path)


@pytest.mark.parametrize("rows", [1, 20, 300])
def test_reordered_groups_through_the_kernels(tmp_path, kernels, rows):
    expected = written(build("llama"), tmp_path, *REORDERED).model.layers[0].mlp
    mlp, x = opened(tmp_path).model.layers[0].mlp, torch.randn(rows, 128).bfloat16()
    assert (
        error(kernels(mlp, x, config=everywhere(fx_quant.recipes.int4(tile_size=32)))(x), expected(x)) < 0.025
    )


def test_siblings_gather_once_in_a_kernel_apart_from_the_norm(tmp_path):
    written(build("llama"), tmp_path, *REORDERED)
    block, x = opened(tmp_path).model.layers[0], torch.randn(1, 128).bfloat16()
    part = Module(lambda m, x: m.mlp(m.norm(x)), mlp=block.mlp, norm=block.input_layernorm)
    code = generated_code(part, x, config=everywhere(fx_quant.recipes.int4(tile_size=32)))
    assert [each.kind for each in code.launches] == [
        "reduction",
        "pointwise",
        "gated_mm",
        "pointwise",
        "scaled_mm",
    ]
    assert error(code.run(), part(x)) < 0.01


def test_a_reordered_weight_that_a_graph_reads(tmp_path, kernels):
    expected = written(build("qwen3_moe"), tmp_path, *REORDERED).model.layers[0].mlp.experts.down_proj
    storage = opened(tmp_path).model.layers[0].mlp.experts.down_proj_storage

    def function(data, scale, order):
        return torch.ops.fx_quant.dequantize(data, scale, 128, torch.float32, "int4", (1, 32), order=order)

    inputs = storage.data, storage.scale, storage.order
    assert torch.equal(kernels(function, *inputs)(*inputs).bfloat16(), expected)


def test_blocks_share_their_passes_only_while_their_siblings_share_an_order(
    tmp_path, references_on_a_cpu, monkeypatch
):
    expected = written(build("llama", num_hidden_layers=4), tmp_path, *REORDERED)
    model, runs, rewriting = opened(tmp_path), [], runner.rewrite
    monkeypatch.setattr(
        runner, "rewrite", lambda *args, **kwargs: runs.append(rewriting(*args, **kwargs)) or runs[-1]
    )
    fx_quant.compile(model, progress=False)
    assert error(logits(model), logits(expected)) < 0.02
    assert [run.gm.code.count("fx_quant.scaled_mm") for run in runs if len(run.layers) == 7] == [4]
    state, name = copy.deepcopy(model.state_dict()), "model.layers.2.mlp.up_proj.weight_storage.order"
    model.load_state_dict(state | {name: state[name].flip(0)})
    expected.model.layers[2].mlp.up_proj.weight.data = model.model.layers[2].mlp.up_proj.weight.clone()
    assert error(logits(model), logits(expected)) < 0.02
    assert [run.gm.code.count("fx_quant.scaled_mm") for run in runs if len(run.layers) == 7] == [4, 5]


@pytest.mark.parametrize("kind", ["awq", "gptq, reordered", "modelopt", "fp4, twice"])
def test_a_lora_gets_the_dequantized_models_gradients_and_merges(tmp_path, kind):
    import peft

    found = []
    for base in (written(build("llama"), tmp_path, *KINDS[kind]), opened(tmp_path)):
        torch.manual_seed(1)
        model = peft.get_peft_model(
            base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
        if compressed(model):
            result, backend = rewrite(
                Module(lambda m, x: m.lm(x, labels=x).loss, lm=model), TOKENS, config=None, grad=True
            )
            assert backend.ops["scaled_mm"] == 4
        else:
            result = model(TOKENS, labels=TOKENS).loss
        gradients = torch.autograd.grad(result, [each for each in model.parameters() if each.requires_grad])
        merged = model.merge_and_unload().get_submodule(UP).weight.clone()
        found.append((torch.cat([each.flatten() for each in gradients]), merged))
    assert error(found[1][0], found[0][0]) < 0.03 and error(found[1][1], found[0][1]) < 0.13


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("preset", "recipe"),
    [("NVFP4", "nvfp4"), ("NVFP4A16", "nvfp4"), ("MXFP4", "mxfp4"), ("MXFP4A16", "mxfp4_weight_only")],
)
def test_4_bit_floats_that_compressed_tensors_wrote(tmp_path, preset, recipe):
    expected = written_by_the_library(build("llama"), tmp_path, preset)
    model = opened(tmp_path)
    assert set(compressed(model).values()) == {recipe}
    assert_has_weights(model, expected)
    model.save_pretrained(tmp_path / "again")
    assert_identical(opened(tmp_path / "again"), model)
    theirs = tensors_in(tmp_path)
    assert all(
        torch.equal(each.float(), theirs[name].float())
        for name, each in tensors_in(tmp_path / "again").items()
    )


MIXED = Config(
    recipe="nvfp4", rules=[Rule("*.down_proj", "fp8_weight_only"), Rule("*.1.self_attn.*", "int4")]
)
MIXED_IN_4_BITS = Config(recipe="nvfp4", rules=[Rule("*.down_proj", "mxfp4_weight_only"), MIXED.rules[1]])


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("config", "format"),
    [
        (Config(recipe="nvfp4"), "nvfp4-pack-quantized"),
        (MIXED, "mixed-precision"),
        (MIXED_IN_4_BITS, "mixed-precision"),
    ],
)
def test_transformers_opens_what_is_saved(tmp_path, config, format):
    model = build("llama", num_hidden_layers=2)
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.data *= torch.logspace(-1, 1, 128)[:, None]
        layer.self_attn.v_proj.weight.data[3], layer.self_attn.v_proj.weight.data[4, :16] = 0, 0
    compress(model, config).save_pretrained(tmp_path)
    assert settings_in(tmp_path)["format"] == format
    assert_identical(opened(tmp_path), model)
    fused = {
        tensors_in(tmp_path)[f"model.layers.0.self_attn.{each}_proj.weight_global_scale"].item()
        for each in "qkv"
    }
    assert len(fused) == 1
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 0.01
    if config is not MIXED:  # transformers 5.17 raises an error for fp32 scales under another prefix.
        states = transformers.AutoModel.from_pretrained(tmp_path)(TOKENS)[0]
        assert error(states, model.model(TOKENS)[0]) < 0.01


def test_scales_that_one_outer_scale_cannot_hold_keep_the_native_layout(tmp_path):
    model = build("llama")
    model.get_submodule(UP).weight.data[0] *= 1e-7
    with pytest.warns(FallbackWarning, match="scales too far apart"):
        compress(model, Config(recipe="nvfp4")).save_pretrained(tmp_path)
    assert_identical(opened(tmp_path), model)


@pytest.mark.version_dependent
def test_gpt_oss_opens_and_is_saved_as_it_came(tmp_path):
    expected = build("gpt_oss", intermediate_size=96)
    expected.save_pretrained(tmp_path)
    with editing(tmp_path) as (config, tensors):
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, width, outputs = tensors.pop(name).shape
            codes, scales = (
                torch.randint(16, (count, outputs, width // 32, 32)),
                torch.randint(117, 122, (count, outputs, width // 32)),
            )
            tensors |= {f"{name}_blocks": in_bytes(codes), f"{name}_scales": scales.to(torch.uint8)}
            expected.get_parameter(name).data.copy_(
                (E2M1[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT
            )
    model = opened(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert torch.equal(logits(model), logits(expected)) and torch.equal(logits(model), logits(theirs))
    result, backend = rewrite(model, TOKENS, config=None)
    assert backend.ops["grouped_mm"] == 2 and "dequantize" not in backend.ops
    assert error(result.logits, logits(expected)) < 0.02
    model.save_pretrained(tmp_path / "again")
    before, after = tensors_in(tmp_path), tensors_in(tmp_path / "again")
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert settings_in(tmp_path / "again")["quant_method"] == "mxfp4"
    assert_identical(from_pretrained(type(expected), tmp_path / "again"), model)


def test_symmetric_awq_opens_and_its_scaled_activations_are_refused(tmp_path):
    write, settings = KINDS["awq"]
    expected = written(build("llama"), tmp_path, write, settings | {"zero_point": False})
    assert_has_the_weights_of(opened(tmp_path), expected)
    with editing(tmp_path) as (_, tensors):
        tensors["model.layers.0.mlp.act.scales"] = torch.rand(128)
    with pytest.raises(ValueError, match="scaled activations"):
        opened(tmp_path)


@pytest.mark.version_dependent
def test_pefts_preparation_for_qlora_checkpoints_and_keeps_the_dtype(tmp_path):
    import peft

    written(build("llama"), tmp_path, *KINDS["nf4"])
    base = peft.prepare_model_for_kbit_training(opened(tmp_path))
    assert (
        base.is_gradient_checkpointing
        and base.dtype == torch.bfloat16
        and not hasattr(base, "quantization_method")
    )
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)


def test_nvfp4_rounds_with_samples_tunes_and_exports(references_on_a_cpu):
    model = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))
    config, mixing = everywhere("nvfp4"), torch.randn(16, 128)
    samples, x = [torch.randn(100, 16) @ mixing for _ in range(2)], torch.randn(50, 16) @ mixing
    nearest, fitted = (
        compress(copy.deepcopy(model), config, each, progress=False) for each in (None, samples)
    )
    assert error(fitted(x), model(x)) < 0.7 * error(nearest(x), model(x))
    program = fx_quant.export(fitted, (x,))
    assert (
        str(program.graph).count("fx_quant.scaled_mm") == 2 and error(program.module()(x), fitted(x)) < 1e-5
    )
    tuned = fx_quant.tune(model, samples, config, min_sqnr=30, progress=False)
    assert fx_quant.compare(model, samples, config).sqnr < 30 <= fx_quant.compare(model, samples, tuned).sqnr


@pytest.mark.parametrize("options", [{}, {"prefill": "exact"}, {"target": "sm100"}], ids=str)
def test_compare_measures_the_prefill_that_would_run(options):
    model = torch.nn.Sequential(torch.nn.Linear(128, 64))
    config, samples = (
        Config(rules=[Rule("0", "nvfp4")], **options),
        [torch.randn(rows, 128) for rows in (4, 300)],
    )
    found = torch.cat([rewrite(model, x, config=config)[0] for x in samples])
    expected = -20 * torch.tensor(error(found, model(torch.cat(samples)))).log10()
    assert fx_quant.compare(model, samples, config).sqnr == pytest.approx(expected.item(), abs=1e-3)


def test_exact_prefill_stays_with_a_compressed_model():
    x = torch.randn(256, 128)
    for prefill, low, high in (("exact", 0, 1e-6), ("auto", 0.003, 0.011)):
        model = compress(
            torch.nn.Sequential(torch.nn.Linear(128, 64)), Config(recipe="int4", prefill=prefill)
        )
        assert low <= error(rewrite(model, x, config=None)[0], model(x)) < high
