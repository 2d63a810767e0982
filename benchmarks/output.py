"""Tables, JSON files and the chart."""

import importlib.metadata
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


def write(name: str, rows: Iterable[Row], folder: Path) -> list[Row]:
    """Print each row as it is measured, and keep all so far in `name`.md and `name`.json."""
    folder.mkdir(parents=True, exist_ok=True)
    setting = {"card": torch.cuda.get_device_name() if torch.cuda.is_available() else None}
    setting |= {
        package: importlib.metadata.version(package) for package in ("torch", "triton", "transformers")
    }
    done: list[Row] = []
    lines: list[str] = []
    print(f"\n{name}: {setting}\n")
    for row in rows:
        new = [] if done else [_line(row), _line("---" for _ in row)]
        new.append(_line(map(_cell, row.values())))
        print("\n".join(new), flush=True)
        done, lines = [*done, row], [*lines, *new]
        (folder / f"{name}.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (folder / f"{name}.json").write_text(json.dumps({**setting, "rows": done}, indent=2) + "\n")
    return done


def chart(rows: list[Row], gpu: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for offset, name, colour in ((-0.2, "torchao", "#9aa5b1"), (0.2, "fx_quant", "#1f6feb")):
        speed_ups = [row["bf16 µs"] / row[f"{name} µs"] for row in rows]
        bars = axes.bar([i + offset for i in range(len(rows))], speed_ups, 0.38, label=name, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.axhline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_xticks(range(len(rows)), [row["workload"] for row in rows])
    axes.set(ylabel="speed over compiled bf16", title=f"Rowwise FP8 inference, {gpu}")
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2, loc="upper right")
    figure.savefig(path, dpi=130)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.5 else 3}f}"
