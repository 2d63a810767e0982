"""Models that save themselves with huggingface_hub's `PyTorchModelHubMixin`."""

from typing import Any

from torch import nn

from fx_quant.deploy import pretrained
from fx_quant.model import extensions
from fx_quant.model.libraries import Library


class HubMixin(Library):
    packages = ("huggingface_hub",)

    def saves_without_scales(self, module: nn.Module) -> bool:
        return True

    def after_compress(self, module: nn.Module) -> None:
        if hasattr(module, "save_pretrained") and pretrained.is_compressed(module):
            extensions.extend(module, model_members)


def model_members(plain: Any) -> dict[str, Any]:
    """What the class of a compressed model gains."""

    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if pretrained.is_compressed(model):
            raise RuntimeError(
                f"{plain.__name__}.from_pretrained would leave the compressed weights random. Use "
                "fx_quant.save(model, dir) and fx_quant.load."
            )
        return plain.save_pretrained(model, *args, **kwargs)

    return {"save_pretrained": save_pretrained}
