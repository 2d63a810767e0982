"""sentence-transformers, whose models are a sequence of a transformers model and small modules after it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from fx_quant.deploy import pretrained
from fx_quant.deploy.checkpoints import safety
from fx_quant.deploy.checkpoints.files import CONFIG
from fx_quant.integrations.transformers import IS_QUANTIZED
from fx_quant.model import extensions
from fx_quant.model.libraries import Library, library_of
from fx_quant.model.naming import POOLED, Names


class SentenceTransformers(Library):
    packages = ("sentence_transformers",)
    marker = "modules.json"

    def roles(self, module: nn.Module) -> dict[str, str]:
        return {"linear": POOLED} if type(module).__name__ == "Dense" else {}

    def after_compress(self, module: nn.Module) -> None:
        if _is_model(type(module)) and pretrained.is_compressed(module):
            extensions.extend(module, model_members)

    def loader(self, model_class: type) -> Callable[..., tuple[Any, Any]]:
        from fx_quant.integrations.sentence_transformers import loading

        return loading.load if _is_model(model_class) else super().loader(model_class)


def model_members(plain: Any) -> dict[str, Any]:
    """What the class of a compressed model gains."""

    @functools.wraps(plain.save)
    def save(model: nn.Module, path: Any, *args: Any, **kwargs: Any) -> Any:
        names = Names(model)
        savers = tuple(f"{n}." for n, each in names.modules.items() if library_of(each).is_whole_model(each))
        if lost := next((name for name in names.storages if not name.startswith(savers)), None):
            raise ValueError(
                f"{lost} is compressed, and sentence-transformers could not open its file again. Use "
                "fx_quant.save(model, dir), or leave that layer alone with a rule."
            )
        # The library writes its own files before it gets to the weights.
        for config in (Path(path, CONFIG), *Path(path).glob("*/sentence_*_config.json")):
            if config.parent.is_dir():
                safety.earlier_saves(config.parent, writes_config=True)
        return plain.save(model, path, *args, **kwargs)

    return {"save": save, "is_quantized": IS_QUANTIZED}


def _is_model(kind: type) -> bool:
    return issubclass(kind, nn.Sequential) and hasattr(kind, "save_pretrained")
