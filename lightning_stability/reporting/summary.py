"""The few lines that a fit ends with, if anything happened in it."""

import shlex
from collections.abc import Sequence

from lightning_stability.reporting.causes import Cause, all_actions, counted

_SHOWN = 5


def summarise(causes: Sequence[Cause], log_directory: str) -> str:
    lines = [f"[stability] This fit had {counted(all_actions(causes).total(), 'incident')}:"]
    lines += [f"  {cause.title}: {cause.tally}" for cause in causes[:_SHOWN]]
    if rest := causes[_SHOWN:]:
        lines.append(f"  and {counted(all_actions(rest).total(), 'incident')} of {counted(len(rest), 'other cause')}")
    lines.append(f"  For the whole story: lightning-stability report {shlex.quote(log_directory)}")
    return "\n".join(lines)
