"""The `fx-quant` command: its arguments, its output and its errors."""

import argparse
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fx_quant.cli import commands
from fx_quant.deploy.checkpoints.writing import LAYOUTS
from fx_quant.recipes import PRESETS


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _complain("warning", message)  # type: ignore[assignment]
        try:
            result = args.run(args)
        except KeyboardInterrupt:
            _complain("error", "interrupted")
            return 130
        except Exception as error:
            if args.traceback:
                raise
            _complain("error", str(error) or type(error).__name__)
            return 1
    print(json.dumps(result.data, indent=2, allow_nan=False) if args.json else result.text)
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain("error", f"{message}. See {self.prog} --help.")
        sys.exit(2)


def _complain(kind: str, message: object) -> None:
    print(f"fx-quant: {kind}: {' '.join(str(message).removeprefix('fx_quant: ').split())}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("fx-quant", description="Run a Hugging Face model in FP8. No remote code is ever run.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., Any]) -> argparse.ArgumentParser:
        each = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        each.set_defaults(run=run)
        each.add_argument("model", help="a name on the Hugging Face hub, or a folder")
        settings = each.add_mutually_exclusive_group()
        settings.add_argument("--recipe", help=f"one of {', '.join(PRESETS)} (default: the first)")
        settings.add_argument("--config", type=Path, metavar="FILE", help="a config, in TOML or JSON")
        each.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        each.add_argument("--json", action="store_true", help="print the result as JSON")
        each.add_argument("--traceback", action="store_true", help="show where an error came from")
        return each

    report, tune, compress, bench = map(
        command, (commands.report, commands.tune, commands.compress, commands.bench)
    )
    for each in (report, tune, compress, bench):
        each.add_argument(
            "--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's help topics)"
        )
    for each in (report, tune, compress):
        each.add_argument("--all", action="store_true", help="give every layer a line of its own")
    for each in (tune, compress):
        each.add_argument("--quiet", action="store_true", help="show no progress bars")
    for each, sequences in ((report, 4), (tune, 4), (compress, 8), (bench, 16)):
        each.add_argument("--sequences", type=_positive, help=f"default: {sequences}")
        each.set_defaults(usual_sequences=sequences)
        each.add_argument(
            "--length", type=_positive, help="tokens in each (default: 512, if the model takes it)"
        )
    report.add_argument("--plot", type=Path, metavar="FILE", help="draw the worst layers' errors")
    report.add_argument("--prompt", help="continue this text, with and without quantization")
    report.add_argument("--compressed", type=Path, metavar="FOLDER", help="measure what compress saved there")
    guessing = bench.add_mutually_exclusive_group()
    guessing.add_argument(
        "--prompt-lookup-num-tokens", type=_positive, metavar="N", help="also time guesses from the prompt"
    )
    guessing.add_argument("--assistant-model", metavar="MODEL", help="also time guesses by this draft model")
    guessing.add_argument(
        "--requests", type=_positive, metavar="N", help="only time generate_batch, on N requests"
    )
    budget = tune.add_mutually_exclusive_group()
    budget.add_argument("--max-kl", type=float, metavar="NATS", help="the budget for logits, per token")
    budget.add_argument("--min-sqnr", type=float, metavar="DB", help="the budget for any other output")
    compress.add_argument(
        "--calibrate", action="store_true", help="let each rounding make up for its error on text"
    )
    tune.add_argument("--out", type=Path, required=True, metavar="FILE", help="the config to write")
    compress.add_argument(
        "--layout", choices=LAYOUTS, default="native", help="default: native; fp8 implies fp8_blockwise"
    )
    compress.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="where to save")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
    return int(text)
