"""`fx_quant.from_pretrained`, through transformers' own loader. It holds compressed weights as `Rows`."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fx_quant._base.torch_api.tensors import no_torch_function
from fx_quant.config import Config, or_default
from fx_quant.deploy.checkpoints import files, reading, transients
from fx_quant.deploy.checkpoints.contents import Contents, slots_of
from fx_quant.deploy.checkpoints.filling import check_names, check_shape
from fx_quant.deploy.checkpoints.hub import layers, schemes
from fx_quant.deploy.checkpoints.hub.rows import Rows, as_rows
from fx_quant.deploy.checkpoints.sources import Source
from fx_quant.deploy.compression import Job, Plan, after_compress, compress
from fx_quant.model import libraries
from fx_quant.model.naming import Names
from fx_quant.model.storage import Storage, set_weight
from fx_quant.numerics.formats import FORMATS

_METHOD = "fx_quant_while_loading"
_DTYPE_OPTIONS = "dtype", "torch_dtype"
# A config would take these for its own settings.
_FOR_THE_MODEL = *_DTYPE_OPTIONS, "attn_implementation", "experts_implementation"


def load(kind: Any, source: Source, config: Config | None, options: dict[str, Any]) -> tuple[Any, Any]:
    options = {"trust_remote_code": False} | options
    if (base := source.base()) is not source:
        adapter_name = options.pop("adapter_name", "default")
        model, info = load(kind, base, config, options)
        model.load_adapter(source.name, adapter_name, adapter_kwargs=dict(source.options))
        return model, info
    if not source.fetch_if_quantized():
        return _quantizing(kind, source, or_default(config), options)
    contents = reading.read(source.folder, torch.float32)
    adapter_name = options.pop("adapter_name", "default")
    settings, options = _settings(kind, source, options)
    model, info = assemble(kind, settings, contents, options)
    model.name_or_path = model.config.name_or_path = source.name
    transients.restore(model, contents)
    if "generation_config" not in options:
        restored = libraries.library_of(kind).restored(model, source.table)
        vars(model).update(restored)
    model = model if config is None else compress(model, config)
    if source.fetch(files.ADAPTER_CONFIG):  # As transformers does for a checkpoint that is not quantized.
        model.load_adapter(source.name, adapter_name, adapter_kwargs=dict(source.options))
    return model, info


def assemble(kind: Any, settings: Any, contents: Contents, options: dict[str, Any]) -> tuple[Any, Any]:
    """The model of a quantized checkpoint, whose tensors have either the hub's names or the model's."""
    settings = copy.deepcopy(settings)
    for each in (settings, settings.get_text_config(decoder=True)):
        for key in schemes.KEYS:
            vars(each).pop(key, None)
    if not issubclass(kind, transformers.PreTrainedModel):  # An Auto class cannot load without a path.
        with torch.device("meta"):
            blank = kind.from_config(copy.deepcopy(settings), trust_remote_code=options["trust_remote_code"])
        kind = type(blank)
        settings = settings if type(blank.config) is type(settings) else settings.get_text_config()
    state = {name: each for name, each in contents.tensors.items() if name not in contents.transient}
    keeps_dtypes = contents.has_own_dtypes and all(
        options.get(key) in (None, "auto") for key in _DTYPE_OPTIONS
    )
    state = {name: each.as_subclass(_Uncast) if keeps_dtypes else each for name, each in state.items()}
    bits = max((FORMATS[each.packing.spec.format].bits for each in contents.storages.values()), default=16)
    turned = _in_conv1d(kind, settings) if contents.has_linears else ()
    state |= {
        name: rows.t() if name.endswith(turned) else rows for name, rows in as_rows(contents.storages).items()
    }
    options = options | {"config": settings, "state_dict": state}
    model, info = _through_the_loader(kind, None, _Request(None, bits, keeps_dtypes), options)
    # A head that the class lacks is no fault, but a block or a part of one is.
    extra = (name for name in info["unexpected_keys"] if not contents.is_optional(name))
    check_names([], sorted(name for name in extra if any(map(str.isdigit, name.split(".")))))
    return model, info


def _in_conv1d(kind: Any, settings: Any) -> tuple[str, ...]:
    """The endings of the names of weights that the model has as [K, N]."""
    with torch.device("meta"):
        modules = kind(copy.deepcopy(settings)).base_model.named_modules()
    return tuple(f"{name}.weight" for name, module in modules if isinstance(module, Conv1D))


def _quantizing(kind: Any, source: Source, config: Config, options: dict[str, Any]) -> tuple[Any, Any]:
    request = _Request(config)
    request.weights_only = options.get("weights_only", True)
    try:
        model, info = _through_the_loader(kind, source.name, request, source.options | options)
    except SafetensorError:
        files.read_tensors(sorted(source.folder.glob("*.safetensors")))  # Its error names the file.
        raise
    # What is left was tied, or newly initialized.
    return (compress(model, config) if request.jobs else model), info


def _settings(kind: Any, source: Source, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config, and the options that it did not take."""
    options = dict(options)
    if isinstance(given := options.pop("config", None), transformers.PreTrainedConfig):
        return given, options
    reader = getattr(kind, "config_class", None) or transformers.AutoConfig
    offered = {key: value for key, value in options.items() if key not in _FOR_THE_MODEL}
    settings, unused = reader.from_pretrained(
        given or source.name, return_unused_kwargs=True, **source.options, **offered
    )
    return settings, {
        key: value for key, value in options.items() if key in (*unused, *_FOR_THE_MODEL, "trust_remote_code")
    }


def _through_the_loader(
    kind: Any, name: str | None, request: "_Request", options: dict[str, Any]
) -> tuple[Any, Any]:
    ours = {"quantization_config": request, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, info = kind.from_pretrained(name, **options | ours)
    except RuntimeError as error:
        if "CONVERSION" not in str(error):
            raise
        raise ValueError(
            "its tensors cannot be joined into the model's. An expert's may be missing."
        ) from error
    for key, found, needed in (
        () if options.get("ignore_mismatched_sizes") else sorted(info["mismatched_keys"])
    ):
        check_shape(key, tuple(found), tuple(needed))
    if missing := sorted(_essential(model, info["missing_keys"])):
        check_names(missing, sorted(info["unexpected_keys"]))  # They may be there under unknown names.
    return model, info


def _tensors_in(path: str, weights_only: bool) -> dict[str, Tensor]:
    """For their names and dtypes. No value is read."""
    if path.endswith(".safetensors"):
        return files.read_tensors([Path(path)])[0]
    return torch.load(path, map_location="meta", weights_only=weights_only)


def _essential(model: Any, names: Collection[str]) -> list[str]:
    """transformers fills a missing weight at random, which is meant for a new head or a whole pooler."""
    has_head = model.base_model is not model
    is_whole = model.can_generate() or (
        has_head and type(model).__name__ in (model.config.architectures or ())
    )
    prefix = f"{model.base_model_prefix}." if has_head else ""
    pooler = {name for name in model.state_dict() if ".pooler." in f".{name}"}
    new = pooler if pooler.issubset(names) else ()
    return [name for name in names if is_whole or (name.startswith(prefix) and name not in new)]


class _Uncast(Tensor):
    """The loader takes `tensor[...].to(device, dtype)`, with one dtype for all. This keeps its own."""

    __torch_function__ = no_torch_function

    def __getitem__(self, index: Any) -> Tensor:
        return super().__getitem__(index).as_subclass(_Uncast)

    def to(self, device: Any = None, dtype: Any = None) -> Tensor:  # type: ignore[override]
        return self.as_subclass(Tensor).to(device=device)


class BaseRequest(QuantizationConfigMixin):
    """It carries live objects to a quantizer, so it is neither copied nor written out."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "BaseRequest":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


class BaseQuantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return True


@register_quantization_config(_METHOD)
class _Request(BaseRequest):
    """With a config, weights are compressed as they arrive. Without one, they arrive in `bits` bits."""

    quant_method = _METHOD
    weights_only = True  # The caller's option, for files that are pickles.

    def __init__(self, config: Config | None, bits: int = 16, keeps_dtypes: bool = False) -> None:
        self.config, self.bits, self.keeps_dtypes = config, bits, keeps_dtypes
        self.jobs: dict[str, Job] = {}

    def convert(self, tensors: dict[str, Any], **others: Any) -> dict[str, Tensor]:
        """The last of a weight's conversions."""
        weights = {name: each[0] if isinstance(each, list) else each for name, each in tensors.items()}
        fitting = [
            name
            for name, each in weights.items()
            if name in self.jobs and each.shape == self.jobs[name].packing.shape
        ]
        return weights | as_rows({name: self.jobs.pop(name).packed(weight=weights[name]) for name in fitting})


@register_quantizer(_METHOD)
class _Quantizer(BaseQuantizer):
    quantization_config: _Request

    def validate_environment(self, *args: Any, device_map: Any = None, **others: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "this device_map offloads weights. Load the model to the CPU, and offload it afterwards."
            )

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any, **others: Any) -> None:
        request = self.quantization_config
        for path in checkpoint_files or ():
            layers.check_has_no_codes(_tensors_in(path, request.weights_only))
        self._shapes = {name: tuple(each.shape) for name, each in model.state_dict().items()}
        if request.config is None:
            self._bits = {
                o.parameter: request.bits for o, _ in Names(model).matrices if o.is_linear and not o.role
            }
            self._waiting = {}
            return
        request.jobs = Plan(model, request.config, is_loading=True).jobs
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._waiting = {name: job for name, job in request.jobs.items() if name not in tied}
        self._bits = {name: FORMATS[job.packing.spec.format].bits for name, job in self._waiting.items()}

    def param_element_size(self, model: Any, name: str, parameter: Tensor) -> float:
        return self._bits[name] / 8 if name in self._bits else parameter.element_size()

    def param_needs_quantization(self, model: Any, name: str, **others: Any) -> bool:
        return name in self._waiting

    def get_quantize_ops(self) -> _Request:
        return self.quantization_config

    def postprocess_model(self, model: nn.Module, **others: Any) -> None:
        """Leaves the model as `compress` would."""
        storages: dict[int, Storage] = {}
        for slot in list(slots_of(model)):
            if isinstance(slot.held, Tensor) and slot.name in self._shapes:
                # With a quantizer, transformers leaves this to it.
                check_shape(slot.name, tuple(slot.held.shape), self._shapes[slot.name])
            if isinstance(slot.held, Rows):
                if id(slot.held) not in storages:
                    storages[id(slot.held)] = slot.held.stored()
                    if self.quantization_config.keeps_dtypes:
                        storages[id(slot.held)].dtype = slot.held.origins()[0].dtype
                set_weight(slot.module, slot.attribute, storages[id(slot.held)])
        self.remove_quantization_config(model)
        after_compress(model)
