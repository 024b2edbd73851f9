"""All that is known of one run, read from its files."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import fsspec
import numpy as np

from lightning_stability.incidents import folders, incident, lines, sample_file, summary_file, trace
from lightning_stability.incidents.bad_samples import BadSamples
from lightning_stability.incidents.causes import Cause, Causes, all_actions, count_actions, report_command
from lightning_stability.incidents.incident import Incident
from lightning_stability.incidents.report import checkpoint
from lightning_stability.incidents.report.checkpoint import ReportError
from lightning_stability.incidents.sinks import IncidentFile
from lightning_stability.incidents.summary import Summary, Tally
from lightning_stability.incidents.summary_file import Starts
from lightning_stability.util.text import counted, first

_FILES = (*folders.OF_A_RUN, sample_file.FILE_NAME)
_DEPTH = 4
_MOST_FOLDERS = 2000  # the path may hold a data set
_MOST_LISTED = 20
_MOST_CAUSES = 200


@dataclass
class Run:
    """A run as its files stood when they were read.

    Attributes:
        source: The folder or the file that it was read from.
        summary: What was done to it.
        causes: Its incidents by cause, the gravest first.
        blocks: The trace.
        superseded: Parts of the trace that a later fit in the same folder went back behind.
        samples: The list of bad samples.
        notes: What a reader should know about the files.
        scores: Those of its validations.
    """

    source: str
    summary: Summary = field(default_factory=Summary)
    causes: list[Cause] = field(default_factory=list)
    blocks: trace.Blocks = field(default_factory=lambda: np.empty(0, trace.BLOCK))
    superseded: trace.Blocks = field(default_factory=lambda: np.empty(0, trace.BLOCK))
    samples: BadSamples = field(default_factory=BadSamples)
    notes: list[str] = field(default_factory=list)
    scores: summary_file.Scores = field(default_factory=dict)

    @property
    def samples_path(self) -> str:
        return posixpath.join(folders.first_of(self.source), sample_file.FILE_NAME)

    @property
    def headline(self) -> str:
        """Such as ``4 incidents in steps 0 to 999: 1 rollback, 3 skips``."""
        ends = [block[end] for block in (*self.superseded, *self.blocks) for end in ("step", "last_step")]
        ends += [step for cause in self.causes for step in (cause.lowest_step, cause.highest_step)]
        span = f" in steps {min(ends)} to {max(ends)}" if len(self.blocks) else ""
        actions = all_actions(self.causes) or Counter(self.summary.counts)
        if not actions:
            return f"No incidents{span}"
        return f"{counted(actions.total(), 'incident')}{span}: {count_actions(actions)}"


def read_run(given: str) -> Run:
    """``given`` may be a log directory, a folder above one, its ``stability`` folder, a file in that, or a log's copy.

    It may also be a checkpoint. Several runs under one path are listed in the ``ReportError``, each with its command.
    """
    try:
        filesystem, path = fsspec.url_to_fs(given)
    except (ImportError, ValueError) as error:
        raise ReportError(f"cannot open {given}: {error}") from error
    if not filesystem.exists(path):
        raise ReportError(f"{given} does not exist. Give the Trainer's log directory, as in lightning_logs/version_0.")
    if (url := checkpoint.locate(given)) is not None:
        summary = checkpoint.read_summary(url)
        where = report_command(summary.directory) if summary.directory else "report on the run's log directory"
        return Run(given, summary, notes=[f"A checkpoint holds only this summary. For causes and samples: {where}"])
    run, unread = Run(_locate(given)), defaultdict[str, lines.Unread](lines.Unread)  # by the file's name
    is_a_copy = run.source == given and not filesystem.isdir(path)
    if is_a_copy:
        _read_incidents(run, [given], unread, Tally(), {}, [])
    else:
        _read_folder(run, unread)
    damage = [note for name, passed in unread.items() for note in _notes(name, passed)]
    has_content = run.causes or len(run.blocks) or run.samples or run.summary.directory
    if (damage or run.notes or is_a_copy) and not has_content:
        raise ReportError("\n  ".join([f"{run.source} holds nothing that can be read as a run.", *run.notes, *damage]))
    run.notes += damage
    beside = [] if is_a_copy else [each for each in _runs_in(folders.first_of(run.source)) if each != run.source]
    if beside:
        shared = ", and the list of bad samples is that of them all" * bool(run.samples)
        latest = f"The latest of those: {report_command(beside[0])}"
        run.notes.append(f"Its log directory holds {counted(len(beside), 'more run')}{shared}. {latest}")
    if folders.first_of(run.source) == posixpath.join(given, folders.NAME) and (others := _runs_below(given)):
        latest = report_command(others[0])
        run.notes.append(f"{given} also holds {counted(len(others), 'other run')}. The latest: {latest}")
    return run


def _read_folder(run: Run, unread: dict[str, lines.Unread]) -> None:
    old, log, *_ = (posixpath.join(run.source, name) for name in _FILES)
    stored = summary_file.SummaryFile(run.source).read(unread[summary_file.FILE_NAME])
    tally, counts, run.scores, starts = stored or (Tally(), {}, {}, [])
    _read_incidents(run, [old, log], unread, tally, counts, starts)
    run.superseded, run.blocks = trace.split(trace.TraceFile(run.source).read(unread[trace.FILE_NAME]))
    run.samples = sample_file.read(run.samples_path, unread[sample_file.FILE_NAME])
    if lines.exists(log) and not lines.size_of(log):
        run.notes.append(f"{IncidentFile.NAME} is empty, as a full disk leaves it, so incidents may be missing.")
    # A smaller old file is still gathering lines, as it does on a filesystem that cannot append.
    if lines.size_of(old) > IncidentFile.MAX_BYTES / 2:
        run.notes.append("The incident file has reached its cap at least once, so the earliest incidents may be gone.")
    if len(run.superseded):
        run.notes.append("A resume ran some steps again. All incidents are listed.")


def _read_incidents(
    run: Run, logs: list[str], unread: dict[str, lines.Unread], stored: Tally, counts: dict[str, int], starts: Starts
) -> None:
    """They are never behind, as the ``stored`` tally is in a run that was killed."""
    causes, tally = Causes(_MOST_CAUSES), replace(stored, steps_rolled_back=0, given_up=[])
    actions = Counter[str]()
    for url in logs:
        for found in lines.read(url, incident.FORMAT, _parse, unread[posixpath.basename(url)]):
            causes.add(found)
            if not any(step <= found.step and found.time < time for step, time in starts):  # or it was superseded
                tally.note(found)
                actions[found.action] += 1
    tally.steps_rolled_back = max(tally.steps_rolled_back, stored.steps_rolled_back)
    run.causes = causes.ranked()
    run.summary = tally.summary(actions | Counter(counts))  # not every split batch is an incident


def _locate(given: str) -> str:
    """Return the run's folder that ``given`` is or is in; its latest, if it holds any; or else a file as it is."""
    filesystem, path = fsspec.url_to_fs(given)
    if not filesystem.isdir(path):  # only `given` may have the backslashes of Windows
        return (os.path.dirname(given) or ".") if posixpath.basename(path) in _FILES else given
    if own := _runs_in(posixpath.join(given, folders.NAME)):
        return own[0]
    if _holds_a_run(given):
        return given.rstrip("/") or given
    if len(runs := _runs_below(given)) == 1:
        return _locate(runs[0])
    if not runs:
        raise ReportError(
            f"found no run in {given}: there is no stability/{IncidentFile.NAME} or stability/{trace.FILE_NAME} in it "
            "or just below. Give `trainer.log_dir` of a fit that had one of the lightning_stability callbacks."
        )
    commands = first([report_command(run) for run in runs], _MOST_LISTED)
    raise ReportError("\n  ".join([f"{given} holds {len(runs)} runs. Choose one; the latest is first:", *commands]))


def _holds_a_run(folder: str) -> bool:
    return folders.holds(folder, _FILES)


def _runs_in(first: str) -> list[str]:
    """Return the folders of the runs that share a log directory, the latest first."""
    return sorted(filter(_holds_a_run, [first, *folders.later_than(first)]), key=_last_written)[::-1]


def _last_written(folder: str) -> float:
    """Zero on a filesystem that does not tell. Later runs write to the first one's list of bad samples too."""
    filesystem, path = fsspec.url_to_fs(folder)
    entries = filesystem.ls(path, detail=True)
    times = (entry.get("mtime") for entry in entries if posixpath.basename(entry["name"]) in folders.OF_A_RUN)
    return max((time for time in times if isinstance(time, float)), default=0.0)


def _runs_below(given: str) -> list[str]:
    """Return the log directories under that folder, the latest first."""
    filesystem, root = fsspec.url_to_fs(given)
    found: list[tuple[float, str]] = []
    queue = [(root, 0)]
    for folder, depth in islice(queue, _MOST_FOLDERS):
        try:
            url = posixpath.join(given, posixpath.relpath(folder, root))
            if depth and (runs := _runs_in(posixpath.join(url, folders.NAME))):
                found.append((_last_written(runs[0]), url))
            elif depth < _DEPTH:
                names = [entry["name"] for entry in filesystem.ls(folder, detail=True) if entry["type"] == "directory"]
                queue.extend((name, depth + 1) for name in names if not posixpath.basename(name).startswith("."))
        except OSError:  # someone else's folder
            continue
    return [url for _, url in sorted(found, reverse=True)]


def _parse(record: dict[str, Any]) -> Incident:
    texts = {name: record[name] for name in ("kind", "action", "message")}
    if not all(isinstance(text, str) for text in texts.values()):
        raise TypeError("not an incident")
    details = dict(record.get("details") or {})
    step, epoch, time = int(record["step"]), int(record["epoch"]), float(record.get("time", 0))
    return Incident(step=step, epoch=epoch, time=time, details=details, **texts)


def _notes(name: str, unread: lines.Unread) -> Iterator[str]:
    if unread.damaged:
        yield (
            f"Left out {counted(unread.damaged, 'line')} of {name}, from line {unread.first_damaged} on: cut short, as "
            "by a kill or a full disk, or not one of its JSON records."
        )
    if unread.newer:
        yield f"Left out {counted(unread.newer, 'line')} of {name} in a newer format. Upgrade lightning-stability."
