import torch

from fx_quant.deploy.checkpoints.contents import slots_of
from tests.support import tiny_lm

TOKENS = torch.arange(24).view(2, 12)


def on_meta(family="llama", **sizes):
    with torch.device("meta"):
        return tiny_lm(family, **sizes)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def identities(model):
    """Equal only if no tensor and no class of the model was replaced."""
    return [(slot.name, type(slot.module), id(slot.held)) for slot in slots_of(model)]


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
