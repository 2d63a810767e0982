"""The modules under which pickles of the first release name their classes, so that those still open."""

import sys
import types
from typing import Any

from torch import nn

from fx_quant.config.calibration import LayerVectors
from fx_quant.integrations.transformers import refuse_saving
from fx_quant.model import extensions, reporting, storage
from fx_quant.numerics.quantization import Quantized
from fx_quant.numerics.spec import Spec


def _blank(plain: Any, attributes: frozenset[str]) -> nn.Module:
    return extensions.blank(plain, ((storage.compressed_members, (attributes,)),))


for _name, _members in {
    "hugging_face": {"_refuse_saving": refuse_saving},
    "means": {"Means": LayerVectors},
    "quantization": {"Quantized": Quantized},
    "reporting": {"Layer": reporting.Layer, "Report": reporting.Report},
    "spec": {"Spec": Spec},
    "storage": {"Packing": storage.Packing, "Storage": storage.Storage, "_blank": _blank},
}.items():
    sys.modules[f"fx_quant.{_name}"] = _module = types.ModuleType(f"fx_quant.{_name}")
    vars(_module).update(_members)  # type: ignore[call-overload]
