"""The oldest versions of optional libraries whose inner workings fx_quant relies on."""

import importlib

from torch.torch_version import TorchVersion

_OLDEST = {"transformers": "5.17"}


def require(package: str) -> None:
    found, oldest = importlib.import_module(package).__version__, _OLDEST[package]
    if TorchVersion(found) < f"{oldest}.dev0":
        raise ImportError(
            f"fx_quant needs {package} {oldest} or later for this, and {found} is installed. "
            f"Run: pip install --upgrade '{package}>={oldest}'"
        )
