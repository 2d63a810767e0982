"""Text as batches of tokens. What `tune` reads is kept apart from what `report` reads."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

_MOST_CHARACTERS = 2_000_000


def sequences(tokenizer: Any, length: int = 512, path: Path | None = None) -> Tensor:
    """The text at `path`, or else prose that every Python has, in rows of `length` tokens."""
    if path is None:
        text = "\n".join(topics[name] for name in sorted(topics))
    else:
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(_MOST_CHARACTERS)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text.") from None
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(tokens) < length:
        raise ValueError(
            f"The text has {len(tokens)} tokens, fewer than one sequence. Lower --length from {length}."
        )
    return tokens[: len(tokens) // length * length].view(-1, length)


def for_testing(rows: Tensor, count: int = 4) -> Tensor:
    return _first(rows, count, "")


def for_tuning(rows: Tensor, count: int = 4) -> Tensor:
    """Spread over the rows that follow those of `for_testing`."""
    _first(rows, 2 * count, ", half of them kept for testing")
    return rows[count :: (len(rows) - count) // count][:count]


def _first(rows: Tensor, count: int, purpose: str) -> Tensor:
    if len(rows) < count:
        raise ValueError(
            f"The text makes {len(rows)} sequences, and {count} are needed{purpose}. Lower --sequences."
        )
    return rows[:count]
