"""The kinds of GPU that can be planned and compiled for."""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Card:
    capability: int
    processors: int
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

    @property
    def has_mx(self) -> bool:
        return self.capability >= 100


_KIB = 1024

# One typical card of each kind. Only sm90's rates are measured; the rest are scaled from data sheets.
CARDS = {
    card.name: card
    for card in (
        Card(80, 108, 163 * _KIB, 1.7e6, 250e6),
        Card(89, 142, 99 * _KIB, 0.75e6, 220e6),
        Card(90, 132, 227 * _KIB, 3.0e6, 700e6),
        Card(100, 148, 227 * _KIB, 6.5e6, 1500e6),
        Card(120, 170, 99 * _KIB, 1.5e6, 220e6),
    )
}


def card_of(device: torch.device) -> Card | None:
    """The NVIDIA card behind `device`, with the rates of the nearest known kind; None for anything else."""
    if device.type != "cuda" or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    earlier = [card for card in CARDS.values() if card.capability <= capability]
    return replace(
        earlier[-1] if earlier else CARDS["sm80"],
        capability=capability,
        processors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
    )
