"""The report for a terminal."""

import textwrap
from collections.abc import Sequence

from lightning_stability.incidents.report.run import Run
from lightning_stability.util.text import one_line, printable

_STEPS_LISTED = 12


def render_text(run: Run) -> str:
    parts = [f"{one_line(run.source)}\n{run.headline}."]
    for number, (cause, steps) in enumerate(zip(run.causes, run.steps, strict=True), start=1):
        body = [cause.tally, *([f"at steps {list_steps(steps)}"] if len(steps) > 2 else []), cause.first.message]
        parts.append(f"{number}. {cause.title}\n" + textwrap.indent(printable("\n".join(body)), "   "))
    parts += [f"Note: {note}" for note in run.notes]
    return printable("\n\n".join(parts))


def list_steps(steps: Sequence[int]) -> str:
    rest = len(steps) - _STEPS_LISTED
    return ", ".join(map(str, steps[:_STEPS_LISTED])) + (f" and {rest:,} more" if rest > 0 else "")
