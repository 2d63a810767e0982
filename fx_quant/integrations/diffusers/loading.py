"""`fx_quant.from_pretrained` for diffusers' models."""

import re
from collections import Counter
from typing import Any

import accelerate
import diffusers
import torch
from torch import Tensor

from fx_quant.config import Config, or_default
from fx_quant.deploy.checkpoints import files, reading
from fx_quant.deploy.checkpoints.contents import slots_of
from fx_quant.deploy.checkpoints.files import CONFIG
from fx_quant.deploy.checkpoints.filling import check_names, check_shape
from fx_quant.deploy.checkpoints.hub.layers import check_has_no_codes
from fx_quant.deploy.checkpoints.sources import Source
from fx_quant.deploy.compression import Plan, after_compress, compress
from fx_quant.model.storage import Storage

_STEM = "diffusion_pytorch_model"
_FUSED = re.compile(r"\bto_q?kv$")
# These options ask for what is done anyway.
_GRANTED = [
    ("use_safetensors", True),
    ("low_cpu_mem_usage", True),
    ("trust_remote_code", False),
    ("variant", None),
]


def load(kind: Any, source: Source, config: Config | None, options: dict[str, Any]) -> tuple[Any, Any]:
    dtype = options.pop("torch_dtype", None) or options.get("dtype")
    device = _device(options.pop("device_map", None))
    options.pop("dtype", None)
    if not isinstance(dtype, torch.dtype | None) and dtype != "auto":
        raise TypeError(f"dtype must be a torch.dtype or 'auto'; got {dtype!r}.")
    if kind is diffusers.AutoModel:
        kind = getattr(diffusers, str(files.read_json(source.folder / CONFIG).get("_class_name")), None)
        if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
            raise ValueError(f"{CONFIG} names no model of diffusers' own. Pass the model's class.")
    if not source.fetch_if_quantized():
        model, info = _quantizing(kind, source, or_default(config), options, dtype or torch.float32, device)
        return model.to(device), info
    model = _skeleton(kind, source, options)
    if _has_fused_projections(source):
        model.fuse_qkv_projections()
    reading.load(model, source.folder, device).eval()
    if isinstance(dtype, torch.dtype):
        _cast(model, dtype, {})
    info = {key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")}
    return (model if config is None else compress(model, config)), info


def _quantizing(
    kind: Any, source: Source, config: Config, options: dict[str, Any], dtype: Any, device: torch.device
) -> tuple[Any, Any]:
    """In the files' own dtype, diffusers maps the weights and copies none. Each is cast in its turn."""
    variant = f".{options['variant']}" if options.get("variant") else ""
    paths = source.fetch_weights(f"{_STEM}{variant}.safetensors", f"{_STEM}.safetensors.index{variant}.json")
    if not paths:
        raise FileNotFoundError(f"{source} has no {_STEM}{variant}.safetensors.")
    stored, sizes = files.read_tensors(paths)[0], Counter[torch.dtype]()
    check_has_no_codes(stored)
    for tensor in stored.values():
        sizes[tensor.dtype] += tensor.numel()
    ours = {"torch_dtype": max(sizes, key=sizes.__getitem__), "output_loading_info": True}
    dtype = ours["torch_dtype"] if dtype == "auto" else dtype
    model, info = kind.from_pretrained(source.name, **source.options, **options, **ours)
    check_names(sorted(info["missing_keys"]), [])
    for name, found, needed in info["mismatched_keys"]:
        check_shape(name, tuple(found), tuple(needed))
    for name, job in Plan(model, config).jobs.items():
        weight = stored.get(name, job.weight)
        job.install(job.packed(weight=weight.to(device, _dtype_of(model, name, dtype))))
    _cast(model, dtype, stored)
    after_compress(model)
    return model, info


def _skeleton(kind: Any, source: Source, options: dict[str, Any]) -> Any:
    settings = files.read_json(source.folder / CONFIG)
    options = {key: value for key, value in options.items() if (key, value) not in _GRANTED}
    with accelerate.init_empty_weights(include_buffers=False):
        model, unused = kind.from_config(settings, return_unused_kwargs=True, **options)
    if strangers := sorted(options.keys() & unused.keys()):
        raise TypeError(f"{strangers[0]} does not apply to a compressed {kind.__name__}.")
    return model


def _has_fused_projections(source: Source) -> bool:
    """Those that `fuse_qkv_projections()` adds beside the separate ones. The config does not record them."""
    tensors, _ = files.read_tensors(files.shards_of(files.entry_in(source.folder)))
    layers = {name.partition(".weight")[0] for name in tensors}
    return any(_FUSED.sub("to_k", name) in layers for name in layers if _FUSED.search(name))


def _cast(model: Any, dtype: torch.dtype, stored: dict[str, Tensor]) -> None:
    for slot in list(slots_of(model)):
        if isinstance(slot.held, Storage):
            slot.held.to(_dtype_of(model, slot.name, dtype))
        elif slot.held.is_floating_point() and not slot.is_transient:
            slot.held.data = stored.get(slot.name, slot.held.data).to(
                slot.held.device, _dtype_of(model, slot.name, dtype)
            )


def _dtype_of(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    in_fp32 = getattr(model, "_keep_in_fp32_modules", None) or ()
    return torch.float32 if set(in_fp32) & set(name.split(".")) else dtype


def _device(device_map: Any) -> torch.device:
    place = device_map[""] if isinstance(device_map, dict) and device_map.keys() == {""} else device_map
    try:
        return torch.device("cpu" if place is None else place)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device_map must be one device; got {device_map!r}. Offload the model after loading it."
        ) from None
