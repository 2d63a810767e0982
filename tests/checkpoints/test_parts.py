"""A library's own `save_pretrained` never writes a compressed part of a model without its scales."""

import copy

import huggingface_hub
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from fx_quant import compress, from_pretrained
from tests.checkpoints.support import MAY_BE_NATIVE, assert_identical, listing, logits
from tests.support import tiny_lm

pytestmark = [pytest.mark.version_dependent, MAY_BE_NATIVE]


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp.down_proj"])
def test_a_partly_compressed_model_spares_the_original_and_opens(tmp_path, part):
    model, original = tiny_lm(), tmp_path / "original"
    model.save_pretrained(original)
    before = listing(original)
    compress(model.get_submodule(part))
    with pytest.raises(FileExistsError, match="Save to another folder"):
        model.save_pretrained(original)
    assert listing(original) == before
    copy.deepcopy(model).save_pretrained(tmp_path / "small")
    loaded = from_pretrained(AutoModelForCausalLM, tmp_path / "small")
    assert_identical(loaded, model)
    assert torch.equal(logits(loaded), logits(model))


def test_a_part_that_was_compressed_elsewhere_spares_the_original(tmp_path):
    model = tiny_lm()
    model.save_pretrained(tmp_path)
    before = listing(tmp_path)
    model.model.layers[0] = compress(copy.deepcopy(model.model.layers[0]))
    for options in ({}, {"state_dict": model.state_dict()}):
        with pytest.raises(RuntimeError, match=r"would lose .*fx_quant\.save"):
            model.save_pretrained(tmp_path, **options)
        assert listing(tmp_path) == before


class Shared(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self, width: int = 32):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, width))


@pytest.mark.parametrize("part", ["", "body"])
def test_the_hubs_mixin_spares_the_original(tmp_path, part):
    model = Shared()
    model.save_pretrained(tmp_path)
    before = listing(tmp_path)
    compress(model.get_submodule(part))
    with pytest.raises(RuntimeError, match=r"fx_quant\.save"):
        model.save_pretrained(tmp_path)
    assert listing(tmp_path) == before
