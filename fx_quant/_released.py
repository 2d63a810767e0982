"""The module paths of earlier releases, which their pickles and their users' imports still name."""

import pkgutil
import sys
import types
from typing import Any

_MOVED = {
    "compiler": {name: f"runtime.backend:{name}" for name in ("Backend", "backend", "default_backend")},
    "hugging_face": {"_refuse_saving": "integrations.transformers:refuse_saving"},
    "means": {"Means": "config.calibration:LayerVectors"},
    "quantization": {name: f"numerics.quantization:{name}" for name in ("Quantized", "quantize")},
    "reporting": {name: f"model.reporting:{name}" for name in ("Layer", "Report", "report")},
    "spec": {"Spec": "numerics.spec:Spec"},
    "storage": {
        "Packing": "model.storage:Packing",
        "Storage": "model.storage:Storage",
        "_blank": "model.storage:blank_module",
    },
}


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        place = _MOVED[self.__name__.removeprefix("fx_quant.")].get(name)
        if place is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"fx_quant.{place}")


for _name in _MOVED:
    sys.modules[f"fx_quant.{_name}"] = _Moved(f"fx_quant.{_name}")
    setattr(sys.modules["fx_quant"], _name, sys.modules[f"fx_quant.{_name}"])
