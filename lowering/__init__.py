"""Inductor lowerings: on an NVIDIA GPU, each custom op becomes one Triton template."""

from fx_quant.lowering.outside import Kernel

__all__ = ["Kernel"]
