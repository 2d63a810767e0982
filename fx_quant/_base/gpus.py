"""The kinds of GPU that can be planned and compiled for."""

import functools
import importlib.metadata
from dataclasses import dataclass, replace

import torch
from torch.torch_version import TorchVersion


@dataclass(frozen=True)
class Gpu:
    capability: int
    sms: int
    shared_memory: int  # Bytes that one program may use.
    bandwidth: float  # Bytes per microsecond.
    flops: float  # Sustained 16-bit operations per microsecond.

    @property
    def name(self) -> str:
        return f"sm{self.capability}"

    @property
    def has_fp8(self) -> bool:
        # Triton 3.6 emulates them on sm121.
        return self.capability >= 89 and not (self.capability == 121 and _has_old_triton())

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90


_KIB = 1024

# One typical GPU of each kind. Only sm90's rates are measured; the rest are scaled from data sheets.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu(80, 108, 163 * _KIB, 1.7e6, 250e6),
        Gpu(89, 142, 99 * _KIB, 0.75e6, 220e6),
        Gpu(90, 132, 227 * _KIB, 3.0e6, 700e6),
        Gpu(100, 148, 227 * _KIB, 6.5e6, 1500e6),
        Gpu(120, 170, 99 * _KIB, 1.5e6, 220e6),
    )
}


def gpu_of(device: torch.device) -> Gpu | None:
    """The NVIDIA GPU behind `device`, with the rates of the nearest known kind; None for anything else."""
    if device.type != "cuda" or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    earlier = [gpu for gpu in GPUS.values() if gpu.capability <= capability]
    return replace(
        earlier[-1] if earlier else GPUS["sm80"],
        capability=capability,
        sms=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
    )


def obstacle(device: torch.device, gpu: Gpu | None, *, needs_fp8_units: bool = False) -> str | None:
    """Why our ops cannot run on `device`, which is `gpu` if it is an NVIDIA GPU."""
    if gpu is None:
        kind = "an AMD GPU (ROCm)" if device.type == "cuda" else f"the device {device.type!r}"
        return None if device.type == "cpu" else f"{kind} is not supported"
    if gpu.capability < 80:
        return f"{gpu.name} is not supported (the oldest is sm80)"
    if gpu.capability == 110 and _has_old_triton():
        return f"Triton 3.6 cannot compile for {gpu.name} (upgrade torch and Triton)"
    if needs_fp8_units and not gpu.has_fp8:
        if gpu.capability >= 89:
            return f"Triton 3.6 only emulates FP8 on {gpu.name} (upgrade torch and Triton)"
        return f"{gpu.name} has no FP8 units (they start with sm89; int8 and weight-only recipes need none)"
    return None


@functools.cache
def _has_old_triton() -> bool:
    versions = [each.version for each in importlib.metadata.distributions(name="triton")]
    return any(TorchVersion(version) < (3, 7) for version in versions)  # type: ignore[operator]
