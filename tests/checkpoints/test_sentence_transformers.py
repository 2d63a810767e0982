"""Models of sentence-transformers, compiled, compressed, saved and opened."""

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import fx_quant
from fx_quant import Config, compress, from_pretrained
from fx_quant.cli import main
from tests.checkpoints.support import MAY_BE_NATIVE, assert_identical
from tests.support import compressed, letters, reasons, rewritten

pytestmark = MAY_BE_NATIVE
TEXTS = ["A cat sat.", "On a mat"]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
OFFLINE = {"device": "cpu", "local_files_only": True}


def backbone(folder, family="bert", kind=transformers.AutoModel):
    sizes = SIZES | ({"d_ff": 32, "d_kv": 16, "num_decoder_layers": 1} if family == "t5" else {})
    config = transformers.AutoConfig.for_model(family, **sizes, vocab_size=96, num_labels=1, pad_token_id=0)
    kind.from_config(config).save_pretrained(folder)
    tokenizer = letters()
    tokenizer.pad_token, tokenizer.model_input_names = " ", ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    return str(folder)


def embedder(folder, family="bert"):
    parts = modules.Transformer(backbone(folder, family)), modules.Pooling(32), modules.Dense(32, 16)
    return SentenceTransformer(modules=parts, prompts={"query": "Q: "}, **OFFLINE)


def assert_embeds_alike(actual, expected):
    assert_identical(actual, expected)
    assert (actual.encode_query(TEXTS) == expected.encode_query(TEXTS)).all()


@pytest.mark.parametrize(("family", "recipe"), [("bert", "fp8_rowwise"), ("t5", "int8")])
@pytest.mark.version_dependent
def test_a_compressed_model_comes_back_however_it_was_saved(tmp_path, family, recipe):
    model, config = embedder(tmp_path / "backbone", family), Config(recipe=recipe)
    original, saved, again, by_command = (str(tmp_path / each) for each in "abcd")
    model.save(original, create_model_card=False)
    compress(model, config).save(saved, create_model_card=False)
    assert main(["compress", original, "--recipe", recipe, "--device", "cpu", "--out", by_command]) == 0
    from_pretrained(SentenceTransformer, saved, **OFFLINE).save(again, create_model_card=False)
    for folder in (saved, again, by_command):
        assert_embeds_alike(from_pretrained(SentenceTransformer, folder, **OFFLINE), model)
    assert_embeds_alike(from_pretrained(SentenceTransformer, original, config, **OFFLINE), model)


def test_a_model_with_a_router_comes_back(tmp_path):
    routes = ([modules.Transformer(backbone(tmp_path / each))] for each in "qd")
    router = modules.Router.for_query_document(*routes)
    model = compress(SentenceTransformer(modules=[router, modules.Pooling(32)], **OFFLINE))
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_embeds_alike(from_pretrained(SentenceTransformer, tmp_path / "saved", **OFFLINE), model)


def test_a_cross_encoder_opens_what_the_command_wrote(tmp_path):
    source = backbone(tmp_path / "backbone", kind=transformers.AutoModelForSequenceClassification)
    assert main(["compress", source, "--device", "cpu", "--out", str(tmp_path / "small")]) == 0
    model = from_pretrained(CrossEncoder, tmp_path / "small", **OFFLINE)
    expected = compress(CrossEncoder(source, **OFFLINE))
    assert compressed(model) == compressed(expected) and model.predict([TEXTS]) == expected.predict([TEXTS])


def test_a_save_that_would_not_open_is_refused(tmp_path):
    model = compress(embedder(tmp_path / "backbone"), Config(select="all"))
    with pytest.raises(ValueError, match=r"2\.linear\.weight is compressed"):
        model.save(str(tmp_path / "saved"))
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("family", "head"),
    [("bert", ["classifier"]), ("xlm-roberta", ["classifier.dense", "classifier.out_proj"])],
)
@pytest.mark.usefixtures("references_on_a_cpu")
@torch.no_grad()
def test_a_cross_encoders_scoring_head_is_left_alone(tmp_path, family, head):
    model = CrossEncoder(
        backbone(tmp_path, family, transformers.AutoModelForSequenceClassification), **OFFLINE
    )
    fx_quant.compile(model)
    model.predict([TEXTS])
    report = fx_quant.report(model)
    assert list(reasons(report)) == [f"0.model.{each}" for each in head] and len(rewritten(report)) >= 6
    assert all("an output head" in each for each in reasons(report).values())
