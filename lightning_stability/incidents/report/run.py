"""All that is known of one run, read from its files."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np

from lightning_stability.incidents import incident, lines, sample_file, trace
from lightning_stability.incidents.bad_samples import BadSamples
from lightning_stability.incidents.causes import Cause, Causes, all_actions, count_actions
from lightning_stability.incidents.incident import Incident
from lightning_stability.incidents.report.locating import ReportError, locate, runs_below
from lightning_stability.incidents.sinks import IncidentFile
from lightning_stability.incidents.summary import report_command
from lightning_stability.util.text import counted

_MOST_CAUSES = 200
_STEPS_LISTED = 12


@dataclass(frozen=True)
class Run:
    """A run as its files stood when they were read.

    Attributes:
        source: The folder or the file that it was read from.
        causes: Its incidents by cause, the gravest first.
        steps: For each of ``causes``, the steps that it struck at, in the order of the files.
        blocks: The trace.
        superseded: Parts of the trace that a later fit in the same folder went back behind.
        samples: The list of bad samples.
        notes: What a reader should know about the files.
    """

    source: str
    causes: list[Cause]
    steps: list[list[int]]
    blocks: trace.Blocks
    superseded: trace.Blocks
    samples: BadSamples
    notes: list[str]

    @property
    def headline(self) -> str:
        """Such as ``4 incidents in steps 0 to 999: 1 rollback, 3 skips``."""
        ends = [block[end] for block in (*self.superseded, *self.blocks) for end in ("step", "last_step")]
        ends += [step for cause in self.causes for step in (cause.lowest_step, cause.highest_step)]
        span = f" in steps {min(ends)} to {max(ends)}" if len(self.blocks) else ""
        actions = all_actions(self.causes)
        if not actions:
            return f"No incidents{span}"
        return f"{counted(actions.total(), 'incident')}{span}: {count_actions(actions)}"


def list_steps(steps: Sequence[int]) -> str:
    rest = len(steps) - _STEPS_LISTED
    return ", ".join(map(str, steps[:_STEPS_LISTED])) + (f" and {rest:,} more" if rest > 0 else "")


def read_run(given: str) -> Run:
    source = locate(given)
    filesystem, path = fsspec.url_to_fs(source)
    unread: defaultdict[str, lines.Unread] = defaultdict(lines.Unread)  # by the file's name
    logs, blocks, samples, notes = [source], np.empty(0, trace.BLOCK), BadSamples(), []
    if is_folder := filesystem.isdir(path):
        logs = [posixpath.join(source, name) for name in (IncidentFile.OLD_NAME, IncidentFile.NAME)]
        blocks = trace.TraceFile(source).read(unread[trace.FILE_NAME])
        samples = sample_file.read(posixpath.join(source, sample_file.FILE_NAME), unread[sample_file.FILE_NAME])
        if filesystem.exists(logs[1]) and not lines.size_of(logs[1]):
            notes.append(f"{IncidentFile.NAME} is empty, as a full disk leaves it, so incidents may be missing.")
    causes = Causes(_MOST_CAUSES)
    steps: defaultdict[int, list[int]] = defaultdict(list)  # by the cause's identity
    for url in logs:
        for found in lines.read(url, incident.FORMAT, _parse, unread[posixpath.basename(url)]):
            steps[id(causes.add(found))].append(found.step)
    ranked, (superseded, blocks) = causes.ranked(), trace.split(blocks)
    notes += [note for name, passed in unread.items() for note in _notes(name, passed)]
    if (notes or not is_folder) and not (ranked or len(blocks) or samples):
        raise ReportError("\n  ".join([f"{source} holds nothing that can be read as a run.", *notes]))
    # A smaller old file is still gathering lines, as it does on a filesystem that cannot append.
    if is_folder and lines.size_of(logs[0]) > IncidentFile.MAX_BYTES / 2:
        notes.append("The incident file has reached its cap at least once, so the earliest incidents may be gone.")
    if source == posixpath.join(given, "stability") and (others := runs_below(given)):
        notes.append(f"{given} also holds {counted(len(others), 'other run')}. The latest: {report_command(others[0])}")
    if len(superseded):
        notes.append("A resume or another fit in this folder ran some steps again. The incidents of all are counted.")
    return Run(source, ranked, [steps[id(cause)] for cause in ranked], blocks, superseded, samples, notes)


def _parse(record: dict[str, Any]) -> Incident:
    kind, action, message = record["kind"], record["action"], record["message"]
    if not (isinstance(kind, str) and isinstance(action, str) and isinstance(message, str)):
        raise TypeError("not an incident")
    return Incident(
        step=int(record["step"]),
        epoch=int(record["epoch"]),
        kind=kind,
        action=action,
        message=message,
        time=float(record.get("time") or 0.0),
        details=dict(record.get("details") or {}),
    )


def _notes(name: str, unread: lines.Unread) -> list[str]:
    notes = []
    if unread.damaged:
        notes.append(
            f"Left out {counted(unread.damaged, 'line')} of {name}, from line {unread.first_damaged} on: cut short, as "
            "by a kill or a full disk, or not one of its JSON records."
        )
    if unread.newer:
        notes.append(
            f"Left out {counted(unread.newer, 'line')} of {name} in a newer format. Upgrade lightning-stability."
        )
    return notes
