"""The report for a terminal."""

import re
import textwrap
from collections.abc import Sequence

from lightning_stability.report.run import Run

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_STEPS_LISTED = 12


def render_text(run: Run) -> str:
    parts = [f"{run.source}\n{run.headline}."]
    for number, (cause, steps) in enumerate(zip(run.causes, run.steps, strict=True), start=1):
        body = [cause.tally, *([f"at steps {list_steps(steps)}"] if len(steps) > 2 else []), cause.first.message]
        parts.append(f"{number}. {cause.title}\n" + textwrap.indent("\n".join(body), "   "))
    parts += [f"Note: {note}" for note in run.notes]
    return printable("\n\n".join(parts))


def list_steps(steps: Sequence[int]) -> str:
    rest = len(steps) - _STEPS_LISTED
    return ", ".join(map(str, steps[:_STEPS_LISTED])) + (f" and {rest:,} more" if rest > 0 else "")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey, and the stray bytes of an undecodable file name."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
