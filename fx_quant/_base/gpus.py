"""The kinds of GPU that can be planned and compiled for."""

from dataclasses import dataclass, replace

import torch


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
        return self.capability >= 89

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
