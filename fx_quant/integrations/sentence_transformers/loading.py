"""`fx_quant.from_pretrained` for sentence-transformers' models.

The library loads its transformers model itself, and takes none from outside. So it opens a copy of the folder
that has no weights, and a quantizer puts the real model in the place of the empty one.
"""

import json
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
from transformers.quantizers import register_quantization_config, register_quantizer

from fx_quant.config import Config
from fx_quant.deploy.checkpoints import companions, files, safety
from fx_quant.deploy.checkpoints.files import ADAPTER_CONFIG, CONFIG
from fx_quant.deploy.checkpoints.hub import schemes
from fx_quant.deploy.checkpoints.sources import Source
from fx_quant.deploy.compression import after_compress, compress
from fx_quant.integrations.transformers import loading, private

_METHOD = "fx_quant_in_place_of_nothing"


def load(kind: Any, source: Source, config: Config | None, options: dict[str, Any]) -> tuple[Any, Any]:
    if source.options.get("subfolder"):
        raise TypeError(f"{kind.__name__} takes no subfolder.")
    if "cache_folder" in options:
        source.options["cache_dir"] = options.pop("cache_folder")
    parts = _transformers_in(source)
    if not any(each.fetch_if_quantized() for each in parts.values()):
        for part in parts.values():
            part.check_has_no_codes()
        where = {
            "cache_folder" if key == "cache_dir" else key: value for key, value in source.options.items()
        }
        return compress(kind(source.name, **where, **options), config), {}
    own = {"trust_remote_code": options.get("trust_remote_code", False)} | (
        options.pop("model_kwargs", None) or {}
    )
    with tempfile.TemporaryDirectory() as folder:
        companions.copy(source, Path(folder))
        for name, part in parts.items():
            _write_stand_in(part, Path(folder, name))
        request = _Request({Path(folder, name): part for name, part in parts.items()}, own)
        model = kind(
            folder, model_kwargs=own | {"quantization_config": request, "use_kernels": False}, **options
        )
    after_compress(model)
    return (model if config is None else compress(model, config)), {}


def _transformers_in(source: Source) -> dict[str, Source]:
    """By their folders. A model with a router has several."""
    modules = companions.module_folders(source)
    names = [each for each in map(PurePosixPath, source.names()) if each.name == CONFIG]
    names = [each for each in names if len(each.parts) == 1 or each.parts[0] in modules]
    return {
        str(name.parent): Source(source.name, source.options | {"subfolder": "/".join(name.parts[:-1])})
        for name in names
        if "model_type" in (source.table(str(name)) or {})
    }


def _write_stand_in(part: Source, folder: Path) -> None:
    for path in list(folder.iterdir()):
        if safety.holds_weights(path.name) or path.name in (ADAPTER_CONFIG, files.MODELOPT_CONFIG):
            path.unlink()
    settings = schemes.without_settings(files.read_json(part.folder / CONFIG))
    (folder / CONFIG).write_text(json.dumps(settings), encoding="utf-8")
    safetensors.torch.save_file({}, folder / files.entry_names(files.HUB_STEM)[0], {"format": "pt"})


@register_quantization_config(_METHOD)
class _Request(loading.BaseRequest):
    """`parts` has the real source for the folder of each stand-in."""

    quant_method = _METHOD

    def __init__(self, parts: dict[Path, Source], options: dict[str, Any]) -> None:
        self.parts, self.options = parts, options


@register_quantizer(_METHOD)
class _Quantizer(loading.BaseQuantizer):
    quantization_config: _Request

    def update_device_map(self, device_map: Any) -> dict[str, str]:
        return {"": "meta"}

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any, **others: Any) -> None:
        self._source = self.quantization_config.parts[Path(checkpoint_files[0]).parent]
        private.ignore_missing_weights(model)

    def postprocess_model(self, model: Any, **others: Any) -> None:
        self.remove_quantization_config(model)
        options = self.quantization_config.options | {"config": model.config}
        real = loading.load(type(model), self._source, None, options)[0]
        model.__class__, model.__dict__ = type(real), vars(real)
