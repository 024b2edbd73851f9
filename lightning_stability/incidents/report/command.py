"""The ``lightning-stability`` command."""

import argparse
import importlib.util
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from lightning_stability.incidents.report.run import ReportError, Run, read_run
from lightning_stability.incidents.report.verdict import verdict
from lightning_stability.util.text import one_line, printable

_MOST_SAMPLES = 200


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 if a report was made, whatever it says, and with 2 if not."""
    options = _parser().parse_args(arguments)
    try:
        run = read_run(options.path)
        _print(_render_text(run))
        if options.html is not None:
            _write_page(run, options.html)
            _print(f"\nWrote {one_line(str(options.html))}")
    except (ReportError, OSError) as error:
        print(f"lightning-stability: {printable(str(error))}", file=sys.stderr)
        return 2
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(one_line(message))  # it quotes the arguments, which a shell's wildcard may have supplied


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lightning-stability", description="Look into a guarded training run.")
    summary = "Print what a run has lost, what was changed and what to fix; then its incidents and bad samples."
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser("report", help=summary, description=summary)
    report.add_argument("path", metavar="PATH", help="a log directory, its stability folder, or a checkpoint")
    report.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page, with curves")
    return parser


def _render_text(run: Run) -> str:
    lines = (f"{label + ':' * bool(label):<11} {text}" for label, text in verdict(run.summary, run.causes))
    parts = [f"{one_line(run.source)}\n{run.headline}.", "\n".join(lines)]
    for number, cause in enumerate(run.causes, start=1):
        body = [cause.tally, *([f"at steps {cause.listed_steps}"] if len(cause.steps) > 2 else []), cause.first.message]
        parts.append(f"{number}. {cause.title}\n" + textwrap.indent(printable("\n".join(body)), "   "))
    if samples := run.samples.summary(run.samples_path, _MOST_SAMPLES):
        parts.append("\n".join(samples))
    parts += [f"Note: {note}" for note in run.notes]
    return printable("\n\n".join(parts))


def _write_page(run: Run, path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ReportError("--html needs matplotlib. Install that, or this package's `report` extra.")
    from lightning_stability.incidents.report.page import render_page

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(render_page(run), encoding="utf-8")
    except OSError as error:
        raise ReportError(f"cannot write the page to {path}: {error.strerror}.") from error


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
