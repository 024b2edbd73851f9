"""The few lines that a fit ends with, if anything happened in it."""

import shlex
import subprocess
import sys
from collections.abc import Sequence

from lightning_stability.incidents.causes import Cause, all_actions
from lightning_stability.incidents.incident import Incident
from lightning_stability.util.text import counted, one_line

_SHOWN = 5


def summarise(causes: Sequence[Cause], log_directory: str, more: Sequence[str] = ()) -> str:
    lines = [f"[stability] This fit had {counted(all_actions(causes).total(), 'incident')}:"]
    lines += [f"  {cause.title}: {cause.tally}" for cause in causes[:_SHOWN]]
    if rest := causes[_SHOWN:]:
        lines.append(f"  and {counted(all_actions(rest).total(), 'incident')} of {counted(len(rest), 'other cause')}")
    if (lr := _suggested_lr(causes)) is not None:
        lines.append(f"  Learning rate to configure next time: {lr}")
    lines += [f"  {line}" for line in more]
    lines.append(f"  For the whole story: {report_command(log_directory)}")
    return "\n".join(lines)


def report_command(log_directory: str, platform: str = sys.platform) -> str:
    """To be pasted into a shell. Windows' ``cmd`` takes single quotes for part of the path."""
    quoted = subprocess.list2cmdline([log_directory]) if platform == "win32" else shlex.quote(log_directory)
    return f"lightning-stability report {one_line(quoted)}"


def _suggested_lr(causes: Sequence[Cause]) -> str | None:
    """The last one, unless the learning rate has been given back since, or lowering it did not help."""
    incidents = [incident for cause in causes for incident in (cause.first, cause.last) if _is_about_lr(incident)]
    last = max(incidents, key=lambda incident: (incident.step, incident.time), default=None)
    details = {} if last is None else last.details
    if isinstance(each := details.get("suggested_lrs"), str):
        return f"{each}, by parameter group"
    return f"{lr:.3g}" if isinstance(lr := details.get("suggested_lr"), float) else None


def _is_about_lr(incident: Incident) -> bool:
    return "suggested_lr" in incident.details or incident.action == "rescale" or incident.kind == "rollback_budget"
