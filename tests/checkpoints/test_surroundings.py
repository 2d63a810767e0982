"""What a folder or a model has beside the layers that are compressed."""

import json

import pytest
import transformers
from sentence_transformers import SentenceTransformer

from fx_quant import compress, from_pretrained
from tests.support import compressed, save_tiny_lm, tiny_lm


def test_generation_settings_in_an_older_folders_config_are_kept(tmp_path):
    compress(tiny_lm()).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"repetition_penalty": 1.5, "num_beams": 3})
    )
    settings = from_pretrained(transformers.AutoModelForCausalLM, tmp_path).generation_config
    assert (settings.repetition_penalty, settings.num_beams) == (1.5, 3)


def test_a_refused_save_of_sentence_transformers_touches_nothing(tmp_path):
    model = SentenceTransformer(str(save_tiny_lm(tmp_path)), prompts={"query": "Q: "}, device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    model.prompts = {}
    with pytest.raises(FileExistsError, match="Save to another folder"):
        compress(model).save(str(tmp_path), create_model_card=False)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.*")}


@pytest.mark.parametrize(
    "kind", ["BertForPreTraining", "RobertaForMaskedLM", "XLNetForSequenceClassification"]
)
def test_a_head_of_any_name_is_left_alone(kind):
    kind = getattr(transformers, kind)
    sizes = {
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "vocab_size": 96,
        "d_head": 16,
    }
    model = compress(kind(kind.config_class(**sizes, d_model=32, n_head=2, tie_word_embeddings=False)))
    assert compressed(model) and all(name.startswith(model.base_model_prefix) for name in compressed(model))
