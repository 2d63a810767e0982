import copy
import json
import re
import shutil
import sys

import peft
import pytest
import torch
import transformers

import fx_quant
from fx_quant import Config, Rule
from fx_quant.cli import generation, main, options, text
from tests.support import compressed, letters, save_tiny_lm, tiny_lm

SHORT = "--sequences", "2", "--length", "32", "--device", "cpu"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_lm(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def less_text(monkeypatch):
    """Tokenizing all of it would take half a second for each command."""
    monkeypatch.setattr(text, "topics", dict(sorted(text.topics.items())[:8]))


@pytest.fixture
def run(capsys):
    def run(*argv):
        try:
            status = main(list(map(str, argv)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_an_adapter_alone_is_reported_on_its_base(run, folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"])).save_pretrained(tmp_path)
    status, out, err = run("report", tmp_path, *SHORT)
    assert status == 0 and "lora_A" in out and "over 64 tokens" in out, err
    assert "has an adapter" in run("compress", tmp_path, "--out", tmp_path / "out")[2]


@pytest.mark.version_dependent
def test_report_prints_layers_and_the_kl_and_draws_a_plot(run, folder, tmp_path):
    status, out, _ = run("report", folder, *SHORT, "--plot", tmp_path / "errors.png")
    assert status == 0 and (tmp_path / "errors.png").exists()
    assert "7 of 8 linears rewritten" in out and "an output head" in out and "over 64 tokens" in out


@pytest.mark.parametrize(
    ("command", "tables"),
    [("report", 2), ("compress --out small", 1), ("tune --max-kl 1e-12 --out tuned.toml", 1)],
)
def test_blocks_share_a_line_unless_all_is_given(run, tmp_path, monkeypatch, command, tables):
    model, comparisons, compare = tiny_lm(initializer_range=0.2), [], fx_quant.compare

    def compare_once(*args, **kwargs):
        comparisons[:] = comparisons or [compare(*args, **kwargs)]
        return comparisons[0]

    # Only the printing is under test here.
    moves = [Rule(name, None) for name, _ in model.named_modules() if name.endswith("_proj")]
    monkeypatch.setattr(fx_quant, "tune", lambda *args, **kwargs: Config(rules=moves))
    monkeypatch.setattr(fx_quant, "compare", compare_once)
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    letters().save_pretrained("model")
    name, *rest = command.split()
    argv = name, "model", *rest, *(() if name == "compress" else SHORT)
    folded, whole = run(*argv)[1], run(*argv, "--all")[1]
    assert (
        folded.count("model.layers.{0-1}.mlp.up_proj") == whole.count("model.layers.1.mlp.up_proj") == tables
    )
    assert "{" not in whole and len(whole.splitlines()) == len(folded.splitlines()) + 7 * tables


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu")
def test_report_continues_a_prompt(run, folder):
    generated = json.loads(run("report", folder, *SHORT, "--prompt", "Once", "--json")[1])["generated"]
    assert [(each[:4], len(each)) for each in generated.values()] == [("Once", 28)] * 2


def test_tune_then_report_then_compress_then_load(run, folder, tmp_path):
    def data(*argv):
        status, out, err = run(*argv, "--json")
        assert status == 0, err
        return json.loads(out)

    config, out = tmp_path / "tuned.toml", tmp_path / "small"
    before = data("report", folder, *SHORT)
    tuned = data("tune", folder, *SHORT, "--max-kl", before["kl"] / 4, "--out", config)
    after = data("report", folder, *SHORT, "--config", config)
    assert tuned["centred"] == len(Config.load(config).means) == 7 and set(tuned["moved"].values()) == {
        "int8"
    }
    assert 0 < after["kl"] < before["kl"] / 2 and after["coverage"] == before["coverage"]
    saved = data("compress", folder, "--config", config, "--out", out, "--device", "cpu")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(out))
    assert list(compressed(fx_quant.load(model, out))) == [
        each["parameter"] for each in after["layers"] if each["recipe"]
    ]
    assert (
        saved["bytes"] < saved["bytes_before"] and len(transformers.AutoTokenizer.from_pretrained(out)) == 95
    )
    stored = data("report", out)
    assert stored["kl"] is None and stored["coverage"] == after["coverage"]
    assert "already quantized" in run("tune", out, "--out", config)[2]


def test_calibrating_lowers_the_error_of_what_is_saved(run, folder, tmp_path):
    def kl(*flags):
        status, _, err = run("compress", folder, "--recipe", "int4", "--quiet", "--out", tmp_path, *flags)
        assert (status, err) == (0, "")
        return json.loads(run("report", folder, *SHORT, "--compressed", tmp_path, "--json")[1])["kl"]

    assert 0 < kl("--calibrate", "--length", "128") < 0.8 * kl()


def test_a_vision_model_gets_its_table_and_keeps_its_other_files(run, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    source, out = tmp_path / "model", tmp_path / "small"
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(source)
    kept = {
        "preprocessor_config.json": "{}",
        "modules.json": '[{"path": "1_Pooling"}]',
        "1_Pooling/config.json": "{}",
    }
    for name, content in (kept | {"onnx/model.onnx": "", "pytorch_model.bin": ""}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content)
    status, table, _ = run("report", source)
    assert status == 0 and "7 of 7 linears rewritten" in table and "it takes pixel_values" in table
    assert "--length does not apply" in run("report", source, "--length", "8")[2]
    assert run("compress", source, "--out", out)[0] == 0
    written = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert written == {*kept, "config.json", "fx_quant.safetensors"}
    assert run("compress", out, "--layout", "compressed-tensors", "--out", out)[0] == 0
    assert len(compressed(fx_quant.from_pretrained(transformers.AutoModel, out))) == 7


def test_a_diffusers_pipeline_stands_for_its_transformer(run, tmp_path):
    from tests.test_diffusers import diffusers, save_tiny_pipeline

    save_tiny_pipeline(tmp_path / "flux")
    assert "transformer_blocks.0.attn.to_q" in run("report", tmp_path / "flux")[1]
    assert run("compress", tmp_path / "flux", "--out", tmp_path / "small")[0] == 0
    assert compressed(fx_quant.from_pretrained(diffusers.AutoModel, tmp_path / "small"))


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_report_takes_encoders_too(run, tmp_path, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 96}
    sizes |= {"intermediate_size": 64} if family == "bert" else {"d_ff": 64, "num_decoder_layers": 1}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)).save_pretrained(
        tmp_path
    )
    letters().save_pretrained(tmp_path)
    found = json.loads(run("report", tmp_path, *SHORT, "--json")[1])
    assert found["kl"] is None and 0.99 < found["cosine"] < 1 and found["coverage"] == 1


def test_the_fp8_layout_brings_its_recipe(run, tmp_path):
    folder = save_tiny_lm(tmp_path / "model", hidden_size=128)  # Or else a tile would span q and k.
    found = json.loads(run("compress", folder, "--layout", "fp8", "--out", tmp_path / "small", "--json")[1])
    assert {layer["recipe"] for layer in found["layers"]} == {"fp8_blockwise", None}


def test_compress_says_who_reads_the_folder_and_its_advice_works(run, folder, tmp_path):
    out = run("compress", folder, "--recipe", "int8", "--out", tmp_path / "native")[1]
    assert "Only fx_quant reads this folder" in out
    (tmp_path / "int8.toml").write_text(re.search(r"recipe = \{.*\}", out)[0])
    advised = re.search(r"use (--recipe \w+) (--layout [\w-]+)", out)
    for choice in (advised[1].split(), ["--config", tmp_path / "int8.toml"]):
        status, out, err = run(
            "compress", folder, *choice, *advised[2].split(), "--out", tmp_path / "standard"
        )
        assert status == 0 and "transformers read this folder" in out, err
        found = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "standard", output_loading_info=True
        )
        assert not found[1]["missing_keys"]
    assert "use --layout compressed-tensors." in run("compress", folder, "--out", tmp_path / "native")[1]


def test_tune_and_report_read_different_text():
    rows = torch.arange(20)[:, None]
    assert text.for_testing(rows).flatten().tolist() == [0, 1, 2, 3]
    assert text.for_tuning(rows).flatten().tolist() == [4, 8, 12, 16]


@pytest.mark.gpu
def test_bench(run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_seconds", lambda model, request: 1.0)  # The next test generates.
    Config(select="all").save(tmp_path / "all.toml")
    status, out, err = run("bench", folder, "--config", tmp_path / "all.toml", "--json")
    assert status == 0, err
    found = json.loads(out)
    assert (
        found["coverage"] == 1
        and found["speed_up"] == found["microseconds"]["bf16"] / found["microseconds"]["fx_quant"]
    )
    assert set(found["generation"]["tokens_per_second"]) == {"bf16", "fx_quant"}


@pytest.mark.gpu
def test_bench_of_many_requests(run, folder, tmp_path):
    Config(select="all", kv_cache="8bit").save(tmp_path / "all.toml")
    status, out, err = run(
        "bench", folder, "--config", tmp_path / "all.toml", "--requests", 5, "--length", 16
    )
    assert status == 0 and "for 5 requests of 8 new tokens after 2 to 8" in out and "100.0%" in out, err


@pytest.mark.usefixtures("references_on_a_cpu")
def test_bench_times_generate_batch_before_and_after_compiling(folder, monkeypatch):
    model, served = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    small, plain = (
        transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
        model.generate_batch,
    )
    monkeypatch.setattr(
        model, "generate_batch", lambda *given: served.append(type(model)) or plain(*given, small)
    )
    found = generation.race_requests(model, 3, 16, Config(select="all"))
    assert served[1] is not served[2] and fx_quant.report(model).coverage == 1
    assert generation.summary_of_requests(found).endswith("for 3 requests of 8 new tokens after 2 to 8")


@pytest.mark.slow
@pytest.mark.usefixtures("references_on_a_cpu")
def test_bench_times_stock_and_quantized_generation_of_a_fixed_length(folder, device, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    timed, measure = [], generation._seconds

    def seconds(model, request):
        assert measure(model, request) > 0
        timed.append((model, model.generate(**request).shape))
        return len(timed)

    monkeypatch.setattr(generation, "_seconds", seconds)
    tokens, draft = torch.ones(2, 12, dtype=torch.long), copy.deepcopy(model)
    draft.generation_config.assistant_confidence_threshold = 0
    guessing = generation.Guessing(tokens[:1, :6], {"assistant_model": draft})
    found = generation.race(model, tokens, Config(select="all"), guessing)
    (stock, stock_shape), (ours, our_shape), *alone = timed
    assert alone == [(ours, (1, 12))] * 2 and found["speculation"]["tokens_per_step"] > 1
    assert stock is model and stock_shape == our_shape == (2, 12)
    assert fx_quant.report(ours).coverage == 1
    assert generation.summary(found) == (
        "generate(): 6 tokens a second against 12 in bf16 with a static cache, for 6 new tokens after 6\n"
        "With guesses, for one sequence: 2 tokens a second against 2 without, and "
        f"{found['speculation']['tokens_per_step']:.2f} tokens a step"
    )


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("tune MODEL", 2, "required: --out"),
        ("report MODEL --sequences 0", 2, "must be a positive integer"),
        ("report MODEL --recipe nf4 --config a.toml", 2, "not allowed with"),
        ("report MODEL --recipe nf5", 1, "Did you mean 'nf4'"),
        ("report MODEL --recipe fp8", 1, "got 'fp8'. Did you mean 'fp8_rowwise'?"),
        ("report MODEL --recipe int3", 1, "--recipe must be one of 'fp8_rowwise', "),
        ("report MODEL --recipe tuned.toml", 1, "For a file, use --config tuned.toml"),
        ("report MODEL --config nf4", 1, "For a preset, use --recipe nf4"),
        ("report MODEL --device gpu", 1, "--device must be cpu"),
        ("report MODEL/config.json", 1, "Give its folder: MODEL\n"),
        ("compress MODEL/model.safetensors --out new", 1, "Give its folder: MODEL\n"),
        ("report MODEL/absent/config.json", 1, "Give a folder that holds a model's config.json"),
        ("report absent.safetensors", 1, "Give a folder that holds a model's config.json"),
        ("report https://huggingface.co/org/name/tree/main", 1, "Give the model's name: org/name\n"),
        ("report MODEL --config absent.toml", 1, "absent.toml"),
        ("report MODEL --length 9999", 1, "takes at most 2048 tokens"),
        ("report MODEL --text MODEL/generation_config.json", 1, "fewer than one sequence"),
        ("report MODEL --text MODEL/model.safetensors", 1, "is not UTF-8 text"),
        ("report MODEL --plot absent/errors.png", 1, "no folder absent"),
        ("report MODEL --device cuda:99", 1, "--device must be"),
        ("report ./absent", 1, "no folder ./absent"),
        ("tune MODEL --out tuned.yaml", 1, "ends in .toml or .json"),
        ("tune MODEL --out MODEL/config.json", 1, "exists and is no fx_quant config"),
        ("report MODEL --prompt=", 1, "--prompt is empty"),
        ("compress MODEL --out MODEL", 1, "was not written by fx_quant"),
        ("compress ./absent --out MODEL", 1, "was not written by fx_quant"),  # Before it loads anything.
        ("compress MODEL --out MODEL/new --layout fp8 --recipe nf4", 1, "cannot hold"),
        ("bench MODEL --device cpu", 1, "needs an NVIDIA GPU"),
    ],
)
def test_an_error_is_one_line_and_a_status(run, folder, command, status, message):
    found, out, err = run(*(word.replace("MODEL", str(folder)) for word in command.split()))
    assert (
        (found, out, err.count("\n")) == (status, "", 1)
        and err.startswith("fx-quant: error: ")
        and message.replace("MODEL", str(folder)) in err
    )


def test_a_path_near_a_model_leads_to_it(run, tmp_path):
    (tmp_path / "weights.gguf").touch()
    assert (
        "is a file, and a model is a folder. Give a folder that"
        in run("report", tmp_path / "weights.gguf")[2]
    )
    assert "has no config.json. Give a folder that" in run("report", tmp_path)[2]
    for inner in (tmp_path / "snapshots" / "0123", tmp_path / "checkpoint-500"):
        inner.mkdir(parents=True)
        (inner / "config.json").touch()
        assert f"Did you mean {inner}?" in run("report", tmp_path)[2]


@pytest.mark.parametrize(
    ("gpus", "given", "advice"),
    [
        (1, "gpu", "must be cpu or cuda; got 'gpu'. Did you mean 'cuda'?"),
        (1, "CUDA", "Did you mean 'cuda'?"),
        (2, "GPU:1", "Did you mean 'cuda:1'?"),
        (2, "cuda1", "Did you mean 'cuda:1'?"),
        (2, "1", "Did you mean 'cuda:1'?"),
        (2, "cuda:256", "must be cpu, cuda or cuda:0 to cuda:1; got 'cuda:256'."),
        (1, "mps", "must be cpu or cuda; got 'mps'."),
        (1, "auto", "Leave --device out to use a GPU if there is one."),
        (0, "CPU", "Did you mean 'cpu'?"),
        (0, "gpu", "An NVIDIA GPU is called cuda, but torch finds none here."),
        (0, "cuda", "must be cpu; got 'cuda'. An NVIDIA GPU is called cuda, but torch finds none here."),
    ],
)
def test_a_wrong_device_says_what_to_type(monkeypatch, gpus, given, advice):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(ValueError) as refusal:
        options.device(given)
    assert str(refusal.value).endswith(advice)


@pytest.mark.parametrize("given", ["cpu", "cpu:0", "cuda", "cuda:1"])
def test_a_right_device_is_taken(monkeypatch, given):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert options.device(given) == torch.device(given)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("fp8", "fp8_rowwise"),
        ("FP8", "fp8_rowwise"),
        ("float8", "fp8_rowwise"),
        ("blockwise", "fp8_blockwise"),
        ("fp8-tensor", "fp8_tensorwise"),
        ("weight only fp8", "fp8_weight_only"),
        ("mx", "mxfp8"),
        ("MXPF4", "mxfp4"),
    ],
)
def test_a_near_miss_of_a_recipe_names_it_in_python_too(given, meant):
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        Config(recipe=given)


def test_remote_code_is_never_run_and_pickles_never_opened(run, folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    assert "model.safetensors" in run("report", model)[2]
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (model / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    status, _, err = run("report", model)
    assert status == 1 and "custom code" in err and not (tmp_path / "ran").exists()


def test_it_names_the_extra_that_it_needs(run, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'fx_quant[cli]'" in run("report", folder)[2]


@pytest.mark.parametrize("command", ["report", "tune", "compress", "bench"])
def test_help(run, command):
    status, out, _ = run(command, "--help")
    assert status == 0 and f"usage: fx-quant {command}" in out and "--json" in out


SMALL = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (
            lambda: transformers.RobertaModel(
                transformers.RobertaConfig(**SMALL, max_position_embeddings=34)
            ),
            "over 128 tokens",
        ),
        (
            lambda: transformers.LlamaForSequenceClassification(
                transformers.LlamaConfig(**SMALL, max_position_embeddings=32)
            ),
            "over 128 tokens",
        ),
        (
            lambda: transformers.CLIPModel(transformers.CLIPConfig(text_config=SMALL, vision_config=SMALL)),
            "takes images or sound as well",
        ),
    ],
    ids=["positions from the padding", "no padding token", "two towers"],
)
def test_report_makes_samples_that_the_model_takes(run, tmp_path, build, expected):
    build().save_pretrained(tmp_path)
    letters().save_pretrained(tmp_path)
    status, out, err = run("report", tmp_path, "--device", "cpu")
    assert status == 0 and expected in out, err


def test_compress_mixes_no_files_of_two_models(run, folder, tmp_path):
    chat = shutil.copytree(folder, tmp_path / "chat")
    (chat / "chat_template.jinja").write_text("{{ messages }}")
    out = "--out", tmp_path / "out", "--device", "cpu"
    assert run("compress", chat, *out)[0] == run("compress", chat, *out)[0] == 0
    assert "chat_template.jinja is not a file of" in run("compress", folder, *out)[2]
    (chat / "adapter_config.json").write_text("{}")
    assert "has an adapter" in run("compress", chat, *out)[2]


def test_a_layout_that_cannot_hold_the_recipe_is_refused_before_calibrating(run, folder, tmp_path):
    flags = "--recipe", "int8", "--layout", "compressed-tensors", "--calibrate", "--out", tmp_path
    status, _, err = run("compress", folder, *flags, *SHORT)
    assert status == 1 and "with a rotation" in err and "Rounding" not in err
